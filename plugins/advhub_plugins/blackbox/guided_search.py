"""Searches whose proposals are crossovers: the best image, with one square from a walk on the surrogates.

Two images that fool the surrogates equally differ in their effect on the victim, region by region. Keeping
the better version of each region gains on the victim without losing what transfers.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.models import as_tensor_like
from advhub.queries import OracleAnswers, QueryBatch
from advhub.threats import expand_to_image_dims
from advhub_plugins.blackbox.square import SquareProposer
from advhub_plugins.blackbox.surrogate_walk import SurrogateWalk

# A bandit selects each proposal. Its arms are a crossover for each side, as a fraction of the image's, and
# last Square Attack's own proposal, which needs no useful surrogate. A side of 2 covers the whole image.
_CROSSOVER_SIDES = (2.0, 0.6, 0.35, 0.2)
_ARM_PRIORS = (3.0, 1.5, 1.0, 0.7, 0.5)  # an untried arm's gain, relative to the mean gain
_GAIN_DECAY = 0.98  # for each query
_ARM_EXPONENT = 2.0  # an arm's probability is proportional to this power of its mean gain
_RIVAL_TEMPERATURE = 0.5
_REWEIGHTING_QUERIES = 8  # each costs one forward pass of each surrogate

# With labels, a perturbation is rated by the least magnification at which it fools the victim.
_PROBE_SCALES = (1.5, 2.25, 1.0, 3.5, 6.0, 12.0)
_TARGETED_PROBE_SCALES = (1.0, 1.5, 1.0, 2.25)
_LOG_REDUCTION_RANGE = (0.005, 1.0)  # by which a query lowers the best magnification
_REDUCTION_GROWTH = 2.0  # after an adversarial answer
_REDUCTION_DECAY = 0.7  # after any other
_DIRECT_QUERY_INTERVAL = 4  # every such query is the walk's own image, within the budget


class GuidedSearch(ABC):
    """Advances the walk, proposes one image for each row, and rewards the arm that proposed it.

    Args:
        batch: The samples. Its buffers hold the search's state.
        walk: The source of the crossovers.
        answers: The answers to the first query, which was the walk's start.
    """

    def __init__(self, batch: QueryBatch, walk: SurrogateWalk, answers: OracleAnswers) -> None:
        self._batch = batch
        self._walk = walk
        self._square_proposer = SquareProposer(batch)
        self._state = batch.buffers
        self._state.update(
            best_images=answers.images,
            arm_gains=batch.x.new_zeros(len(batch.x), len(_ARM_PRIORS)),
            arm_counts=batch.x.new_zeros(len(batch.x), len(_ARM_PRIORS)),
        )
        self._initialize_state(answers)

    @abstractmethod
    def _initialize_state(self, answers: OracleAnswers) -> None:
        """Set the buffer `class_weights`, and the subclass's own."""

    @abstractmethod
    def _submit_next_queries(self) -> None:
        """Make one query for each row."""

    def run_until(self, query_count: float) -> None:
        """Query until each sample is finished, or the batch has made `query_count` queries."""
        while self._batch.remove_finished_samples() and self._batch.query_count < query_count:
            self._walk.take_steps(self._state["class_weights"])
            self._submit_next_queries()

    def _select_arms(self) -> Tensor:
        gains = self._state["arm_gains"]
        counts = self._state["arm_counts"]
        mean_gain = (gains.sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp_min(1)).clamp_min(1e-20)
        relative_gains = (gains / mean_gain + as_tensor_like(gains, _ARM_PRIORS)) / (counts + 1)
        gumbel_noise = as_tensor_like(gains, self._batch.rng.gumbel(size=len(_ARM_PRIORS)))
        return (_ARM_EXPONENT * relative_gains.log() + gumbel_noise).argmax(1)

    def _reward_arms(self, arms: Tensor, gains: Tensor) -> None:
        is_selected = F.one_hot(arms, len(_ARM_PRIORS))
        self._state["arm_gains"].mul_(_GAIN_DECAY).add_(is_selected * gains[:, None])
        self._state["arm_counts"].mul_(_GAIN_DECAY).add_(is_selected)

    def _sample_masks(self, arms: Tensor) -> Tensor:
        """Return each row's square. It may extend beyond the border, so that pixels there are covered too."""
        batch = self._batch
        sides = np.array([*_CROSSOVER_SIDES, 0])[:, None]
        centers = 0.5 + batch.rng.uniform(-0.5, 0.5, 2) * (1 - sides / 2)
        geometry = as_tensor_like(batch.x, np.hstack([centers, sides / 2]))[arms]
        row_mask, column_mask = (
            ((torch.arange(length, device=arms.device) + 0.5) / length - geometry[:, axis, None]).abs()
            < geometry[:, 2:]
            for axis, length in enumerate(batch.x.shape[2:])
        )
        return row_mask[:, None, :, None] & column_mask[:, None, None, :]

    def _propose_images(self, arms: Tensor) -> tuple[Tensor, list[str]]:
        """Return a permitted image for each row, and the name of its stage."""
        best_images = self._state["best_images"]
        masks = self._sample_masks(arms)
        crossovers = self._batch.project_images(self._state["walk_images"].where(masks, best_images))
        is_square = arms == len(_CROSSOVER_SIDES)
        squares = self._square_proposer.propose_images(best_images)
        stages = ["square" if value else "surrogates" for value in is_square.tolist()]
        return squares.where(expand_to_image_dims(is_square), crossovers), stages

    def _accept_rows(self, is_accepted: Tensor, **values: Tensor) -> None:
        """Store the accepted rows of `values` in the buffers of the same names."""
        for name, value in values.items():
            self._state[name] = value.where(is_accepted.view(-1, *[1] * (value.ndim - 1)), self._state[name])

    def _compute_class_weights(self, logits: Tensor) -> Tensor:
        """Return +1 shared among the best wrong classes and -1 for the label; the negative for a target."""
        criterion = self._batch.criterion
        labels = criterion.labels[:, None]
        rival_logits = (
            (logits.nan_to_num(0, 0) / _RIVAL_TEMPERATURE).nan_to_num().scatter(1, labels, -math.inf)
        )
        weights = rival_logits.softmax(1).scatter(1, labels, -1)
        return -weights if criterion.targeted else weights


