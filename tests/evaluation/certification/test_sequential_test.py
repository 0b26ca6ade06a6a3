import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from advhub.evaluation.certification.sequential_test import (
    SequentialTest,
    compute_clopper_pearson_bounds,
    compute_log_wealth,
    compute_sequential_bounds,
)


@given(st.lists(st.booleans(), min_size=1, max_size=80), st.floats(0.5, 0.999))
def test_the_closed_form_equals_the_vote_by_vote_wealth(votes, probability):
    wealth = 1.0
    for index, is_win in enumerate(votes):
        estimate = (sum(votes[:index]) + 0.5) / (index + 1)
        wealth *= estimate / probability if is_win else (1 - estimate) / (1 - probability)
    actual = compute_log_wealth(np.array([sum(votes)]), len(votes), probability)
    assert actual[0] == pytest.approx(math.log(wealth), abs=1e-8)


@pytest.mark.parametrize(("radius", "vote_count"), [(0.5, 55), (1.0, 459), (1.5, 8904)])
def test_unanimous_votes_certify_after_the_known_counts(radius, vote_count):
    bounds = [
        compute_sequential_bounds(np.array([count]), count, 0.001)[0]
        for count in (vote_count - 1, vote_count)
    ]
    assert bounds[0] < stats.norm.cdf(radius / 0.5) < bounds[1]


@given(st.integers(0, 500))
def test_clopper_pearson_bounds_equal_scipys(win_count):
    expected = stats.binomtest(win_count, 500, alternative="greater").proportion_ci(0.999).low
    assert compute_clopper_pearson_bounds(np.array([win_count]), 500, 0.001)[0] == pytest.approx(
        expected, abs=1e-9
    )


@pytest.mark.parametrize("probability", [0.3, 0.5, 0.7, 0.93, 0.995])
@pytest.mark.parametrize("alpha", [0.001, 0.2])
def test_the_exact_probability_of_any_false_certificate_is_within_alpha(probability, alpha):
    """Sums over all paths of votes, for a test that never stops early and may claim any radius."""
    test = SequentialTest(1.0, (), alpha, 600)
    distribution = np.ones(1)
    for vote_count, new_count in test.round_sizes.items():
        distribution = np.convolve(
            distribution, stats.binom.pmf(range(new_count + 1), new_count, probability)
        )
        distribution[
            test.compute_radii(np.arange(vote_count + 1), vote_count) >= stats.norm.ppf(probability)
        ] = 0
    assert 1 - distribution.sum() <= alpha


def test_voting_stops_once_each_radius_is_certified_or_out_of_reach():
    test = SequentialTest(0.5, (0.5, 1.0, 3.0), 0.001, 100_000)
    win_counts = np.array([1000, 985, 900, 845, 845, 505, 400])
    is_correct = np.array([True, True, True, True, False, True, True])
    is_undecided = test.find_undecided_images(
        win_counts, 1000, test.compute_radii(win_counts, 1000), is_correct
    )
    assert is_undecided.tolist() == [False, True, False, True, False, True, False]
