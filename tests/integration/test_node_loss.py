"""Retries after lost nodes and after crashes, on real Ray nodes."""

import os
import subprocess
import sys

import pytest
import ray

import stforecast
from stforecast.backends.ray import retries
from stforecast.backends.ray.retries import MAX_CRASH_RETRIES, RetryBudget
from stforecast.errors import RunCrashedError
from stforecast.storage import open_store
from tests.support import wait_until, write_config
from tests.support.ray_head import start_head

EPOCH_COUNT = 15
WITHOUT_CRASH_RETRIES = [
    sys.executable,
    "-c",
    "from stforecast.backends.ray import retries; retries.MAX_CRASH_RETRIES = 0\n"
    "from stforecast.cli.commands import app; app()",
]


@pytest.fixture
def cluster():
    with start_head() as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("command", "overrides"),
    [
        ("train", []),
        ("train", ["resources.workers=2"]),
        ("study", ["study={seeds: 1, trials: 1, search: {model.width: [8]}}"]),
    ],
    ids=["trial", "ddp", "search"],
)
def test_run_without_crash_retries_survives_node_loss(
    cluster, config, tmp_path, monkeypatch, command, overrides
):
    config["training"] |= {"epochs": EPOCH_COUNT, "patience": EPOCH_COUNT}
    config["resources"] = {"cpus": 1}
    node, log_path = cluster.add_node(num_cpus=2), tmp_path / "job.log"
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    arguments = [*WITHOUT_CRASH_RETRIES, command, write_config(config, tmp_path), *overrides]
    with log_path.open("w") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as job:
        try:
            wait_until(lambda: open_store(config["output"]).list_names("tables/epochs"), 300)
            cluster.remove_node(node, allow_graceful=False)
            cluster.add_node(num_cpus=2)
            job.wait(timeout=300)
        finally:
            job.kill()
    output = log_path.read_text()
    assert job.returncode == 0 and "resuming after epoch" in output, output
    assert set(stforecast.results(config["output"], "runs")["status"].to_pylist()) == {"finished"}
    epochs = stforecast.results(config["output"], "epochs").to_pandas().groupby("run").epoch
    assert all(list(numbers) == list(range(1, EPOCH_COUNT + 1)) for _, numbers in epochs)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_worker_death_raises_run_crashed_error_after_retries(
    cluster, config, tmp_path, monkeypatch, worker_count
):
    monkeypatch.setattr(retries, "MAX_CRASH_RETRIES", 1)
    attempts_path = tmp_path / "attempts"

    def install_crash():
        def crash_on_training(event, arguments):
            opens_checkpoint = event == "open" and "/checkpoints/" in str(arguments[0])
            if opens_checkpoint and os.getenv("RANK", "0") == "0":
                with attempts_path.open("a") as file:
                    file.write("attempt\n")
                os._exit(1)

        sys.addaudithook(crash_on_training)

    cluster.add_node(num_cpus=2)
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    ray.init(cluster.address, runtime_env={"worker_process_setup_hook": install_crash})
    with pytest.raises(RunCrashedError, match="It crashed"):
        stforecast.train(config, f"resources.workers={worker_count}")
    assert attempts_path.read_text() == "attempt\n" * 2


def test_only_later_node_losses_add_retries_up_to_limit(cluster, monkeypatch):
    monkeypatch.setattr(retries, "MAX_NODE_LOSS_RETRIES", 1)
    first_node, *other_nodes = (cluster.add_node(num_cpus=0) for _ in range(3))
    ray.init(cluster.address)
    cluster.remove_node(first_node)
    wait_until(lambda: not all(node["Alive"] for node in ray.nodes()))
    budget = RetryBudget()
    for node in other_nodes:
        cluster.remove_node(node, allow_graceful=False)  # Ray has not detected this yet
        assert budget.allows_retry(MAX_CRASH_RETRIES + 1)
        assert not budget.allows_retry(MAX_CRASH_RETRIES + 2)
