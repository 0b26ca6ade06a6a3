"""Reads and edits the outputs of a module's layers through forward hooks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from advhub.models import INPUT_OF, AffineIntervention, LayerInfo


@contextmanager
def attach_forward_hooks(module: nn.Module, hook: Callable[..., Any], names: Iterable[str]) -> Iterator[None]:
    """Register a forward hook on submodules for the duration of a `with` block.

    Args:
        module: The root module.
        hook: Receives a submodule's name, then the arguments of a forward hook.
        names: The names of the submodules.
    """
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(module.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield


def list_hookable_submodules(module: nn.Module) -> list[str]:
    """Return the names of the submodules of `module` that accept hooks, which TorchScript does not."""
    script_type = getattr(torch.jit, "ScriptModule", ())
    return [name for name, layer in module.named_modules() if name and not isinstance(layer, script_type)]


def list_layers(module: nn.Module, call: Callable[[Tensor], object], x: Tensor) -> list[LayerInfo]:
    """List the submodules that run once in a forward pass, and return one tensor for each image.

    Args:
        module: The root module.
        call: Calls it.
        x: Its input.

    Returns:
        The layers, in the order in which they finish.
    """
    layers = []

    def record_layer(name: str, layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.shape[:1] == x.shape[:1]:
            layers.append(LayerInfo(name, tuple(output.shape[1:]), isinstance(layer, nn.Conv2d | nn.Linear)))

    with torch.no_grad(), attach_forward_hooks(module, record_layer, list_hookable_submodules(module)):
        call(x)
    call_counts = Counter(layer.name for layer in layers)
    return [layer for layer in layers if call_counts[layer.name] == 1]


@contextmanager
def tap_layers(
    module: nn.Module, read: Sequence[str], edits: Mapping[str, AffineIntervention], is_optimized: bool
) -> Iterator[dict[str, Tensor]]:
    """Read and edit layer outputs during the forward pass in a `with` block.

    Args:
        module: The root module.
        read: The names of the layers to read; with the prefix `INPUT_OF`, their inputs.
        edits: The scale and shift to apply to a layer's output, by layer name.
        is_optimized: Whether `module` is an optimized copy, whose layers may overwrite their gradients.

    Yields:
        A dictionary that receives the tensors in `read`.
    """
    activations: dict[str, Any] = {}

    def visit_layer(name: str, _layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        activations[INPUT_OF + name] = inputs[0] if inputs else None
        if name in edits:
            scale, shift = edits[name]
            output = torch.addcmul(shift, output, scale).to(output.dtype)
        elif is_optimized:
            output = output * 1  # the overwritten gradient could otherwise be the caller's
        activations[name] = output
        return output.clone() if name in read else output  # the next layer may work in place

    with attach_forward_hooks(module, visit_layer, {name.removeprefix(INPUT_OF) for name in (*read, *edits)}):
        yield activations
