"""The attack families of `auto-whitebox`. Each runs at levels of effort whose cost roughly doubles."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from advhub.attacks import AdversarialTracker, Objective, losses
from advhub.models import Model
from advhub.threats import L0ThreatModel
from advhub_plugins.whitebox.apgd import compute_logit_gap, find_rival_classes, run_apgd
from advhub_plugins.whitebox.fab import run_fab
from advhub_plugins.whitebox.orthogonal_pgd import run_orthogonal_pgd
from advhub_plugins.whitebox.sigma_zero import find_sparse_starts, run_sigma_zero
from advhub_plugins.whitebox.sparse_rs import run_sparse_search
from advhub_plugins.whitebox.square import run_square_attack

# (tracker, sample_indices, objective, steps, surrogate) -> the best value of each run
Optimizer = Callable[[AdversarialTracker, Tensor, Objective, int, Model], Tensor]

_RANKING_STEPS = 4
_FAB_STEP_FRACTION = 0.6  # the other steps refine FAB's result within eps
_SIGMA_ZERO_STEP_FRACTION = 0.8
_FIRST_SQUARE_QUERIES = 125
_WARM_SQUARE_FRACTION = 0.2
_GRADIENTS_PER_QUERY = 0.5  # the cost of a forward pass
_DETECTOR_PASS_COST = 4  # a detector typically runs several networks
_MAX_SPARE_RESTARTS = 16
# Up to this many pixels in a batch, a step's time is mostly overhead.
_CPU_OVERHEAD_PIXELS = 16 * 32**2
_GPU_OVERHEAD_PIXELS = 200 * 32**2
# Costs count the overhead as at most this many images. Where it is more, images count as cheaper instead.
MAX_OVERHEAD_ROWS = 20


def get_min_efficient_batch_size(x: Tensor) -> int:
    """Return the number of images like `x` below which a step takes hardly less time."""
    return (_GPU_OVERHEAD_PIXELS if x.is_cuda else _CPU_OVERHEAD_PIXELS) // math.prod(x.shape[2:])


def get_pass_cost(tracker: AdversarialTracker) -> int:
    """Return the cost of one query of the tracker's model, in passes of a plain classifier."""
    return tracker.eot_samples * (_DETECTOR_PASS_COST if tracker.problem.model.has_detector else 1)


