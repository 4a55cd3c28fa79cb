"""Searches, GPU sharing and worker errors, on one real Ray with a logical GPU."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch
import yaml

import stforecast
from stforecast import UserError, backends
from stforecast.backends.ray import executor, retries, trials
from stforecast.backends.ray.capacity import NodeGroup
from stforecast.backends.ray.connection import connect_to_ray
from stforecast.backends.ray.gpu_actors import execute_on_shared_gpu, start_gpu_registry
from stforecast.config import load_config
from stforecast.errors import DivergedError, OutputError, RunCrashedError
from stforecast.reports.terminal import print_blocks
from stforecast.reports.text import format_study, format_study_plan
from stforecast.runs.executor import RunOutcome, StopRun
from stforecast.runs.run import PreparedData
from stforecast.storage import open_store
from stforecast.studies.search import Search
from stforecast.studies.space import Observation, iter_samples
from tests.support import assert_identical, read_weights
from tests.support.nights import FIRST_DAY, City

GOOD, POOR, WORSE, DIVERGENT = 0.02, 1e-5, 1e-6, 1e30


@pytest.fixture(scope="module")
def private_ray():
    with ExitStack() as stack:
        with mock.patch.multiple(torch.cuda, device_count=lambda: 1, is_available=lambda: True):
            stack.enter_context(connect_to_ray())
        yield


@pytest.fixture
def single_slot_ray(private_ray, monkeypatch):
    """Jobs use the module's Ray as their private Ray, with capacity for one run at a time."""
    monkeypatch.setattr(executor, "connect_to_ray", lambda: nullcontext(True))
    monkeypatch.setattr(executor, "get_running_capacity", lambda: [NodeGroup(1, cpus=1, gpus=0)])


@pytest.fixture
def config(config):
    config["model"] = {"kind": "stid", "history": 4}
    config["training"] |= {"epochs": 4, "learning_rate": 1e-4}
    return config


def sample_in_order(monkeypatch, *rates):
    rates = [{"training.learning_rate": rate} for rate in rates]
    monkeypatch.setattr("stforecast.studies.search.iter_samples", lambda base, history: iter(rates))


def read_table(config, name):
    return stforecast.results(config["output"], name).to_pandas()


def test_samples_are_seeded_in_range_and_follow_scores(config):
    config["study"] = {
        "search": {
            "training": {"learning_rate": {"low": "1e-5", "high": 1, "log": True}},
            "training.weight_decay": {"low": 0, "high": 1},
            "training.batch_size": {"low": 8, "high": 24, "step": 8},
            "training.loss": ["mae", "mse"],
        }
    }
    base, history = load_config(config), []
    for _ in range(40):
        changes = next(iter_samples(base, history))
        history.append(Observation(changes, True, abs(changes["training.weight_decay"] - 0.8), []))
    rates, decays, sizes, losses = zip(*(o.changes.values() for o in history), strict=True)
    assert 1e-5 <= min(rates) < 1e-3 and max(rates) <= 1 and len(set(decays)) > 30
    assert set(sizes) == {8, 16, 24} and set(losses) == {"mae", "mse"}
    assert sum(0.6 < decay < 1 for decay in decays[20:]) >= 15  # 8 by chance
    assert next(iter_samples(base, history[:25])) == history[25].changes
    assert next(iter_samples(base.with_changes({"training.seed": 1}), [])) != history[0].changes


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"model.widht": [8]}, "did you mean model.width"),
        ({"training.loss": ["mae", "huber"]}, "not 'huber'"),
        ({"training.learning_rate": {"low": 0, "high": 1}}, "greater than 0"),
        ({"training.epochs": {"low": 1.5, "high": 3}}, "integer"),
        ({"training.epochs": {"low": 1, "high": 4, "step": 2}}, "step needs an integer low"),
        ({"model.dropout": {"low": 0, "high": 0.5, "step": 0.1}}, "dropout.step: .* integer"),
        ({"model.dropout": {"low": "none", "high": 0.5}}, "dropout.low: .* number"),
        ({"model.kind": ["stid", "dstgcn"]}, "needs a road graph"),
    ],
)
def test_invalid_space_is_rejected_before_ray_starts(config, monkeypatch, space, message):
    monkeypatch.delattr(executor, "connect_to_ray")
    del config["data"]["graph"]
    with pytest.raises(UserError, match=message):
        stforecast.study(config | {"study": {"search": space}})


def sample_model_sizes(config, space):
    settings = load_config(config | {"model": {"kind": "dstgcn"}, "study": {"search": space}})
    search = Search(settings, PreparedData(settings), open_store(config["output"]), set())
    return sorted(
        (t.run.config.model.width, t.run.config.model.heads) for t in search.iter_pending_trials()
    )


def test_trials_are_distinct_and_valid(config):
    small = {"model.width": [6, 8], "model.heads": [2, 4]}
    assert sample_model_sizes(config, small) == [(6, 2), (8, 2), (8, 4)]
    widths = {"model.width": {"low": 32, "high": 128}}
    assert sample_model_sizes(config, widths) == [(width, 8) for width in range(32, 129, 8)]


