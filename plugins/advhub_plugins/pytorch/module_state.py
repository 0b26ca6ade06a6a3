"""Detects changes to a torch module: its hooks, attributes, submodules and weights."""

import operator
from itertools import chain
from typing import Any

from torch import Tensor, nn

_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STOCK_PACKAGES = (
    *("torch.nn.", "torch._C.", "timm.", "torchvision.models.", "torchvision.ops."),
    *("transformers.activations", "transformers.models."),
)
_RANDOM_LAYER_TYPES = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)
_get_version = operator.attrgetter("_version")


class ModuleSnapshot:
    """The identity of every attribute of a module tree. It is cheap enough to compare in each forward pass.

    Writes through `Tensor.data`, and changes inside a mutable attribute, are not detected.

    Args:
        module: The root of the tree.

    Attributes:
        has_hooks: Whether a hook, or a `forward` assigned to an instance, applies to any of the modules.
    """

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        hooks = [getattr(submodule, name) for submodule in modules for name in _HOOK_ATTRIBUTES]
        hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOK_ATTRIBUTES]
        self.has_hooks = any(hooks) or any("forward" in vars(submodule) for submodule in modules)
        mappings: list[Any] = [*hooks, *map(vars, {type(submodule) for submodule in modules})]
        for submodule in modules:
            mappings += [vars(submodule), submodule._parameters, submodule._buffers, submodule._modules]
        # Live views, except for a ScriptModule, whose mappings return lists.
        self._views = [mapping.values() for mapping in mappings]
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [
            value for value in self._values if isinstance(value, Tensor) and not value.is_inference()
        ]
        self._versions = list(map(_get_version, self._tensors))

    def is_current(self) -> bool:
        """Return whether the module is unchanged since this snapshot was taken."""
        values = list(chain.from_iterable(self._views))
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and list(map(_get_version, self._tensors)) == self._versions
        )


def _is_stock_code(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith(_STOCK_PACKAGES)


def consists_of_stock_layers(module: nn.Module) -> bool:
    """Determine whether a module is deterministic by construction.

    Args:
        module: The root of the tree.

    Returns:
        Whether all its modules are unmodified classes of torch, timm, torchvision or transformers, in
        evaluation mode and without hooks.
    """
    modules = list(module.modules())
    module_types = {type(submodule) for submodule in modules}
    if not all(
        _is_stock_code(module_type)
        and _is_stock_code(module_type.forward)
        and not issubclass(module_type, _RANDOM_LAYER_TYPES)
        for module_type in module_types
    ):
        return False
    if any(get_global_hooks()):
        return False
    return not any(
        submodule.training
        or submodule._forward_hooks
        or submodule._forward_pre_hooks
        or not all(map(_is_stock_code, filter(callable, vars(submodule).values())))
        for submodule in modules
    )


def get_global_hooks() -> list[list[Any]]:
    """Return the hooks that torch applies to every module."""
    return [list(getattr(nn.modules.module, f"_global{name}").values()) for name in _HOOK_ATTRIBUTES]
