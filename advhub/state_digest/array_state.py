"""The state of tensors, arrays and torch modules. It imports no framework that is not loaded already."""

import sys
from typing import Any

import numpy as np

# Entries of a module's `__dict__` that record history or serialization, and do not affect a call.
_IGNORED_MODULE_ATTRIBUTES = frozenset(
    {
        "_is_full_backward_hook",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_non_persistent_buffers_set",
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
    }
)
# These dictionaries are keyed by a process-wide counter.
_HOOK_ATTRIBUTE_PREFIXES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GRAPH_MODULE_ATTRIBUTES = frozenset({"_code", "_parameters", "_buffers", "training"})


def describe_numpy_array(array: Any) -> object:
    """Return the data type, shape and values of a NumPy `array`, without the padding between its fields."""
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.hasobject:
        return array.tolist()
    return (str(array.dtype), array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _describe_tensor(torch: Any, tensor: Any) -> object:
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    raw_bytes = values.resolve_conj().reshape(-1).contiguous().view(torch.uint8).numpy()
    return (str(tensor.dtype), tuple(tensor.shape), memoryview(raw_bytes))


def _describe_torch_module(torch: Any, module: Any) -> object:
    if isinstance(module, torch.jit.ScriptModule):
        return module._c.save_to_buffer()
    if "_orig_mod" in module._modules:  # the wrapper of `torch.compile`, whose attributes are compiler state
        return module._modules
    is_generated = isinstance(module, torch.fx.GraphModule)
    attributes: dict[str, object] = {}
    for name, value in vars(module).items():
        if name.startswith(_HOOK_ATTRIBUTE_PREFIXES):
            attributes[name] = list(value.values())
        elif is_generated and name == "_modules":  # an exported program's guards only check shapes
            attributes[name] = {key: child for key, child in value.items() if key != "_guards_fn"}
        elif is_generated:  # `_code` covers the graph and its metadata
            if name in _GRAPH_MODULE_ATTRIBUTES or isinstance(value, torch.Tensor | float | int):
                attributes[name] = value
        elif name not in _IGNORED_MODULE_ATTRIBUTES:
            attributes[name] = value
    return (None if is_generated else type(module), attributes)


def describe_framework_object(value: object) -> object:
    """Describe a tensor, an array or a torch module, independently of its device.

    Args:
        value: Any object.

    Returns:
        Its state, or `NotImplemented` for other types.
    """
    if isinstance(value, np.ndarray | np.generic):
        return describe_numpy_array(np.asarray(value))
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _describe_tensor(torch, value)
    if torch and isinstance(value, torch.nn.Module):
        return _describe_torch_module(torch, value)
    if torch and isinstance(value, torch.utils.hooks.RemovableHandle):
        return "hook handle"
    jax = sys.modules.get("jax")
    if jax and isinstance(value, jax.Array):
        array = np.asarray(jax.random.key_data(value) if str(value.dtype).startswith("key") else value)
        return describe_numpy_array(array)
    return NotImplemented
