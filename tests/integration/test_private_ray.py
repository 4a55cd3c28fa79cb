"""Jobs under ip_addresses `python`, which start a Ray of their own."""

import importlib.util
import ipaddress
import json
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest
import ray
import torch

import stforecast
from stforecast.backends.ray import private_api
from stforecast.backends.ray.connection import connect_to_ray
from tests.support import REPOSITORY, run_command, wait_until, write_config


def test_ray_still_has_the_private_names_in_use():
    """Importing the adapter checks its imports, and mock.patch raises for a missing attribute."""
    from ray.train.v2._internal.execution.worker_group import WorkerGroup
    from ray.tune.experiment import Trial

    with private_api.patch_for_single_machine(), private_api.patch_trial_retries(max):
        assert hasattr(Trial, "num_failures") and hasattr(Trial, "error_file")
    assert callable(private_api.import_torch_backend().on_start)
    assert callable(WorkerGroup.execute_single_async)
    assert importlib.util.find_spec(private_api.PLACEMENT_GROUP_CLEANER_LOGGER)


def test_private_ray_binds_to_loopback_and_leaves_no_files_or_processes(config, bucket, tmp_path):
    """Only the user's ~/.aws lets the workers reach the bucket."""
    home = tmp_path / "home"
    (home / ".aws").mkdir(parents=True)
    (home / ".aws" / "credentials").write_text(
        "[default]\naws_access_key_id=test\naws_secret_access_key=testsecret\n"
    )
    removed_names = ("RAY_AUTH_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    environment = {name: os.environ[name] for name in os.environ if name not in removed_names}
    job = [
        sys.executable,
        REPOSITORY / "jobs" / "train.py",
        write_config(config, tmp_path),
        "--json",
    ]
    processes, addresses, bootstrap_file_exists = set(), set(), set()

    def poll_driver():
        with suppress(psutil.Error):
            for child in psutil.Process(driver.pid).children(recursive=True):
                processes.add(child)
                addresses.update(
                    connection.laddr.ip
                    for connection in child.net_connections()
                    if connection.laddr
                )
                if "dashboard.py" in " ".join(child.cmdline()):
                    bootstrap_file_exists.add(
                        Path(child.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
                    )
        return driver.poll() is not None

    with subprocess.Popen(
        [*job, f"output={bucket}", "resources.workers=2"],
        env=environment | {"HOME": str(home)},
        stdout=subprocess.PIPE,
    ) as driver:
        wait_until(poll_driver, 300, 0.5)
        result = json.loads(driver.stdout.read())

    assert result["test"] == pytest.approx(stforecast.train(config)["test"], rel=1e-3)
    assert stforecast.results(bucket, "runs")["workers"].to_pylist() == [2]
    ip_addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses]
    assert ip_addresses and all(address.is_loopback for address in ip_addresses), addresses
    assert True in bootstrap_file_exists  # the file that disables Ray's cloud metadata queries
    assert [path.name for path in home.iterdir()] == [".aws"]
    _, alive = psutil.wait_procs(processes, timeout=20)
    assert not [process.name() for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_failed_run_is_listed_with_finished_runs(config, tmp_path):
    config["study"] = {"seeds": 2, "variants": {"unstable": {"training.learning_rate": 1e30}}}
    result = run_command("stforecast", "study", write_config(config, tmp_path))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Last result" not in result.stderr  # Tune's own progress output
    assert "0 (2 failed)" in result.stdout and "Lowest validation MAE: base" in result.stdout
    assert "Failed: unstable, seed 1: The loss in epoch 1 is not finite" in result.stdout
    assert result.stdout == run_command("stforecast", "results", config["output"]).stdout
    statuses = stforecast.results(config["output"], "runs")["status"].to_pylist()
    assert sorted(statuses) == ["failed", "failed", "finished", "finished"]


def test_crashed_trial_is_recorded_with_its_cause(config, tmp_path):
    config["study"] = {"seeds": 1, "variants": {"oversized": {"model.width": 2**50}}}
    result = run_command("stforecast", "study", write_config(config, tmp_path), "--json")
    base, oversized = json.loads(result.stdout)["runs"]
    assert result.returncode == 1 and base["error"] is None
    assert "allocate" in oversized["error"] and "Traceback" not in oversized["error"]


def test_lost_output_ends_study_with_one_error_message(config, tmp_path):
    config["training"] |= {"epochs": 500, "patience": 500}
    (tmp_path / "disk").mkdir()
    Path(config["output"]).symlink_to(tmp_path / "disk")
    command = ["stforecast", "study", write_config(config, tmp_path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        wait_until(Path(config["output"], "tables", "epochs").exists)
        (tmp_path / "broken").symlink_to(os.devnull)
        (tmp_path / "broken").replace(config["output"])  # atomically
        log = driver.communicate(timeout=120)[1]
    assert driver.returncode == 2 and "Traceback" not in log, log
    assert log.splitlines()[-1].startswith(f"Error: Cannot write to {config['output']}")


def test_private_ray_sets_its_own_loopback_environment(monkeypatch):
    """Ray is not started here: if the settings were missing, it would bind to other interfaces."""
    required_names = (
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
        "RAY_USAGE_STATS_ENABLED",
        "GLOO_SOCKET_IFNAME",
    )
    expected, actual = {name: os.environ[name] for name in required_names}, {}
    for name in required_names:
        monkeypatch.delenv(name)
    monkeypatch.setattr(ray, "init", lambda *_, **__: nullcontext(actual.update(os.environ)))
    with connect_to_ray() as is_private:
        assert is_private and expected.items() <= actual.items()
    assert not os.environ.keys() & required_names


@pytest.mark.parametrize(("driver_works", "expected_gpus"), [(True, 2), (False, 0)])
def test_private_ray_declares_only_usable_gpus(monkeypatch, driver_works, expected_gpus):
    options = {}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
    monkeypatch.setattr(ray, "init", lambda *_, **keywords: nullcontext(options.update(keywords)))
    with connect_to_ray():
        assert options["num_gpus"] == expected_gpus
