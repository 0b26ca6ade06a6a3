"""TRADES: a trade-off between clean accuracy and robustness."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from advhub.attacks import Attack, AttackProblem, BatchContext, ModelLoss
from advhub.models import Model
from advhub.runtime import ExecutionContext, predict_in_batches
from advhub_plugins.recipes.pgd_at import PgdTraining, create_training_pgd

_DEFAULT_STEPS = 10


def _compute_divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """Return KL(softmax(`clean_logits`) ‖ softmax(`logits`)) for each row."""
    terms = F.kl_div(logits.log_softmax(1), clean_logits.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1)


@dataclass(frozen=True, eq=False)
class _DivergenceLoss(ModelLoss):
    clean_logits: Tensor

    def __call__(self, model: Model, images: Tensor, batch: BatchContext) -> Tensor:
        return _compute_divergence(self.clean_logits[batch.sample_index], model(images))


class Trades(PgdTraining):
    """Minimize CE(x) + beta · KL(p(x) ‖ p(x_adv)), where x_adv maximizes that divergence.

    Args:
        beta: The weight of the divergence. Default: 6.
        steps: The number of PGD steps on the divergence. Default: 10.
        attack: Any registered attack or attack function, which then finds x_adv with its own loss.
            Default: none.
    """

    def __init__(
        self, beta: PositiveFloat = 6.0, steps: PositiveInt | None = None, attack: Any = None
    ) -> None:
        super().__init__(steps, attack)
        self._beta = beta

    def create_attack(self, problem: AttackProblem, progress: float) -> Attack:
        """Return PGD on the divergence from the clean predictions; see `PgdTraining.create_attack`."""
        loss = _DivergenceLoss(predict_in_batches(problem.model, problem.inputs))
        return replace(create_training_pgd(self._steps or _DEFAULT_STEPS), loss=loss)

    def create_inputs(self, problem: AttackProblem, context: ExecutionContext, progress: float) -> Tensor:
        """Return the clean batch, followed by the attacked one; see `Recipe.create_inputs`."""
        return torch.cat([problem.inputs, super().create_inputs(problem, context, progress)])

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Add the weighted divergence to the clean cross-entropy; see `Recipe.compute_loss`."""
        clean_logits, adversarial_logits = logits.chunk(2)
        divergence = _compute_divergence(clean_logits, adversarial_logits).mean()
        return F.cross_entropy(clean_logits, labels) + self._beta * divergence