def test_sampled_values_have_the_setting_type(config):
    ranges = "{training.clip: {low: 1, high: 3}, training.max_steps: {low: 1, high: 3}}"
    rates = "study.sweep={training.learning_rate: [1e-4]}"
    base = load_config(config, ["training.clip=null", f"study.search={ranges}", rates])
    assert [type(value) for value in next(iter_samples(base, [])).values()] == [float, int]
    assert base.study.sweep == {"training.learning_rate": [0.0001]}


def test_best_config_omits_credentials_and_study(config):
    config["data"]["graph"] = "https://me:secret@localhost/roads.csv?key=secret"
    config["study"] = {"search": {"training.clip": [1, 2]}}
    tree = load_config(config).dump_for_training()
    assert "study" not in tree and tree["data"]["graph"] == "https://localhost/roads.csv"


@pytest.fixture(params=["ray", "in_process"])
def single_slot_backend(request, monkeypatch):
    """Both schedulers must decide alike. A machine with one GPU uses the second."""
    if request.param == "ray":
        request.getfixturevalue("single_slot_ray")
    else:
        monkeypatch.setattr(backends, "_can_share_local_gpu", lambda config: True)
        monkeypatch.setattr(executor, "connect_to_ray", None)


def test_search_stops_poor_trials_and_resumes(config, single_slot_backend, monkeypatch, capsys):
    rates = [GOOD, POOR, DIVERGENT, WORSE]
    sample_in_order(monkeypatch, *rates)
    # Equal thread counts give trials and other runs equal rounding.
    config["resources"] = {"cpus": 1, "runs_per_gpu": 1}
    config["study"] = {"seeds": 2, "trials": 3, "search": {"training.learning_rate": rates}}
    result = stforecast.study(config)
    good, poor, divergent = (f"trial {k + 1}: learning_rate={rates[k]}" for k in range(3))
    assert [(run["variant"], run["seed"], run["status"]) for run in result["runs"]] == [
        *((name, seed, "finished") for name in ("base", good) for seed in (0, 1)),
        (poor, 0, "stopped"),
        (divergent, 0, "failed"),
    ]
    rows = read_table(config, "studies").query("split == 'validation' and step == 0")
    assert rows[["kind", "runs", "pairs", "stopped", "failed"]].values.tolist() == [
        ["base", 2, 2, 0, 0],
        ["search", 2, 2, 0, 0],
        ["search", 0, 0, 1, 0],
        ["search", 0, 0, 0, 1],
    ]
    assert result["best"] == good and result["variants"][good]["validation"]["mae_diff"] < 0
    print_blocks(format_study(result))
    stdout = capsys.readouterr().out
    assert "stopped after epoch 1" in stdout and "learning_rate: 0.02\n" in stdout

    previous_runs, best_config_file = read_table(config, "runs"), result["best_config_file"]
    assert yaml.safe_load(Path(best_config_file).read_text()) == result["best_config"]
    assert stforecast.train(best_config_file)["run"] == result["runs"][2]["run"]
    with monkeypatch.context() as patch:
        patch.delattr(executor, "connect_to_ray")
        assert stforecast.study(config) == result
        print_blocks(format_study_plan(stforecast.study(config, "study.trials=4", dry_run=True)))
        assert "4 trials, of which 3 are done" in capsys.readouterr().out

    # The new trial is the first of its job, so only the earlier job's trials can stop it.
    assert stforecast.study(config, "study.trials=4")["runs"][-1]["status"] == "stopped"
    runs = read_table(config, "runs")
    assert len(runs) == 7 and set(previous_runs.updated) < set(runs.updated)
    assert runs.status.value_counts().to_dict() == {"finished": 4, "stopped": 2, "failed": 1}

    resumed = stforecast.train(config, f"training.learning_rate={POOR}")["run"]
    assert resumed == result["runs"][4]["run"]
    assert "resuming after epoch 1" in capsys.readouterr().err
    stforecast.train(config | {"output": f"{config['output']}2"}, f"training.learning_rate={POOR}")
    assert_identical(
        read_weights(config["output"], resumed), read_weights(f"{config['output']}2", resumed)
    )


def test_interrupted_trial_resumes_and_variant_has_no_rungs(config, monkeypatch):
    sample_in_order(monkeypatch, GOOD, POOR, WORSE)
    config["training"]["epochs"] = 20
    config["study"] = {"search": {"training.learning_rate": [GOOD, POOR, WORSE]}}
    settings, store = load_config(config), open_store(config["output"])
    interrupted = Search(settings, PreparedData(settings), store, set())
    first, second, third = (trial.run for trial in interrupted.iter_pending_trials())
    interrupted.record_outcome(RunOutcome(first, StopRun()))
    interrupted.record_outcome(RunOutcome(second, RunCrashedError("It crashed")))

    monkeypatch.setattr("stforecast.studies.search.iter_samples", lambda base, history: iter([]))
    search = Search(settings, PreparedData(settings), store, protected_ids={third.id})
    search.load_state()
    assert [trial.run.id for trial in search.iter_pending_trials()] == [second.id, third.id]
    assert search.get_rungs(second) == [4, 12] and search.get_rungs(third) == []


