"""GFCS (Lord et al., ICLR 2022): the surrogates' loss gradients first, and their coimage second."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from advhub.attacks import losses
from advhub.queries import Answer, GradientRequest, Query, QueryAttack, QueryLimit, Sample, Search

_STEP_FRACTION = 2.0 / 12.27  # the paper's step, divided by its budget


def _compute_victim_loss(sample: Sample, answer: Answer) -> float:
    """Return the margin or, as in the paper's targeted attack, the target's log-probability."""
    if not sample.criterion.targeted:
        return answer.margin
    return float(losses.cross_entropy(answer.logits[None], sample.criterion.labels, True))


def _compute_surrogate_loss(sample: Sample, answer: Answer, logits: Tensor) -> Tensor:
    labels = sample.criterion.labels
    if sample.criterion.targeted:
        return losses.cross_entropy(logits, labels, True)
    rival = answer.logits.index_fill(0, labels, -torch.inf).argmax()
    return logits[0, rival] - logits[0, labels]


@dataclass(frozen=True)
class GFCS(QueryAttack):
    """Steps each way along one surrogate's gradient, and keeps a step that the victim's scores favor.

    Once every surrogate has failed at a point, it tries gradients of random sums of their logits. The paper
    defines it under L2; under L∞, a step follows the gradient's sign.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
        step_size: The length of a step in the threat model's norm. Default: 0.163·eps, as in the paper.
    """

    queries: QueryLimit | None = None
    step_size: PositiveFloat | None = None
    needs_scores = True
    needs_surrogates = True

    def _try_direction(
        self, sample: Sample, best: Answer, gradient: Tensor
    ) -> Generator[Query, Any, Answer | None]:
        step_size = self.step_size or _STEP_FRACTION * sample.threat_model.require_eps()
        step = step_size * sample.threat_model.get_ascent_direction(gradient)
        for sign in (1, -1):
            answer: Answer = yield Query(sample.project(best.image + sign * step), "gfcs")
            if _compute_victim_loss(sample, answer) > _compute_victim_loss(sample, best):
                return answer
        return None

    def search_sample(self, sample: Sample) -> Search:
        """Return the search along the surrogates' gradients."""
        best = yield Query(sample.x, "gfcs")
        untried = list(sample.rng.permutation(len(sample.surrogates)))
        while True:
            if untried:
                surrogate_index = untried.pop()
                loss = partial(_compute_surrogate_loss, sample, best)
            else:
                surrogate_index = sample.rng.integers(len(sample.surrogates))
                loss = partial(torch.mul, sample.to_tensor(sample.rng.uniform(-1, 1, len(best.logits))))
            gradient = yield GradientRequest(sample.surrogates[surrogate_index], best.image, loss)
            improved = yield from self._try_direction(sample, best, gradient)
            if improved is not None:
                best = improved
                untried = list(sample.rng.permutation(len(sample.surrogates)))
