"""Searches: generators that attack one image each, whose requests are batched across images."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub.criteria import Criterion
from advhub.models import Model
from advhub.queries.access import Access
from advhub.queries.oracle import QueryOracle
from advhub.runtime import backpropagate_to_input, get_max_batch_size
from advhub.threats import ThreatModel


class Query(NamedTuple):
    """A request for the victim's `Answer`.

    Attributes:
        image: One image, with the shape (1, C, H, W). It may lie outside the threat model.
        stage: The name that the records show under `found_by` if this query succeeds.
    """

    image: Tensor
    stage: str


class Answer(NamedTuple):
    """The victim's answer to a `Query`, as far as the access level reveals it.

    Attributes:
        image: The image as it was sent: clipped, and rounded if the data is 8-bit.
        logits: One value for each class; see `Access.restrict_logits`.
        margin: The criterion's margin on `logits`. It is not positive for a rejected image.
        is_adversarial: Whether the answer satisfies the criterion, at any distance from the clean image.
        query_count: The number of queries for this sample so far, including this one.
    """

    image: Tensor
    logits: Tensor
    margin: float
    is_adversarial: bool
    query_count: int


class GradientRequest(NamedTuple):
    """A request for the gradient of `loss(surrogate(image))` in `image`. It costs no query.

    Attributes:
        surrogate: One of the problem's surrogates.
        image: One image, with the shape (1, C, H, W).
        loss: A function from the logits, with the shape (1, classes), to the value that is differentiated.
    """

    surrogate: Model
    image: Tensor
    loss: Callable[[Tensor], Tensor]


# It receives an `Answer` or a gradient for each request. It may return a status, such as `no-start`.
Search = Generator[Query | GradientRequest, Any, str | None]


def dither_images(images: Tensor, offsets: Tensor) -> Tensor:
    """Round `images` down to 8 bits, after adding `offsets` of less than one level."""
    return torch.add(offsets, images, alpha=255).floor_().clamp_(0, 255).div_(255)


@dataclass(frozen=True, eq=False)
class Sample:
    """All that a search knows beforehand.

    Attributes:
        x: The clean image, with the shape (1, C, H, W).
        criterion: Its label or target class.
        threat_model: The permitted perturbations.
        access: What the answers reveal.
        max_queries: The budget. The search is closed when it is spent, or at the first success.
        is_quantized: Whether queries are rounded to 8 bits.
        surrogates: The models whose gradients are free.
        target_example: An image that the victim assigns to the target class, if one is known.
        rng: This sample's own random number generator.
    """

    x: Tensor
    criterion: Criterion
    threat_model: ThreatModel
    access: Access
    max_queries: int
    is_quantized: bool
    surrogates: Sequence[Model]
    target_example: Tensor | None
    rng: np.random.Generator

    @cached_property
    def project(self) -> Callable[[Tensor], Tensor]:
        """The projection onto the permitted set around `x`. It may overwrite its argument."""
        return self.threat_model.make_projector(self.x)

    def to_tensor(self, values: Any) -> Tensor:
        """Return `values`, such as draws of `rng`, with the dtype and device of `x`."""
        return torch.as_tensor(values, dtype=self.x.dtype, device=self.x.device)

    @cached_property
    def _dither_offsets(self) -> Tensor:
        return self.to_tensor(self.rng.uniform(0.01, 0.99, self.x.shape))

    def dither_image(self, image: Tensor) -> Tensor:
        """Round `image` with a fixed threshold for each value, so that changes under one level count."""
        return dither_images(image, self._dither_offsets) if self.is_quantized else image.clamp(0, 1)


@torch.enable_grad()
def _compute_gradients(requests: dict[int, GradientRequest]) -> dict[int, Tensor]:
    """Serve one batch of requests for the same surrogate."""
    leaf = torch.cat([request.image for request in requests.values()]).detach().requires_grad_()
    logits = next(iter(requests.values())).surrogate(leaf)
    values = [
        request.loss(row).sum() for request, row in zip(requests.values(), logits.split(1), strict=True)
    ]
    gradients = backpropagate_to_input(torch.stack(values), leaf).nan_to_num_(0, 0, 0)
    return dict(zip(requests, gradients.split(1), strict=True))


def _serve_gradient_requests(requests: dict[int, GradientRequest]) -> dict[int, Tensor]:
    """Serve the requests for the surrogate that has most. The others wait, and so form larger batches."""
    indices_by_surrogate = defaultdict(list)
    for index, request in requests.items():
        indices_by_surrogate[request.surrogate].append(index)
    indices = max(indices_by_surrogate.values(), key=len)
    batch_size = get_max_batch_size(requests[indices[0]].image)
    return _compute_gradients({index: requests[index] for index in indices[:batch_size]})


def _serve_queries(oracle: QueryOracle, queries: dict[int, Query]) -> dict[int, Answer]:
    indices = list(queries)
    images, stages = zip(*queries.values(), strict=True)
    answers = oracle.submit_queries(indices, torch.cat(images), stages)
    query_counts = [oracle.query_counts[index] for index in indices]
    # Copies, as a view that a search keeps would hold the whole batch in memory.
    sent_images = [image.clone() for image in answers.images.split(1)]
    columns = (
        sent_images,
        answers.logits,
        answers.margins.tolist(),
        answers.is_adversarial.tolist(),
        query_counts,
    )
    return dict(zip(indices, map(Answer, *columns), strict=True))


def run_searches(oracle: QueryOracle, searches: Mapping[int, Search]) -> dict[int, str]:
    """Run searches side by side, until each has returned, succeeded or spent its budget.

    Args:
        oracle: Answers the queries.
        searches: The searches, by sample index.

    Returns:
        The statuses that searches returned, by sample index.
    """
    statuses = {}
    queries: dict[int, Query] = {}
    gradient_requests: dict[int, GradientRequest] = {}
    responses: dict[int, Any] = dict.fromkeys(searches)
    while responses:
        for index, response in responses.items():
            gradient_requests.pop(index, None)
            if not oracle.count_remaining_queries(index):
                searches[index].close()
                continue
            try:
                request = searches[index].send(response)
            except StopIteration as stop:
                if stop.value:
                    statuses[index] = stop.value
                continue
            if isinstance(request, Query):
                queries[index] = request
            else:
                gradient_requests[index] = request
        if gradient_requests:
            responses = _serve_gradient_requests(gradient_requests)
        else:
            responses = _serve_queries(oracle, dict(sorted(queries.items()))) if queries else {}
            queries.clear()
    return statuses