def test_trials_share_a_process_and_a_crashed_one_gets_its_own_gpu(
    config, single_slot_ray, monkeypatch, tmp_path
):
    def execute_trial(trial_config, resolve_run, allocation, is_private, gpu_registry):
        """Train on a shared GPU, which is simulated by the CPU, and report where."""
        (bundle,) = ray.util.get_current_placement_group().bundle_specs
        message = f"{bundle['GPU']} of GPU {ray.get_gpu_ids()[0]}"
        if gpu_registry:
            if error := execute_on_shared_gpu(resolve_run(trial_config), gpu_registry):
                return {"exception": error}
            node_id = ray.get_runtime_context().get_node_id()
            actor, _ = ray.get(gpu_registry.start_attempt.remote("", node_id, "0"))
            message += f" in process {ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))}"
        return {"exception": UserError(message)}

    monkeypatch.setattr(trials, "_execute_trial", execute_trial)
    monkeypatch.setattr(
        trials, "start_gpu_registry", lambda a: start_gpu_registry(replace(a, use_gpu=False))
    )
    monkeypatch.setattr(executor, "get_running_capacity", lambda: [NodeGroup(1, cpus=2, gpus=1)])
    base, outcomes = load_config(config, ["resources.cpus=1"]), {}
    dataset = PreparedData(base)
    dataset.write(open_store(base.output))
    changes = {"a": {}, "large": {"model.width": 2**50}, "b": {"training.seed": 1}}
    runs = [dataset.create_run(base.with_changes(c), label) for label, c in changes.items()]
    with executor.open_ray_executor(base, len(runs)) as ray_executor:
        ray_executor.execute_runs(runs, lambda o: outcomes.update({o.run.label: str(o.error)}))
    assert outcomes["a"] == outcomes["b"] and outcomes["a"].startswith("0.5 of GPU 0 in process")
    assert outcomes["large"] == "1.0 of GPU 0"
    run_id = stforecast.train(config, "resources.cpus=1", f"output={tmp_path / 'alone'}")["run"]
    assert_identical(read_weights(base.output, run_id), read_weights(tmp_path / "alone", run_id))


def test_trial_reports_study_metric_at_rung(config, monkeypatch):
    settings, results = load_config(config, ["study.metric=rmse"]), []
    stforecast.train(config)
    monkeypatch.setattr(trials.tune, "report", results.append)
    trials._report_rung(PreparedData(settings).create_run(settings, "trial"), 2)
    expected = read_table(config, "epochs").validation_rmse[:2].min()
    assert results == [{"epoch": 2, trials.RUNG_METRIC: expected}]


def test_two_worker_trial_continues_after_rung(config, single_slot_ray, monkeypatch):
    monkeypatch.setattr(executor, "get_running_capacity", lambda: [NodeGroup(1, cpus=2, gpus=0)])
    config["training"]["epochs"], config["resources"] = 2, {"workers": 2}
    config["study"] = {"seeds": 1, "trials": 1, "search": {"training.learning_rate": [GOOD]}}
    assert [run["status"] for run in stforecast.study(config)["runs"]] == ["finished"] * 2
    assert list(read_table(config, "runs").workers) == [2, 2]


@pytest.fixture
def single_run_on_ray(single_slot_ray, monkeypatch):
    """A single run is executed on Ray too, without retries."""
    monkeypatch.setattr(backends, "get_cluster_address", lambda: "private")
    monkeypatch.setattr(executor, "get_running_capacity", lambda: [NodeGroup(1, cpus=2, gpus=0)])
    monkeypatch.setattr(retries, "MAX_CRASH_RETRIES", 0)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_output_error_on_worker_keeps_its_type(config, single_run_on_ray, worker_count):
    Path(config["output"]).mkdir()
    Path(config["output"], "checkpoints").touch()  # only workers use this directory
    with pytest.raises(OutputError):
        stforecast.train(config, f"resources.workers={worker_count}", "resources.cpus=1")
    assert list(read_table(config, "runs").status) == ["failed"]


def test_crashed_night_raises_and_is_not_refused(tmp_path, single_run_on_ray):
    city = City(tmp_path, tmp_path / "out")
    with pytest.raises(RunCrashedError, match="allocate"):
        city.run_night(FIRST_DAY - 1, f"model.width={2**50}", "resources.cpus=1")
    assert open_store(city.output).list_names("tables/decisions") == []


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (None, "finished"),
        (StopRun(), "stopped"),
        (DivergedError(), "diverged"),
        (OutputError(), "failed"),
        (RunCrashedError(), "crashed"),
        (ValueError(), "crashed"),
    ],
)
def test_outcome_status_follows_error_type(error, expected_status):
    assert RunOutcome(mock.sentinel.run, error).status == expected_status
