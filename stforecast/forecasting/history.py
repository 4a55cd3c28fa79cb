"""A stored model's training statistics, applied to new readings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices
from stforecast.data.statistics import find_first_steps
from stforecast.data.timeline import DAY
from stforecast.faults.detection import FaultDetector, Faults, create_export_error, detect_faults
from stforecast.faults.network import EXPORT_ERROR_FACTOR, MIN_EXPORT_LOCATIONS, is_uniform
from stforecast.faults.profile import SensorProfile, compute_quantiles, find_observed_times
from stforecast.faults.rules import DROP_FACTOR, MIN_COUNT, RISE_FACTOR
from stforecast.faults.settings import ALL_LOCATIONS, FaultSettings
from stforecast.forecasting.alignment import DAYS_PER_WEEK, get_input_span
from stforecast.forecasting.bundle import Bundle
from stforecast.ingest.names import build_index, lookup_ids

NO_STEP = np.iinfo(np.int32).min


def get_profile(bundle: Bundle, panel: Panel) -> SensorProfile:
    """Return the bundle's profile, completed from `panel`, which is aligned to the bundle."""
    if bundle.profile:
        is_unknown = np.isnan(bundle.profile.peak)  # which matters only if it now has readings
        if not is_unknown.any() or not panel.observed.any(0)[is_unknown].any():
            return bundle.profile
    profile = SensorProfile.from_panel(panel)
    return bundle.profile.fill_unknown(profile) if bundle.profile else profile


