"""Builds the optimized copy of a module from the analysis of one traced pass."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from advhub.models import BackwardSite, SiteVisitor
from advhub_plugins.pytorch.optimized.activations import InplaceActivation, SqueezeExciteWrapper
from advhub_plugins.pytorch.optimized.base import ModuleProxy
from advhub_plugins.pytorch.optimized.cpu_layers import create_cpu_layer
from advhub_plugins.pytorch.optimized.cuda_layers import create_cuda_layer
from advhub_plugins.pytorch.optimized.fused_conv import FusedConv2d
from advhub_plugins.pytorch.optimized.relu_sites import SiteReLU
from advhub_plugins.pytorch.optimized.tracing import GraphAnalysis


class RewriteOptions(NamedTuple):
    """How far a module is rewritten. Batch norms are always folded.

    Attributes:
        memory_format: The layout of feature maps. Channels-last also selects the faster layers.
        fuses_operations: Whether sums and activations run inside the convolution before them.
    """

    memory_format: torch.memory_format
    fuses_operations: bool


# Fastest first. Fusion breaks modules that inspect an eliminated tensor, and channels-last those that `view`.
REWRITE_OPTIONS = [
    RewriteOptions(torch.channels_last, True),
    RewriteOptions(torch.channels_last, False),
    RewriteOptions(torch.contiguous_format, False),
]


class _FoldedBatchNorm(ModuleProxy):
    """Takes the position of a batch norm that is now part of a convolution's weights, and logs its calls."""

    def __init__(self, norm: nn.Module, call_log: list[nn.Module]) -> None:
        super().__init__(norm)
        self._call_log = call_log

    def forward(self, x: Any) -> Any:
        self._call_log.append(self)
        activation = self.original._modules.get("act")  # timm's norm layers contain their activation
        return x if activation is None else activation(x)


class OptimizedModule(nn.Module):
    """A copy that shares all tensors and attributes with the original, except those that it replaces.

    Args:
        original: The module to copy. It is not modified.
        analysis: The result of tracing it.
        options: How far to rewrite it.
        device: The device of its weights.
        dtype: The dtype of its convolutions' and dense layers' weights. Other than float32, it must be
            called under autocast.

    Attributes:
        module: The rewritten module. Its blocks have the original's names.
    """

    def __init__(
        self,
        original: nn.Module,
        analysis: GraphAnalysis,
        options: RewriteOptions,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.analysis = analysis
        self.options = options
        self.module = _copy_module_tree(original, {})
        self._norm_call_log: list[nn.Module] = []
        modules: dict[str | None, Any] = dict(self.module.named_modules())

        replacements: dict[nn.Module, nn.Module] = {}
        for pattern in analysis.patterns:
            if pattern.norm_name:
                norm = modules[pattern.norm_name]
                _fold_batch_norm(modules[pattern.conv_name], norm)
                replacements[norm] = _FoldedBatchNorm(norm, self._norm_call_log)
        self._folded_norms = list(replacements.values())
        moved_relus = {relu for module in modules.values() for relu in _move_relus_after_pooling(module)}
        if dtype != torch.float32:
            for module in modules.values():
                _cast_weights(module, dtype)
        if options.memory_format is torch.channels_last:
            _replace_layers(modules, replacements, analysis, device)
        if options.fuses_operations:
            for pattern in analysis.patterns:
                conv = replacements.get(modules[pattern.conv_name])
                activation = modules.get(pattern.activation_name)
                if isinstance(conv, FusedConv2d):
                    conv.fuses_residual = pattern.has_residual
                    conv.fuses_activation = activation in replacements and activation not in moved_relus
        self._site_relus = {
            str(name): relu
            for name, module in modules.items()
            if isinstance(relu := replacements.get(module), SiteReLU) and module not in moved_relus
        }
        for parent in modules.values():
            parent._modules.update(
                {
                    name: replacements[child]
                    for name, child in parent._modules.items()
                    if child in replacements
                }
            )

    def supports_sites(self, sites: Collection[BackwardSite]) -> bool:
        """Return whether `visit_sites` reaches all `sites`. It reaches only ReLU modules."""
        return all(site.kind == "relu" and site.layer in self._site_relus for site in sites)

    @contextmanager
    def visit_sites(self, visitor: SiteVisitor) -> Iterator[None]:
        """Pass the ReLUs of one forward pass in a `with` block to `visitor`, and replace their gradients."""
        visitor.start_pass()
        for name, relu in self._site_relus.items():
            relu.visit_site = partial(visitor.visit_site, "relu", name)
        try:
            yield
        finally:
            for relu in self._site_relus.values():
                relu.visit_site = None

    def forward(self, x: Tensor) -> Any:
        """Run the copy.

        Args:
            x: The network's input. It is not modified.

        Returns:
            What the original returns.

        Raises:
            RuntimeError: The module's control flow differs from the traced one.
        """
        self._norm_call_log.clear()
        output = self.module(x.clone(memory_format=self.options.memory_format) if x.ndim == 4 else x.clone())
        if self._norm_call_log != self._folded_norms:
            raise RuntimeError("The module did not call the batch norms that were folded into its weights.")
        return output


def _copy_module_tree(module: Any, copies: dict[nn.Module, nn.Module]) -> Any:
    """Copy the module objects only. `copies` preserves the identity of modules that occur twice."""
    if module is not None and module not in copies:
        copies[module] = object.__new__(type(module))
        attributes = vars(copies[module])
        for name, value in vars(module).items():
            is_registry = name in ("_parameters", "_buffers") or (name.startswith("_") and "_hooks" in name)
            attributes[name] = value.copy() if is_registry and isinstance(value, dict) else value
        attributes["_modules"] = {
            name: _copy_module_tree(child, copies) for name, child in module._modules.items()
        }
    return copies.get(module)


def _fold_batch_norm(conv: Any, norm: Any) -> None:
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )


def _cast_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast once the weights that autocast would cast in each call."""
    if type(module) in (nn.Conv2d, nn.Linear):
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.to(dtype), requires_grad=False))


def _move_relus_after_pooling(module: nn.Module) -> Iterator[nn.Module]:
    """Swap each ReLU with a following max pooling, which leaves fewer values. Yield the removed ReLUs."""
    if type(module) is not nn.Sequential:
        return
    for index in range(len(module) - 1):
        relu = module[index]
        if type(relu) is nn.ReLU and type(module[index + 1]) is nn.MaxPool2d:
            module[index] = module[index + 1]
            module[index + 1] = nn.ReLU()
            yield relu


def _replace_layers(
    modules: dict[str | None, Any],
    replacements: dict[nn.Module, nn.Module],
    analysis: GraphAnalysis,
    device: torch.device,
) -> None:
    """Add the device's faster layers to `replacements`."""
    is_cuda = device.type == "cuda"
    for name, module in modules.items():
        if module in replacements:
            continue
        if InplaceActivation.can_replace(module):
            activation_class = SiteReLU if type(module) is nn.ReLU else InplaceActivation
            replacements[module] = activation_class(module, name in analysis.gradient_owners)
            continue
        replacement = create_cuda_layer(module) if is_cuda else create_cpu_layer(module)
        if replacement is not None:
            replacements[module] = replacement
        if isinstance(module, nn.Conv2d) and (is_cuda or replacement is None):  # oneDNN packs its own layout
            weight = module.weight.to(memory_format=torch.channels_last)
            module.weight = nn.Parameter(weight, requires_grad=False)
    for name in analysis.squeeze_excite_blocks:
        replacements[modules[name]] = SqueezeExciteWrapper(modules[name])
