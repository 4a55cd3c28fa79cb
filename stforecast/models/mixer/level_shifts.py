"""Simulated changes of level, from which the mixer learns to follow one that its data lacks.

Scaling the past is equivalent to a lasting change before the origin, and leaves the targets as
they are.
"""

import torch
from torch import Tensor

from stforecast.data.references import References
from stforecast.data.weekly_medians import BLOCKS_PER_DAY, SPAN_BLOCKS

LOG_FACTOR_STD = 0.25
DAILY_SHAPE_FRACTION = 0.4  # of that, for the part that varies with the time of day
MAX_AGE_DAYS = 21  # of the end of a change
MAX_DURATION_DAYS = 10
MEDIAN_AGE_DAYS = 21  # of the middle one of five weeks


def shift_levels(
    references: References, probability: float, lead_days: Tensor, clock: Tensor
) -> References:
    """Return `references` with a random change at some locations of each sample.

    Args:
        references: They are not modified.
        probability: That a location's level changes.
        lead_days: [B, S], from the origin to each target step.
        clock: [2, B, 1 + S], the sine and cosine of the time of day, at the origin and the targets.
    """
    _, sample_count, _, location_count, _ = references.days.shape
    shape, device = (sample_count, 1, location_count, 1), lead_days.device
    is_shared = torch.rand(sample_count, 1, 1, 1, device=device) < 0.5  # by all locations
    (chance, age, duration), (amplitude, sine, cosine) = (
        x.where(~is_shared, x[..., :1, :])
        for x in (torch.rand(3, *shape, device=device), torch.randn(3, *shape, device=device))
    )
    std = LOG_FACTOR_STD * (chance < probability)
    age, duration = 0.5 + MAX_AGE_DAYS * age**2, 0.1 + MAX_DURATION_DAYS * duration**2
    clock = clock[..., None, None]
    logs = std * (amplitude + DAILY_SHAPE_FRACTION * (sine * clock[0] + cosine * clock[1]))

    def compute_factors(log_factor: Tensor, days: Tensor | float) -> Tensor:
        return ((days - age) / duration).clamp_(0, 1).mul(log_factor).exp_()

    def scale_readings(values: Tensor, first_days: Tensor, spacing: int) -> Tensor:
        days = spacing * torch.arange(len(values), device=device).view(-1, 1, 1, 1, 1) + first_days
        return values * compute_factors(logs[:, 1:], days)

    day_age, week_age = (-lead_days[..., None, None] % days for days in (1, 7))
    # A sum takes the mean factor of four days in its span, and a median that of its middle week.
    span_days = torch.stack(
        [torch.linspace(n / 8, 7 * n / 8, 4, device=device) / BLOCKS_PER_DAY for n in SPAN_BLOCKS],
        1,
    )
    reading_factor, median_factor = (
        compute_factors(std * amplitude, span_days[..., None, None, None, None] + days).mean(0)[
            :, :, 0
        ]
        for days in (0, MEDIAN_AGE_DAYS)
    )
    deviation, absolute, medians = references.sums
    added = medians * (reading_factor - median_factor)
    sums = deviation * reading_factor + added, (absolute * reading_factor).hypot(added)
    readings, recent_medians = references.recent
    recent_factor = compute_factors(logs[:, :1], MEDIAN_AGE_DAYS)[:, 0]
    return references._replace(
        days=scale_readings(references.days, day_age, 1),
        day_medians=scale_readings(references.day_medians, day_age + MEDIAN_AGE_DAYS, 1),
        weeks=scale_readings(references.weeks, week_age, 7),
        medians=scale_readings(references.medians, week_age + MEDIAN_AGE_DAYS - 7, 0),
        recent=torch.stack([readings, recent_medians * recent_factor]),
        sums=torch.stack([*sums, medians * median_factor]),
    )
