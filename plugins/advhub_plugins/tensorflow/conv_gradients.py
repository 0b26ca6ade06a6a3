"""A convolution's input gradient as a forward convolution, which TensorFlow's CPU kernels run faster."""

from contextlib import AbstractContextManager
from itertools import product
from typing import Any

import torch

from advhub_plugins.tensorflow.runtime import tf

_GRADIENT_NAME = "AdvhubConv2D"
_CONV_ATTRIBUTES = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
# With at most this many input channels, a transposed convolution does not fill the SIMD registers.
_MAX_NARROW_CHANNELS = 4


def override_conv_gradients(device: torch.device) -> AbstractContextManager[None]:
    """Give the convolutions that are traced in a `with` block the faster gradient.

    Args:
        device: The graph's device. Nothing is overridden on a GPU.

    Returns:
        A context manager that affects the current graph only.
    """
    overrides = {"Conv2D": _GRADIENT_NAME} if device.type == "cpu" else {}
    scope: AbstractContextManager[None] = tf.compat.v1.get_default_graph().gradient_override_map(overrides)
    return scope


def _is_supported(x: Any, filters: Any, attributes: dict[str, Any]) -> bool:
    if not filters.shape.is_fully_defined() or x.shape.rank is None or x.dtype != tf.float32:
        return False
    kernel_height, kernel_width, channel_count, _ = filters.shape
    _, stride_y, stride_x, _ = attributes["strides"]
    return bool(
        attributes["data_format"] == b"NHWC"
        and attributes["dilations"] == [1] * 4
        and attributes["padding"] != b"EXPLICIT"
        and kernel_height == kernel_width
        and stride_y == stride_x
        and channel_count == x.shape[-1]
        and (stride_y == 1 or channel_count <= _MAX_NARROW_CHANNELS)
    )


def _compute_conv_gradients(operation: Any, output_gradient: Any) -> list[Any]:
    x, filters = operation.inputs
    attributes = {name: operation.get_attr(name) for name in _CONV_ATTRIBUTES}
    if _is_supported(x, filters, attributes):
        is_same_padding = attributes["padding"] == b"SAME"
        flipped_filters = tf.transpose(tf.reverse(filters, (0, 1)), (0, 1, 3, 2))
        if x.shape[-1] > _MAX_NARROW_CHANNELS:
            input_gradient = _transpose_unit_stride(output_gradient, flipped_filters, is_same_padding)
        else:
            input_gradient = _transpose_in_blocks(
                output_gradient, flipped_filters, tf.shape(x)[1:3], attributes["strides"][1], is_same_padding
            )
        input_gradient = tf.ensure_shape(input_gradient, x.shape)
    else:
        input_gradient = tf.raw_ops.Conv2DBackpropInput(
            input_sizes=tf.shape(x), filter=filters, out_backprop=output_gradient, **attributes
        )
    # TensorFlow prunes this from the graph, unless the filters depend on the input.
    filter_gradient = tf.raw_ops.Conv2DBackpropFilter(
        input=x, filter_sizes=tf.shape(filters), out_backprop=output_gradient, **attributes
    )
    return [input_gradient, filter_gradient]


def _transpose_unit_stride(output_gradient: Any, flipped_filters: Any, is_same_padding: bool) -> Any:
    total_padding = flipped_filters.shape[0] - 1
    padding = [total_padding, total_padding]
    if is_same_padding:
        padding = [total_padding - total_padding // 2, total_padding // 2]
    return tf.nn.conv2d(output_gradient, flipped_filters, 1, [[0, 0], padding, padding, [0, 0]])


def _transpose_in_blocks(
    output_gradient: Any, flipped_filters: Any, input_size: Any, stride: int, is_same_padding: bool
) -> Any:
    """Compute each block of pixels as channels of one pixel, so that the SIMD registers are filled."""
    kernel_size, _, output_channel_count, channel_count = flipped_filters.shape
    block_stride = max(1, (4 if channel_count == 1 else 2) // stride)
    block_size = stride * block_stride
    overlap = -(-kernel_size // stride) - 1
    tap_count = overlap + block_stride
    leading_zeros = block_size + stride * overlap + 1 - kernel_size

    filter_padding = [leading_zeros, stride * tap_count]
    padded_filters = tf.pad(flipped_filters, [filter_padding, filter_padding, [0, 0], [0, 0]])
    offsets = product(range(block_size, 0, -1), repeat=2)
    block_filters = tf.concat(
        [padded_filters[y::stride, x::stride][:tap_count, :tap_count] for y, x in offsets], 3
    )
    block_filters = tf.reshape(block_filters, (tap_count, tap_count, output_channel_count, -1))

    padding = [overlap, tap_count - 1]
    blocks = tf.nn.conv2d(output_gradient, block_filters, block_stride, [[0, 0], padding, padding, [0, 0]])
    gradient = tf.nn.depth_to_space(blocks, block_size)
    # Pixels that no window covers have a zero gradient.
    gradient = tf.pad(gradient, [[0, 0], [0, stride - 1], [0, stride - 1], [0, 0]])
    start = tf.zeros_like(input_size)
    if is_same_padding:
        covered_size = (tf.shape(output_gradient)[1:3] - 1) * stride + kernel_size
        start = tf.maximum(covered_size - input_size, 0) // 2
    end = start + input_size
    return gradient[:, start[0] : end[0], start[1] : end[1]]


tf.RegisterGradient(_GRADIENT_NAME)(_compute_conv_gradients)
