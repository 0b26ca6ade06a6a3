"""The vote detector, which answers by majority for the images that it accepts."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from advhub import InputError
from advhub.defenses import DefendedModel, Detector
from advhub.models import Model, Size
from advhub_plugins.detectors.ensemble_base import EnsembleDefendedModel, EnsembleDefense, FalseAlarmRate
from advhub_plugins.detectors.transform_ensemble import (
    combine_logits,
    count_votes,
    create_soft_vote_surrogate,
)

_DEFAULT_SHARE = 0.75
_THRESHOLD_MARGIN = 2e-4  # accepts an image on which exactly `share` of the members agree


class _VoteDetectorModel(EnsembleDefendedModel, Detector):
    def compute_detection_score(self, x: Tensor, original_size: Size | None) -> tuple[Tensor, Tensor]:
        member_logits = self.compute_member_logits(x, original_size)
        vote_count, majority_class = count_votes(member_logits).max(1)
        if not self.false_alarms:  # a calibrated detector keeps the tie-breaker, so that it can meet any rate
            vote_count = vote_count.floor()
        disagreement = 1 - vote_count / len(member_logits)
        # Votes have no gradient, so the score takes that of the members' cross-entropy.
        loss = -member_logits.log_softmax(2).mean(0).gather(1, majority_class[:, None])[:, 0]
        return combine_logits(member_logits, "majority"), disagreement + (loss - loss.detach())

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        return create_soft_vote_surrogate(self) | super().get_surrogates(x)


@dataclass(frozen=True, kw_only=True)
class VoteDetector(EnsembleDefense):
    """Reject an image on which too few members agree, and otherwise answer by majority.

    Args:
        transforms: Defenses, each of which becomes a member in front of the model. Default: seven mild
            transforms, or none if `members` is set.
        members: Other models, of any framework. Default: none.
        own: Whether the defended model itself is a member. Default: true.
        share: The fraction of the members that must agree. Default: 0.75.
        false_alarms: The fraction of benign images to reject. If set, it calibrates the threshold instead of
            `share`. Default: unset.

    Raises:
        InputError: Both `share` and `false_alarms` are set.
    """

    share: Annotated[float, Field(gt=0, le=1)] | None = None
    false_alarms: FalseAlarmRate | None = None

    def __post_init__(self) -> None:
        if self.share and self.false_alarms:
            raise InputError(
                f"vote-detector: set either share ({self.share}) or false_alarms ({self.false_alarms}), "
                "not both."
            )

    def wrap(self, model: Model) -> DefendedModel:
        """Build the detector around `model`."""
        threshold = None if self.false_alarms else 1 - (self.share or _DEFAULT_SHARE) + _THRESHOLD_MARGIN
        detector = _VoteDetectorModel(model, self.false_alarms or 0, threshold)
        return detector.attach_members(self.create_members(model))
