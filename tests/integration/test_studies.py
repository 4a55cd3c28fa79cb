"""Planning and summarising studies. Other files run them on Ray."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import stforecast
from stforecast import UserError, backends
from stforecast.backends import open_in_process_executor
from stforecast.backends.in_process import InProcessExecutor
from stforecast.config import load_config
from stforecast.models.registry import BUILT_IN_MODELS
from stforecast.runs.run import PreparedData
from stforecast.settings import compute_hash
from stforecast.storage import open_store
from stforecast.storage.schemas import METRICS
from stforecast.storage.tables import read_table
from stforecast.studies import search as search_module
from stforecast.studies.search import Search
from stforecast.studies.summary import summarise_scores
from tests.support import REPOSITORY, run_command


@pytest.fixture(autouse=True)
def use_in_process_executor(monkeypatch):
    monkeypatch.setattr(backends, "select_executor", open_in_process_executor)


def get_planned_runs(job, *arguments):
    script = REPOSITORY / "jobs" / f"{job}.py"
    return json.loads(
        run_command(sys.executable, script, *arguments, "--dry-run", "--json").stdout
    )["runs"]


def test_jobs_plan_the_patent_studies():
    tuning, ablation = get_planned_runs("tune_dstgcn"), get_planned_runs("ablate_dstgcn")
    assert [row["variant"] for row in tuning[::3]] == [
        *("base", "width=16", "width=32", "width=128", "layers=2", "layers=3"),
        *("activation=gelu", "activation=tanh", "activation=sigmoid"),
        *("similarity=pearson", "similarity=euclidean"),
    ]
    assert [row["seed"] for row in tuning] == [0, 1, 2] * 11
    assert len({row["run"] for row in tuning}) == 33
    assert {row["variant"]: row["changes"] for row in ablation} == {
        "base": {},
        "DSTGCN-NS": {"model.spatial": False},
        "DSTGCN-NT": {"model.temporal": False},
        "DSTGCN-NDA": {"model.dynamic_graph": False},
        "DSTGCN-NG": {"model.gated_fusion": False},
    }
    assert [row["run"] for row in ablation[:3]] == [row["run"] for row in tuning[:3]]


def test_config_study_overrides_job_study():
    runs = get_planned_runs("tune_dstgcn", "study.sweep.training.clip=[1, 5]", "study.seeds=1")
    assert [row["variant"] for row in runs] == ["base", "clip=1"]


def test_invalid_variants_are_reported_before_training(config):
    config["study"] = {"sweep": {"model.width": [4, 5]}, "variants": {"x": {"model": {"deep": 1}}}}
    with pytest.raises(UserError, match=r"(?s)2 errors.*width=5: model.width.*x: model.deep"):
        stforecast.study(config)


def test_summaries_are_over_seeds_and_only_new_runs_are_trained(config, output):
    config |= {"output": output, "study": {"variants": {"naive": {"model.kind": "last_value"}}}}
    stforecast.study(config, "study.seeds=2")
    previous_runs = stforecast.results(output, "runs").to_pandas()
    plan = stforecast.study(config, dry_run=True)
    assert [row["finished"] for row in plan["runs"]] == [True, True, False, True, True, True]
    result = stforecast.study(config)
    runs, metrics, members, studies = (
        stforecast.results(output, name).to_pandas()
        for name in ("runs", "metrics", "study_runs", "studies")
    )
    assert len(runs) == 4 and set(previous_runs.updated) < set(runs.updated)
    assert studies.study.nunique() == 2
    assert members[members.variant == "naive"].run.nunique() == 1  # it is deterministic

    study_metrics = metrics.merge(runs[["run", "model"]]).merge(
        members[members.study == result["study"]]
    )
    expected = study_metrics.groupby(["variant", "split", "step"]).rmse.agg(
        ["count", "mean", "std"]
    )
    stored = studies[studies.study == result["study"]].set_index(["variant", "split", "step"])
    stored = stored.sort_index()
    assert stored[["runs", "rmse_mean", "rmse_std"]].values == pytest.approx(expected.values)
    assert stored.rmse_std["base"].min() > 0

    by_seed = study_metrics.pivot(index=["split", "step", "seed"], columns="variant", values="mae")
    differences = (
        (by_seed.naive - by_seed.base).groupby(["split", "step"]).agg(["count", "mean", "std"])
    )
    naive = stored.loc["naive"]
    assert naive[["pairs", "mae_diff", "mae_diff_std"]].values == pytest.approx(differences.values)
    assert {*naive.kind, *naive.changes} == {"variant", '{"model.kind": "last_value"}'}


def test_study_is_listed_once_its_resources_are_allocated(config, monkeypatch):
    def raise_user_error(*args):
        raise UserError("not available")

    store = open_store(config["output"])
    with monkeypatch.context() as patch, pytest.raises(UserError, match="not available"):
        patch.setattr(backends, "select_executor", raise_user_error)
        stforecast.study(config)
    assert not read_table(store, "study_runs")
    monkeypatch.setattr(InProcessExecutor, "execute_runs", raise_user_error)
    with pytest.raises(UserError, match="not available"):
        stforecast.study(config)
    assert read_table(store, "study_runs")["seed"].to_pylist() == [0, 1, 2]


def test_only_seeds_finished_by_both_variants_are_paired():
    def build_scores(by_seed):
        rows = {seed: dict.fromkeys(METRICS, score) for seed, score in by_seed.items()}
        return {("test", "flow", 0): rows}

    (row,) = summarise_scores(
        build_scores({0: 11, 1: 23, 2: 50}), {"test": build_scores({0: 10, 1: 20, 3: 0})}
    )
    assert (row["runs"], row["mae_mean"], row["pairs"], row["mae_diff"]) == (3, 28, 2, 2)
    assert row["mae_diff_std"] == pytest.approx(2**0.5)


def test_model_kinds_use_own_defaults_and_same_targets(config):
    kinds = ["dstgcn", "mixer", "stid", "var", "last_week"]
    config["training"] = {"epochs": 1, "max_steps": 2}
    config["study"] = {"seeds": 1, "sweep": {"model.kind": kinds}}
    assert len(stforecast.study(config)["variants"]) == 5
    for stored in stforecast.results(config["output"], "runs").to_pylist():
        run_config, model = json.loads(stored["config"]), BUILT_IN_MODELS[stored["model"]]
        assert (model.training_defaults | config["training"]).items() <= run_config[
            "training"
        ].items()
        assert stored["model"] == "dstgcn" or run_config["model"] == model().model_dump(mode="json")
    metrics = stforecast.results(config["output"]).to_pandas()
    assert set(metrics.model) >= set(kinds)
    assert set(metrics.groupby(["split", "step"])["count"].nunique()) == {1}


def test_best_variant_is_selected_on_validation_data(config):
    counts = np.load(config["data"]["readings"])["data"]
    counts[int(0.8 * len(counts)) :] = 1000  # in the test span the daily pattern is gone
    np.savez(config["data"]["readings"], data=counts)
    config["model"] = {"kind": "last_value"}
    config["study"] = {"seeds": 1, "variants": {"average": {"model.kind": "historical_average"}}}
    result = stforecast.study(config)
    base, average = (variant["test"]["mae"] for variant in result["variants"].values())
    assert result["best"] == "average" and base < average


@pytest.fixture
def outlier_config(config):
    """On validation data, last_value has the lower MAE and historical_average the lower RMSE."""
    counts = np.random.default_rng(0).normal(100, 1, (16 * 24, 5))
    counts[260:] += 80
    counts[288] += 1000
    np.savez(config["data"]["readings"], data=counts)
    return config | {"model": {"kind": "last_value"}, "faults": {"enabled": False}}


def create_search(config, *overrides):
    settings = load_config(config, overrides)
    dataset, store = PreparedData(settings), open_store(config["output"])
    dataset.write(store)
    return Search(settings, dataset, store, protected_ids=set())


def execute_trials(search):
    for request in search.iter_trial_requests():
        with open_in_process_executor([request.run]) as executor:
            executor.execute_runs([request.run], search.record_outcome)


def test_study_metric_selects_best_variant(outlier_config):
    variants = {"average": {"model.kind": "historical_average"}}
    config = outlier_config | {"study": {"seeds": 1, "variants": variants}}
    by_mae, by_rmse = stforecast.study(config), stforecast.study(config, "study.metric=rmse")
    assert (by_mae["best"], by_rmse["best"]) == ("base", "average")
    assert by_mae["study"] != by_rmse["study"]
    assert stforecast.study(config, "study.metric=mae") == by_mae
    assert stforecast.results(config["output"], "studies").to_pandas().study.nunique() == 2
    page = Path(stforecast.report(config["output"])["report"]).read_text()
    assert "Lowest validation MAE: base." in page and "Lowest validation RMSE: average." in page


@pytest.mark.parametrize(
    ("metric", "expected_kind"), [("mae", "last_value"), ("rmse", "historical_average")]
)
def test_study_metric_selects_best_trial(outlier_config, metric, expected_kind):
    space = {"model.kind": ["last_value", "historical_average"]}
    search = create_search(outlier_config | {"study": {"search": space, "metric": metric}})
    execute_trials(search)
    assert search.get_best_trial().run.config.model.kind == expected_kind


def test_study_metric_is_passed_to_sampler_and_scheduler(config, monkeypatch):
    histories = []

    def record_history(base, history):
        histories.append(history)
        return iter([{"training.clip": 1}])

    monkeypatch.setattr(search_module, "iter_samples", record_history)
    search = create_search(config | {"study": {"search": {"training.clip": [1]}, "metric": "rmse"}})
    execute_trials(search)
    curve = stforecast.results(config["output"], "epochs")["validation_rmse"].to_pylist()
    (observation,) = histories[-1]
    assert observation.curve == curve and observation.score in map(pytest.approx, curve)
    assert search.get_rung_errors() == {search.trials[0].run.id: {1: curve[0]}}


def test_stored_trial_outside_the_space_is_rejected(config):
    search = create_search(config | {"study": {"search": {"model.kind": ["last_value"]}}})
    next(search.iter_pending_trials())
    path = Path(config["output"], "searches", f"{search.key}.json")
    path.write_text(path.read_text().replace("last_value", "other_module:Model"))
    with pytest.raises(UserError, match=r"has a trial outside study\.search"):
        search.load_state()


def test_a_class_in_a_study_is_stored_as_its_kind(config):
    kind = BUILT_IN_MODELS["var"]
    config["study"] = {"variants": {"a": {"model.kind": kind}}, "sweep": {"model.kind": [kind]}}
    study, expected = load_config(config).study, "stforecast.models.linear:VARSettings"
    assert (study.variants["a"]["model.kind"], study.sweep["model.kind"]) == (expected, [expected])


def test_search_key_hashes_only_non_default_settings(config):
    space = {"training.clip": {"low": 1, "high": 2}}
    config["study"] = {"search": space}
    search = create_search(config)
    assert search.key == compute_hash(search.base_run.id, space, [], search.first_rung)
    defaults = "study.metric=mae", "study.search={training.clip: {low: 1, high: 2, log: false}}"
    assert create_search(config, *defaults).key == search.key
    assert create_search(config, "study.metric=rmse").key != search.key