class ScoreSearch(GuidedSearch):
    """Accepts each proposal that does not lower the victim's margin."""

    def _initialize_state(self, answers: OracleAnswers) -> None:
        self._state.update(margins=answers.margins, class_weights=self._compute_class_weights(answers.logits))

    def _submit_next_queries(self) -> None:
        arms = self._select_arms()
        answers = self._batch.submit_queries(*self._propose_images(arms))
        gains = answers.margins - self._state["margins"]
        self._reward_arms(arms, gains.nan_to_num(0, 0, 0).clamp(0, 1e6))
        self._accept_rows(
            answers.margins >= self._state["margins"],
            best_images=answers.images,
            margins=answers.margins,
            class_weights=self._compute_class_weights(answers.logits),
        )
        if len(self._batch.surrogates) > 1 and self._batch.query_count <= 1 + _REWEIGHTING_QUERIES:
            self._walk.update_surrogate_weights(answers)


class LabelSearch(GuidedSearch):
    """Accepts each proposal that fools the victim at a lower magnification than the best image needs.

    Such a query lies beyond the budget. Its answer also reveals the wrong class that the walk moves toward.
    """

    def _initialize_state(self, answers: OracleAnswers) -> None:
        logits = torch.zeros_like(answers.logits)
        self._state.update(
            class_weights=self._compute_class_weights(logits),
            scales=torch.full_like(answers.margins, math.inf),
            log_reductions=torch.full_like(answers.margins, _LOG_REDUCTION_RANGE[1]),
        )

    def _submit_next_queries(self) -> None:
        batch = self._batch
        state = self._state
        probe_scales = _TARGETED_PROBE_SCALES if batch.criterion.targeted else _PROBE_SCALES
        has_scale = state["scales"].isfinite()
        is_direct = batch.query_count % _DIRECT_QUERY_INTERVAL == 0
        is_rated = has_scale & (not is_direct)
        scales = (state["scales"] / state["log_reductions"].exp()).clamp_min(1).where(is_rated, 1)
        scales = scales.where(has_scale, probe_scales[(batch.query_count - 1) % len(probe_scales)])
        arms = self._select_arms() * is_rated
        images, stages = self._propose_images(arms)
        magnified = batch.dither_images(batch.x.lerp(images, expand_to_image_dims(scales)))
        answers = batch.submit_queries(magnified.where(expand_to_image_dims(scales > 1), images), stages)

        is_accepted = answers.is_adversarial
        self._reward_arms(arms, (is_accepted & is_rated).to(scales))
        factors = torch.where(is_accepted, _REDUCTION_GROWTH, _REDUCTION_DECAY).where(is_rated, 1)
        class_weights = self._compute_class_weights(answers.logits)
        self._accept_rows(is_accepted, best_images=images, scales=scales, class_weights=class_weights)
        log_reductions = (state["log_reductions"] * factors).minimum(state["scales"].log())
        state["log_reductions"] = log_reductions.clamp_(*_LOG_REDUCTION_RANGE)
