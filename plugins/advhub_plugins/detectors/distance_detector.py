"""Distances between the members' outputs, and the detector that uses them."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.defenses import DefendedModel, Detector
from advhub.models import Model, Size
from advhub_plugins.detectors.ensemble_base import EnsembleDefendedModel, EnsembleDefense, FalseAlarmRate

Distance = Literal["l2", "entropy", "kl", "cosine", "correlation"]
Summary = Literal["mean", "max"]


def compute_distance_matrices(member_logits: Tensor, distance: Distance) -> Tensor:
    """Compute the distances between the members' probabilities.

    Args:
        member_logits: Logits of shape (members, images, classes).
        distance: The measure. `kl` is the mean of both directions.

    Returns:
        Distances of shape (images, members, members).
    """
    log_probabilities = member_logits.transpose(0, 1).log_softmax(2)
    probabilities = log_probabilities.exp()
    if distance in ("entropy", "kl"):
        entropy = -(probabilities * log_probabilities).sum(2, keepdim=True)
        if distance == "entropy":
            return (entropy - entropy.mT).abs()
        divergence = -entropy - probabilities @ log_probabilities.mT
        return ((divergence + divergence.mT) / 2).clamp_min(0)
    vectors = probabilities
    if distance == "correlation":
        vectors = vectors - vectors.mean(2, keepdim=True)
    if distance != "l2":
        vectors = F.normalize(vectors, dim=2)
    euclidean = torch.cdist(vectors, vectors, compute_mode="donot_use_mm_for_euclid_dist")
    # For unit vectors, 1 - cosine is half the squared distance.
    return euclidean if distance == "l2" else euclidean.square() / 2


class _DistanceDetectorModel(EnsembleDefendedModel, Detector):
    def __init__(self, model: Model, false_alarms: float, distance: Distance, summary: Summary) -> None:
        super().__init__(model, false_alarms)
        self.distance = distance
        self.summary = summary

    def compute_detection_score(self, x: Tensor, original_size: Size | None) -> tuple[Tensor, Tensor]:
        member_logits = self.compute_member_logits(x, original_size)
        distances = compute_distance_matrices(member_logits, self.distance).flatten(1)
        summary = distances.amax(1) if self.summary == "max" else distances.mean(1)
        return self.select_model_logits(member_logits, x, original_size), (summary + 1e-6).log()


@dataclass(frozen=True, kw_only=True)
class DistanceDetector(EnsembleDefense):
    """Reject an image on which the members' probabilities lie far apart. The defended model classifies.

    Args:
        transforms: Defenses, each of which becomes a member in front of the model. Default: seven mild
            transforms, or none if `members` is set.
        members: Other models, of any framework. Default: none.
        own: Whether the defended model itself is a member. Default: true.
        distance: `l2` (default), `entropy`, `kl`, `cosine` or `correlation`.
        summary: The score is the logarithm of the `mean` (default) or the `max` of all pairwise distances.
        false_alarms: The fraction of benign images to reject. Default: 0.05.
    """

    distance: Distance = "l2"
    summary: Summary = "mean"
    false_alarms: FalseAlarmRate = 0.05

    def wrap(self, model: Model) -> DefendedModel:
        """Build the detector around `model`."""
        detector = _DistanceDetectorModel(model, self.false_alarms, self.distance, self.summary)
        return detector.attach_members(self.create_members(model))
