"""Convolutions on frozen weights, for a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advhub_plugins.pytorch.optimized import winograd
from advhub_plugins.pytorch.optimized.activations import InplaceActivation
from advhub_plugins.pytorch.optimized.base import flush_denormals
from advhub_plugins.pytorch.optimized.fused_conv import FusedConv2d, has_symmetric_zero_padding
from advhub_plugins.pytorch.optimized.onednn import NO_POST_OP, RELU, ConvParams, PackedWeights


class PackedConv2d(FusedConv2d):
    """A convolution whose weights are packed once for each direction.

    Args:
        conv: The convolution to replace.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self.weight = flush_denormals(conv.weight)
        self.bias = None if conv.bias is None else flush_denormals(conv.bias)
        self._bfloat16_bias = None if self.bias is None else self.bias.bfloat16()
        self._backward_padding = tuple(
            span - padding for span, padding in zip(self.spans, self.params.padding, strict=True)
        )
        self._forward_weights = PackedWeights(self.weight.shape, self.weight.detach)
        self._transposed_weights = PackedWeights(self.weight.shape, self.weight.detach)
        flipped_shape = (conv.in_channels, conv.out_channels // conv.groups, *conv.kernel_size)
        self._flipped_weights = PackedWeights(flipped_shape, self._compute_flipped_weight)

    def _compute_flipped_weight(self) -> Tensor:
        """Return the weights of the convolution that computes the input's gradient at stride 1."""
        grouped = torch.unflatten(self.weight, 0, (self.params.groups, -1))
        return grouped.transpose(1, 2).flatten(0, 1).flip(2, 3)

    def compute_forward(
        self, x: Tensor, residual: Tensor | None, activation: InplaceActivation | None
    ) -> tuple[Tensor, Tensor | None]:
        """Run the convolution, with the sum and the activation in the same oneDNN call where possible."""
        bias = self.bias
        if torch.is_autocast_enabled("cpu"):  # the runner permits only bfloat16
            x = x.bfloat16()
            residual = None if residual is None else residual.bfloat16()
            bias = self._bfloat16_bias
        output = self._run_specialized_kernel(x, is_backward=False)
        if output is None:
            post_op = activation and activation.spec.post_op
            if post_op and (residual is None or post_op == RELU):
                output = self._forward_weights(x, self.params, bias, post_op, residual)
                return output, output
            output = self._forward_weights(x, self.params, bias, NO_POST_OP, residual)
        elif residual is not None:
            output += residual
        return activation.compute_forward(output, owns_input=True) if activation else (output, None)

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Return the input's gradient, by a forward convolution where the stride is 1."""
        input_gradient = self._run_specialized_kernel(gradient, is_backward=True)
        if input_gradient is not None:
            return input_gradient
        if self.params.stride == (1, 1) and min(self._backward_padding) >= 0:
            return self._flipped_weights(gradient, self.params._replace(padding=self._backward_padding))
        axes = zip(input_shape[2:], self.params.padding, self.spans, self.params.stride, strict=True)
        output_padding = tuple(
            (side + 2 * padding - span - 1) % stride for side, padding, span, stride in axes
        )
        return self._transposed_weights(gradient, self.params._replace(output_padding=output_padding))

    def _run_specialized_kernel(self, x: Tensor, is_backward: bool) -> Tensor | None:
        """Return the convolution or its transpose by a faster algorithm, if one applies to `x`."""
        return None


class _WinogradConv2d(PackedConv2d):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self._forward_kernel = winograd.WinogradKernel(self.weight, is_transposed=False)
        self._backward_kernel = winograd.WinogradKernel(self.weight, is_transposed=True)

    def _run_specialized_kernel(self, x: Tensor, is_backward: bool) -> Tensor | None:
        # The transforms amplify the rounding errors of bfloat16.
        if x.dtype != torch.float32 or not winograd.is_profitable(x):
            return None
        if is_backward:
            return self._backward_kernel(x)
        output = self._forward_kernel(x)
        return output if self.bias is None else output.add_(self.bias.view(-1, 1, 1))


class _StemConv2d(PackedConv2d):
    """A first layer, whose few input channels would leave most SIMD lanes of the backward kernel unused.

    The gradient of each block of input pixels is computed as channels, and then rearranged.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        kernel_size = conv.kernel_size[0]
        stride = conv.stride[0]
        padding = self.params.padding[0]
        self._outputs_per_block = max(1, (4 if conv.in_channels == 1 else 2) // stride)
        self._block_size = stride * self._outputs_per_block
        self._leading_taps = (kernel_size - 1 - padding) // stride
        self._tap_count = self._leading_taps + (self._block_size - 1 + padding) // stride + 1
        # The kernel index that links each pixel of a block to each nearby output; `kernel_size` if none does.
        tap_offsets = stride * (self._leading_taps - torch.arange(self._tap_count))
        indices = torch.arange(self._block_size)[:, None] + padding + tap_offsets
        indices = indices.where((indices >= 0) & (indices < kernel_size), kernel_size)
        gathered = F.pad(self.weight, (0, 1, 0, 1))[:, :, indices][..., indices]
        block_weight = gathered.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
        self._block_weights = PackedWeights(block_weight.shape, block_weight.contiguous)

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        height, width = input_shape[2:]
        stride = self._outputs_per_block
        missing_outputs = max(
            (-(-side // self._block_size) - 1) * stride
            + self._tap_count
            - output_side
            - 2 * self._leading_taps
            for side, output_side in zip((height, width), gradient.shape[2:], strict=True)
        )
        border_blocks = max(0, -(-missing_outputs // stride))  # padding is symmetric, so both sides grow
        padding = self._leading_taps + border_blocks * stride
        start = border_blocks * self._block_size
        blocks = self._block_weights(gradient, ConvParams((padding, padding), (stride, stride)))
        return F.pixel_shuffle(blocks, self._block_size)[:, :, start : start + height, start : start + width]


def create_cpu_convolution(conv: nn.Conv2d) -> PackedConv2d | None:
    """Return the fastest replacement for `conv`, or `None` if its padding is not supported."""
    if not has_symmetric_zero_padding(conv):
        return None
    padding = tuple(conv._reversed_padding_repeated_twice[::-2])
    geometry = (conv.kernel_size, conv.stride, padding)
    if conv.groups == 1 and conv.dilation == (1, 1):
        is_square = all(pair[0] == pair[1] for pair in geometry)
        if conv.in_channels <= 4 and is_square and padding[0] < conv.kernel_size[0]:
            return _StemConv2d(conv)
        if geometry == ((3, 3), (1, 1), (1, 1)) and min(conv.weight.shape[:2]) >= 64:
            return _WinogradConv2d(conv)
    return PackedConv2d(conv)
