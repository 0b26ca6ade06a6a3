"""Means and paired differences, against closed forms and simulation."""

import numpy as np
import pytest

from advhub.report.estimates import Estimate, average_over_cells, average_over_seeds

Z_95 = 1.959964


def estimate_rate(outcomes, is_counted=None, seed=0):
    is_counted = np.ones(len(outcomes), bool) if is_counted is None else is_counted
    outcomes = np.asarray(outcomes, float)
    return Estimate.from_outcomes(outcomes[is_counted].mean(), seed, outcomes, is_counted)


@pytest.mark.parametrize(("gained", "lost", "count"), [(12, 3, 50), (0, 0, 20), (1, 0, 10)])
def test_difference_of_two_rates_has_the_interval_of_agresti_and_min(gained, lost, count):
    first = [1] * gained + [0] * (count - gained)
    second = [0] * (count - lost) + [1] * lost
    center = (gained - lost) / (count + 2)
    half_width = Z_95 * np.sqrt(gained + lost + 1 - (gained - lost) ** 2 / (count + 2)) / (count + 2)
    interval = (estimate_rate(first) - estimate_rate(second)).compute_difference_interval()
    assert interval == pytest.approx((center - half_width, center + half_width))


def test_identical_targets_and_seeds_do_not_narrow_the_interval():
    outcomes = np.arange(40) % 3 == 0
    cell = average_over_seeds([estimate_rate(outcomes, seed=seed) for seed in range(3)])
    expected = estimate_rate(outcomes).compute_interval()
    assert average_over_cells([cell] * 6).compute_interval() == pytest.approx(expected)


def test_standard_deviation_is_that_of_each_seeds_mean():
    random_cell = average_over_seeds([estimate_rate(np.arange(10) < k, seed=k) for k in (2, 4, 9)])
    mean = average_over_cells([random_cell, estimate_rate(np.arange(10) < 5, seed=2)])
    assert mean.standard_deviation == pytest.approx(np.std([0.35, 0.45, 0.7], ddof=1))
    assert np.isnan(estimate_rate([0, 1]).standard_deviation)


@pytest.mark.parametrize("image_count", [20, 200])
def test_difference_interval_covers_the_truth_with_correlated_targets_and_seeds(image_count):
    rng = np.random.default_rng(0)

    def sample_mean(threshold, difficulty, is_eligible):
        """The latent score is standard normal, and mostly shared between targets and seeds."""
        latent = 0.6 * difficulty + 0.7 * rng.normal(size=image_count)
        outcomes = latent + np.sqrt(0.15) * rng.normal(size=(4, 2, image_count)) < threshold
        cells = [
            average_over_seeds([estimate_rate(row, mask, seed) for seed, row in enumerate(target_outcomes)])
            for target_outcomes, mask in zip(outcomes, is_eligible, strict=True)
        ]
        return average_over_cells(cells)

    covered = []
    for _ in range(400):
        images = (rng.normal(size=image_count), rng.random((4, image_count)) < 0.8)
        low, high = (sample_mean(0.5, *images) - sample_mean(0, *images)).compute_difference_interval()
        covered.append(low <= 0.19146 <= high)  # the normal distribution's mass between 0 and 0.5
    assert 0.92 <= np.mean(covered) <= 0.985
