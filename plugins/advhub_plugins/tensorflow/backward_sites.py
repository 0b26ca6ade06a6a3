"""Finds the backward sites in an eager call of a Keras model, and replaces their gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from advhub.models import PoolingWindow, SiteKind, SiteVisitor
from advhub_plugins.tensorflow.keras_layers import (
    is_layer_instance,
    is_weighted_layer,
    replace_attribute,
    uses_channels_first,
)
from advhub_plugins.tensorflow.runtime import tf, to_torch

_OTHER_WEIGHTED_CLASSES = ("EinsumDense", "SeparableConv2D")
# The order in which a site's functions receive the axes of a Keras tensor of rank 4.
_CHANNELS_LAST_AXES = (0, 3, 1, 2)
_HEADS_FIRST_AXES = (0, 2, 1, 3)


def _is_float_tensor(value: Any) -> bool:
    # A symbolic tensor belongs to the user's own `tf.function`, whose trace outlives the attack.
    return tf.is_tensor(value) and not tf.is_symbolic_tensor(value) and value.dtype.is_floating


def _get_pooling_window(layer: Any, x: Any) -> PoolingWindow:
    size = x.shape[2:] if layer.data_format == "channels_first" else x.shape[1:3]
    top, left = (
        max(0, kernel - (side % stride or stride)) // 2 if layer.padding == "same" else 0
        for side, kernel, stride in zip(size, layer.pool_size, layer.strides, strict=True)
    )
    return PoolingWindow(tuple(layer.pool_size), tuple(layer.strides), (top, left))


class _SiteHandler:
    """Handles the layer calls of one forward pass."""

    def __init__(self, visitor: SiteVisitor, device: torch.device, is_channels_first: bool) -> None:
        self._visitor = visitor
        self._device = device
        self._is_channels_first = is_channels_first
        # By `id`: each tensor, so that the `id` is not reused, and the weighted layers on its longest path.
        self._depths: dict[int, tuple[Any, int]] = {}
        self._max_depth = 0

    def run_site(
        self,
        kind: SiteKind,
        name: str,
        operation: Callable[[Any], Any],
        x: Any,
        window: PoolingWindow | None = None,
    ) -> Any:
        """Return `operation(x)`, with the gradient that the visitor selects."""
        if not _is_float_tensor(x):
            return operation(x)
        axes: Sequence[int] = range(x.ndim)
        if x.ndim == 4 and kind == "attention_input":
            axes = _HEADS_FIRST_AXES
        elif x.ndim == 4 and kind != "attention_logits" and not self._is_channels_first:
            axes = _CHANNELS_LAST_AXES
        backward = self._visitor.visit_site(kind, name, [x.shape[axis] for axis in axes[1:]], window)
        if backward is None:
            return operation(x)

        def compute_gradient(output_gradient: Any) -> Any:
            tensors = to_torch([tf.cast(item, tf.float32) for item in (x, output_gradient)], self._device)
            gradient = backward(*(tensor.permute(*axes) for tensor in tensors))
            gradient = gradient.movedim(tuple(range(x.ndim)), tuple(axes))
            return tf.cast(tf.constant(gradient.cpu().numpy()), x.dtype)

        return tf.custom_gradient(lambda x: (tf.identity(operation(x)), compute_gradient))(x)

    def _get_depth(self, x: Any) -> int:
        """A tensor that no layer returned counts as the deepest one so far."""
        return self._depths.setdefault(id(x), (x, self._max_depth))[1]

    def call_layer(
        self, name: str, layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `call`, the layer's own method, and visit the layer's sites."""
        depth = max(map(self._get_depth, filter(tf.is_tensor, tf.nest.flatten((args, kwargs)))), default=0)
        output = self._run_layer(name, layer, call, *args, **kwargs) if args else call(**kwargs)
        if not _is_float_tensor(output):
            return output
        depth += is_weighted_layer(layer) or is_layer_instance(layer, _OTHER_WEIGHTED_CLASSES)
        depth = self._depths.get(id(output), (None, depth))[1]  # a sublayer may have returned it
        output = self.run_site("output", name, lambda x: x, output)
        self._depths[id(output)] = (output, depth)
        self._max_depth = max(self._max_depth, depth)
        return output

    def _run_layer(
        self, name: str, layer: Any, call: Callable[..., Any], x: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def run_call(x: Any) -> Any:
            return call(x, *args, **kwargs)

        if is_layer_instance(layer, ["ReLU"]):
            is_plain = layer.max_value is None and not (layer.negative_slope or layer.threshold)
            return self.run_site("relu", name, run_call, x) if is_plain else run_call(x)
        if is_layer_instance(layer, ["MaxPooling2D"]) and _is_float_tensor(x):
            return self.run_site("max_pool", name, run_call, x, _get_pooling_window(layer, x))
        if is_layer_instance(layer, ["Softmax"]) and x.shape.rank == 4 and layer.axis == (3,):
            return run_call(self.run_site("attention_logits", name, lambda x: x, x))
        if is_layer_instance(layer, ["Add"]) and len(x) == 2 and x[0].shape == x[1].shape:
            shortcut, branch = sorted(x, key=self._get_depth)
            if self._get_depth(shortcut) < self._get_depth(branch):
                return run_call([shortcut, self.run_site("residual", name, lambda x: x, branch)])
        return run_call(x)

    def project_attention_input(self, name: str, projection: Callable[[Any], Any], x: Any) -> Any:
        """Compute a query, key or value, and visit it."""
        return self.run_site("attention_input", name, lambda x: x, projection(x))


@contextmanager
def visit_layer_sites(
    layers: Mapping[str, Any], visitor: SiteVisitor, device: torch.device
) -> Iterator[None]:
    """Pass the sites of one eager forward pass in a `with` block to a visitor, and replace their gradients.

    Args:
        layers: All layers of the model, by name. Their attributes are replaced only inside the block.
        visitor: Receives the sites.
        device: The device of the tensors that the backward functions receive.
    """
    visitor.start_pass()
    handler = _SiteHandler(visitor, device, uses_channels_first(layers))
    with ExitStack() as stack:
        for name, layer in layers.items():
            attributes: dict[str, Any] = {"call": partial(handler.call_layer, name, layer, layer.call)}
            if getattr(getattr(layer, "activation", None), "__name__", "") == "relu":
                attributes["activation"] = partial(handler.run_site, "relu", name, layer.activation)
            if is_layer_instance(layer, ["MultiHeadAttention"]):
                # With dropout, Keras 3 calls its softmax layer, not a fused kernel. Inference drops nothing.
                attributes["_dropout"] = layer._dropout or 0.5
                for key in ("_query_dense", "_key_dense", "_value_dense"):
                    attributes[key] = partial(handler.project_attention_input, name, getattr(layer, key))
            for key, value in attributes.items():
                stack.enter_context(replace_attribute(layer, key, value))
        yield
