"""BASES (Cai et al., NeurIPS 2022): a coordinate search over the weights of a surrogate ensemble."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from advhub.models import Model
from advhub.queries import QueryAttack, QueryBatch, QueryLimit
from advhub.threats import expand_to_image_dims
from advhub_plugins.blackbox.surrogate_walk import compute_surrogate_gradient

_STEP_FRACTION = 0.3  # of eps
_MAX_MARGIN = 200.0  # a surrogate that is fooled by more gives no gradient


@dataclass(frozen=True)
class BASES(QueryAttack):
    """Attacks a weighted ensemble of the surrogates, and lets the victim's scores choose the weights.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
        steps: The steps on the ensemble for each query. Default: 10.
        weight_step: The change of one weight in each query. Default: 0.1 divided by the number of
            surrogates, which is the paper's 0.005 for its 20.
    """

    queries: QueryLimit | None = None
    steps: PositiveInt = 10
    weight_step: PositiveFloat | None = None
    needs_scores = True
    needs_surrogates = True

    def _attack_ensemble(self, batch: QueryBatch, images: Tensor, weights: Tensor) -> Tensor:
        def compute_gradient(surrogate: Model, index: int) -> Tensor:
            def compute_loss(inputs: Tensor, rows: slice) -> Tensor:
                margins = batch.criterion.select_samples(rows).compute_margin(surrogate(inputs))
                return weights[rows, index] * margins.clamp(max=_MAX_MARGIN)

            return compute_surrogate_gradient(images, compute_loss)

        step_size = _STEP_FRACTION * batch.threat_model.require_eps()
        for _ in range(self.steps):
            gradient = torch.stack(list(map(compute_gradient, batch.surrogates, itertools.count()))).sum(0)
            direction = batch.threat_model.get_ascent_direction(gradient)
            images = batch.project_images(images.add(direction, alpha=step_size))
        return images

    def search_batch(self, batch: QueryBatch) -> None:
        """Raise and lower each weight in turn, and continue from the better of the two results."""
        surrogate_count = len(batch.surrogates)
        weight_step = self.weight_step or 0.1 / surrogate_count
        state = batch.buffers
        state["weights"] = batch.x.new_full((len(batch.x), surrogate_count), 1 / surrogate_count)
        state["images"] = batch.submit_queries(
            self._attack_ensemble(batch, batch.x, state["weights"]), "bases"
        ).images
        for index, sign in itertools.cycle(itertools.product(range(surrogate_count), (1, -1))):
            if not batch.remove_finished_samples():
                return
            weights = state["weights"].clone()
            weights[:, index] = (weights[:, index] + sign * weight_step).clamp_min(1e-6)
            weights = F.normalize(weights, p=1)
            answers = batch.submit_queries(self._attack_ensemble(batch, state["images"], weights), "bases")
            if sign == 1:
                state.update(
                    raised_weights=weights, raised_images=answers.images, raised_margins=answers.margins
                )
            else:
                is_better = answers.margins > state["raised_margins"]
                state["weights"] = weights.where(is_better[:, None], state["raised_weights"])
                state["images"] = answers.images.where(
                    expand_to_image_dims(is_better), state["raised_images"]
                )
