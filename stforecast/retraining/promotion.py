"""Manual promotion and rollback. The selected model stays current until there is new data."""

import logging
from typing import Any

from stforecast.config import Config
from stforecast.data.timeline import to_local_time
from stforecast.errors import OutputError, UserError
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.pointer import Pointer, VersionedPointer, read_last_trained
from stforecast.ingest import IngestedData, read_data
from stforecast.retraining.input_validation import count_previous_readings, read_validated_input
from stforecast.retraining.publish import publish_model, reconcile_tables
from stforecast.retraining.screening import detect_input_faults, validate_export
from stforecast.runs.run import PreparedData
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.tables import Row

logger = logging.getLogger(__name__)


def promote_run(config: Config, store: Store, run_id: str | None) -> Row:
    """Publish `run_id`, by default the last trained run, and return the decision."""
    current = VersionedPointer.read(store, config.name)
    run_id = run_id or read_last_trained(store, config.name, config.horizon)
    return _switch_model(config, store, current, run_id, "promote")


def roll_back(config: Config, store: Store) -> Row:
    """Publish the previous model, and return the decision."""
    current = VersionedPointer.read(store, config.name)
    remedy = "Use `stforecast promote --run ID`."
    if not (current.pointer and current.pointer.previous_run_id):
        raise UserError(f"{config.name!r} has no previous model. {remedy}")
    if current.pointer.decision["action"] == "rollback":  # a second one would undo the first
        raise UserError(f"{config.name!r} is rolled back already. {remedy}")
    return _switch_model(config, store, current, current.pointer.previous_run_id, "rollback")


def _switch_model(
    config: Config, store: Store, current: VersionedPointer, run_id: str, action: str
) -> Row:
    bundle, pointer = Bundle.read(store, run_id), current.pointer
    if bundle.task.horizon != config.horizon:
        raise UserError(
            f"Run {run_id} forecasts {bundle.task.horizon} steps, and `horizon` is "
            f"{config.horizon}."
        )
    if pointer:
        reconcile_tables(store, pointer)
    data, fields, notes = _read_latest_data(config, store, pointer, bundle)
    zone = config.data.timezone or fields.get("timezone") or (pointer.timezone if pointer else None)
    decision = {
        "decision": compute_hash(config.name, action, pointer and pointer.revision),
        "name": config.name,
        "action": action,
        "outcome": "published",
        "as_of": to_local_time(config.nightly.get_current_time(), zone).isoformat(),
        "reason": " ".join([f"Chosen by {action}.", *notes]),
    }
    return publish_model(
        store, current, bundle, data, config.faults, decision, held=True, **fields
    ).decision


def _read_latest_data(
    config: Config, store: Store, pointer: Pointer | None, bundle: Bundle
) -> tuple[IngestedData | None, dict[str, Any], list[str]]:
    """Return the input (or else the last snapshot), the pointer's changed fields, and notes."""
    try:
        now = config.nightly.get_current_time()
        validated = read_validated_input(
            config, store, now, allow_expired=True, model=bundle.settings
        )
        if not (pointer and pointer.ends_after(validated.end)):
            faults = detect_input_faults(config, validated.data.panel)
            validate_export(config, validated.data, faults, bundle)
            prepared = PreparedData(config, validated.data)
            prepared.write(store)
            fields = {
                "snapshot_id": prepared.snapshot_id,
                "data_end": validated.end.isoformat(),
                "timezone": validated.data.provenance.zone,
                "reading_count": count_previous_readings(config, store, pointer) if pointer else 0,
            }
            return validated.data, fields, validated.notes
    except OutputError:
        raise
    except UserError as error:  # a rollback must work while the export's source is unavailable
        logger.warning(str(error))
    if pointer and pointer.snapshot_id:
        settings = config.data.model_copy(update={"snapshot": pointer.snapshot_id})
        return read_data(settings, store), {}, []
    return None, {}, ["There is no recent data to forecast from."]
