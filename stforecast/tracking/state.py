"""A run's state, read from the result tables."""

import json

from stforecast.settings import flatten_keys
from stforecast.storage import Store
from stforecast.storage.tables import SCORED_STATUSES, Row, read_rows, select_aggregate_rows
from stforecast.tracking.base import RunState

PARAMETER_SECTIONS = ("horizon", "split", "model", "training")
DATA_PARAMETERS = ("dataset", "target")  # others have keys that MLflow may reject
SCORES = ("mae", "rmse", "mape", "crps", "coverage")


def read_run_state(store: Store, record: Row, name: str, label: str) -> RunState:
    """Return the state of the run whose row of the `runs` table is `record`."""
    run_id, config = record["run"], json.loads(record["config"])
    parameters = flatten_keys({section: config[section] for section in PARAMETER_SECTIONS})
    parameters |= {f"data.{key}": config["data"].get(key) for key in DATA_PARAMETERS}
    parameters |= {key: record[key] for key in ("snapshot", "simulated")}
    epochs = {
        row["epoch"]: {
            "train/loss": row["train_loss"],
            "train/samples_per_second": row["samples"] / row["seconds"],
            "validation/mae": row["validation_mae"],
            "validation/rmse": row["validation_rmse"],
        }
        for row in read_rows(store, "epochs", run_id)
    }
    rows = read_rows(store, "metrics", run_id) if record["status"] in SCORED_STATUSES else []
    scores = {
        f"scores/{row['split']}_{metric}": row[metric]
        for row in select_aggregate_rows(rows)
        for metric in SCORES
        if row["model"] == record["model"] and row[metric] is not None
    }
    return RunState(run_id, name, label, record["status"], parameters, epochs, scores)
