"""Curves in TensorBoard and MLflow, read back with the real libraries."""

import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stforecast
from stforecast import backends
from stforecast.config import load_config
from stforecast.errors import ConfigError, UserError
from stforecast.tracking import mirror
from stforecast.tracking.base import RunState
from stforecast.tracking.mlflow import MlflowClient, MlflowTracker
from stforecast.tracking.tensorboard import TensorBoardTracker
from stforecast.training.trainer import Trainer
from tests.support import find_free_port, run_command, wait_until, write_config
from tests.support.nights import FIRST_DAY, City

SMALL_MODEL = {"kind": "stid", "width": 8, "layers": 1}
PASSWORD = "s3cr%40t-word"


@pytest.fixture
def config(config):
    return config | {"model": SMALL_MODEL, "training": config["training"] | {"refit": 0}}


@pytest.fixture(scope="module")
def database_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def tracked_config(config, database_uri, tmp_path, request, monkeypatch):
    monkeypatch.setattr(mirror, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(mirror, "MAX_POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(mirror, "FLUSH_TIMEOUT_SECONDS", 300)
    tracking = {"tensorboard": str(tmp_path / "runs"), "mlflow": database_uri}
    return config | {"name": request.node.name[:20].strip("_"), "tracking": tracking}


@pytest.fixture
def log_messages():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("stforecast").addHandler(handler)
    yield messages
    logging.getLogger("stforecast").removeHandler(handler)


def read_events(directory, tag):
    """Return the steps and values of `tag`, by the name of the run's directory."""
    curves = {}
    for path in Path(directory).rglob("*tfevents*"):
        events = EventAccumulator(str(path.parent), purge_orphaned_data=False).Reload()
        points = events.Scalars(tag) if tag in events.Tags()["scalars"] else []
        curves[path.parent.name] = [(point.step, point.value) for point in points]
    return curves


def read_mlflow_runs(uri, name, key="validation/mae"):
    """Return each run of the experiment `name`, with the steps and values of `key`."""
    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(name)
    return [
        (run, sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)))
        for run in (client.search_runs([experiment.experiment_id]) if experiment else [])
    ]


def read_stored_curve(output, run_id):
    rows = stforecast.results(output, "epochs", run=run_id).to_pylist()
    return [(row["epoch"], pytest.approx(row["validation_mae"], rel=1e-6)) for row in rows]


def test_curves_are_live_and_resume_adds_no_duplicates(tracked_config, database_uri, monkeypatch):
    name, directory = tracked_config["name"], tracked_config["tracking"]["tensorboard"]
    run_epoch = Trainer._run_epoch

    def is_first_epoch_visible():
        events = read_events(directory, "validation/mae").values()
        runs = read_mlflow_runs(database_uri, name) if any(events) else []
        return any(curve and run.info.status == "RUNNING" for run, curve in runs)

    def interrupt_second_epoch(trainer, epoch, runner):
        if epoch == 2:
            wait_until(is_first_epoch_visible, interval=0.1)
            raise KeyboardInterrupt
        return run_epoch(trainer, epoch, runner)

    MlflowClient(database_uri)  # creates the tables, which two threads must not do at once
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_run_epoch", interrupt_second_epoch)
        stforecast.train(tracked_config)
    result = stforecast.train(tracked_config)
    assert stforecast.train(tracked_config)["run"] == result["run"]

    expected = read_stored_curve(result["output"], result["run"])
    assert len(expected) == 2
    assert read_events(directory, "validation/mae") == {f"{name}-{result['run']}": expected}
    test_mae = [(2, pytest.approx(result["test"]["mae"], rel=1e-6))]
    assert [*read_events(directory, "scores/test_mae").values()] == [test_mae]
    ((run, curve),) = read_mlflow_runs(database_uri, name)
    assert curve == expected and run.info.status == "FINISHED"
    assert read_mlflow_runs(database_uri, name, "scores/test_mae")[0][1] == test_mae
    assert run.data.tags["stforecast.run"] == result["run"]
    assert (run.data.params["model.kind"], run.data.params["model.width"]) == ("stid", "8")
    assert run.data.params["data.dataset"] == "null"


