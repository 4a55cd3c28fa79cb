"""Parsing by the tasks of a real Ray cluster, whose head has no CPU."""

import logging
from contextlib import chdir
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import ray
from ray.cluster_utils import Cluster

import stforecast
from stforecast import UserError
from stforecast.backends.parsing import parse_on_cluster
from stforecast.backends.ray import parsing
from stforecast.ingest import read_data
from stforecast.ingest.readings import remote
from stforecast.ingest.settings import DataSettings
from stforecast.storage import open_store
from tests.support import REPOSITORY, find_free_port, wait_until

FLOWS = np.arange(5 * 24 * 2).reshape(-1, 2)
FRAME = pd.DataFrame(
    FLOWS, pd.date_range("2024-01-01", periods=120, freq="h", name="time"), [*"ab"]
)


@pytest.fixture(scope="module")
def cluster():
    cluster = Cluster(shutdown_at_exit=False)
    try:
        for cpu_count in (0, 1):
            with chdir(REPOSITORY):
                cluster.add_node(
                    num_cpus=cpu_count,
                    include_dashboard=False,
                    dashboard_agent_listen_port=find_free_port(),
                )
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture
def read_days(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    monkeypatch.setattr(remote, "MIN_TOTAL_VALUE_COUNT", FLOWS.size)
    monkeypatch.setattr(logging.getLogger("stforecast"), "handlers", [caplog.handler])

    def read_days(directory, suffixes=None, pattern=None):
        source = open_store(str(directory))
        for day in range(5):
            text = FRAME[24 * day :][:24].to_csv() + (suffixes or {}).get(day, "")
            source.write(f"days/{day}.csv", text.encode())
        settings = DataSettings(readings=pattern or source.get_url("days/*.csv"))
        if ray.is_initialized():  # Ray reports the previous tasks' CPU as free with a delay
            wait_until(lambda: ray.available_resources().get("CPU"))
        with parse_on_cluster():
            data = read_data(settings, open_store(str(tmp_path / "output")))
        np.testing.assert_array_equal(data.panel.values[..., 0], FLOWS)

    return read_days


def test_workers_parse_files_from_s3_for_a_local_output(read_days, bucket, caplog):
    read_days(bucket, {3: "2024-01-04 23:00:00\n"})
    assert "Parsed 4 of 5 new file(s) on the cluster" in caplog.text  # the first is the sample
    assert caplog.text.count("3.csv has a row that lacks its last cells") == 1
    assert not ray.is_initialized()


def test_small_source_is_parsed_without_connecting(read_days, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "MIN_TOTAL_VALUE_COUNT", FLOWS.size + 1)
    monkeypatch.setattr(parsing, "connect_to_ray", lambda: pytest.fail("connected to Ray"))
    read_days(tmp_path)


@pytest.mark.parametrize(
    "function", [stforecast.study, partial(stforecast.benchmark, models="var")]
)
def test_studies_offer_the_cluster(function, config, tmp_path, monkeypatch):
    for day in range(5):
        FRAME[24 * day :][:24].to_csv(tmp_path / f"{day}.csv")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setattr(remote, "MIN_TOTAL_VALUE_COUNT", 1)
    monkeypatch.setattr(parsing, "open_ray_pool", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        function({"output": config["output"], "data": {"readings": str(tmp_path / "*.csv")}})


def test_driver_parses_the_files_that_workers_cannot(
    read_days, cluster, tmp_path, monkeypatch, caplog
):
    with ray.init(cluster.address):  # one connection, so that its worker is reused
        with pytest.raises(UserError, match=r"2\.csv, row 26, column 'b', has 'x'") as caught:
            read_days(tmp_path / "invalid", {2: "2024-01-03 23:00:00,1,x\n"})
        assert not isinstance(caught.value, ray.exceptions.RayError)
        with chdir(tmp_path):  # which is not the workers' directory
            read_days(tmp_path, pattern="days/*.csv")
        assert "Parsed 0 of 5 new file(s) on the cluster" in caplog.text
        monkeypatch.setattr(parsing, "TASK_TIMEOUT_SECONDS", 0)
        monkeypatch.setattr(ray, "remote", partial(ray.remote, resources={"absent": 1}))
        read_days(tmp_path / "pending")
        assert caplog.text.count("Parsing the other files on this machine") == 1
