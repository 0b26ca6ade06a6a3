"""Intercepts the torch operations of a forward pass, in live modules and in saved programs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Receives an operation's name, function, positional and keyword arguments, and returns its result.
OperationHandler = Callable[[str, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    """Map `softmax`, `softmax.int` and `_softmax.default` to one name. In-place variants keep their `_`."""
    base_name = name.partition(".")[0].removeprefix("special_")
    return base_name.strip("_") if base_name.endswith("__") else base_name.lstrip("_")


class _FunctionMode(TorchFunctionMode):
    def __init__(self, handler: OperationHandler) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(_normalize_name(getattr(func, "__name__", "")), func, args, kwargs or {})


class _DispatchMode(TorchDispatchMode):
    def __init__(self, handler: OperationHandler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(_normalize_name(func.__name__), func, args, kwargs or {})


def contains_torchscript(module: nn.Module) -> bool:
    """Return whether `module` or one of its submodules is TorchScript."""
    script_type = getattr(torch.jit, "ScriptModule", ())
    return any(isinstance(submodule, script_type) for submodule in module.modules())


@contextmanager
def intercept_operations(handler: OperationHandler, is_torchscript: bool = False) -> Iterator[None]:
    """Route the torch operations in a `with` block through a handler.

    Args:
        handler: Runs each operation.
        is_torchscript: Whether to intercept below autograd, which is the only level that TorchScript passes
            through. The backward pass then uses the original operation's formula, on the handler's result.
    """
    # `torch.compile` would trace and recompile the handler. Without Dynamo loaded, nothing is compiled.
    stance = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with stance, _DispatchMode(handler) if is_torchscript else _FunctionMode(handler):
        yield
