"""The significance test of the paper table: known values, and its size on simulated losses."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.significance import Scenario, measure_rejection_rates
from stforecast.reports.paper.significance import (
    adjust_p_values,
    compute_difference,
    count_cosines,
    summarise_losses,
)
from stforecast.runs.origin_blocks import MAX_BLOCKS


def compare_losses(first, second, counts=None):
    counts = np.ones(np.shape(first)[-1]) if counts is None else counts
    summaries = (summarise_losses(np.atleast_2d(x) * counts, counts, 4) for x in (first, second))
    return compute_difference(*summaries)


def test_one_seed_matches_the_r_package_forecomp():
    times = np.arange(200)
    differential = np.sin(0.37 * times**2) + np.cos(times / 9) + 0.3
    result = compare_losses(5 + differential + np.sin(times), 5 + np.sin(times))
    # From ForeComp 1.0.0: dm.test.ewc.fb(differential, B = 4)
    assert result.difference / result.standard_error == pytest.approx(7.53124814542925)
    assert result.p_value == pytest.approx(0.001664512379319)


def test_losses_that_are_constant_over_time_give_welchs_test():
    first, second = np.array([10, 11.5, 10.2]), np.array([12, 12.1, 12.9, 12.4])
    counts = np.arange(1.0, 51)
    result = compare_losses(np.outer(first, np.ones(50)), np.outer(second, np.ones(50)), counts)
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert (result.p_value, result.degrees_of_freedom) == pytest.approx(
        (expected.pvalue, expected.df)
    )


def test_blocks_are_weighted_by_their_targets():
    result = compare_losses([2, 10] * 10, np.ones(20), np.array([3.0, 1] * 10))
    assert result.difference == pytest.approx(3)


def test_rounding_errors_are_not_significant():
    losses = np.random.default_rng(0).exponential(size=100)
    assert compare_losses(losses, losses).p_value == 1
    assert compare_losses(losses, losses + 1e-9).p_value == 1
    assert compare_losses(losses, losses + 1e-3).p_value < 1e-9


def test_holm_adjustment_matches_r():
    adjusted = adjust_p_values([0.04, 0.001, 0.03, 0.5, 0.012])
    assert adjusted == pytest.approx([0.09, 0.005, 0.09, 0.5, 0.048])  # p.adjust(p, "holm")
    assert adjust_p_values([0.7, 0.6]) == [1, 1]


def test_cosine_count_depends_on_days_and_is_limited_by_blocks():
    assert [count_cosines(days, MAX_BLOCKS) for days in (2, 3, 12.4, 73)] == [1, 2, 4, 10]
    assert [count_cosines(365, block_count) for block_count in (11, 12)] == [1, 2]


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(correlation_hours=6, daily_correlation=0),
        Scenario(daily_correlation=0, seed_count=3, seed_std=0.3, model_count=4),
    ],
)
def test_size_is_near_its_level_where_the_textbook_test_fails(scenario):
    rate, textbook_rate = measure_rejection_rates(scenario, 500)
    assert 0.01 < rate < 0.08 and textbook_rate > 0.3


def test_large_difference_is_detected():
    scenario = Scenario(daily_correlation=0, seed_count=3, seed_std=0.3, difference=2)
    assert measure_rejection_rates(scenario, 100)[0] > 0.9