def validate_scale(bundle: Bundle, panel: Panel, settings: FaultSettings) -> None:
    """Raise UserError if a week of readings is at another scale than the model's training data.

    Fault detection compares readings with earlier ones in the same input, so it misses an error
    that covers all of them. In a tiny network a week may be a closure, so all readings count.
    """
    timeline, targets = panel.timeline, bundle.task.targets
    week_steps = DAYS_PER_WEEK * timeline.slots_per_day
    # An accepted level is mixed into the averages for as long as the training data spans its date.
    accepted_ids = [
        id_ for id_, day in settings.accept.items() if day >= bundle.panel.start.date() - DAY
    ]
    if len(panel) < week_steps or not settings.enabled or ALL_LOCATIONS in accepted_ids:
        return
    is_tiny = len(panel.locations) < MIN_EXPORT_LOCATIONS
    steps = np.arange(0 if is_tiny else len(panel) - week_steps, len(panel))
    is_checked = np.array([id_ not in accepted_ids for id_ in panel.locations])[:, None]

    def iter_ratios(start: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the ratios to the averages, where they are usable, and where those are not 0."""
        for values, observed, averages in _iter_ordinary_readings(bundle, panel, start):
            is_usable = observed & (averages > 0) & is_checked
            ratios = values / np.where(is_usable & (values > 0), averages, np.nan)
            yield ratios, is_usable, is_usable & (values != 0)

    last_day = iter_ratios(len(panel) - timeline.slots_per_day)
    if _has_normal_majority(ratios for ratios, _, _ in last_day):
        return
    ratios, is_usable, is_nonzero = map(np.concatenate, zip(*iter_ratios(steps[0]), strict=True))
    (median, is_wrong), (_, is_still_wrong) = (
        _compare_scale(ratios[rows]) for rows in (slice(None), slice(-timeline.slots_per_day, None))
    )
    is_zero = is_usable.any((0, 1)) & ~is_nonzero.any((0, 1)) & (not is_tiny)
    for index in np.flatnonzero(is_zero | (is_wrong & is_still_wrong)):
        (start,) = timeline.get_timestamps(steps[:1])
        factor = float(np.nan_to_num(median[index]))
        raise create_export_error(panel.channels[targets[index]], factor, start)


def _has_normal_majority(chunks: Iterable[np.ndarray]) -> bool:
    """Return whether counts suffice to show that `_compare_scale` accepts every channel.

    If most of the ratios [T, N, K] at most locations are within a range, so is their median.
    """
    counts = [[(x == x).sum(0, np.int32), _is_normal_scale(x).sum(0, np.int32)] for x in chunks]
    known_counts, normal_counts = np.sum(counts, 0)
    return (2 * (2 * normal_counts > known_counts).sum(0) > (known_counts > 0).sum(0)).all()


def _is_normal_scale(ratios: np.ndarray) -> np.ndarray:
    return (ratios >= 1 / EXPORT_ERROR_FACTOR) & (ratios <= EXPORT_ERROR_FACTOR)


def _compare_scale(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median [K] of `ratios` [T, N, K], and whether it is one wrong factor for all."""
    (by_location,) = compute_quantiles(ratios, (0.5,))
    q25, median, q75 = compute_quantiles(by_location, (0.25, 0.5, 0.75))
    return median, ~_is_normal_scale(median) & is_uniform(q25, q75)


def find_changed_levels(bundle: Bundle, panel: Panel, profile: SensorProfile) -> np.ndarray:
    """Return [N, K], true where the last week is far from the level that the model was trained on.

    That is a lasting level shift, after fault detection has adopted it as the reference.
    """
    targets, week_steps = bundle.task.targets, DAYS_PER_WEEK * panel.timeline.slots_per_day
    total, expected, count = np.zeros((3, len(panel.locations), len(targets)))
    start = max(0, len(panel) - week_steps)
    for values, observed, averages in _iter_ordinary_readings(bundle, panel, start):
        # Unlike a product of floats, one of bits removes NaN. It is faster than a masked sum.
        total += (values.view(np.int32) * observed).view(np.float32).sum(0)
        expected += (averages.view(np.int32) * observed).view(np.float32).sum(0)
        count += observed.sum(0, np.int32)
    is_informative = (
        expected >= 10 * MIN_COUNT * profile.resolution[:, targets]
    ) & ~profile.is_signed[:, targets]
    ratios = total / np.where(is_informative & (count > week_steps / 2), expected, np.nan)
    return (ratios > RISE_FACTOR) | (ratios < 1 / DROP_FACTOR)


def find_first_recent_steps(panel: Panel, targets: tuple[int, ...]) -> np.ndarray:
    """Return [N, K]: the first reading's step, if there are hardly any before the last week.

    The others get NO_STEP.
    """
    observed, day_steps = panel.observed, panel.timeline.slots_per_day
    week_start = max(0, len(panel) - DAYS_PER_WEEK * day_steps)
    first_steps = week_start + find_first_steps(observed[week_start:])
    is_short = first_steps < len(panel)
    for stop in (min(day_steps, week_start), week_start):  # the first day excludes most series
        is_short[is_short] = observed[:stop, is_short].sum(0, np.int32) < day_steps / 2
    return np.where(is_short, first_steps, NO_STEP)[:, targets]


def insert_averages(
    bundle: Bundle, panel: Panel, profile: SensorProfile, stops: np.ndarray, settings: FaultSettings
) -> tuple[Panel, np.ndarray]:
    """Fill missing readings with training averages, as far back as a forecast reads.

    Args:
        bundle: Has the averages. No step before its training data is filled.
        panel: Aligned to the bundle.
        profile: Names the times that never have readings, which are not filled.
        stops: [N, K], the step before which each series is filled.
        settings: They decide how far back a forecast reads.

    Returns:
        The panel, which may start earlier, and [N, K]: whether each series was filled.
    """
    timeline, targets = panel.timeline, bundle.task.targets
    earliest_step = max(
        (bundle.panel.start - timeline.start) // timeline.interval,
        len(panel) - get_input_span(bundle, None, settings).length // timeline.interval,
    )
    is_filled = (stops > earliest_step) & ~find_untrained(bundle)
    if not is_filled.any():
        return panel, is_filled

    steps, padding = np.arange(earliest_step, stops[is_filled].max()), max(0, -earliest_step)
    values, observed, weather = (
        _prepend_rows(x, padding, fill)
        for x, fill in ((panel.values, np.nan), (panel.observed, False), (panel.weather, np.nan))
    )
    has_unobserved_times = profile.unobserved_weekdays.any() or profile.unobserved_hours.any()
    observed_times = find_observed_times(panel) if has_unobserved_times else None
    for chunk in iter_row_slices(values[: len(steps)]):
        rows = slice(steps[chunk][0] + padding, steps[chunk][-1] + padding + 1)
        averages = _get_averages(bundle, panel, steps[chunk])
        is_gap = ~observed[rows][..., targets] & is_filled & (steps[chunk, None, None] < stops)
        is_unobserved = profile.find_unobserved(panel, steps[chunk], observed_times)
        for index, channel in enumerate(targets):
            np.copyto(values[rows, :, channel], averages[..., index], where=is_gap[..., index])
            observed[rows, :, channel] |= is_gap[..., index] & ~is_unobserved[..., channel]
    timeline = replace(timeline, start=timeline.start - padding * timeline.interval)
    panel = replace(panel, values=values, observed=observed, weather=weather, timeline=timeline)
    return panel, is_filled


def detect_with_averages(
    bundle: Bundle,
    panel: Panel,
    profile: SensorProfile,
    settings: FaultSettings,
    detector: FaultDetector | None = None,
) -> Faults:
    """Detect faults, with training averages as the reference before a first reading.

    The result's panel ends with `panel`, and may start earlier. A `detector` that has seen
    similar readings gives the same result sooner.

    Raises:
        UserError: The export is wrong.
    """
    validate_scale(bundle, panel, settings)
    first_steps = find_first_steps(panel.observed)[:, bundle.task.targets]
    first_steps = np.where(first_steps < len(panel), first_steps, NO_STEP)
    extended, _ = insert_averages(bundle, panel, profile, first_steps, settings)
    faults = (detector.detect_faults if detector else detect_faults)(extended, profile, settings)
    faults.validate_export()
    return faults


def find_untrained(bundle: Bundle) -> np.ndarray:
    """Return [N, K], true for a location and target that had no training readings."""
    untrained, locations = bundle.metadata.untrained, bundle.panel.locations
    return np.transpose([lookup_ids(locations, build_index(ids)) >= 0 for ids in untrained])


def _prepend_rows(array: np.ndarray, row_count: int, value: float) -> np.ndarray:
    shape = row_count + len(array), *array.shape[1:]
    result = allocate_file_backed(shape, array.dtype, is_zeroed=False)
    result[:row_count], result[row_count:] = value, array
    return result


def _iter_ordinary_readings(
    bundle: Bundle, panel: Panel, start: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield chunks [steps, N, K] from the step `start` on.

    They are the values, where they are observed without an announced event, and the averages.
    """
    steps, targets = np.arange(start, len(panel)), bundle.task.targets
    weekdays, slots = panel.timeline.get_calendar(steps)
    averages = bundle.fallback.model.get_buffer("averages").numpy()
    for rows in iter_row_slices(panel.values[start:], 2**17):
        values, observed = panel.values[start:][rows], panel.observed[start:][rows]
        if targets != tuple(range(len(panel.channels))):
            values, observed = values[..., targets], observed[..., targets]
        is_ordinary = observed & ~panel.find_announced(steps[rows])[..., None]
        yield values, is_ordinary, averages[weekdays[rows], slots[rows]]


def _get_averages(bundle: Bundle, panel: Panel, steps: np.ndarray) -> np.ndarray:
    """Return the training averages [steps, N, K]."""
    return bundle.fallback.model.get_buffer("averages").numpy()[panel.timeline.get_calendar(steps)]
