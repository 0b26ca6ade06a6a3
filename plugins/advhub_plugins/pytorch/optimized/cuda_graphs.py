"""Replays a network's forward and backward pass as CUDA graphs, one pair for each batch-size bucket."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from advhub.runtime import (
    CapturedGraph,
    capture_graph,
    compute_input_gradient,
    pad_to_bucket,
    run_and_detect_synchronization,
)

# A shape is captured on this call. Earlier calls run eagerly, and let cuDNN select its kernels.
_CAPTURE_CALL = 3


@dataclass
class _GraphPair:
    """Static tensors, and the graphs that read and write them."""

    x: Tensor
    forward: CapturedGraph[Tensor]
    output_gradient: Tensor | None = None
    backward: CapturedGraph[Tensor] | None = None


class GraphedFunction:
    """Calls a deterministic function of a batch, from CUDA graphs where it can be captured.

    Batches are padded whether or not they are replayed, so that the bits do not depend on earlier calls.

    Args:
        function: Maps a batch to one row for each image, independently of the other images.

    Attributes:
        is_capturable: False once a capture has failed. The function then runs eagerly.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.is_capturable = True
        self._function = function
        self._graphs: dict[Any, _GraphPair] = {}
        self._call_counts: Counter[Any] = Counter()
        # All graphs share one memory pool, so a replay overwrites the activations of the previous one.
        self._pool = torch.cuda.graph_pool_handle()
        self._activation_owner: object | None = None

    @property
    def graph_count(self) -> int:
        """The number of captured shapes."""
        return len(self._graphs)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the function's output for `x`, differentiable once with respect to `x`."""
        padded = pad_to_bucket(x)
        needs_gradient = x.requires_grad and torch.is_grad_enabled()
        graphs = self._get_graphs(padded, needs_gradient)
        if graphs is None:
            output = self._function(padded)
        elif needs_gradient:
            output = _GraphReplay.apply(padded, self, graphs)
        else:
            output = self._replay_forward(graphs, padded, None).clone()
        return output if padded is x else output[: len(x)]

    def _get_graphs(self, x: Tensor, needs_gradient: bool) -> _GraphPair | None:
        if not self.is_capturable or torch.cuda.is_current_stream_capturing():
            return None
        key = (x.shape, needs_gradient)
        self._call_counts[key] += 1
        if key not in self._graphs and self._call_counts[key] >= _CAPTURE_CALL:
            graphs = self._capture_graphs(x, needs_gradient)
            if graphs is None:
                self.is_capturable = False
            else:
                self._graphs[key] = graphs
        return self._graphs.get(key)

    def _capture_graphs(self, x: Tensor, needs_gradient: bool) -> _GraphPair | None:
        if needs_gradient not in {key[1] for key in self._graphs}:
            run_eagerly = (
                partial(compute_input_gradient, function=self._function) if needs_gradient else self._function
            )
            if run_and_detect_synchronization(lambda: run_eagerly(x.detach())):
                return None
        static_x = x.detach().clone().requires_grad_(needs_gradient)
        with torch.set_grad_enabled(needs_gradient):
            forward = capture_graph(lambda: self._function(static_x), x.device, self._pool)
        if forward is None:
            return None
        if not needs_gradient:
            return _GraphPair(static_x, forward)
        output_gradient = torch.zeros_like(forward.output)
        backward = capture_graph(
            lambda: torch.autograd.grad(forward.output, static_x, output_gradient)[0], x.device, self._pool
        )
        return _GraphPair(static_x.detach(), forward, output_gradient, backward) if backward else None

    def _replay_forward(self, graphs: _GraphPair, x: Tensor, owner: object | None) -> Tensor:
        graphs.x.copy_(x)
        self._activation_owner = owner
        return graphs.forward.replay_graph().detach()

    def _replay_backward(
        self, graphs: _GraphPair, x: Tensor, output_gradient: Tensor, owner: object
    ) -> Tensor:
        assert graphs.backward
        assert graphs.output_gradient is not None
        if self._activation_owner is not owner:
            self._replay_forward(graphs, x, owner)
        self._activation_owner = None  # the backward pass reuses the activations' memory
        graphs.output_gradient.copy_(output_gradient)
        return graphs.backward.replay_graph()


class _GraphReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: GraphedFunction, graphs: _GraphPair) -> Tensor:
        ctx.function = function
        ctx.graphs = graphs
        ctx.owner = object()
        ctx.save_for_backward(x)
        return function._replay_forward(graphs, x, ctx.owner).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = ctx.function._replay_backward(ctx.graphs, *ctx.saved_tensors, output_gradient, ctx.owner)
        return gradient.clone(), None, None
