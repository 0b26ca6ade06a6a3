"""Selects each layer's replacement on a CPU, and defines the replacements that are not convolutions."""

from typing import Any

import torch
from torch import Tensor, nn

from advhub_plugins.pytorch.optimized.base import InputGradOnlyModule, ModuleProxy, flush_denormals
from advhub_plugins.pytorch.optimized.cpu_convolutions import PackedConv2d, create_cpu_convolution


class _LinearAsConv(ModuleProxy):
    """A dense layer over many tokens, as a 1×1 convolution, so that it runs in oneDNN."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        conv = nn.Conv2d(linear.in_features, linear.out_features, 1, device="meta")
        conv.weight = nn.Parameter(linear.weight[:, :, None, None], requires_grad=False)
        conv.bias = linear.bias
        self._convolve = PackedConv2d(conv).forward

    def forward(self, x: Tensor) -> Any:
        if x.ndim < 3:
            return self.original(x)
        tokens = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        return self._convolve(tokens).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _FrozenBatchNorm2d(InputGradOnlyModule):
    """A batch norm that follows no convolution, as in DenseNet: a scale and a shift for each channel."""

    def __init__(self, norm: Any) -> None:
        super().__init__(norm)
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = (norm.bias if norm.affine else 0) - norm.running_mean * scale
        self.scale = flush_denormals(scale).view(-1, 1, 1)
        self.shift = flush_denormals(shift).view(-1, 1, 1)

    def forward(self, x: Tensor) -> Any:
        output = super().forward(x)
        activation = getattr(self.original, "act", None)  # timm's norm layers contain their activation
        return output if activation is None else activation(output)

    def compute_forward(self, x: Tensor) -> tuple[Tensor, None]:
        return torch.addcmul(self.shift.to(x), x, self.scale.to(x)), None

    def compute_input_gradient(self, gradient: Tensor, saved: Any) -> Tensor:
        return gradient * self.scale.to(gradient)


class _AdaptivePoolBypass(ModuleProxy):
    """Skips adaptive pooling to the size that the input already has, as in VGG."""

    def forward(self, x: Tensor) -> Any:
        output_size = self.original.output_size
        return x.clone() if x.shape[-2:] in (output_size, (output_size, output_size)) else self.original(x)


def create_cpu_layer(module: nn.Module) -> nn.Module | None:
    """Return a faster equivalent of `module`, or `None`.

    The choice depends on shapes and never on timing, so that runs are reproducible.
    """
    if type(module) is nn.AdaptiveAvgPool2d and module.output_size not in (1, (1, 1)):
        return _AdaptivePoolBypass(module)
    if isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
        return _FrozenBatchNorm2d(module)
    if type(module) is nn.Linear:
        return _LinearAsConv(module)
    return create_cpu_convolution(module) if type(module) is nn.Conv2d else None
