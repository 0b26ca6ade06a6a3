"""Spends effort on the attack families that still raise margins, until few survivors seem breakable."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from advhub.attacks import AdversarialTracker
from advhub_plugins.whitebox.families import (
    MAX_OVERHEAD_ROWS,
    AttackFamily,
    GradientSource,
    get_min_efficient_batch_size,
    get_pass_cost,
)
from advhub_plugins.whitebox.gain_model import FloatArray, GainModel

# Every family is tried on at least this fraction and this number of the survivors.
_PILOT_FRACTION = 0.1
_MIN_PILOT_SIZE = 16
# An attack is made if a success is expected within this many gradients: always; while the estimate is
# not negligible; and while the audit would not count as converged.
_BASE_PRICE = 40_000
_RAISED_PRICE = 150_000
_MAX_PRICE = 1_000_000
_MAX_WAVE_GROWTH = 2  # a wave has at most this many times the samples that its level has attacked before
_FAILURE_WEIGHT = 2  # each success that was predicted in vain divides a sample's probabilities by e^2
_CALIBRATION_PRIOR = 2  # successes, added to both the observed and the predicted count
# The estimate is tolerable up to the larger of these, just within the audit's limits for `converged`.
_TOLERABLE_FRACTION = 0.0025
_TOLERABLE_COUNT = 0.4
_NEGLIGIBLE_FRACTION = 0.0015
_NEGLIGIBLE_PROBABILITY = 0.04  # of a single survivor
# Above this, a survivor is misclassified but rejected or unconfirmed, and its margin measures no distance.
_MAX_INFORMATIVE_MARGIN = -1e-6
# Fractions of the clean margin that an attack has closed.
_MIN_CLOSED_FRACTION = 1e-5  # less is rounding error
_MAX_SAFE_FRACTION = 0.2  # with more from random search alone, gradients might close all of it


def _to_array(values: Tensor) -> FloatArray:
    return values.cpu().double().nan_to_num(-1e30, 1e30, -1e30).numpy()


class StageAccounting:
    """Attributes passes and time to the stages of an attack.

    Args:
        tracker: Counts the passes of each sample.

    Attributes:
        evidence: For each stage, the per-sample values `attacked/STAGE`, `queries/STAGE`, `gradients/STAGE`
            and `seconds/STAGE`.
    """

    def __init__(self, tracker: AdversarialTracker) -> None:
        self._tracker = tracker
        self.evidence: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(len(tracker.problem), dtype=torch.float64, device="cpu")
        )

    @contextmanager
    def measure_stage(self, stage: str, sample_indices: Tensor) -> Iterator[None]:
        """Attribute the successes and costs in a `with` block to `stage` and `sample_indices`."""
        self._tracker.stage = stage
        before = self._tracker.create_result()
        start_time = time.perf_counter()
        yield
        after = self._tracker.create_result()
        indices = sample_indices.cpu()
        self.evidence[f"attacked/{stage}"][indices] = 1
        self.evidence[f"queries/{stage}"] += after.query_count - before.query_count
        self.evidence[f"gradients/{stage}"] += after.gradient_count - before.gradient_count
        self.evidence[f"seconds/{stage}"][indices] += (time.perf_counter() - start_time) / len(indices)


class _FamilyProgress:
    """The observed gains of one family, and the next level of each sample."""

    def __init__(self, family: AttackFamily) -> None:
        self.family = family
        self.margin_scale = _measure_margin_scale(family.source)
        self.gain_model = GainModel(self.margin_scale)
        self.sample_levels = np.zeros(len(family.source.margins), np.int64)

    def compute_gaps(self) -> FloatArray:
        # With one gap for all uninformative margins, their estimate is their observed success rate.
        margins = _to_array(self.family.source.margins)
        return np.where(margins > _MAX_INFORMATIVE_MARGIN, self.margin_scale, -margins)


class _Wave(NamedTuple):
    """One level of one family on some samples. `price` is the expected gradients for each success."""

    price: float
    progress: _FamilyProgress
    level: int
    indices: NDArray[np.int64]


def _compute_closed_fractions(source: GradientSource) -> FloatArray:
    clean_margins = _to_array(source.clean_margins)
    return np.asarray((_to_array(source.margins) - clean_margins) / np.abs(clean_margins).clip(1e-30))


def _measure_margin_scale(source: GradientSource) -> float:
    """Return the median increase of the survivors' margins or, if that is 0, their median magnitude."""
    is_active = source.tracker.is_active
    clean_margins = _to_array(source.clean_margins[is_active])
    increase = np.median(_to_array(source.margins[is_active]) - clean_margins)
    return float(increase if increase > 0 else max(np.median(np.abs(clean_margins)), 1e-12))


