"""Randomized smoothing as a defense."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from advhub import InputError
from advhub.defenses import Guard, SmoothedModel
from advhub.models import Model


@dataclass(frozen=True)
class Smoothing(Guard):
    """Answer with the class that wins most often under Gaussian noise, or abstain if its lead may be chance.

    Args:
        sigma: The noise's standard deviation, for pixels in [0, 1]. Train with the same. Default: 0.25.
        max_votes: The votes after which an undecided image is an abstention. Default: 2,048.
        alpha: The probability that an answer differs from the exact majority. Default: 0.001.
        gradient_votes: The number of noisy copies behind an attack's gradient. Default: 4.

    Raises:
        InputError: Even `max_votes` unanimous votes are not significant at `alpha`.
    """

    sigma: PositiveFloat = 0.25
    max_votes: PositiveInt = 2048
    alpha: Annotated[float, Field(ge=1e-8, lt=1)] = 0.001
    gradient_votes: PositiveInt = 4

    def __post_init__(self) -> None:
        if 0.5 ** (self.max_votes - 1) >= self.alpha:
            raise InputError(
                f"smoothing: with max_votes={self.max_votes} and alpha={self.alpha:g}, every image is an "
                "abstention. Raise either."
            )

    def wrap(self, model: Model) -> SmoothedModel:
        """Build the smoothed classifier of `model`."""
        return SmoothedModel(model, self.sigma, self.max_votes, self.alpha, self.gradient_votes)
