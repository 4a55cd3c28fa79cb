"""Write result tables with known values, without training."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np

from stforecast.storage import open_store
from stforecast.storage.alerts import get_alerts_key
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import build_table, write_rows

START_TIME = datetime(2024, 5, 1, tzinfo=UTC)
# A user-supplied string with formula, mathtext, HTML, Markdown, LaTeX, path and control characters.
SPECIAL_NAMES = '=$x^$ <img src=x onerror="window.ran=1"> _a|b & 5% \\ ../路\x07'


def create_alert(location, kind="stuck", start=0, end=None, **columns):
    """Return a row of `alerts` without `name`. `start` and `end` are hours after START_TIME."""
    times = {
        column: None if hours is None else START_TIME + timedelta(hours=hours)
        for column, hours in {"start": start, "end": end}.items()
    }
    return {"location": location, "channel": "flow", "kind": kind} | times | columns


def build_detected_alerts(*rows):
    """Convert results of `create_alert` to the argument of `store_alerts`."""
    return build_table("alerts", rows).drop_columns("name")


class ResultFactory:
    def __init__(self, output, name="city", simulated=False):
        self.output, self.store = str(output), open_store(str(output))
        self.last_update_time = START_TIME
        self.defaults = {"name": name, "simulated": simulated, "snapshot": "s1", "channel": "flow"}

    def write_partition(self, table, key, rows):
        """Write `rows`, with those `defaults` that are columns of `table`."""
        columns = SCHEMAS[table].names
        defaults = {column: value for column, value in self.defaults.items() if column in columns}
        write_rows(self.store, table, key, [defaults | row for row in rows])

    def write_run(
        self, run_id, mae, seed=0, width=64, horizon=3, test_size=0.2, model="dstgcn", **columns
    ):
        """Write a run whose test MAE is `mae + step`, or a failed run if `mae` is None.

        Its `last_value` baseline has an MAE of `20 + step`. `columns` override those of `runs`.
        """
        config = {
            "split": {"validation": 0.1, "test": test_size},
            "horizon": horizon,
            "model": {"kind": model, "width": width},
            "training": {"seed": seed},
        }
        self.last_update_time += timedelta(minutes=1)
        record = {"run": run_id, "model": model, "seed": seed, "updated": self.last_update_time}
        record |= {"nightly": False, "contest": "c", "code": "v1", "best_epoch": 2}
        record |= {"status": "finished" if mae else "failed", "config": json.dumps(config)}
        self.write_partition("runs", run_id, [record | columns])
        if not mae:
            return
        metric_rows = [
            {"run": run_id, "snapshot": columns.get("snapshot", self.defaults["snapshot"])}
            | {"model": kind, "split": split, "step": step, "count": 100, "coverage": 90}
            | dict.fromkeys(["mae", "rmse", "mape"], error + step - (split == "validation"))
            for kind, error in ({model: mae} | {"last_value": 20}).items()
            for split in ("validation", "test")
            for step in range(horizon + 1)
        ]
        self.write_partition("metrics", run_id, metric_rows)
        epoch_rows = [
            {"run": run_id, "epoch": epoch, "train_loss": mae + 4 / epoch, "validation_mae": mae}
            for epoch in (1, 2)
        ]
        self.write_partition("epochs", run_id, epoch_rows)

    def write_study(self, key, variants):
        """Write a study and return its id.

        `variants` is `{name: (kind, changes, {run_id: test MAE})}`, with one run per seed.
        """
        study_id, study_run_rows, rows = f"{self.defaults['name']}-{key[:8]}", [], []
        base_maes = np.array(list(variants["base"][2].values()), float)
        for name, (kind, changes, maes) in variants.items():
            fields = {"study": study_id, "variant": name}
            study_run_rows += [
                fields | {"seed": seed, "run": run_id} for seed, run_id in enumerate(maes)
            ]
            seed_maes = zip(maes.values(), base_maes, strict=False)
            samples = np.array([(mae, mae - base_mae) for mae, base_mae in seed_maes if mae])
            differences = [difference for _, difference in samples if np.isfinite(difference)]
            fields |= {"kind": kind, "changes": json.dumps(changes), "pairs": len(differences)}
            fields |= {"runs": len(samples), "failed": len(maes) - len(samples)}
            fields |= {"stopped": 0, "diverged": 0, "reference": "base"}
            for split in ("validation", "test"):
                for step in range(4 if len(samples) else 1):
                    scores = {}
                    if len(samples):
                        scores["mae_mean"] = samples[:, 0].mean() + step
                        scores["mae_diff"] = np.mean(differences) if differences else None
                    if len(samples) > 1:
                        scores["mae_std"], scores["mae_diff_std"] = samples.std(0, ddof=1)
                    rows.append(fields | scores | {"split": split, "step": step})
        self.write_partition("study_runs", key, study_run_rows)
        self.write_partition("studies", key, rows)
        return study_id

    def write_origin_blocks(self, run_id, losses_by_model):
        """Write hourly blocks of 10 targets. `losses_by_model` has the MAE of each block."""
        rows = [
            {"run": run_id, "model": kind, "block": block, "mae": mae, "mse": mae**2, "count": 10}
            | {"start": START_TIME + timedelta(hours=block), "block_steps": 1, "step_seconds": 3600}
            for kind, losses in losses_by_model.items()
            for block, mae in enumerate(losses)
        ]
        self.write_partition("origin_blocks", run_id, rows)

    def write_locations(self, run_id, location_ids, layout):
        """Write `locations`, `quality` and `examples`. MAEs are 1, 2, ...; the first is dead."""
        rng, location_rows, quality_rows = np.random.default_rng(0), [], []
        for index, location_id in enumerate(location_ids):
            coordinates = {
                "map": {"latitude": rng.normal(34, 0.2), "longitude": rng.normal(-118, 0.3)},
                "grid": {"grid_row": index // 4, "grid_column": index % 4},
            }
            location_rows.append(
                {"run": run_id, "location": location_id, "mae": index + 1, "count": 9}
                | coordinates.get(layout, {})
            )
            is_dead = index == 0
            quality_rows.append(
                {"location": location_id, "readings": 80, "coverage": 0.2 if is_dead else 1}
                | {"gaps": int(is_dead), "longest_gap": 7 * is_dead, "dead": is_dead}
            )
        self.write_partition("locations", run_id, location_rows)
        self.write_partition("quality", "s1", quality_rows)
        example_rows = [
            {"run": run_id, "location": location_ids[0], "step": 3, "level": 90}
            | {"time": START_TIME + timedelta(hours=hour), "timezone": "Europe/Paris"}
            | {"truth": hour if hour != 9 else None, "value": hour + 1}
            | {"lower": hour - 2, "upper": hour + 4}
            for hour in range(24)
        ]
        self.write_partition("examples", run_id, example_rows)

    def write_alerts(self, *rows):
        self.write_partition("alerts", get_alerts_key(self.defaults["name"]), rows)

    def write_nightly_decisions(self, count, run_id):
        """Refuse every third night. The others promote `run_id`, with a realised MAE of 5."""
        for day in range(count):
            timestamp, is_refused = START_TIME + timedelta(days=day), day % 3 == 2
            row = {"action": "nightly", "as_of": timestamp, "decided": timestamp, "run": run_id}
            if is_refused:
                row |= {"outcome": "refused", "promoted": False, "reason": SPECIAL_NAMES}
            else:
                row |= {"outcome": "published", "promoted": True}
                row |= {"candidate_error": 4, "current_error": 4.5, "baseline_error": 9}
                scores = {"run": run_id, "origin": timestamp, "step": 0, "mae": 5, "count": 10}
                self.write_partition("realised", f"n{day}", [scores])
            self.write_partition("decisions", f"n{day}", [row])


def write_sample_results(output):
    """Write a simulated study with special characters and a failed run, and 4 nightly decisions."""
    factory = ResultFactory(output, SPECIAL_NAMES, simulated=True)
    variants = {
        "base": ("base", {}, {"a0": 10, "a1": 12}),
        SPECIAL_NAMES: ("variant", {"model.width": 8}, {"b0": 13, "b1": 17}),
        "width=32": ("sweep", {"model.width": 32}, {"c0": 9, "c1": None}),
        "width=99": ("search", {"model.width": 99}, {"d0": 30, "d1": 30}),
    }
    for _, changes, maes in variants.values():
        width = changes.get("model.width", 64)
        for seed, (run_id, mae) in enumerate(maes.items()):
            factory.write_run(run_id, mae, seed, width, error=None if mae else SPECIAL_NAMES)
    factory.write_study("0123456789abcdef", variants)
    factory.write_locations("c0", [SPECIAL_NAMES, "0042", "7"], "map")
    factory.write_nightly_decisions(4, "a0")
    return factory
