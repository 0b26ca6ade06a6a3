"""Finds the submodules that map images to class scores, as inside a purification or anti-adversary layer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from advhub.models import reshape_to_rows, resize_images
from advhub_plugins.pytorch.layer_access import attach_forward_hooks, list_hookable_submodules
from advhub_plugins.pytorch.output_selection import find_score_key, get_output

_MIN_INPUT_CORRELATION = 0.3
_AFFINE_TOLERANCE = 1e-3  # relative to the input's standard deviation
_MAX_IDENTITY_ERROR = 0.5  # of the mean and of the standard deviation, relative to the latter


@dataclass(frozen=True)
class InnerClassifier:
    """A submodule, with the resizing and normalization that the outer module applies to its input.

    Attributes:
        name: The submodule's name.
        module: The submodule.
        output_key: The key of the class scores in its output.
        input_shape: The shape of one of its inputs.
        input_dtype: Their data type.
        scale: The factor of the normalization.
        shift: The offset of the normalization.
    """

    name: str
    module: nn.Module
    output_key: str
    input_shape: tuple[int, ...]
    input_dtype: torch.dtype
    scale: Tensor
    shift: Tensor

    def convert_input(self, x: Tensor) -> Tensor:
        """Return the submodule's input for the outer module's input `x`, without any purification."""
        return torch.addcmul(self.shift, _match_shape(x, self.input_shape), self.scale).to(self.input_dtype)

    def compute_scores(self, x: Tensor) -> Tensor:
        """Return the submodule's class scores for the outer module's input `x`."""
        return get_output(self.module(self.convert_input(x)), self.output_key)

    def call_with_bypass(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Call the outer module, with `convert_input` as the backward pass of what precedes the submodule.

        Args:
            function: Calls the outer module.
            x: Its input.

        Returns:
            Its unchanged output.
        """
        converted = self.convert_input(x)

        def attach_gradient(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
            # A leaf that requires a gradient belongs to the model's own inner loop.
            if not inputs or inputs[0].shape != converted.shape or inputs[0].requires_grad:
                return None
            return (inputs[0] + (converted - converted.detach()), *inputs[1:])

        with self.module.register_forward_pre_hook(attach_gradient):
            return function(x.detach())


def _match_shape(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.ndim == 4 and len(shape) == 3 and x.shape[1] in (1, shape[0]):
        return resize_images(x, (shape[1], shape[2])).expand(-1, *shape)
    return x.reshape(len(x), *shape)


def _fit_normalization(x: Tensor, observed: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the scale and shift that give `x` the channel statistics of `observed`, if they are related."""
    x = _match_shape(x, tuple(observed.shape[1:]))
    axes = (0, 2, 3) if x.ndim == 4 else tuple(range(x.ndim))
    input_std, input_mean = torch.std_mean(x, axes, correction=0, keepdim=True)
    observed_std, observed_mean = torch.std_mean(observed, axes, correction=0, keepdim=True)
    scale = (observed_std / input_std).nan_to_num(1, 1, 1)
    shift = observed_mean - input_mean * scale
    if observed.shape == x.shape:
        fitted = torch.addcmul(shift, x, scale)
        if (fitted - observed).abs().max() <= _AFFINE_TOLERANCE * observed_std.max():
            return scale, shift
        correlation = torch.cosine_similarity(
            (x - input_mean).flatten(), (observed - observed_mean).flatten(), 0
        )
        if correlation < _MIN_INPUT_CORRELATION:
            return None
    error = torch.maximum((observed_mean - input_mean).abs(), (observed_std - input_std).abs())
    if (error <= _MAX_IDENTITY_ERROR * observed_std).all():  # purified or noisy, but not normalized
        return torch.ones_like(scale), torch.zeros_like(shift)
    return scale, shift


def _record_inputs(module: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor) -> dict[str, Any]:
    """Return the first input of each submodule that runs, or `None` for one that returns a feature map."""
    first_inputs: dict[str, Any] = {}

    def record_input(name: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        is_feature_map = isinstance(output, Tensor) and sum(length != 1 for length in output.shape[1:]) > 1
        is_candidate = inputs and isinstance(inputs[0], Tensor) and not is_feature_map
        first_inputs.setdefault(name, inputs[0].detach() if is_candidate else None)

    with torch.no_grad(), attach_forward_hooks(module, record_input, list_hookable_submodules(module)):
        function(x)
    return first_inputs


def find_inner_classifiers(
    module: nn.Module, function: Callable[[Tensor], Tensor], x: Tensor, output_count: int
) -> list[InnerClassifier]:
    """Find the submodules that classify the outer module's images.

    Args:
        module: The outer module.
        function: Calls it.
        x: Real images in its input format.
        output_count: The number of its outputs.

    Returns:
        The submodules, outermost first.
    """
    first_inputs = _record_inputs(module, function, x)
    classifiers = []
    for name, submodule in module.named_modules():
        # Hooks see neither TorchScript nor a direct call of `forward`, so those are tried on `x` itself.
        observed = first_inputs.get(name, x)
        if not name or observed is None or next(submodule.parameters(), None) is None:
            continue
        with suppress(Exception):  # a submodule that is no classifier fails in any way
            normalization = _fit_normalization(x, observed.float())
            if normalization is None:
                continue
            with torch.enable_grad():
                example = observed[:2].clone().requires_grad_()
                output = submodule(example.clone())
                output_key, _ = find_score_key(output, len(example))
            if reshape_to_rows(get_output(output, output_key), len(example)).shape[1] == output_count:
                input_shape = tuple(observed.shape[1:])
                classifiers.append(
                    InnerClassifier(name, submodule, output_key, input_shape, observed.dtype, *normalization)
                )
    return sorted(classifiers, key=lambda classifier: classifier.name.count("."))
