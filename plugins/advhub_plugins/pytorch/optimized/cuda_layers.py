"""Selects each layer's replacement on a GPU."""

import torch
from torch import Tensor, nn

from advhub_plugins.pytorch.optimized.activations import InplaceActivation
from advhub_plugins.pytorch.optimized.fused_conv import FusedConv2d, has_symmetric_zero_padding
from advhub_plugins.pytorch.optimized.onednn import RELU


class _CudnnConv2d(FusedConv2d):
    """Adds the bias and the residual, and applies a ReLU, inside cuDNN's kernel."""

    def compute_forward(
        self, x: Tensor, residual: Tensor | None, activation: InplaceActivation | None
    ) -> tuple[Tensor, Tensor | None]:
        weight = self.original.weight
        bias = self.original.bias
        x = x.to(weight.dtype)
        padding, stride, dilation, groups, _ = self.params
        # cuDNN's fused kernels are slow unless the channels fill the tensor cores.
        is_aligned = groups == 1 and weight.shape[0] % 8 == 0 and weight.shape[1] % 8 == 0
        if activation and activation.spec.post_op == RELU and is_aligned:
            geometry = (stride, padding, dilation, groups)
            if residual is None:
                output = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
            else:
                output = torch.cudnn_convolution_add_relu(
                    x, weight, residual.to(x.dtype), 1.0, bias, *geometry
                )
            return output, output
        output = torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
        if residual is not None:
            output += residual
        return activation.compute_forward(output, owns_input=True) if activation else (output, None)

    def compute_input_gradient(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        padding, stride, dilation, groups, _ = self.params
        # Only the shape and the layout of the input are read.
        template = torch.empty(
            input_shape, dtype=gradient.dtype, device=gradient.device, memory_format=torch.channels_last
        )
        input_gradient: Tensor = torch.ops.aten.convolution_backward(
            gradient, template, self.original.weight, None, stride, padding, dilation, False, [0, 0], groups,
            [True, False, False],
        )[0]  # fmt: skip
        return input_gradient


def create_cuda_layer(module: nn.Module) -> nn.Module | None:
    """Return a faster equivalent of a float16 `module`, or `None`."""
    if (
        type(module) is nn.Conv2d
        and module.weight.dtype == torch.float16
        and has_symmetric_zero_padding(module)
    ):
        return _CudnnConv2d(module)
    return None
