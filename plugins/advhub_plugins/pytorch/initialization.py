"""Builds a network without drawing the random weights that a checkpoint is about to replace."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# The other functions of `nn.init` reach a mode only through these.
_RANDOM_FILL_FUNCTIONS = frozenset(
    {Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}
)


class SkipRandomInitialization(TorchFunctionMode):
    """Fills parameters with zeros in place of random values, in a `with` block on this thread.

    Buffers and other tensors are drawn as usual, since a checkpoint need not contain them.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Call `func`, unless it would fill a parameter with random values."""
        kwargs = kwargs or {}
        if func in _RANDOM_FILL_FUNCTIONS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                with torch.no_grad():
                    return tensor.zero_()
        return func(*args, **kwargs)
