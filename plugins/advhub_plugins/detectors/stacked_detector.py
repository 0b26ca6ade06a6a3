"""A small network that recognizes adversarial images from the members' outputs."""

import warnings
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import advhub
from advhub.attacks import AttackProblem
from advhub.defenses import DefendedModel, Detector
from advhub.metrics import Array
from advhub.models import Model, Size, as_tensor_like
from advhub.runtime import get_current_context, predict_in_batches
from advhub.threats import ThreatModel
from advhub_plugins.detectors.ensemble_base import EnsembleDefendedModel, EnsembleDefense, FalseAlarmRate

_TOP_CLASS_COUNT = 10
_HIDDEN_UNIT_COUNT = 64
_MIN_SUCCESS_COUNT = 10  # with fewer successes, failed attacks are training examples too
_PARAMETER_NAMES = ("inner_weights", "outer_weights", "inner_bias", "outer_bias")


def _extract_features(member_logits: Tensor) -> Tensor:
    """Take each member's outputs for the first member's top classes, so that training serves any class."""
    top_classes = member_logits[0].topk(min(_TOP_CLASS_COUNT, member_logits.shape[2])).indices
    log_probabilities = member_logits.log_softmax(2).gather(2, top_classes.expand(len(member_logits), -1, -1))
    log_probabilities = log_probabilities.transpose(0, 1).flatten(1)
    return torch.cat([log_probabilities.exp(), torch.log1p(-log_probabilities) / 2], 1)


class _StackedDetectorModel(EnsembleDefendedModel, Detector):
    requires_training = True

    def __init__(self, model: Model, false_alarms: float, attack: str, eps: float | None) -> None:
        super().__init__(model, false_alarms)
        self.fitted_on = attack
        self.eps = eps

    def _generate_training_images(self, x: Tensor, threat_model: ThreatModel, seed: int) -> Tensor:
        y = predict_in_batches(self.model, x).argmax(1)
        threat_model = replace(threat_model, eps=self.eps or threat_model.eps)
        problem = AttackProblem.from_inputs(self.model, x, y, threat_model)
        x_adv = (
            advhub.attack(self.fitted_on).generate(problem, replace(get_current_context(), seed=seed)).x_adv
        )
        is_success = problem.criterion.is_satisfied(predict_in_batches(self.model, x_adv).argmax(1))
        return x_adv[is_success] if is_success.sum() >= _MIN_SUCCESS_COUNT else x_adv

    def train_parameters(self, x: Tensor, threat_model: ThreatModel, seed: int) -> dict[str, Array]:
        images = torch.cat([x, self._generate_training_images(x, threat_model, seed)])
        features = predict_in_batches(
            lambda batch: _extract_features(self.compute_member_logits(batch)), images
        )
        classifier = MLPClassifier(
            (_HIDDEN_UNIT_COUNT,), alpha=1e-2, learning_rate_init=3e-3, max_iter=300, random_state=seed
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            classifier.fit(features.cpu().numpy(), np.arange(len(features)) >= len(x))
        return dict(zip(_PARAMETER_NAMES, [*classifier.coefs_, *classifier.intercepts_], strict=True))

    def compute_detection_score(self, x: Tensor, original_size: Size | None) -> tuple[Tensor, Tensor]:
        member_logits = self.compute_member_logits(x, original_size)
        hidden_weights, output_weights, hidden_bias, output_bias = (
            as_tensor_like(member_logits, self.state[name]) for name in _PARAMETER_NAMES
        )
        hidden = (_extract_features(member_logits) @ hidden_weights + hidden_bias).relu()
        score = hidden @ output_weights + output_bias
        return self.select_model_logits(member_logits, x, original_size), score[:, 0]


@dataclass(frozen=True, kw_only=True)
class StackedDetector(EnsembleDefense):
    """Reject an image by a classifier trained on the members' outputs. The defended model classifies.

    With one other model in `members`, it is the bi-model detector.

    Args:
        transforms: Defenses, each of which becomes a member in front of the model. Default: seven mild
            transforms, or none if `members` is set.
        members: Other models, of any framework. Default: none.
        own: Whether the defended model itself is a member. Default: true.
        attack: The attack that generates its adversarial training images. Default: `fgsm`.
        eps: That attack's budget, for pixels in [0, 1]. Default: the run's largest.
        false_alarms: The fraction of benign images to reject. Default: 0.05.
    """

    attack: str = "fgsm"
    eps: Annotated[float, Field(gt=0)] | None = None
    false_alarms: FalseAlarmRate = 0.05

    def wrap(self, model: Model) -> DefendedModel:
        """Build the detector around `model`."""
        advhub.attack(self.attack)  # validates the name before any work
        detector = _StackedDetectorModel(model, self.false_alarms, self.attack, self.eps)
        return detector.attach_members(self.create_members(model))
