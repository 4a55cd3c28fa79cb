"""Select the rule of `unusual_traffic` on validation data, and measure it on test data.

    python -m benchmarks.unusual_traffic DATA_DIRECTORY [--output DIRECTORY]

Neither data set has incident labels, so every alert on unchanged readings counts as false. That is
an upper bound: some are real incidents. Detection is measured on simulated incidents, which halve
one sensor's readings for an hour in the daytime.
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd

import stforecast
from stforecast.config import load_config
from stforecast.data.panel import Panel
from stforecast.faults.detection import detect_faults
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.history import get_profile
from stforecast.ingest import read_data
from stforecast.serving.unusual_traffic import AlertRule, Episodes, iter_evidence

MINUTES, MARGINS = (5, 10, 15, 30), (1, 1.25, 1.5, 2, 3)
MAX_FALSE_RATE = 0.1  # alerts for each sensor and day, on the validation span of each data set
MAX_DAYS = 4  # of the validation span
INCIDENT_STEPS, INCIDENT_FACTOR = 12, 0.5
SMALL_MODEL = ["model.width=32", "model.layers=2", "training.epochs=2", "training.refit=0"]
READINGS = {"los_loop": "los-loop/los_speed.csv", "pems08": "pems08/PEMS08_flow.npz"}


def find_openings(
    bundle: Bundle, panel: Panel, steps: np.ndarray, rules: list[AlertRule]
) -> dict[AlertRule, np.ndarray]:
    """Return [steps, N] for each rule: the side of an alert that opens, and otherwise 0."""
    faults = detect_faults(panel, get_profile(bundle, panel), bundle.fault_settings)
    openings = {rule: np.zeros((len(steps), len(panel.locations)), np.int8) for rule in rules}
    episodes = dict.fromkeys(rules, Episodes.create_empty(bundle))
    max_window = max(rule.count_steps(bundle) for rule in rules)
    # One forecast serves all rules. A shorter window's alert opens `lead` steps earlier.
    for index, evidence in enumerate(
        iter_evidence(bundle, faults.withhold(), faults.flags, steps, max_window, {})
    ):
        for rule, before in episodes.items():
            window = rule.count_steps(bundle)
            shortened = evidence._replace(
                readings=evidence.readings[:window], is_excluded=evidence.is_excluded[:window]
            )
            episodes[rule] = after = before.advance(shortened, rule.margin)
            if index >= (lead := max_window - window):
                openings[rule][index - lead] = (after.sides * (after.sides != before.sides))[:, 0]
    return openings


def measure_rules(
    bundle: Bundle, panel: Panel, steps: np.ndarray, rules: list[AlertRule]
) -> Iterator[dict]:
    _, slots = panel.timeline.get_calendar(steps)
    hours = 24 * slots[:-INCIDENT_STEPS] / panel.timeline.slots_per_day
    locations = np.arange(len(panel.locations))
    starts = np.random.default_rng(0).choice(
        np.flatnonzero((hours >= 7) & (hours < 19)), len(locations)
    )
    indices, values = starts + np.arange(INCIDENT_STEPS)[:, None], panel.values.copy()
    values[steps[indices], locations] *= INCIDENT_FACTOR
    unchanged = find_openings(bundle, panel, steps, rules)
    changed = find_openings(bundle, replace(panel, values=values), steps, rules)
    sensor_days = panel.observed[steps].sum() / panel.timeline.slots_per_day
    for rule in rules:
        alert_count = np.count_nonzero(unchanged[rule])
        yield {
            "rule": rule,
            "alerts": alert_count,
            "sensor-days": round(sensor_days),
            "false rate": alert_count / sensor_days,
            "detected": (changed[rule][indices, locations] < 0).any(0).mean(),
        }


def load_spans(name: str, data_directory: Path, output: str) -> tuple[Bundle, Panel, dict]:
    config = Path(__file__).with_name(f"{name}.yaml")
    overrides = [f"data.readings={data_directory / READINGS[name]}", "data.graph=null"]
    overrides += [f"output={output}", "training.precision=float32", *SMALL_MODEL]
    bundle = stforecast.load(output, stforecast.train(config, *overrides)["run"]).bundle
    panel, metadata = read_data(load_config(config, overrides).data).panel, bundle.metadata
    spans = {
        "validation": np.arange(metadata.trained_steps, metadata.fitted_steps),
        "test": np.arange(metadata.fitted_steps, len(panel)),
    }
    return bundle, panel, spans


def print_rows(title: str, rows: pd.DataFrame) -> None:
    labels = [f"{rule.duration.seconds // 60} min, x{rule.margin}" for rule in rows.rule]
    print(f"\n{title}\n{rows.assign(rule=labels).round(3).to_string(index=False)}", flush=True)


def run_benchmark(data_directory: Path, output: str) -> None:
    rules = [AlertRule(timedelta(minutes=x), margin) for x in MINUTES for margin in MARGINS]
    datasets = {name: load_spans(name, data_directory, output) for name in READINGS}

    def measure_span(span: str, rules: list[AlertRule], max_steps: int | None) -> pd.DataFrame:
        return pd.DataFrame(
            {"data": name} | row
            for name, (bundle, panel, spans) in datasets.items()
            for row in measure_rules(bundle, panel, spans[span][:max_steps], rules)
        )

    print_rows("Validation", validation := measure_span("validation", rules, MAX_DAYS * 288))
    scores = validation.groupby("rule").agg({"false rate": "max", "detected": "mean"})
    selected = AlertRule(*scores[scores["false rate"] <= MAX_FALSE_RATE].detected.idxmax())
    print_rows("Test, with the selected rule", measure_span("test", [selected], None))
    print(f"The server's rule is {'the same' if selected == AlertRule() else AlertRule()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="has pems08/ and los-loop/")
    parser.add_argument("--output", help="keeps the trained models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(arguments.data_directory.absolute(), arguments.output or directory)
