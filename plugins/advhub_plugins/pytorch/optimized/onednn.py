"""oneDNN's convolutions on weights that are packed once. torch's own repack them in each call."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
PostOp = tuple[str, tuple[float, ...], str]  # an activation that oneDNN applies to its output
NO_POST_OP: PostOp = ("none", (), "")
RELU: PostOp = ("relu", (), "")


def is_onednn_supported(compute_dtype: str) -> bool:
    """Return whether this build of torch has oneDNN kernels for `compute_dtype` on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    return compute_dtype != "bf16" or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class ConvParams(NamedTuple):
    """The geometry of a convolution, in oneDNN's order. With `output_padding`, it is transposed."""

    padding: Shape = (0, 0)
    stride: Shape = (1, 1)
    dilation: Shape = (1, 1)
    groups: int = 1
    output_padding: Shape | None = None

    def pack_weight(self, weight: Tensor, input_shape: Shape) -> Any:
        """Return `weight` in the layout that oneDNN prefers for inputs of `input_shape`."""
        if self.output_padding is None:
            return torch.ops.mkldnn._reorder_convolution_weight(weight, *self[:4], input_shape)
        return torch.ops.mkldnn._reorder_convolution_transpose_weight(
            weight, self.padding, self.output_padding, *self[1:4], input_shape
        )

    def run_convolution(
        self, x: Tensor, packed_weight: Tensor, bias: Tensor | None, post_op: PostOp, residual: Tensor | None
    ) -> Any:
        """Return `post_op` of the convolution of `x` plus `residual`."""
        if residual is not None:
            name, *arguments = post_op
            activation = None if post_op == NO_POST_OP else name
            return torch.ops.mkldnn._convolution_pointwise.binary(
                x, residual, packed_weight, bias, *self[:4], "add", None, activation, *arguments
            )
        if self.output_padding is None:
            return torch.ops.mkldnn._convolution_pointwise.default(
                x, packed_weight, bias, *self[:4], *post_op
            )
        return torch.ops.mkldnn._convolution_transpose_pointwise.default(
            x, packed_weight, bias, self.padding, self.output_padding, *self[1:4], *post_op
        )


@lru_cache(maxsize=2**14)
def _get_layout_id(weight_shape: Shape, params: ConvParams, input_shape: Shape, dtype: torch.dtype) -> bytes:
    """Identify oneDNN's preferred weight layout. Weights in any other are converted in each call."""
    packed_weight = params.pack_weight(torch.empty(weight_shape, dtype=dtype), input_shape)
    return bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed_weight).numpy())


class PackedWeights:
    """Convolution weights that are computed on first use, and packed once for each layout.

    Args:
        shape: The shape of the weights.
        compute_weight: Returns them.
    """

    def __init__(self, shape: Shape, compute_weight: Callable[[], Tensor]) -> None:
        self._shape = shape
        self._compute_weight = compute_weight
        self._weight_by_layout: dict[bytes, Tensor] = {}

    def __call__(
        self,
        x: Tensor,
        params: ConvParams,
        bias: Tensor | None = None,
        post_op: PostOp = NO_POST_OP,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return `post_op` of the convolution of `x` plus `residual`."""
        if params.output_padding and params.groups > 1:
            x = x.float()  # in bfloat16, oneDNN takes about fifteen times as long
        layout_id = _get_layout_id(self._shape, params, x.shape, x.dtype)
        if layout_id not in self._weight_by_layout:
            self._weight_by_layout[layout_id] = params.pack_weight(
                self._compute_weight().to(x.dtype), x.shape
            )
        output: Tensor = params.run_convolution(x, self._weight_by_layout[layout_id], bias, post_op, residual)
        return output
