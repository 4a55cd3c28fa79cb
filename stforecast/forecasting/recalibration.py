"""A stored model's calibration, updated with its errors on newer data."""

import copy
import logging
from dataclasses import replace

import torch

from stforecast.errors import CorruptFileError, IncompatibleVersionError
from stforecast.evaluation.calibrated_model import recalibrate_model
from stforecast.evaluation.evaluator import Evaluator
from stforecast.faults.detection import detect_faults
from stforecast.faults.settings import FaultSettings
from stforecast.forecasting.alignment import align_to_bundle
from stforecast.forecasting.bundle import Bundle, Revision, read_bundle_metadata
from stforecast.forecasting.calibration_files import read_calibration, write_calibration
from stforecast.forecasting.history import find_untrained, get_profile
from stforecast.forecasting.pointer import VersionedPointer, read_last_trained
from stforecast.ingest import IngestedData
from stforecast.runtime.process import Runtime
from stforecast.storage import Store

logger = logging.getLogger(__name__)


def recalibrate_bundle(
    store: Store, bundle: Bundle, data: IngestedData, settings: FaultSettings
) -> str | None:
    """Store a calibration on the held-out weights' errors in `data`, for the groups of `data`.

    Returns:
        Its id, or None if the bundle's own calibration is as recent or there are no such errors.
    """
    raw, _ = align_to_bundle(data, bundle)
    offset, groups = bundle.get_step_offset(raw.timeline), data.panel.groups
    stop_step, latest = int(data.panel.find_observed_steps()[-1]) + 1 + offset, bundle.latest
    has_fixed_offsets = isinstance(bundle.primary.calibration, torch.Tensor)
    is_current = has_fixed_offsets or stop_step == latest.stop_step
    if stop_step < latest.stop_step or (is_current and groups == latest.model.get_groups()):
        return None
    panel = replace(
        detect_faults(raw, get_profile(bundle, raw), settings).withhold(), groups=groups
    )
    model = copy.deepcopy(bundle.primary.model)
    model.effects = latest.model.model.effects  # the errors of outdated ones would be too large
    evaluator = Evaluator(model, panel, Runtime(torch.device("cpu")))
    trained_steps = bundle.metadata.trained_steps or bundle.metadata.fitted_steps
    held_out = range(trained_steps - offset, stop_step - offset)
    calibrated = recalibrate_model(
        bundle.primary, evaluator, panel, held_out, ~find_untrained(bundle)
    )
    return calibrated and write_calibration(store, calibrated, stop_step)


def apply_calibration(store: Store, bundle: Bundle, calibration_id: str | None) -> Bundle:
    """Return `bundle` with a result of `recalibrate_bundle`, which serves the origins after it."""
    if not calibration_id:
        return bundle
    revision = Revision(*read_calibration(store, calibration_id, bundle.latest.model))
    return replace(bundle, revisions=(*bundle.revisions, revision))


def read_served_bundle(
    store: Store,
    name: str | None,
    run_id: str | None,
    horizon: int | None = None,
    prefer_longer: bool = False,
) -> Bundle:
    """Load a model, with its nightly calibration if it is the published model of `name`.

    Args:
        store: The output.
        name: By default, the name that `run_id` was trained under.
        run_id: By default, the published run or, before there is one, the last trained run.
        horizon: As for `read_last_trained`.
        prefer_longer: As for `read_last_trained`.
    """
    if name is None:
        name = str(read_bundle_metadata(store, run_id or "").config.get("name"))
    try:
        pointer, _ = VersionedPointer.read(store, name)
    except (CorruptFileError, IncompatibleVersionError) as error:
        if not run_id:
            raise
        logger.warning(f"Run {run_id} is loaded without a nightly calibration. {error}")
        pointer = None
    run_id = run_id or (
        pointer.run_id if pointer else read_last_trained(store, name, horizon, prefer_longer)
    )
    calibration_id = pointer.calibration_id if pointer and pointer.run_id == run_id else None
    return apply_calibration(store, Bundle.read(store, run_id), calibration_id)
