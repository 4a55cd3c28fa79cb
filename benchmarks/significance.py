"""The size and power of the paper table's test, on simulated losses at five-minute steps.

Run: python -m benchmarks.significance
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from stforecast.reports.paper import significance
from stforecast.runs.origin_blocks import MAX_BLOCKS

STEPS_PER_DAY, HORIZON, LEVEL = 288, 12, 0.05


class Scenario(NamedTuple):
    """Simulated losses. Correlation times are in hours; the noise has unit variance."""

    days: float = 12.4  # PeMSD8's test span
    correlation_hours: float = 1
    daily_correlation: float | None = None  # of an effect that lasts a day, with a deviation of 0.5
    seed_count: int = 1
    seed_std: float = 0
    model_count: int = 2
    difference: float = 0  # in the first model's expected loss


def simulate_losses(scenario: Scenario, rng: np.random.Generator) -> np.ndarray:
    """Return skewed losses [models, seeds, origins], whose scale follows the time of day."""

    def draw_autoregression(length: int, coefficient: float) -> np.ndarray:
        shocks = rng.exponential(size=(scenario.model_count, 1, length)) - 1
        shocks[..., 1:] *= math.sqrt(1 - coefficient**2)
        return lfilter([1], [1, -coefficient], shocks)

    steps = np.arange(round(scenario.days * STEPS_PER_DAY))
    noise = draw_autoregression(len(steps), math.exp(-1 / (12 * scenario.correlation_hours)))
    if scenario.daily_correlation is not None:
        effects = draw_autoregression(math.ceil(scenario.days), scenario.daily_correlation)
        noise += 0.5 * effects[..., steps // STEPS_PER_DAY]
    offsets = rng.normal(0, scenario.seed_std, (scenario.model_count, scenario.seed_count, 1))
    offsets[0] += scenario.difference
    return (10 + noise) * (1 - 0.8 * np.cos(2 * np.pi * steps / STEPS_PER_DAY)) + offsets


def is_rejected(losses: np.ndarray) -> bool:
    """Return whether the table's test finds a difference between any two models."""
    origin_count = losses.shape[-1]
    starts = np.arange(0, origin_count, math.ceil(origin_count / MAX_BLOCKS))
    counts = np.diff(starts, append=origin_count)
    cosine_count = significance.count_cosines(origin_count / STEPS_PER_DAY, len(counts))
    summaries = [
        significance.summarise_losses(sums, counts, cosine_count)
        for sums in np.add.reduceat(losses, starts, axis=-1)
    ]
    p_values = [significance.compute_difference(*x).p_value for x in combinations(summaries, 2)]
    return min(significance.adjust_p_values(p_values)) < LEVEL


def is_rejected_by_textbook_test(losses: np.ndarray) -> bool:
    """Apply Diebold and Mariano's test, with HORIZON - 1 lags, to each pair of seed means."""
    for first, second in combinations(losses.mean(1), 2):
        centred = (differential := first - second) - differential.mean()
        products = centred @ centred + 2 * sum(
            centred[k:] @ centred[:-k] for k in range(1, HORIZON)
        )
        if abs(differential.sum()) > 1.96 * math.sqrt(products):
            return True
    return False


def measure_rejection_rates(scenario: Scenario, repeats: int) -> tuple[float, float]:
    """Return the rejection rates of the table's test and of the textbook test."""
    rng = np.random.default_rng(0)
    samples = (simulate_losses(scenario, rng) for _ in range(repeats))
    ours, textbook = np.mean(
        [(is_rejected(x), is_rejected_by_textbook_test(x)) for x in samples], 0
    )
    return ours, textbook


SCENARIOS = [
    Scenario(),
    Scenario(correlation_hours=6),
    Scenario(daily_correlation=0),
    Scenario(daily_correlation=0.5),
    Scenario(daily_correlation=0.8),
    Scenario(days=4, daily_correlation=0),
    Scenario(days=73, daily_correlation=0.5),
    Scenario(daily_correlation=0, seed_count=3, seed_std=0.3),
    Scenario(seed_count=3, seed_std=1),
    Scenario(seed_count=2, seed_std=0.3),
    Scenario(daily_correlation=0, seed_count=3, seed_std=0.3, model_count=5),
    Scenario(seed_count=3, seed_std=1, model_count=5),
    Scenario(seed_count=2, seed_std=0.3, model_count=5),
    Scenario(daily_correlation=0, seed_count=3, seed_std=0.3, difference=1),
]

if __name__ == "__main__":
    for scenario in SCENARIOS:
        print(scenario, "{:.1%}, textbook {:.1%}".format(*measure_rejection_rates(scenario, 4000)))