class GradientSource:
    """The model or one of its surrogates, with the progress that its gradients have made on each sample.

    Args:
        tracker: Receives the candidates. It must have an active sample.
        model: The model to differentiate.
        rival_count: The maximum number of wrong classes to target.

    Attributes:
        clean_margins: The margin of `model` on each clean sample.
        rival_classes: The wrong classes with the highest clean logits, for each sample.
    """

    def __init__(self, tracker: AdversarialTracker, model: Model, rival_count: int) -> None:
        criterion = tracker.problem.criterion
        self.tracker = tracker
        self.model = model
        sample_indices = tracker.active_indices
        logits = tracker.compute_clean_logits(model, sample_indices)
        tracker.attribute_passes(sample_indices)
        self._clean_logits = logits.new_zeros(len(tracker.problem), logits.shape[1])
        self._clean_logits[sample_indices] = logits
        self.clean_margins = criterion.compute_margin(self._clean_logits)
        self.rival_classes = find_rival_classes(
            self._clean_logits, criterion.labels, 0 if criterion.targeted else rival_count
        )
        self._surrogate_margins = self.clean_margins.clone()
        # The fraction of each rival's clean logit gap that an attack has closed.
        self._closed_fractions = logits.new_full(self.rival_classes.shape, -torch.inf)
        self._is_ranked = torch.zeros_like(tracker.is_active)

    @cached_property
    def has_gradient(self) -> Tensor:
        """Whether the margin of `model` has a nonzero gradient at each active clean sample."""
        tracker = self.tracker
        has_gradient = torch.zeros_like(tracker.is_active)
        indices = tracker.active_indices
        if len(indices):
            objective = tracker.make_objective(losses.margin, indices)
            query = tracker.query_model(indices, tracker.problem.inputs[indices], objective, self.model)
            tracker.attribute_passes(indices)
            has_gradient[indices] = query.gradient.flatten(1).any(1)
        return has_gradient

    @property
    def margins(self) -> Tensor:
        """The best margin of `model` on each sample. For a surrogate it is a lower bound."""
        is_original = self.model is self.tracker.problem.model
        return self.tracker.best_margin if is_original else self._surrogate_margins

    def run_optimizer(
        self, optimizer: Optimizer, sample_indices: Tensor, steps: int, columns: Tensor | None = None
    ) -> None:
        """Make one run for each of `sample_indices`, and record its progress.

        Args:
            optimizer: The attack.
            sample_indices: The sample of each run.
            steps: The number of steps.
            columns: Each run's target, as a column of `rival_classes`. Default: any wrong class.
        """
        criterion = self.tracker.problem.criterion.select_samples(sample_indices)
        rivals = None if columns is None else self.rival_classes[sample_indices, columns]

        def compute_objective(logits: Tensor, _alarm: Tensor, run_indices: Tensor) -> Tensor:
            run_criterion = criterion.select_samples(run_indices)
            if rivals is not None:
                return compute_logit_gap(logits, run_criterion.labels, rivals[run_indices])
            log_odds = losses.log_odds(logits, run_criterion.labels, criterion.targeted)
            # The gradient is that of the log-odds. The value is the margin, as for all other runs.
            return log_odds + (run_criterion.compute_margin(logits) - log_odds).detach()

        values = optimizer(self.tracker, sample_indices, compute_objective, steps, self.model)
        values = values.nan_to_num(-torch.inf, torch.inf, -torch.inf)
        self._surrogate_margins.scatter_reduce_(0, sample_indices, values, "amax")
        if columns is not None and rivals is not None:
            clean_gaps = compute_logit_gap(self._clean_logits[sample_indices], criterion.labels, rivals)
            positions = sample_indices * self.rival_classes.shape[1] + columns
            closed_fractions = 1 - values / clean_gaps.clamp(max=-1e-20)
            self._closed_fractions.view(-1).scatter_reduce_(0, positions, closed_fractions, "amax")

    def rank_rivals(self, sample_indices: Tensor) -> Tensor:
        """Return each sample's columns of `rival_classes`, best first. Short runs rank a new sample's."""
        rival_count = self.rival_classes.shape[1]
        unranked = sample_indices[~self._is_ranked[sample_indices]]
        if len(unranked) and rival_count > 1:
            columns = torch.arange(rival_count, device=unranked.device).repeat(len(unranked))
            self.run_optimizer(run_apgd, unranked.repeat_interleave(rival_count), _RANKING_STEPS, columns)
            self._is_ranked[unranked] = True
        return self._closed_fractions[sample_indices].argsort(dim=1, descending=True, stable=True)


def refine_best_candidates(
    tracker: AdversarialTracker, sample_indices: Tensor, objective: Objective, steps: int, surrogate: Model
) -> Tensor:
    """Run APGD from each sample's best candidate. It is an `Optimizer`."""
    return run_apgd(
        tracker, sample_indices, objective, steps, surrogate, x_start=tracker.x_best[sample_indices]
    )


def run_fab_and_refine(
    tracker: AdversarialTracker, sample_indices: Tensor, objective: Objective, steps: int, surrogate: Model
) -> Tensor:
    """Run FAB, and then APGD from the projection of its result into eps. It is an `Optimizer`."""
    fab_steps = round(_FAB_STEP_FRACTION * steps)
    x_nearest = run_fab(tracker, sample_indices, objective, fab_steps, surrogate)
    return run_apgd(tracker, sample_indices, objective, steps - fab_steps, surrogate, x_start=x_nearest)


def restart_sigma_zero(
    tracker: AdversarialTracker, sample_indices: Tensor, objective: Objective, steps: int, surrogate: Model
) -> Tensor:
    """Run σ-zero from random permitted images and, under L1, refine its result. It is an `Optimizer`."""
    problem = tracker.problem.select_samples(sample_indices)
    noise = problem.threat_model.sample_perturbation(problem.inputs, tracker.generator)
    x_start = (problem.inputs + noise).clamp_(0, 1)
    if isinstance(problem.threat_model.unmasked, L0ThreatModel):
        return run_sigma_zero(tracker, sample_indices, objective, steps, surrogate, x_start).best_values
    sparse_steps = round(_SIGMA_ZERO_STEP_FRACTION * steps)
    x_sparse = find_sparse_starts(tracker, sample_indices, objective, sparse_steps, surrogate, x_start)
    return run_apgd(tracker, sample_indices, objective, steps - sparse_steps, surrogate, x_start=x_sparse)


class LevelCost(NamedTuple):
    """The cost of attacking one image: `run_count` parallel runs of `gradient_count` gradients each."""

    run_count: int
    gradient_count: float


