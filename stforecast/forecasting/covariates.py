"""New covariates, matched to those of a stored model and checked for its forecast."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from stforecast.data.covariates import ANY_CATEGORY, Covariate, CovariateSpec
from stforecast.data.panel import Panel
from stforecast.errors import UserError
from stforecast.forecasting.bundle import Bundle
from stforecast.ingest import IngestedData
from stforecast.ingest.names import format_names, match_each_id

logger = logging.getLogger(__name__)


def align_covariates(panel: Panel, bundle: Bundle) -> tuple[Covariate, ...]:
    """Return the covariates of `panel` in the model's order, with its specs and location ids.

    One that `panel` lacks is unknown at all times, even if it is a list of events.
    """
    available, aligned = _index_covariates(panel, bundle), []
    for spec in bundle.panel.covariates:
        covariate = available.get((spec.name, spec.category))
        column = available.get((spec.name, ANY_CATEGORY))
        if not covariate and column and (spec.category or spec.is_event):
            covariate = replace(column, table=0 * column.table)  # no row has this category
        if not covariate:
            table, spec = np.full((1, 1), np.nan, np.float32), spec._replace(is_event=False)
            covariate = Covariate(spec, np.zeros(0, np.int64), (), table)
        indices = match_each_id(covariate.locations, bundle.panel.locations)
        ids = tuple(
            bundle.panel.locations[index] if index >= 0 else id_
            for id_, index in zip(covariate.locations, indices, strict=True)
        )
        aligned.append(replace(covariate, spec=spec, locations=ids))
    return tuple(aligned)


def validate_covariates(data: IngestedData, bundle: Bundle) -> None:
    """Raise UserError if the forecast after the last step of `data` lacks a covariate."""
    covariates, ids = align_covariates(data.panel, bundle), bundle.panel.locations
    if not covariates:
        return
    panel = replace(data.panel, covariates=covariates, locations=ids)
    is_present = match_each_id(ids, data.panel.locations) >= 0  # a retired one is not forecast
    is_needed = (locations & is_present for locations in _get_needed(panel, bundle))
    if not (description := describe_unknown(panel, _get_target_steps(panel, bundle), is_needed)):
        return
    names = sorted({name for name, _ in _index_covariates(data.panel, bundle)})
    remedy = "Add rows for those times to data.covariates."
    if not names:
        remedy = "Set data.covariates. A list of events may have only its header."
    elif any(spec.name not in names for spec in bundle.panel.covariates):
        remedy = f"Add it to data.covariates, which has {format_names(names)}."
    raise UserError(f"The forecast of run {bundle.run_id} lacks {description}. {remedy}")


def find_unknown_covariates(panel: Panel, bundle: Bundle) -> np.ndarray:
    """Return [Q, N], true where the forecast after the aligned `panel` lacks a covariate."""
    steps = _get_target_steps(panel, bundle)
    is_unknown = np.zeros((len(steps), len(panel.locations)), bool)
    for _, mask in _iter_unknown(panel, steps, _get_needed(panel, bundle)):
        is_unknown |= mask
    return is_unknown


def describe_unknown(panel: Panel, steps: np.ndarray, is_needed: Iterable[np.ndarray]) -> str:
    """Name the covariates that are unknown at `steps`, where `is_needed` [F, N]; or return ""."""
    descriptions = {}
    for spec, mask in _iter_unknown(panel, steps, is_needed):
        first, last = panel.timeline.get_timestamps(steps[mask.any(1)][[0, -1]])
        times = f"at {first}" if first == last else f"from {first} to {last}"
        ids = list(compress(panel.locations, mask.any(0)))
        scope = "" if mask.any(0).all() else f" for {format_names(ids, 5)}"
        descriptions[spec.name] = f"the covariate {spec.name!r}{scope} {times}"
    return ", and ".join(descriptions.values())


def log_covariate_problems(data: Panel, aligned: Panel, bundle: Bundle) -> None:
    """Warn of unknown values and of unseen events, for the forecast after the last step."""
    model, steps = bundle.get_served_model(aligned).model, _get_target_steps(aligned, bundle)
    if not model.uses_covariates:
        if data.find_announced(steps).any():
            logger.warning(
                f"Run {bundle.run_id} is the naive baseline {bundle.metadata.kind}, which ignores "
                "the events in data.covariates"
            )
        return
    if description := describe_unknown(aligned, steps, _get_needed(aligned, bundle)):
        logger.warning(f"The forecast lacks {description}, and assumes the usual value")
    elif description := describe_unknown(aligned, steps[:1] - 1, _get_needed(aligned, bundle)):
        logger.warning(
            f"The latest readings lack {description}, so its effect on them is not removed. "
            "Keep past rows in data.covariates"
        )
    flags = [] if model.effects is None else model.effects.has_occurred.tolist()
    seen = {(spec.name, spec.category) for spec in compress(bundle.panel.covariates, flags)}
    labels = [
        covariate.spec.label
        for key, covariate in _index_covariates(data, bundle).items()
        if key not in seen
        and covariate.spec.category != ANY_CATEGORY
        and (np.abs(covariate.get_values(data.timeline, steps, data.locations)) > 0).any()
    ]
    if labels:
        logger.warning(
            f"data.covariates: {format_names(labels)} never occurred in the training data of run "
            f"{bundle.run_id}, so the forecast has no specific effect for that"
        )


def _get_needed(panel: Panel, bundle: Bundle) -> np.ndarray:
    """Return [F, N]. A location needs the covariates that it had in training."""
    effects = bundle.get_served_model(panel).model.effects
    return np.zeros((0, 0), bool) if effects is None else effects.is_known.cpu().numpy()


def _get_target_steps(panel: Panel, bundle: Bundle) -> np.ndarray:
    return len(panel) + np.arange(bundle.task.horizon)


def _index_covariates(panel: Panel, bundle: Bundle) -> dict[tuple[str, str | None], Covariate]:
    """Key by name and category. A sole list without value columns matches under any file name."""
    actual, expected = (
        {spec.name for spec in specs if not spec.has_column}
        for specs in ([covariate.spec for covariate in panel.covariates], bundle.panel.covariates)
    )
    actual, expected = actual - expected, expected - actual
    names = {actual.pop(): expected.pop()} if len(actual) == len(expected) == 1 else {}
    return {(names.get(c.spec.name, c.spec.name), c.spec.category): c for c in panel.covariates}


def _iter_unknown(
    panel: Panel, steps: np.ndarray, is_needed: Iterable[np.ndarray]
) -> Iterator[tuple[CovariateSpec, np.ndarray]]:
    """Yield each covariate that has unknown values, with their mask [steps, N]."""
    for covariate, locations in zip(panel.covariates, is_needed, strict=True):
        values = covariate.get_values(panel.timeline, steps, panel.locations)
        if (mask := np.isnan(values) & locations).any():
            yield covariate.spec, mask
