"""Reads, writes and nightly jobs against an S3 server with injected faults."""

import os
import shutil
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import s3fs

import stforecast
from stforecast import UserError
from stforecast.config import load_config
from stforecast.errors import OutputError, RunCrashedError, StorageError
from stforecast.retraining import job
from stforecast.runs.executor import RunOutcome
from stforecast.storage import find_files, get_file_version, open_file, open_store, read_file, retry
from stforecast.storage import s3 as s3_requests
from tests.support import find_free_port, write_config
from tests.support.faulty_proxy import FAULTS, FaultyProxy
from tests.support.nights import FIRST_DAY, City


@pytest.fixture
def set_environment(monkeypatch):
    """Yield a function that sets variables and discards the S3 clients with the old values."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    yield set_variables
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def proxy(bucket, set_environment, monkeypatch):
    """Yield a proxy for `bucket`, initially without faults, and shorten the retry delays."""
    monkeypatch.setattr(retry, "MAX_DELAY", 0.001)
    with FaultyProxy(os.environ["AWS_ENDPOINT_URL"], failure_rate=0) as proxy:
        set_environment(AWS_ENDPOINT_URL=proxy.url)
        yield proxy


@pytest.fixture
def city(tmp_path, bucket, s3):
    """Return a simulated city with its input files and its output on S3."""
    city = City(tmp_path, bucket)
    s3.put(f"{city.export_directory}/*.csv", f"{bucket}/exports/")
    city.config["data"]["readings"] = f"{bucket}/exports/*.csv"
    city.config["model"] = {"kind": "last_value"}
    return city


def inject_faults(proxy, faults, matches=lambda method, path: True, count=float("inf")):
    """Fail the next `count` matching requests."""
    proxy.injected.clear()
    proxy.failure_rate, proxy.faults, proxy.matches, proxy.max_faults = 1, faults, matches, count


@pytest.mark.parametrize("fault", FAULTS)
def test_every_operation_is_retried(proxy, bucket, fault):
    store = open_store(bucket)
    operations = [
        (lambda: store.write("a/b.csv", b"content"), None),
        (lambda: store.read("a/b.csv"), b"content"),
        (lambda: store.read("absent"), None),
        (lambda: store.exists("a/b.csv"), True),
        (lambda: store.list_names("a"), ["b.csv"]),
        (lambda: read_file(f"{bucket}/a/b.csv"), b"content"),
        (lambda: find_files(f"{bucket}/*/*.csv"), [f"{bucket}/a/b.csv"]),
        (lambda: get_file_version(f"{bucket}/a/b.csv"), '"9a0364b9e99bb480dd25e1f0284c8555"'),
        (lambda: store.delete("a/b.csv"), None),
    ]
    for operation, expected in operations:
        inject_faults(proxy, [fault], count=2)
        assert operation() == expected and proxy.injected[fault] == 2
    assert not store.exists("a/b.csv")


def test_multipart_transfers_retry_failed_parts(proxy, bucket):
    store, content = open_store(bucket), np.random.default_rng(0).bytes(55 * 2**20)
    inject_faults(proxy, FAULTS, lambda method, path: "partNumber" in path, count=4)
    store.write(key := "snapshots/large", content)
    assert proxy.injected.total() == 4

    proxy.failure_rate, proxy.max_faults = 0.5, float("inf")
    proxy.faults, proxy.matches = ["cut_in_body"], lambda method, path: True
    assert store.get_local_path(key).read_bytes() == content
    assert open_file(store.get_url(key)).read() == content
    assert proxy.injected["cut_in_body"] > 4


def test_multipart_upload_succeeds_if_completion_response_is_lost(proxy, bucket):
    def is_completion(method, path):
        return method == "POST" and "uploadId" in path

    store, content = open_store(bucket), bytes(s3_requests.PART_SIZE + 1)
    inject_faults(proxy, ["cut_before_response"], is_completion, count=1)
    store.write("large", content)
    assert proxy.injected.total() == 1 and store.read("large") == content


def test_a_download_never_mixes_two_versions(proxy, bucket, s3, monkeypatch):
    def replace_before_second_part(method, path):
        if len(proxy.requests) == 2:
            s3.pipe_file(f"{bucket}/file", b"new new ")

    monkeypatch.setattr(s3_requests, "PART_SIZE", 4)
    s3.pipe_file(f"{bucket}/file", b"old old ")
    proxy.matches = replace_before_second_part
    with pytest.raises(StorageError, match="replaced during the download"):
        read_file(f"{bucket}/file")


def test_compare_and_swap_succeeds_if_response_is_lost(proxy, bucket):
    store = open_store(bucket)
    for content in (b"created", b"replaced"):
        _, version = store.read_versioned("pointer")
        inject_faults(proxy, ["cut_before_response"], count=1)
        assert store.compare_and_swap("pointer", content, version) and proxy.injected.total() == 1
    assert (
        not store.compare_and_swap("pointer", b"stale", version)
        and store.read("pointer") == b"replaced"
    )


def test_night_is_published_if_pointer_changes_before_swap_is_retried(proxy, city):
    def is_swap(method, path):
        return method == "PUT" and path.endswith("current.json")

    def promote_before_retry(method, path):
        if is_swap(method, path) and proxy.injected:
            del proxy.draw_fault
            stforecast.promote(city.config, city.format_as_of(FIRST_DAY - 1), run=other_run)
        return FaultyProxy.draw_fault(proxy, method, path)

    other_run = stforecast.train(city.config)["run"]
    inject_faults(proxy, ["cut_before_response"], is_swap, count=1)
    proxy.draw_fault = promote_before_retry
    assert city.run_night(FIRST_DAY - 1)["outcome"] == "published"
    assert sorted(city.read_table("decisions").action) == ["nightly", "promote"]
    assert city.get_status(FIRST_DAY - 1)["run"] == other_run


def test_s3_error_is_raised_instead_of_an_empty_result(proxy, bucket, monkeypatch):
    monkeypatch.setattr(retry, "MAX_ATTEMPTS", 2)
    store = open_store(bucket)
    inject_faults(proxy, ["503"])
    for operation in (store.exists, store.read, store.read_versioned, store.list_names):
        with pytest.raises(OutputError, match=r"Injected 503"):
            operation("key")
    with pytest.raises(StorageError, match=r"Cannot list .*Injected 503"):
        find_files(f"{bucket}/*/*.csv")


def test_local_error_is_raised_instead_of_an_empty_result(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    store = open_store(str(tmp_path))
    for operation in (store.exists, store.list_names):
        with pytest.raises(OutputError, match="symbolic links"):
            operation("loop")


@pytest.mark.parametrize(
    ("variables", "output", "message"),
    [
        (
            {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}"},
            "s3://unreachable/x",
            "connect",
        ),
        ({}, "s3://no-such-bucket/x", "bucket does not exist"),
    ],
)
def test_a_wrong_address_fails_in_seconds(s3, set_environment, variables, output, message):
    set_environment(**variables)
    start_time = time.monotonic()
    with pytest.raises(UserError, match=f"{output}.*{message}"):
        stforecast.load(output, "run")
    assert time.monotonic() - start_time < 15


@pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check signatures")
def test_a_denied_request_is_not_retried(proxy, bucket, set_environment):
    set_environment(AWS_SECRET_ACCESS_KEY="incorrect")
    with pytest.raises(UserError, match=r"signature.*credentials"):
        stforecast.results(bucket)
    assert len(proxy.requests) == 1


def test_new_worker_retries_an_endpoint_that_has_not_responded_yet(proxy, bucket, s3, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RESPONSE_TIMEOUT", 0)
    key = "snapshots/new_worker"
    s3.pipe_file(f"{bucket}/{key}", b"content")
    inject_faults(proxy, ["cut_before_response"], count=8)
    with pytest.raises(OutputError):
        open_store(bucket).read(key)
    assert open_store(bucket).get_local_path(key).read_bytes() == b"content"


def test_all_commands_work_while_one_request_in_five_fails(proxy, city, bucket, s3, tmp_path):
    s3.put_file(write_config(city.config, tmp_path), config := f"{bucket}/city.yaml")
    proxy.failure_rate = 0.2
    decision = stforecast.nightly(config, city.format_as_of(FIRST_DAY - 2))
    assert decision["outcome"] == "published" and "could not be read" not in decision["reason"]
    assert stforecast.status(config, city.format_as_of(FIRST_DAY - 2))["run"] == decision["run"]
    assert stforecast.forecast(config, to=f"{bucket}/to.csv")["rows"] == 15
    assert len(s3.cat_file(f"{bucket}/to.csv").splitlines()) == 16
    assert stforecast.evaluate(config)["evaluation"]["mae"] > 0
    assert stforecast.results(bucket, "decisions")["outcome"].to_pylist() == ["published"]
    assert set(proxy.injected) == set(FAULTS)


@pytest.mark.parametrize("failing_path", ["list-type=2", "exports/2024-10-10.csv"])
def test_input_outage_raises_without_recording_a_decision(proxy, city, monkeypatch, failing_path):
    monkeypatch.setattr(retry, "MAX_ATTEMPTS", 2)
    inject_faults(proxy, ["503"], lambda method, path: failing_path in path)
    with pytest.raises(StorageError, match="exports"):
        city.run_night(FIRST_DAY - 1)
    proxy.failure_rate = 0
    assert open_store(city.output).list_names("tables/decisions") == []


def test_worker_outage_raises_without_recording_a_decision(tmp_path):
    @contextmanager
    def failing_executor(runs):
        def execute_runs(pending, on_outcome):
            on_outcome(RunOutcome(pending[0], RunCrashedError("It crashed: OutputError")))

        yield SimpleNamespace(execute_runs=execute_runs)

    city = City(tmp_path, tmp_path / "out")
    config = load_config(city.config, [city.format_as_of(FIRST_DAY - 1)])
    with pytest.raises(RunCrashedError, match="It crashed"):
        job.run_night(config, open_store(city.output), failing_executor)
    assert open_store(city.output).list_names("tables/decisions") == []


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
@pytest.mark.parametrize("command", [stforecast.nightly, stforecast.promote, stforecast.rollback])
def test_store_without_conditional_writes_is_rejected(
    tmp_path, bucket, monkeypatch, header, command
):
    def send_without_header(operation, url, **parameters):
        parameters.pop(header.replace("-", ""), None)
        return send_request(operation, url, **parameters)

    send_request = s3_requests._send_request
    monkeypatch.setattr(s3_requests, "_send_request", send_without_header)
    with pytest.raises(OutputError, match=f"does not honour {header} "):
        command({"output": bucket, "data": {"readings": f"{tmp_path}/*.csv"}})
    assert open_store(bucket).list_names("") == []
