"""A lost node, a killed driver and an S3 outage; and the rehearsal cluster."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import s3fs
import yaml
from ray.cluster_utils import Cluster

import stforecast
from stforecast.storage import open_store
from tests.support import REPOSITORY, find_free_port, run_command, wait_until, write_config
from tests.support.nights import FIRST_DAY, City

needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="there is no minio on PATH")


def start_process(*command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def read_epoch_numbers(output):
    return stforecast.results(output, "epochs").to_pandas().groupby("run").epoch.agg(list).tolist()


def test_two_node_run_survives_node_loss(config, bucket, tmp_path):
    config |= {"output": bucket, "resources": {"workers": 2}}
    config["training"] |= {"epochs": 15, "patience": 15}
    cluster = Cluster(shutdown_at_exit=False)
    try:
        _, worker_node = (cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2))
        with start_process(
            "stforecast", "train", write_config(config, tmp_path), RAY_ADDRESS=cluster.address
        ) as job:
            try:
                wait_until(lambda: open_store(bucket).list_names("tables/epochs"))
                cluster.remove_node(worker_node, allow_graceful=False)
                log, _ = job.communicate(timeout=300)
            finally:
                job.kill()
    finally:
        cluster.shutdown()
    assert job.returncode == 0 and "resuming after epoch" in log, log
    assert read_epoch_numbers(bucket) == [list(range(1, 16))]
    assert stforecast.results(bucket, "runs")["workers"].to_pylist() == [1]


def test_study_resumes_after_driver_is_killed(config, tmp_path):
    seed_count = os.cpu_count() + 2  # exceeds the concurrency
    config |= {"study": {"seeds": seed_count}, "resources": {"cpus": 1}}
    config["training"] |= {"epochs": 15, "patience": 15}
    command = ("stforecast", "study", write_config(config, tmp_path))
    with start_process(*command) as driver:
        wait_until(
            lambda: len(open_store(config["output"]).list_names("tables/epochs")) >= seed_count - 1
        )
        for process in [
            psutil.Process(driver.pid),
            *psutil.Process(driver.pid).children(recursive=True),
        ]:
            with suppress(psutil.Error):
                process.kill()
    result = run_command(*command)
    assert result.returncode == 0 and "Reusing" in result.stderr, result.stderr
    assert read_epoch_numbers(config["output"]) == [list(range(1, 16))] * seed_count
    metrics = stforecast.results(config["output"]).to_pandas()
    assert (
        metrics.groupby(["model", "split", "step"])
        .run.agg(["size", "nunique"])
        .eq(seed_count)
        .all(axis=None)
    )


@needs_minio
def test_run_retries_through_s3_outage(config, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "minio" / "outage").mkdir(parents=True)
    server = ("minio", "server", "--quiet", "--address", address, tmp_path / "minio")
    filesystem = s3fs.S3FileSystem(endpoint_url=f"http://{address}", use_listings_cache=False)
    config["training"] |= {"epochs": 30, "patience": 30}
    config["resources"] = {"cpus": 1}  # on a busy machine, several threads wait for each other
    command = (
        "stforecast",
        "train",
        write_config(config, tmp_path),
        "output=s3://outage/x",
        "--json",
    )

    def is_ready():
        with suppress(Exception):  # refused, or not yet initialised
            return filesystem.ls("outage") == []

    minio = start_process(*server)
    try:
        wait_until(is_ready, 30)
        with start_process(*command, AWS_ENDPOINT_URL=f"http://{address}") as job:
            wait_until(lambda: filesystem.find("outage/x/tables/epochs"))
            minio.kill()
            time.sleep(8)
            assert job.poll() is None
            minio = start_process(*server)
            log, _ = job.communicate(timeout=200)
    finally:
        minio.kill()
    assert job.returncode == 0, log
    assert json.loads(log.splitlines()[-1])["test"] == stforecast.train(config)["test"]


@needs_minio
def test_nightly_job_publishes_on_rehearsal_cluster(tmp_path):
    city = City(tmp_path, "")
    del city.config["output"]
    arguments = f"{write_config(city.config, tmp_path)} {city.format_as_of(FIRST_DAY - 1)}"
    script = (
        f"ray job submit -- python jobs/nightly.py {arguments} && stforecast status {arguments}"
    )
    result = run_command(sys.executable, REPOSITORY / "cluster" / "rehearse.py", "sh", "-c", script)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "on the cluster" in result.stdout and "nightly, published" in result.stdout
    port = int(result.stderr.partition("127.0.0.1:")[2].partition(",")[0])

    def is_port_closed():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) != 0

    wait_until(is_port_closed, 10)


def test_kubernetes_files_are_consistent():
    _, cluster, schedule = yaml.safe_load_all(
        (REPOSITORY / "cluster" / "kubernetes.yaml").read_text()
    )
    (submitter,) = schedule["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    (head,) = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert f"http://{cluster['metadata']['name']}-head-svc:8265" in submitter["command"]
    assert (REPOSITORY / submitter["args"][-1]).is_file()
    assert submitter["command"][1] in (REPOSITORY / "cluster" / "Dockerfile").read_text()
    assert all(setting in head["env"] for setting in submitter["env"])
    for file in ("cluster/Dockerfile", "ray_cluster.yaml", "constraints.txt"):
        assert cluster["spec"]["rayVersion"] in (REPOSITORY / file).read_text()
