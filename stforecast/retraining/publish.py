"""Changing the current model. The pointer's compare-and-swap is the commit point.

Every file that a pointer names is stored before it. The tables are written after it, from the
pointer alone, so a job whose swap fails writes no row, and any later job writes the rows that a
killed job did not.
"""

from datetime import UTC, datetime
from typing import Any

import pandas as pd
import pyarrow as pa

from stforecast.errors import UserError
from stforecast.evaluation.levels import DEFAULT_LEVEL
from stforecast.faults.settings import FaultSettings
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.export import STORED_QUANTILES, build_forecast_partition
from stforecast.forecasting.pointer import Pointer, VersionedPointer
from stforecast.forecasting.predict import predict_horizon
from stforecast.forecasting.recalibration import apply_calibration, recalibrate_bundle
from stforecast.ingest import IngestedData
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import Row, encode_parquet, get_table_key, read_rows, write_rows

MAX_RESCORED_FORECASTS = 14  # the latest published ones are rescored as readings arrive


class SupersededError(UserError):
    """Another job changed the pointer after this job read it."""


def publish_model(
    store: Store,
    current: VersionedPointer,
    bundle: Bundle,
    data: IngestedData | None,
    faults: FaultSettings,
    decision: Row,
    **fields: Any,
) -> Pointer:
    """Make `bundle` the current model, and return the new pointer.

    Args:
        store: The output.
        current: The pointer as this job read it.
        bundle: The model.
        data: Recalibrates the model, and gives the forecast to publish. With None, there is none.
        faults: The settings of fault detection in `data`.
        decision: The row for the `decisions` table.
        **fields: Changes to the pointer.

    Raises:
        SupersededError: Another job changed the pointer since `current` was read.
    """
    name, previous = decision["name"], current.pointer
    promoted = not previous or previous.run_id != bundle.run_id
    decision |= {"run": bundle.run_id, "promoted": promoted, "decided": datetime.now(UTC)}
    fields |= {"name": name, "run_id": bundle.run_id, "decision": decision, "staged_id": None}
    if previous:
        fields |= {
            "revision": previous.revision + 1,
            "previous_run_id": previous.run_id if promoted else previous.previous_run_id,
        }
    if promoted:
        fields["calibration_id"] = None
    if data:
        fields["calibration_id"] = recalibrate_bundle(store, bundle, data, faults)
        bundle = apply_calibration(store, bundle, fields["calibration_id"])
        rows = predict_horizon(bundle, data, DEFAULT_LEVEL, faults, STORED_QUANTILES)
        key, forecast = build_forecast_partition(rows, bundle, name, DEFAULT_LEVEL, published=True)
        content = encode_parquet(_validate_finite(forecast, bundle))
        earlier = [other for other in previous.forecast_keys if other != key] if previous else []
        fields |= {
            "staged_id": compute_hash(content),
            "forecast_keys": (*earlier, key)[-MAX_RESCORED_FORECASTS:],
        }
        store.write(get_staged_key(fields["staged_id"]), content)
    pointer = Pointer(**dict(previous or ()) | fields)
    pointer = Pointer.model_validate_json(pointer.model_dump_json())  # as a later job will read it
    if current.compare_and_swap(store, pointer):
        reconcile_tables(store, pointer)
    elif not _is_recorded(store, decision):
        raise SupersededError(
            "A concurrent job changed the current model. This job published nothing."
        )
    if previous and previous.staged_id and previous.staged_id != pointer.staged_id:
        store.delete(get_staged_key(previous.staged_id))
    return pointer


def reconcile_tables(store: Store, pointer: Pointer) -> None:
    """Write the table rows that `pointer` implies, if they are missing."""
    content = store.read(get_staged_key(pointer.staged_id)) if pointer.staged_id else None
    if (
        content
        and store.read(key := get_table_key("forecasts", pointer.forecast_keys[-1])) != content
    ):
        store.write(key, content)
        latest, _ = VersionedPointer.read(store, pointer.name)
        if latest and latest.revision != pointer.revision:  # this job stalled; undo its write
            reconcile_tables(store, latest)
    record_decision(store, pointer.decision)


def record_decision(store: Store, decision: Row) -> None:
    """Write the decision's row, unless it exists."""
    if not store.exists(get_table_key("decisions", decision["decision"])):
        time_columns = [
            field.name for field in SCHEMAS["decisions"] if pa.types.is_timestamp(field.type)
        ]
        parsed = {key: pd.Timestamp(decision[key]) for key in time_columns if decision.get(key)}
        # A newer release's pointer may hold a column that this release lacks.
        row = {k: v for k, v in (decision | parsed).items() if k in SCHEMAS["decisions"].names}
        write_rows(store, "decisions", decision["decision"], [row])


def get_staged_key(staged_id: str) -> str:
    return f"staged/{staged_id}.parquet"


def _is_recorded(store: Store, decision: Row) -> bool:
    """Return whether a swap took effect although its response was lost and another followed it.

    A job records the decision of the pointer that it replaces.
    """
    rows = read_rows(store, "decisions", decision["decision"])
    return any(row["decided"] == decision["decided"] for row in rows)


def _validate_finite(forecast: pa.Table, bundle: Bundle) -> pa.Table:
    if not forecast["value"].to_pandas().abs().lt(float("inf")).all():
        raise UserError(
            f"The forecast of run {bundle.run_id} is not finite, so it is not published."
        )
    return forecast
