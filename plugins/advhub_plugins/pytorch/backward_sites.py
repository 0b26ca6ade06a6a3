"""Finds the backward sites in a module's forward pass, and replaces their gradients."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.utils import _pair

from advhub.models import PoolingWindow, SiteBackward, SiteKind, SiteVisitor
from advhub_plugins.pytorch.interception import intercept_operations
from advhub_plugins.pytorch.layer_access import attach_forward_hooks, list_hookable_submodules

_WEIGHTED_NODE_PREFIXES = ("Convolution", "Addmm", "Mm", "Bmm", "Linear")
_ATTENTION_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_UNSUPPORTED_ATTENTION_TENSORS = ("bias_k", "key_padding_mask", "attn_mask", "static_k", "static_v")
_UNSUPPORTED_ATTENTION_FLAGS = ("add_zero_attn", "training", "need_weights", "use_separate_proj_weight")


class _ReplacedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Callable[[Tensor], Tensor], backward: SiteBackward, x: Tensor) -> Tensor:
        ctx.compute_gradient = backward
        ctx.save_for_backward(x)
        return operation(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.compute_gradient(*ctx.saved_tensors, gradient)


def _replace_gradient(operation: Callable[[Tensor], Tensor], backward: SiteBackward, x: Tensor) -> Tensor:
    output: Tensor = _ReplacedGradient.apply(operation, backward, x)
    return output


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, nn.Parameter)


class _SiteHandler:
    """Handles the operations of one forward pass. A `_run_` method returns `None` to run the original."""

    def __init__(self, visitor: SiteVisitor) -> None:
        self._visitor = visitor
        self._layer_names = [""]
        self._depths: dict[Node, float] = {}
        self._attention_weights: Tensor | None = None
        self._methods: dict[str, Callable[..., Any]] = {
            "relu": self._run_relu,
            "relu_": partial(self._run_relu, inplace=True),
            "max_pool2d": self._run_max_pool,
            "add": self._run_addition,
            "add_": partial(self._run_addition, inplace=True),
            "matmul": self._run_matmul,
            "softmax": self._run_softmax,
            "scaled_dot_product_attention": self._run_fused_attention,
            "multi_head_attention_forward": self._run_multi_head_attention,
        }

    def __call__(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        is_candidate = name in self._methods and args and _is_activation(args[0]) and torch.is_grad_enabled()
        result = self._methods[name](*args, **kwargs) if is_candidate else None
        return function(*args, **kwargs) if result is None else result

    def enter_layer(self, name: str, _layer: nn.Module, _inputs: Any) -> None:
        self._layer_names.append(name)

    def exit_layer(self, _name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if _is_activation(output):
            output = self._visit_identity("output", output)
        self._layer_names.pop()
        return output

    def _visit_site(
        self, kind: SiteKind, shape: Sequence[int], window: PoolingWindow | None = None
    ) -> SiteBackward | None:
        return self._visitor.visit_site(kind, self._layer_names[-1], shape[1:], window)

    def _visit_identity(self, kind: SiteKind, x: Tensor) -> Tensor:
        backward = self._visit_site(kind, x.shape)
        return _replace_gradient(torch.clone, backward, x) if backward else x

    def _run_relu(self, x: Tensor, inplace: bool = False) -> Tensor | None:
        backward = self._visit_site("relu", x.shape)
        if backward and inplace:  # the backward function needs the values that the operation overwrites
            return x.copy_(_replace_gradient(torch.relu, backward, x.clone()))
        return _replace_gradient(torch.relu, backward, x) if backward else None

    def _run_max_pool(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | None:
        if x.ndim != 4 or _pair(dilation) != (1, 1) or return_indices:
            return None
        window = PoolingWindow(_pair(kernel_size), _pair(stride or kernel_size), _pair(padding))
        backward = self._visit_site("max_pool", x.shape, window)
        pool = partial(F.max_pool2d, **window._asdict(), ceil_mode=ceil_mode)
        return _replace_gradient(pool, backward, x) if backward else None

    def _compute_depth(self, x: Tensor) -> float:
        """Count the weighted operations on the longest path to `x`. It is -inf if no input leads there."""
        depths = self._depths
        root = torch.autograd.graph.get_gradient_edge(x).node
        pending = [root]
        while pending:
            node = pending[-1]
            parents = [parent for parent, _ in node.next_functions if parent]
            unvisited = [parent for parent in parents if parent not in depths]
            pending += unvisited
            if not unvisited:
                leaf_depth = 0 if _is_activation(getattr(node, "variable", None)) else -math.inf
                parent_depth = max((depths[parent] for parent in parents), default=leaf_depth)
                depths[pending.pop()] = parent_depth + node.name().startswith(_WEIGHTED_NODE_PREFIXES)
        return depths[root]

    def _run_addition(self, x: Tensor, other: Any, *, inplace: bool = False, **options: Any) -> Tensor | None:
        """Treat the deeper of two operands as a residual branch."""
        if options or not _is_activation(other) or x.shape != other.shape:
            return None
        shortcut, branch = sorted((x, other), key=self._compute_depth)
        is_residual = 0 <= self._compute_depth(shortcut) < self._compute_depth(branch)
        backward = self._visit_site("residual", x.shape) if is_residual else None
        if not backward:
            return None
        total = shortcut + _replace_gradient(torch.clone, backward, branch.clone() if inplace else branch)
        return x.copy_(total) if inplace else total

    def _run_matmul(self, x: Tensor, other: Any, **options: Any) -> Tensor | None:
        """Find queries, keys and values in attention that is written as two products and a softmax."""
        if options or not _is_activation(other) or (x.ndim, other.ndim) != (4, 4):
            return None
        if x is self._attention_weights:
            return x @ self._visit_identity("attention_input", other)
        query = self._visit_identity("attention_input", x)
        return query @ self._visit_identity("attention_input", other.mT).mT

    def _run_softmax(self, x: Tensor, dim: int | None = None, dtype: Any = None, **_: Any) -> Tensor | None:
        if x.ndim != 4 or dim not in (-1, 3):
            return None
        self._attention_weights = self._visit_identity("attention_logits", x).softmax(-1, dtype)
        return self._attention_weights

    def _run_fused_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if query.ndim != 4 or dropout_p or is_causal or enable_gqa:
            return None
        query, key, value = (self._visit_identity("attention_input", item) for item in (query, key, value))
        backward = self._visit_site("attention_logits", (*query.shape[:3], key.shape[2]))
        if not backward:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale)
        logits = query * (query.shape[3] ** -0.5 if scale is None else scale) @ key.mT
        if attn_mask is not None:
            logits = (
                logits + attn_mask if attn_mask.is_floating_point() else logits.where(attn_mask, -math.inf)
            )
        return _replace_gradient(torch.clone, backward, logits).softmax(-1) @ value

    def _run_multi_head_attention(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None] | None:
        """Expand `nn.MultiheadAttention`, whose inner operations a function mode does not receive."""
        arguments = _ATTENTION_SIGNATURE.bind(*args, **kwargs).arguments
        if (
            arguments["query"].ndim != 3
            or any(arguments.get(name) is not None for name in _UNSUPPORTED_ATTENTION_TENSORS)
            or any(arguments.get(name, True) for name in _UNSUPPORTED_ATTENTION_FLAGS)
        ):
            return None
        weights = arguments["in_proj_weight"].chunk(3)
        biases = [None] * 3 if arguments["in_proj_bias"] is None else arguments["in_proj_bias"].chunk(3)
        query, key, value = (
            F.linear(arguments[name], weight, bias).unflatten(2, (arguments["num_heads"], -1)).movedim(0, 2)
            for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True)
        )
        heads = self._run_fused_attention(query, key, value)
        assert heads is not None
        tokens = heads.movedim(2, 0).flatten(2)
        return F.linear(tokens, arguments["out_proj_weight"], arguments["out_proj_bias"]), None


@contextmanager
def visit_module_sites(module: nn.Module, visitor: SiteVisitor) -> Iterator[None]:
    """Pass the sites of one forward pass in a `with` block to a visitor, and replace their gradients.

    Args:
        module: The root module. Its submodules have hooks only inside the block.
        visitor: Receives the sites.
    """
    visitor.start_pass()
    handler = _SiteHandler(visitor)
    names = list_hookable_submodules(module)
    with ExitStack() as stack:
        for name in names:
            layer = module.get_submodule(name)
            stack.enter_context(layer.register_forward_pre_hook(partial(handler.enter_layer, name)))
        with attach_forward_hooks(module, handler.exit_layer, names), intercept_operations(handler):
            yield