def test_concurrent_trials_are_tracked_once_with_relative_paths(
    config, tmp_path, database_uri, monkeypatch
):
    monkeypatch.setattr(backends, "_can_share_local_gpu", lambda config: True)
    monkeypatch.setattr(mirror, "FLUSH_TIMEOUT_SECONDS", 300)
    config["tracking"] = {"tensorboard": "runs", "mlflow": "sqlite:///mlflow.db"}
    config["study"] = {"seeds": 1, "trials": 2, "search": {"model.width": [4, 12, 16]}}
    monkeypatch.chdir(Path(database_uri.removeprefix("sqlite:///")).parent)
    stforecast.study(write_config(config, tmp_path), "resources.runs_per_gpu=2")

    run_ids = stforecast.results(config["output"], "runs")["run"].to_pylist()
    expected = {id_: read_stored_curve(config["output"], id_) for id_ in run_ids}
    events = read_events(tmp_path / "runs", "validation/mae")
    runs = read_mlflow_runs(database_uri, "config")
    assert len(events) == len(runs) == len(expected) == 3
    assert {name.rpartition("-")[2]: curve for name, curve in events.items()} == expected
    assert {run.data.tags["stforecast.run"]: curve for run, curve in runs} == expected


def test_outage_fails_no_run_and_a_real_server_catches_up(
    config, tmp_path, database_uri, log_messages, monkeypatch
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")  # for a slow machine
    monkeypatch.setattr(mirror, "FLUSH_TIMEOUT_SECONDS", 300)
    port = find_free_port()
    config |= {"name": "outage", "tracking": {"mlflow": f"http://me:{PASSWORD}@127.0.0.1:{port}"}}
    result = stforecast.train(config)
    assert sum("tracking.mlflow failed" in message for message in log_messages) == 1
    assert any("tracking.mlflow is incomplete" in message for message in log_messages)

    def is_listening():
        assert server.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    # The application of `mlflow server`, in one process and without its job queue.
    command = [sys.executable, "-m", "flask", "--app", "mlflow.server", "run", "--port", str(port)]
    environment = os.environ | {
        "_MLFLOW_SERVER_FILE_STORE": database_uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": str(tmp_path / "artifacts"),
    }
    MlflowClient(database_uri)
    with subprocess.Popen(command, env=environment, cwd=tmp_path) as server:
        try:
            wait_until(is_listening)
            stforecast.train(config)
        finally:
            server.terminate()
    ((run, curve),) = read_mlflow_runs(database_uri, "outage")
    assert curve == read_stored_curve(result["output"], result["run"])

    settings = load_config(config)
    texts = [*log_messages, repr(settings), settings.model_dump_json(), str(run.to_dictionary())]
    texts += stforecast.results(result["output"], "runs")["config"].to_pylist()
    texts += [path.read_text() for path in Path(result["output"]).rglob("*.json")]
    assert not any("s3cr" in text for text in texts)
    assert stforecast.train(config, "tracking={}")["run"] == result["run"]


def test_night_is_tracked(tmp_path):
    city = City(tmp_path, tmp_path / "out")
    city.config |= {"model": SMALL_MODEL, "tracking": {"tensorboard": str(tmp_path / "runs")}}
    run_id = city.run_night(FIRST_DAY)["candidate"]
    expected = read_stored_curve(city.output, run_id)
    assert read_events(tmp_path / "runs", "validation/mae")[f"city-{run_id}"] == expected
    assert read_events(tmp_path / "runs", "scores/gate_mae")[f"city-{run_id}"]


def test_blocked_tracker_does_not_block_the_job(tracked_config, monkeypatch, log_messages):
    release = threading.Event()
    monkeypatch.setattr(MlflowTracker, "update_run", lambda *_: release.wait())
    monkeypatch.setattr(mirror, "FLUSH_TIMEOUT_SECONDS", 0.2)
    try:
        assert stforecast.train(tracked_config)["status"] == "finished"
    finally:
        release.set()
    assert any("tracking.mlflow is incomplete" in message for message in log_messages)


def test_event_file_survives_a_partial_record_and_unsafe_names(tmp_path):
    def build_state(label, epoch_count):
        epochs = {n: {"validation/mae": 1 / n} for n in range(1, epoch_count + 1)}
        return RunState("0123", "../..", label, "running", {}, epochs, {})

    TensorBoardTracker(str(tmp_path / "runs")).update_run(build_state("../a b", 2))
    (path,) = tmp_path.rglob("*tfevents*")
    assert path.parent == tmp_path / "runs" / "_" / "a_b-0123"
    path.write_bytes(path.read_bytes()[:-7])
    TensorBoardTracker(str(tmp_path / "runs")).update_run(build_state("renamed", 4))
    expected = [(n, pytest.approx(1 / n)) for n in (1, 2, 3, 4)]
    assert read_events(tmp_path, "validation/mae") == {"a_b-0123": expected}


def test_mlflow_receives_long_curves_and_each_status(database_uri):
    tracker, epochs = MlflowTracker(database_uri), {n: {"a": n, "b": n} for n in range(1, 402)}
    for status, expected in [("stopped", "KILLED"), ("running", "RUNNING"), ("diverged", "FAILED")]:
        tracker.update_run(RunState("0123", "it's long", "label", status, {"k": None}, epochs, {}))
        ((run, curve),) = read_mlflow_runs(database_uri, "it's long", "a")
        assert run.info.status == expected and curve == [(n, n) for n in epochs]


def test_error_descriptions_have_no_credentials():
    tracker = MlflowTracker(uri := f"postgresql://me:{PASSWORD}@localhost/db?token=abc")
    message = tracker.describe_error(ValueError(f"{uri} rejects s3cr@t-word"))
    assert message == "postgresql://***@localhost/db?*** rejects ***"


def test_mlflow_telemetry_is_disabled_before_its_import():
    code = (
        "import stforecast.tracking.mlflow, mlflow.telemetry.client as client\n"
        "from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY\n"
        "print(MLFLOW_DISABLE_TELEMETRY.get(), client.get_telemetry_client())"
    )
    # CI stays set, so that MLflow sends nothing even if this test fails.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW_")}
    process = run_command(sys.executable, "-c", code, env=environment | {"CI": "true"})
    assert process.stdout.split() == ["True", "None"], process.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("mlflow", f"ftp://me:{PASSWORD}@localhost"),
        ("mlflow", [f"http://me:{PASSWORD}@localhost"]),
        ("mlflow", "mlruns"),
        ("tensorboard", "s3://bucket/runs"),
        ("tensorboard", ["a", "b"]),
        ("tensorboard", True),
    ],
)
def test_invalid_setting_names_its_key_and_not_its_value(config, key, value):
    with pytest.raises(UserError, match=f"tracking.{key}: must be") as caught:
        load_config(config | {"tracking": {key: value}})
    assert isinstance(caught.value, ConfigError) and "s3cr" not in str(caught.value)


@pytest.mark.parametrize("prefix", ["tracking=", "tracking.mlflow:", "tracking.tensorboard="])
def test_mistyped_override_does_not_repeat_a_database_password(config, prefix):
    with pytest.raises(UserError, match="tracking") as caught:
        load_config(config, [f"{prefix}postgresql://me:{PASSWORD}@localhost/mlflow"])
    assert "s3cr" not in str(caught.value)


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_missing_extra_is_reported_before_training(tracked_config, extra, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == extra]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"stforecast.tracking.{extra}")
    with pytest.raises(UserError, match=rf'tracking.{extra} needs .* pip install "\.\[{extra}\]"'):
        stforecast.train(tracked_config)
    assert not Path(tracked_config["output"], "tables").exists()


def test_unwritable_directory_is_reported_before_training(config):
    with pytest.raises(UserError, match=r"tracking\.tensorboard: cannot write to"):
        stforecast.train(config, f"tracking.tensorboard={config['data']['readings']}/runs")
