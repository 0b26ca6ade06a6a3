"""Square Attack (Andriushchenko et al., ECCV 2020) under a query budget."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advhub.models import as_tensor_like
from advhub.queries import SQUARE_SAMPLERS, QueryAttack, QueryBatch, QueryLimit, compute_square_side
from advhub.threats import expand_to_image_dims

_MIN_PHOTO_SIDE = 96
_PHOTO_FRACTION = 0.05
_SMALL_IMAGE_FRACTION = 0.1


class SquareProposer:
    """Proposes Square Attack's images. All rows share each random draw.

    Args:
        batch: The samples.
        initial_fraction: See `share` of `SquareSearch`.
    """

    def __init__(self, batch: QueryBatch, initial_fraction: float | None = None) -> None:
        is_photo = min(batch.x.shape[2:]) >= _MIN_PHOTO_SIDE
        self._initial_fraction = initial_fraction or (_PHOTO_FRACTION if is_photo else _SMALL_IMAGE_FRACTION)
        self._batch = batch
        self._sampler = SQUARE_SAMPLERS[batch.threat_model.norm](
            batch.threat_model, lambda high: int(batch.rng.integers(high)), self._sample_signs
        )

    def _sample_signs(self, column_count: int) -> Tensor:
        x = self._batch.x
        return as_tensor_like(x, self._batch.rng.integers(0, 2, (1, x.shape[1], 1, column_count)) * 2 - 1)

    def propose_initial_images(self) -> Tensor:
        """Return the images with random vertical stripes under L∞, or a grid of random dipoles under L2."""
        x = self._batch.x
        return (x + self._sampler.sample_initial_perturbation(x)).clamp_(0, 1)

    def propose_images(self, images: Tensor) -> Tensor:
        """Return copies of the permitted `images`, with one square resampled. It shrinks with each query."""
        batch = self._batch
        side = compute_square_side(batch.x, self._initial_fraction, batch.query_count)
        delta = images - batch.x
        if batch.threat_model.norm != "linf":
            return self._sampler.modify_perturbation(delta, side).add_(batch.x).clamp_(0, 1)
        square = self._sampler.modify_perturbation(torch.zeros_like(delta[:1]), side)
        is_inside = square != 0
        # An unchanged image would waste a query, so it gets the opposite signs.
        changes = (batch.x + square).clamp_(0, 1).sub_(images).mul_(is_inside).abs_().amax((1, 2, 3), True)
        signs = torch.where(changes > batch.threat_model.require_eps() / 2, 1.0, -1.0)
        return delta.mul_(~is_inside).addcmul_(signs, square).add_(batch.x).clamp_(0, 1)


def search_squares(batch: QueryBatch, initial_fraction: float | None = None) -> None:
    """Run Square Attack on `batch`. `initial_fraction` is the `share` of `SquareSearch`."""
    proposer = SquareProposer(batch, initial_fraction)
    best = batch.buffers
    answers = batch.submit_queries(proposer.propose_initial_images(), "square")
    best.update(images=answers.images, margins=answers.margins)
    while batch.remove_finished_samples():
        answers = batch.submit_queries(proposer.propose_images(best["images"]), "square")
        is_accepted = answers.margins >= best["margins"]  # with ties, so that the search crosses plateaus
        best["images"] = answers.images.where(expand_to_image_dims(is_accepted), best["images"])
        best["margins"] = answers.margins.maximum(best["margins"])


@dataclass(frozen=True)
class SquareSearch(QueryAttack):
    """Random search that changes one square at a time. In a black-box audit, `square` selects it too.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
        share: The fraction of the image that the first squares cover. Default: 0.05 from 96 pixels up, and
            0.1 for smaller images.
    """

    queries: QueryLimit | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None
    needs_scores = True

    def search_batch(self, batch: QueryBatch) -> None:
        """Run the random search."""
        search_squares(batch, self.share)
