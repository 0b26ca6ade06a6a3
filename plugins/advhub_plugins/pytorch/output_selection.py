"""Finds the class scores in a module's output, which may be a tuple, a list, a mapping or a dataclass."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from advhub import InputError

# In order of preference.
_SCORE_NAMES = (
    *("logits", "logit", "class_logits", "cls_logits", "pred_logits", "out", "output", "scores", "cls_score"),
    *("probabilities", "probs", "predictions", "preds", "pred"),
)
# Prefixes of the names of autograd nodes. A head is an affine node followed by transparent ones.
_AFFINE_NODES = ("Addmm", "Mm", "Mv", "Bmm", "Linear", "Convolution")
_TRANSPARENT_NODES = (
    *(
        "AdaptiveAvgPool",
        "Add",
        "Alias",
        "AvgPool",
        "Clone",
        "Div",
        "LogBackward",
        "LogSoftmax",
        "Mean",
        "Mul",
    ),
    *(
        "Reshape",
        "Sigmoid",
        "Softmax",
        "Squeeze",
        "Stack",
        "Sub",
        "ToCopy",
        "UnsafeView",
        "Unsqueeze",
        "View",
    ),
)


def _iterate_tensors(output: Any, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with its key, in which dots separate the levels of nesting."""
    if isinstance(output, Tensor):
        yield key, output
        return
    entries: Any = ()
    if isinstance(output, Mapping):
        entries = output.items()
    elif isinstance(output, tuple | list):
        entries = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    elif dataclasses.is_dataclass(output) or hasattr(output, "logits"):
        entries = getattr(output, "__dict__", {}).items()
    for name, value in entries:
        yield from _iterate_tensors(value, f"{key}.{name}" if key else str(name))


def _describe_tensors(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{key!r} of shape {tuple(tensor.shape)}" for key, tensor in list(tensors.items())[:10])


def get_output(output: Any, key: str) -> Tensor:
    """Return one tensor of a module's output.

    Args:
        output: What the module returned.
        key: The tensor's index or name; empty if `output` is the tensor.

    Returns:
        The tensor.

    Raises:
        InputError: `output` has no such tensor.
    """
    tensors = dict(_iterate_tensors(output))
    if key in tensors:
        return tensors[key]
    if key.removeprefix("-").isdecimal() and -len(tensors) <= int(key) < len(tensors) and "" not in tensors:
        return list(tensors.values())[int(key)]
    outputs = "one tensor" if isinstance(output, Tensor) else _describe_tensors(tensors)
    raise InputError(f"output_key={key!r} names no output of the model, which returns {outputs}.")


def _get_node_name(node: Any) -> str:
    return str(node.name()).rpartition("::")[2]


def _iterate_nodes(tensor: Tensor, crossed_prefixes: tuple[str, ...] = ("",)) -> Iterator[Any]:
    """Yield the autograd nodes from which `tensor` derives through nodes with one of `crossed_prefixes`."""
    pending = [tensor.grad_fn]
    visited = {None}
    while pending:
        node: Any = pending.pop()
        if node not in visited:
            visited.add(node)
            yield node
            name = _get_node_name(node)
            if name.startswith(crossed_prefixes):
                pending += [parent for parent, _ in node.next_functions]


def _is_head_output(tensor: Tensor) -> bool:
    nodes = _iterate_nodes(tensor, _TRANSPARENT_NODES)
    return any(_get_node_name(node).startswith(_AFFINE_NODES) for node in nodes)


def _is_intermediate(tensor: Tensor, candidates: Mapping[str, Tensor]) -> bool:
    """Return whether a later layer computes another candidate from `tensor`."""
    return any(
        tensor.grad_fn in _iterate_nodes(other)
        and tensor.grad_fn not in _iterate_nodes(other, _TRANSPARENT_NODES)
        for other in candidates.values()
    )


def find_score_key(output: Any, image_count: int) -> tuple[str, str]:
    """Determine which tensor of a module's output holds the class scores.

    Args:
        output: What the module returned for an input that requires a gradient.
        image_count: The number of images in that input.

    Returns:
        The key for `get_output`, and the reason for the choice.

    Raises:
        InputError: No tensor qualifies, or several do equally.
    """
    tensors = dict(_iterate_tensors(output))
    candidates = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor.is_floating_point()
        and tensor.shape[:1] == (image_count,)
        and sum(length != 1 for length in tensor.shape[1:]) <= 1
    }
    if not candidates:
        raise InputError(
            f"The model returned a {type(output).__name__} with no floating-point tensor that has one row "
            f"of class scores for each image. Its tensors: {_describe_tensors(tensors) or 'none'}."
        )
    if len(candidates) == 1:
        return next(iter(candidates)), "it is the only output with one row of floats for each image"
    for name in _SCORE_NAMES:
        if name in candidates:
            return name, "its name denotes class scores"
    heads = {key: tensor for key, tensor in candidates.items() if _is_head_output(tensor)} or candidates
    heads = {key: tensor for key, tensor in heads.items() if not _is_intermediate(tensor, heads)}
    if len(heads) == 1:
        return next(iter(heads)), "it is the only output of a final layer"
    # By convention a tuple starts with the main head, but a list of exits or a mapping has no such order.
    if isinstance(output, tuple) and len({tensor.shape for tensor in heads.values()}) == 1:
        return next(iter(heads)), "it is the first of several heads of one shape"
    raise InputError(
        f"The model returns several outputs that could be class scores: {_describe_tensors(heads)}. "
        "Choose one with output_key=."
    )
