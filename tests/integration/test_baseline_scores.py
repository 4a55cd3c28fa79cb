"""A run, `evaluate` and the nightly gate score the baselines identically."""

import pytest

import stforecast
from stforecast.evaluation.baselines import Baselines
from stforecast.retraining import job
from tests.support.nights import FIRST_DAY, City

BASELINE_KINDS = {"last_value", "last_week", "weekly_median", "historical_average"}


def compute_baseline_scores(directory, monkeypatch):
    """Return the baselines' MAE on one night's gate span: from the run, `evaluate` and the gate."""
    city, evaluate_gate, gate_scores = City(directory, directory / "out"), job.evaluate_gate, {}

    def record_gate_scores(*arguments):
        result = evaluate_gate(*arguments)
        gate_scores.update(result.scores)
        return result

    monkeypatch.setattr(job, "evaluate_gate", record_gate_scores)
    for day in (
        FIRST_DAY - 7,
        FIRST_DAY,
    ):  # missing readings, which last_week and last_value must fill
        city.write_export(day, city.generate_rows(day).sample(frac=0.9, random_state=day))
    decision = city.run_night(FIRST_DAY)
    metrics = city.read_table("metrics").query("split == 'gate' and step == 0 and model != 'mixer'")
    run_scores = metrics[metrics.run == decision["candidate"]].set_index("model").mae.to_dict()
    baselines = stforecast.evaluate(city.config, run=decision["candidate"])["baselines"]
    evaluation_scores = {kind: scores["evaluation"]["mae"] for kind, scores in baselines.items()}
    del gate_scores["candidate"]
    assert decision["baseline_error"] == min(gate_scores.values())
    return run_scores, evaluation_scores, gate_scores


def test_run_evaluation_and_gate_give_equal_baseline_scores(tmp_path, monkeypatch):
    run_scores, evaluation_scores, gate_scores = compute_baseline_scores(tmp_path, monkeypatch)
    # With two earlier weeks, weekly_median equals historical_average.
    assert run_scores.keys() == BASELINE_KINDS and len(set(run_scores.values())) == 3
    assert evaluation_scores == pytest.approx(run_scores, rel=1e-12)
    assert gate_scores == pytest.approx(run_scores, rel=1e-12)


def test_run_evaluation_and_gate_share_one_implementation(tmp_path, monkeypatch):
    compute_errors = Baselines.compute_errors

    def omit_last_week(*arguments, **options):
        errors = compute_errors(*arguments, **options)
        return {kind: sums for kind, sums in errors.items() if kind != "last_week"}

    monkeypatch.setattr(Baselines, "compute_errors", omit_last_week)
    for scores in compute_baseline_scores(tmp_path, monkeypatch):
        assert scores.keys() == BASELINE_KINDS - {"last_week"}