@dataclass(frozen=True)
class AttackFamily(ABC):
    """An attack whose effort can be raised.

    Attributes:
        stage: Its name in `found_by`.
        source: The model on whose margins its gains are measured.
        needs_gradient: Whether it is of no use on an image without a gradient.
    """

    stage: str
    source: GradientSource
    needs_gradient: ClassVar[bool] = True

    @abstractmethod
    def list_costs(self) -> list[LevelCost]:
        """Return the cost of each level."""

    @abstractmethod
    def run_level(self, sample_indices: Tensor, level: int) -> None:
        """Attack the samples at `sample_indices` with the effort of `level`."""


@dataclass(frozen=True)
class GradientFamily(AttackFamily):
    """Restarts of a gradient attack.

    Attributes:
        optimizer: The attack.
        schedule: The number of runs and their steps, at each level.
        uses_rivals: Whether the runs target the best rival classes in turn, where there are any.
        is_deterministic: Whether further runs would give the same result.
    """

    optimizer: Optimizer
    schedule: tuple[tuple[int, int], ...]
    uses_rivals: bool = False
    is_deterministic: bool = False

    def list_costs(self) -> list[LevelCost]:
        """Return the schedule."""
        return [LevelCost(run_count, steps) for run_count, steps in self.schedule]

    def run_level(self, sample_indices: Tensor, level: int) -> None:
        """Make all runs in one batch, with further restarts where the batch would be inefficiently small."""
        run_count, steps = self.schedule[level]
        tracker = self.source.tracker
        efficient_size = get_min_efficient_batch_size(tracker.problem.inputs) // get_pass_cost(tracker)
        min_batch_size = efficient_size + min(efficient_size, MAX_OVERHEAD_ROWS)
        restart_count = min(max(min_batch_size // (run_count * len(sample_indices)), 1), _MAX_SPARE_RESTARTS)
        total_count = run_count if self.is_deterministic else run_count * restart_count
        columns = None
        if self.uses_rivals and self.source.rival_classes.shape[1]:
            ranking = self.source.rank_rivals(sample_indices)[:, :run_count]
            ranks = torch.arange(total_count, device=ranking.device) % ranking.shape[1]
            columns = ranking[:, ranks].flatten()
        self.source.run_optimizer(
            self.optimizer, sample_indices.repeat_interleave(total_count), steps, columns
        )


@dataclass(frozen=True)
class SquareFamily(AttackFamily):
    """Square Attack, continued from each sample's best candidate.

    Attributes:
        max_queries: The queries of all levels together.
    """

    max_queries: int
    needs_gradient = False

    def _list_queries(self) -> list[int]:
        queries: list[int] = []
        while sum(queries) < self.max_queries:
            queries.append(min(_FIRST_SQUARE_QUERIES * 2 ** len(queries), self.max_queries - sum(queries)))
        return queries

    def list_costs(self) -> list[LevelCost]:
        """Return the queries of each level, converted to gradients."""
        return [LevelCost(1, _GRADIENTS_PER_QUERY * count) for count in self._list_queries()]

    def run_level(self, sample_indices: Tensor, level: int) -> None:
        """Continue the search. Without any gradient, the first level starts as published."""
        tracker = self.source.tracker
        queries = self._list_queries()[level]
        if level == 0 and not tracker.has_nonzero_gradient[sample_indices].any():
            run_square_attack(tracker, sample_indices, queries)
        else:
            x_start = tracker.x_best[sample_indices]
            run_square_attack(tracker, sample_indices, queries, _WARM_SQUARE_FRACTION, x_start)


@dataclass(frozen=True)
class SparseSearchFamily(SquareFamily):
    """Sparse-RS, continued from each sample's best candidate."""

    def run_level(self, sample_indices: Tensor, level: int) -> None:
        """Continue the search."""
        tracker = self.source.tracker
        queries = self._list_queries()[level]
        run_sparse_search(
            tracker, sample_indices, queries, _WARM_SQUARE_FRACTION, tracker.x_best[sample_indices]
        )


@dataclass(frozen=True)
class OrthogonalFamily(AttackFamily):
    """Orthogonal PGD against a detector, continued from each sample's best candidate.

    Attributes:
        step_counts: The steps at each level.
    """

    step_counts: tuple[int, ...] = (100, 200, 400)

    def list_costs(self) -> list[LevelCost]:
        """Return two gradients for each step."""
        return [LevelCost(1, 2 * steps) for steps in self.step_counts]

    def run_level(self, sample_indices: Tensor, level: int) -> None:
        """Run orthogonal PGD once."""
        run_orthogonal_pgd(self.source.tracker, sample_indices, self.step_counts[level])
