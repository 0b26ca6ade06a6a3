"""Tracks the best adversarial example for each sample across attack stages."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub.attacks.problem import AttackProblem
from advhub.attacks.result import AttackResult
from advhub.attacks.state import AttackState, Loss, Objective
from advhub.errors import NoGradientError
from advhub.models import Model
from advhub.models.image_ops import index_add_deterministic
from advhub.runtime import (
    ExecutionContext,
    backpropagate_to_input,
    get_current_context,
    get_max_batch_size,
    predict_in_batches,
    use_original_model,
)

_EOT_SAMPLES = 4
# A random model must be fooled on this many further sets of `eot_samples` draws.
_RANDOM_CONFIRMATIONS = 4


class QueryResult(NamedTuple):
    """A model's answer for each candidate image, averaged over the draws of a random model.

    Attributes:
        value: The objective or, without one, the margin.
        gradient: The objective's gradient, with zeros where none exists. Undefined without an objective.
        margin: Positive where the candidate satisfies the criterion.
        is_adversarial: Whether it does so clearly, on every draw.
    """

    value: Tensor
    gradient: Tensor
    margin: Tensor
    is_adversarial: Tensor


class AdversarialTracker:
    """Keeps each sample's best candidate, and deactivates it once the unmodified model is fooled.

    In every method, `sample_indices` names the sample of each candidate. A sample may have several.

    Args:
        problem: The samples to track. Those that are adversarial when clean start inactive.
        context: The seed, and the counter from which passes are attributed to samples.

    Attributes:
        x_best: The best candidate for each sample.
        best_margin: Its margin; infinity once it is confirmed.
        is_active: Whether each sample still lacks a confirmed adversarial example.
        has_nonzero_gradient: Whether the model itself has given a usable gradient for each sample.
        is_random: Whether the model is stochastic.
        eot_samples: The number of draws of a random model in each query (EOT).
        stage: The name recorded for the samples that are confirmed next.
    """

    def __init__(self, problem: AttackProblem, context: ExecutionContext) -> None:
        x = problem.inputs
        self.problem = problem
        self.generator = context.create_generator(x.device)
        self.rng = np.random.default_rng(context.seed)
        self.is_random = problem.model.is_random(x)
        self.eot_samples = _EOT_SAMPLES if self.is_random else 1
        self.x_best = x.clone()
        self.best_margin = x.new_full((len(x),), -torch.inf)
        self.is_active = x.new_ones(len(x), dtype=torch.bool)
        self.has_nonzero_gradient = torch.zeros_like(self.is_active)
        self.stage = ""
        self._successful_stages = [""] * len(x)
        self._log: list[str] = []
        self._counter = context.counter
        self._attributed_passes = self._read_counter()
        self._pass_counts = np.zeros((len(x), 2))
        self.query_and_update(self.active_indices, x)
        if self.is_random:
            self.log_method("gradients averaged over the model's random draws (EOT)")

    @property
    def active_indices(self) -> Tensor:
        """The indices of the active samples."""
        return self.is_active.nonzero()[:, 0]

    def log_method(self, description: str) -> None:
        """Add `description` to the result's log, unless it is there already."""
        if description not in self._log:
            self._log.append(description)

    def make_objective(self, loss: Loss, sample_indices: Tensor) -> Objective:
        """Return `loss` as the objective of runs on the samples at `sample_indices`."""
        criterion = self.problem.criterion.select_samples(sample_indices)
        return lambda logits, _, run_indices: loss(logits, criterion.labels[run_indices], criterion.targeted)

    def create_state(self, sample_indices: Tensor, surrogate: Model | None = None) -> AttackState:
        """Return an engine state with a row for each of `sample_indices`, on `surrogate` or the model."""
        problem = replace(self.problem.select_samples(sample_indices), model=surrogate or self.problem.model)
        return AttackState.from_problem(problem, self.generator, self.rng)

    def compute_clean_logits(self, model: Model, sample_indices: Tensor) -> Tensor:
        """Return the mean logits of `model` for the clean samples at `sample_indices`."""
        x = self.problem.inputs[sample_indices]
        return torch.stack([predict_in_batches(model, x) for _ in range(self.eot_samples)]).mean(0)

    def query_model(
        self,
        sample_indices: Tensor,
        candidates: Tensor,
        objective: Objective | None = None,
        surrogate: Model | None = None,
        run_indices: Tensor | None = None,
    ) -> QueryResult:
        """Evaluate candidates without recording them, and without host synchronization.

        Args:
            sample_indices: The sample of each candidate.
            candidates: The images to evaluate.
            objective: The function to differentiate. Without one, no gradient is computed.
            surrogate: The model to query. Default: the problem's model.
            run_indices: What `objective` receives for each candidate. Default: its index in `candidates`.

        Returns:
            The model's answers.
        """
        model = surrogate or self.problem.model
        count = len(candidates)
        if run_indices is None:
            run_indices = torch.arange(count, device=candidates.device)
        draw_count = self.eot_samples if self.is_random and model.is_random(self.problem.inputs) else 1
        batch_size = get_max_batch_size(candidates)
        if draw_count == 1 and count <= batch_size:
            return self._query_batch(model, sample_indices, candidates, objective, run_indices)

        value, margin, failure_count = candidates.new_zeros(3, count)
        gradient = torch.zeros_like(candidates) if objective else candidates
        for batch in torch.arange(count, device=candidates.device).repeat(draw_count).split(batch_size):
            query = self._query_batch(
                model, sample_indices[batch], candidates[batch], objective, run_indices[batch]
            )
            index_add_deterministic(value, batch, query.value, 1 / draw_count)
            index_add_deterministic(margin, batch, query.margin, 1 / draw_count)
            index_add_deterministic(failure_count, batch, (~query.is_adversarial).float())
            if objective:
                index_add_deterministic(gradient, batch, query.gradient, 1 / draw_count)
        return QueryResult(value, gradient, margin, failure_count == 0)

    def _query_batch(
        self,
        model: Model,
        sample_indices: Tensor,
        candidates: Tensor,
        objective: Objective | None,
        run_indices: Tensor,
    ) -> QueryResult:
        leaf = candidates.detach().requires_grad_(objective is not None)
        with torch.set_grad_enabled(objective is not None):
            logits, alarm = model.screen(leaf)
            value = objective(logits, alarm, run_indices) if objective else None
            gradient = candidates if value is None else _compute_finite_gradient(value, leaf)
        criterion = self.problem.criterion.select_samples(sample_indices)
        margin, is_adversarial = criterion.evaluate_outputs(
            logits.detach(), alarm.detach() if model.has_detector else None
        )
        return QueryResult(margin if value is None else value.detach(), gradient, margin, is_adversarial)

    def query_and_update(
        self,
        sample_indices: Tensor,
        candidates: Tensor,
        objective: Objective | None = None,
        surrogate: Model | None = None,
    ) -> QueryResult:
        """Evaluate candidates as `query_model` does, and record them. It synchronizes with the host."""
        query = self.query_model(sample_indices, candidates, objective, surrogate)
        self.attribute_passes(sample_indices)
        if surrogate in (None, self.problem.model):
            if objective:
                self.has_nonzero_gradient[sample_indices[query.gradient.flatten(1).any(1)]] = True
            self.record_candidates(sample_indices, candidates, query.margin, query.is_adversarial)
        else:
            is_promising = query.margin > 0
            self.submit_candidates(sample_indices[is_promising], candidates[is_promising])
        return query

    def submit_candidates(self, sample_indices: Tensor, candidates: Tensor) -> None:
        """Evaluate `candidates` for the samples at `sample_indices` on the unmodified model; record them."""
        if len(sample_indices):
            with use_original_model():
                self.query_and_update(sample_indices, candidates)

    def record_candidates(
        self, sample_indices: Tensor, candidates: Tensor, margin: Tensor, is_adversarial: Tensor
    ) -> None:
        """Keep the candidates that improve on their sample's best, and confirm the adversarial ones.

        Args:
            sample_indices: The sample of each candidate.
            candidates: Permitted images.
            margin: Their margins on the problem's model, or on an optimized copy of it.
            is_adversarial: Which of them fooled it.
        """
        confirmed = self._confirm_candidates(sample_indices, candidates, is_adversarial)
        margin = margin.index_fill(0, confirmed, torch.inf)
        improved = (margin > self.best_margin[sample_indices]).nonzero()[:, 0]
        if len(improved):
            self.best_margin.scatter_reduce_(0, sample_indices[improved], margin[improved], "amax")
            # Among a sample's equally good candidates the first is kept, so that runs are reproducible.
            best = improved[margin[improved] == self.best_margin[sample_indices[improved]]]
            samples, groups = sample_indices[best].unique(return_inverse=True)
            first = samples.scatter_reduce(0, groups, best, "amin", include_self=False)
            self.x_best[samples] = candidates[first]
        self.is_active.index_fill_(0, sample_indices[confirmed], False)
        for sample_index in sample_indices[confirmed].tolist():
            self._successful_stages[sample_index] = self.stage

    def _confirm_candidates(
        self, sample_indices: Tensor, candidates: Tensor, is_adversarial: Tensor
    ) -> Tensor:
        """Return the indices of the candidates of active samples that fool the unmodified model."""
        indices = (is_adversarial & self.is_active[sample_indices]).nonzero()[:, 0]
        repetitions = _RANDOM_CONFIRMATIONS if self.is_random else int(get_current_context().is_proposal)
        for _ in range(repetitions):
            if not len(indices):
                break
            with use_original_model():
                query = self.query_model(sample_indices[indices], candidates[indices])
            self.attribute_passes(sample_indices[indices])
            indices = indices[query.is_adversarial]
        return indices

    def _read_counter(self) -> np.ndarray:
        return np.array([self._counter.forward_count, self._counter.backward_count])

    def attribute_passes(self, sample_indices: Tensor) -> None:
        """Divide the passes since the previous call evenly among `sample_indices`."""
        passes = self._read_counter()
        share = (passes - self._attributed_passes) / max(len(sample_indices), 1)
        np.add.at(self._pass_counts, sample_indices.cpu().numpy(), share)
        self._attributed_passes = passes

    def create_result(self) -> AttackResult:
        """Return the best candidates, with each sample's successful stage and cost."""
        query_count, gradient_count = torch.from_numpy(self._pass_counts.T.copy())
        return replace(
            AttackResult.from_images(self.x_best, self._log),
            stage=list(self._successful_stages),
            query_count=query_count,
            gradient_count=gradient_count,
        )


def _compute_finite_gradient(value: Tensor, leaf: Tensor) -> Tensor:
    try:
        return backpropagate_to_input(value, leaf).nan_to_num_(0, 0, 0)
    except NoGradientError:
        return torch.zeros_like(leaf)