class EvidenceScheduler:
    """Runs attack families on the nearest survivors, and on further ones while their gains justify it.

    All decisions depend on the problem and the seed alone, so that a resumed or sharded run repeats them.

    Args:
        tracker: It must have an active sample.
        families: The attacks, in the order of their first trial. The first has the model as its source.
        accounting: Receives the costs.
    """

    def __init__(
        self, tracker: AdversarialTracker, families: Sequence[AttackFamily], accounting: StageAccounting
    ) -> None:
        self._tracker = tracker
        self._accounting = accounting
        self._progress = [_FamilyProgress(family) for family in families]
        efficient_size = get_min_efficient_batch_size(tracker.problem.inputs)
        pass_cost = get_pass_cost(tracker)
        self._overhead_rows = pass_cost * min(efficient_size, MAX_OVERHEAD_ROWS)
        self._row_cost = pass_cost * MAX_OVERHEAD_ROWS / max(efficient_size, MAX_OVERHEAD_ROWS)
        self._min_wave_size = max(_MIN_PILOT_SIZE, efficient_size)
        # The successes that were predicted for each sample in vain, since it last came much nearer.
        self._failed_predictions = np.zeros(len(tracker.problem))
        self._wave_counts = np.zeros(len(tracker.problem))
        self._predicted_count = 0.0
        self._broken_count = 0

    def run_until_converged(self) -> None:
        """Try every family, and then repeat the cheapest wave until the estimate is negligible."""
        for progress in self._progress:
            survivors = self._sort_survivors(progress)
            pilot_size = max(self._min_wave_size, round(_PILOT_FRACTION * len(survivors)))
            self._run_wave(progress, 0, survivors[:pilot_size])
        while waves := [wave for progress in self._progress for wave in self._list_waves(progress)]:
            wave = min(waves, key=lambda wave: wave.price)
            if wave.price > self._select_price_limit():
                break
            self._run_wave(wave.progress, wave.level, wave.indices)
        # Escalation: where no gradient helps, the gains understate the risk, and every query is spent.
        for progress in self._progress:
            for level in range(0 if progress.family.needs_gradient else len(progress.family.list_costs())):
                is_pending = self._is_active & (progress.sample_levels == level)
                self._run_wave(progress, level, np.flatnonzero(is_pending & ~self._find_guided_samples()))

    def estimate_breakable(self) -> FloatArray:
        """Return each sample's probability of being broken by the next level of any family."""
        failure_probabilities = [
            1 - self._predict_calibrated_success(progress) for progress in self._progress
        ]
        return np.asarray(1 - np.prod(failure_probabilities, 0))

    def _select_price_limit(self) -> float:
        probabilities = self.estimate_breakable()
        if probabilities.mean() <= _NEGLIGIBLE_FRACTION:
            return _BASE_PRICE if probabilities.max() <= _NEGLIGIBLE_PROBABILITY else _RAISED_PRICE
        is_tolerable = probabilities.sum() <= max(_TOLERABLE_COUNT, _TOLERABLE_FRACTION * len(probabilities))
        return _RAISED_PRICE if is_tolerable else _MAX_PRICE

    def find_conclusive_samples(self) -> NDArray[np.bool_]:
        """Return, for each sample, whether the attacks' failure would be evidence of its robustness.

        That is so if gradients guided them. Random search alone is much weaker, so it suffices only where
        it raised the margin and still stayed far from the boundary.
        """
        source = self._progress[0].family.source
        closed_fractions = _compute_closed_fractions(source)
        is_out_of_reach = (closed_fractions > _MIN_CLOSED_FRACTION) & (closed_fractions < _MAX_SAFE_FRACTION)
        return np.asarray(self._find_guided_samples() | is_out_of_reach | ~self._is_active)

    def _find_guided_samples(self) -> NDArray[np.bool_]:
        """Find the samples with a useful gradient from the model, or from a surrogate that resists too."""
        is_guided = np.zeros(len(self._tracker.problem), bool)
        for source in dict.fromkeys(progress.family.source for progress in self._progress):
            if source.model is self._tracker.problem.model:
                has_risen = _compute_closed_fractions(source) > _MIN_CLOSED_FRACTION
                is_guided |= has_risen & self._tracker.has_nonzero_gradient.cpu().numpy()
            else:
                is_guided |= (source.has_gradient & (source.margins <= 0)).cpu().numpy()
        return is_guided

    @property
    def _is_active(self) -> NDArray[np.bool_]:
        return self._tracker.is_active.cpu().numpy().copy()

    @property
    def _effort_factors(self) -> FloatArray:
        """Scale gains and gaps to those of a sample without earlier attacks, which has more left to gain."""
        return np.asarray(np.sqrt(1 + self._wave_counts))

    def _sort_survivors(self, progress: _FamilyProgress) -> NDArray[np.int64]:
        order = np.argsort(-_to_array(progress.family.source.margins), kind="stable")
        return order[self._is_active[order]]

    def _predict_success(self, progress: _FamilyProgress) -> FloatArray:
        probabilities = progress.gain_model.predict_success(
            progress.compute_gaps() * self._effort_factors, progress.sample_levels
        )
        return np.asarray(
            probabilities * self._is_active * np.exp(-_FAILURE_WEIGHT * self._failed_predictions)
        )

    def _predict_calibrated_success(self, progress: _FamilyProgress) -> FloatArray:
        """Raise the prediction if the waves so far have broken more samples than was predicted."""
        ratio = (self._broken_count + _CALIBRATION_PRIOR) / (self._predicted_count + _CALIBRATION_PRIOR)
        return np.asarray(1 - (1 - self._predict_success(progress)) ** max(ratio, 1))

    def _list_waves(self, progress: _FamilyProgress) -> Iterator[_Wave]:
        """Yield, for each level, the nearest survivors whose attack costs least for each success."""
        probabilities = self._predict_calibrated_success(progress)
        survivors = self._sort_survivors(progress)
        for level, cost in enumerate(progress.family.list_costs()):
            sample_cost = self._row_cost * cost.run_count * cost.gradient_count
            is_worthwhile = _MAX_PRICE * probabilities >= sample_cost
            indices = survivors[(is_worthwhile & (progress.sample_levels == level))[survivors]]
            if not len(indices):
                continue
            attacked_count = int((progress.sample_levels > level).sum())
            indices = indices[: max(self._min_wave_size, _MAX_WAVE_GROWTH * attacked_count)]
            costs = self._overhead_rows * cost.gradient_count + sample_cost * np.arange(1, len(indices) + 1)
            prices = costs / probabilities[indices].cumsum()
            # Samples that would be attacked later in any case join now, since one wide run is faster.
            is_cheap = _BASE_PRICE * probabilities[indices] >= sample_cost
            is_cheap[: prices.argmin() + 1] = True
            yield _Wave(prices.min(), progress, level, indices[is_cheap])

    def _run_wave(self, progress: _FamilyProgress, level: int, indices: NDArray[np.int64]) -> None:
        if not len(indices):
            return
        family = progress.family
        gaps = progress.compute_gaps()[indices]
        previous_margins = _to_array(family.source.margins)[indices]
        probabilities = self._predict_success(progress)[indices]
        sample_indices = torch.from_numpy(indices).to(self._tracker.is_active.device)
        with self._accounting.measure_stage(family.stage, sample_indices):
            family.run_level(sample_indices, level)
        gains = _to_array(family.source.margins)[indices].clip(max=_MAX_INFORMATIVE_MARGIN) - previous_margins
        factors = self._effort_factors[indices]
        progress.gain_model.add_observations(
            level, gaps * factors, gains * factors, ~self._is_active[indices]
        )
        self._wave_counts[indices] += 1
        progress.sample_levels[indices] = level + 1
        self._predicted_count += probabilities.sum()
        self._broken_count += int((~self._is_active[indices]).sum())
        self._failed_predictions[indices] += probabilities
        self._failed_predictions[indices] *= 1 - (gains / gaps).clip(0, 1)
