"""Five strategies that combine the members' outputs."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from advhub.models import Model, ModelOutput, Size
from advhub_plugins.detectors.ensemble_base import EnsembleDefendedModel, EnsembleDefense

Strategy = Literal["random", "majority", "top-2", "mean-probability", "mean-logit"]

_SOFT_VOTE_SURROGATE = "the members' mean logits in place of their votes"
_VOTES_PER_MEMBER = {"majority": 1, "top-2": 2}


def count_votes(member_logits: Tensor, votes_per_member: int = 1) -> Tensor:
    """Count the members' votes.

    Args:
        member_logits: Logits of shape (members, images, classes).
        votes_per_member: Each member votes for this many of its top classes.

    Returns:
        For each image and class, the vote count plus half the mean probability, which breaks ties.
    """
    ballots = torch.zeros_like(member_logits).scatter_(2, member_logits.topk(votes_per_member, 2).indices, 1)
    return ballots.sum(0) + member_logits.detach().softmax(2).mean(0) / 2


def combine_logits(member_logits: Tensor, strategy: Strategy) -> Tensor:
    """Combine the members' logits.

    Args:
        member_logits: Logits of shape (members, images, classes).
        strategy: See `TransformEnsemble`.

    Returns:
        One row of logits for each image. Votes have the gradient of the mean logits.
    """
    member_count, image_count, _ = member_logits.shape
    if strategy == "mean-probability":
        return member_logits.log_softmax(2).logsumexp(0) - math.log(member_count)
    if strategy == "random":
        member_indices = torch.randint(member_count, (image_count,), device=member_logits.device)
        return member_logits[member_indices, torch.arange(image_count, device=member_logits.device)]
    mean_logits = member_logits.mean(0)
    if strategy == "mean-logit":
        return mean_logits
    votes = count_votes(member_logits, _VOTES_PER_MEMBER[strategy])
    return votes.clamp_min(1e-30).log() + (mean_logits - mean_logits.detach())


class TransformEnsembleModel(EnsembleDefendedModel):
    """Answers with a combination of its members' logits.

    Args:
        model: The defended model.
        strategy: See `TransformEnsemble`.
    """

    def __init__(self, model: Model, strategy: Strategy) -> None:
        super().__init__(model)
        self.strategy = strategy

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Combine the members' logits, and pass on their highest alarm; see `Model.screen`."""
        member_logits, alarm = self.screen_members(x, original_size)
        return ModelOutput(combine_logits(member_logits, self.strategy), alarm)

    def get_surrogates(self, x: Tensor) -> dict[str, Model]:
        """Add the mean of the logits as a surrogate for votes; see `Model.get_surrogates`."""
        surrogates = super().get_surrogates(x)
        return (
            create_soft_vote_surrogate(self) | surrogates
            if self.strategy in _VOTES_PER_MEMBER
            else surrogates
        )


def create_soft_vote_surrogate(model: EnsembleDefendedModel) -> dict[str, Model]:
    """Return the surrogate that averages the logits of the members of `model`, under its name."""
    surrogate = TransformEnsembleModel(model.model, "mean-logit").attach_members(model.get_members())
    return {_SOFT_VOTE_SURROGATE: surrogate}


@dataclass(frozen=True, kw_only=True)
class TransformEnsemble(EnsembleDefense):
    """Combine the outputs of the model, of the model behind several transforms, and of other models.

    Args:
        transforms: Defenses, each of which becomes a member in front of the model. Default: seven mild
            transforms, or none if `members` is set.
        members: Other models, of any framework. Default: none.
        own: Whether the defended model itself is a member. Default: true.
        strategy: `majority` (default) or `top-2` votes, `mean-probability`, `mean-logit`, or one `random`
            member for each image.
    """

    strategy: Strategy = "majority"

    def wrap(self, model: Model) -> TransformEnsembleModel:
        """Build the ensemble around `model`."""
        return TransformEnsembleModel(model, self.strategy).attach_members(self.create_members(model))
