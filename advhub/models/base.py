"""The contract that attacks, defenses and runs rely on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from advhub.errors import InputError, NoGradientError
from advhub.models.backward_sites import BackwardRule
from advhub.models.image_ops import Size
from advhub.models.model_config import Decision, EvaluationCrop
from advhub.models.probing import cache_during_attack, detect_randomness, isolate_inspection
from advhub.runtime import compute_input_gradient, get_max_batch_size

AffineIntervention = tuple[Tensor, Tensor]  # a layer's output `a` becomes `a * scale + shift`

INPUT_OF = "input of "  # prefix of a layer name in `tap`, which then reads the layer's input
NO_LAYER_ACCESS = "This model gives no access to its layers. Use a PyTorch or a Keras model."

_PIXEL_TOLERANCE = 1e-5


class SurrogateKind(StrEnum):
    """The kinds of surrogate that `Model.get_surrogates` returns. Reports show the values."""

    UNMASKED = "gradients passed through the model's rounding and detaching"
    IDENTITY = "the defense as the identity going backward (BPDA)"
    UNDEFENDED = "transfer from the undefended model"
    TEMPERED = "the model with its saturated softmax or sigmoid tempered"
    DETACHED_LOOP = "the model with its inner gradient loop detached"
    SUBMODULE = "transfer from the submodule"  # followed by the submodule's name


class ModelOutput(NamedTuple):
    """What `Model.screen` returns.

    Attributes:
        logits: One row for each image.
        alarm: The detection score of each image. Above 0, the image is rejected.
    """

    logits: Tensor
    alarm: Tensor


class LayerInfo(NamedTuple):
    """A layer whose output can be read and edited.

    Attributes:
        name: The name that `Model.tap` accepts.
        shape: The shape of one image's output. Feature maps are channels-first.
        weighted: Whether it is a convolution or a dense layer.
    """

    name: str
    shape: tuple[int, ...]
    weighted: bool


def validate_pixel_range(min_value: float, max_value: float, dtype_name: str) -> None:
    """Check that pixels are floats in [0, 1], apart from rounding.

    Args:
        min_value: The lowest pixel value.
        max_value: The highest pixel value.
        dtype_name: The name of the pixels' data type.

    Raises:
        InputError: They are not.
    """
    if not ("float" in dtype_name and -_PIXEL_TOLERANCE <= min_value <= max_value <= 1 + _PIXEL_TOLERANCE):
        raise InputError(
            f"Images must be floats in [0, 1], but these are {dtype_name} from {min_value:g} to "
            f"{max_value:g}. Divide 0–255 pixels by 255, and leave normalization to the model: load it with "
            "mean= and std=."
        )


def make_image_shape_error(x: Tensor) -> InputError:
    """Return the error for a tensor `x` that is not a batch of NCHW images."""
    return InputError(f"Images must have the shape (count, channels, height, width), not {tuple(x.shape)}.")


def validate_images(x: Tensor) -> Tensor:
    """Check a batch of images.

    Args:
        x: NCHW floats in [0, 1].

    Returns:
        A contiguous float32 copy.

    Raises:
        InputError: `x` has another shape, data type or range.
    """
    if x.ndim != 4 or (x.shape[3] in (1, 3) and x.shape[1] not in (1, 3)):
        raise make_image_shape_error(x)
    min_value, max_value = map(float, x.detach().aminmax()) if x.numel() else (0, 1)
    validate_pixel_range(min_value, max_value, str(x.dtype))
    return x.detach().float().clamp(0, 1).contiguous()


class Model(nn.Module):
    """Maps float32 NCHW pixels in [0, 1] to logits. It is always in evaluation mode.

    Attributes:
        size: The height and width at which it was trained, if stated.
        crop: Its publisher's evaluation preprocessing to `size`, if stated.
        channels: The number of input channels, if stated.
        classes: The class names, if stated. Each may list synonyms, separated by commas.
        device: The device on which it computes. Results are returned on the input's device.
        framework: The name shown in reports.
        sums_losses: Whether attacks add up the losses of its members.
        has_detector: Whether it may reject an image; see `screen`.
    """

    size: Size | None = None
    crop: EvaluationCrop | None = None
    channels: int | None = None
    classes: tuple[str, ...] | None = None
    device: torch.device = torch.device("cpu")
    framework: str = ""
    sums_losses: bool = False
    has_detector: bool = False

    def __init__(self) -> None:
        super().__init__()
        self.training = False

    def forward(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        """Compute logits.

        Args:
            x: NCHW images in [0, 1].
            original_size: The size of `x` before an input transform or a defense rescaled it. A model that
                accepts any size sees that change of scale; a model of fixed size undoes it.

        Returns:
            One row of logits for each image.
        """
        raise NotImplementedError

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Compute logits and detection scores.

        Args:
            x: NCHW images in [0, 1].
            original_size: See `forward`.

        Returns:
            The logits, and an alarm for each image. Without a detector the alarm is -1.
        """
        logits = self(x, original_size)
        return ModelOutput(logits, logits.new_full((len(x),), -1))

    @property
    def is_capturable(self) -> bool:
        """Whether a forward and backward pass is deterministic torch CUDA work that a graph can replay."""
        return False

    def get_decisions(self) -> list[Decision]:
        """Return the settings that were determined for this model. The output kind needs a first call."""
        return []

    def get_surrogates(self, x: Tensor) -> dict[str, "Model"]:
        """Find models whose gradients may guide an attack where this one's are masked.

        Args:
            x: Real images.

        Returns:
            The surrogates, by a name that starts with a `SurrogateKind`. They only propose.
        """
        return {}

    def is_random(self, x: Tensor) -> bool:
        """Determine whether the model is stochastic. The answer is kept until the current attack ends.

        Args:
            x: Real images. Pass many, as a model may be stochastic on only some.

        Returns:
            Whether it draws random numbers, or returns other values when called again.
        """

        def compute_outputs(batch: Tensor) -> Tensor:
            logits, alarm = self.screen(batch)
            return torch.cat([logits, alarm[:, None]], 1)

        return cache_during_attack((self, "is_random"), lambda: detect_randomness(compute_outputs, x))

    def has_gradient(self, x: Tensor) -> bool:
        """Determine whether the model has a gradient. The answer is kept until the current attack ends.

        Args:
            x: Real images. Up to one batch is used.

        Returns:
            Whether the gradient of the margin between the two top classes is nonzero for any image.
        """

        def compute_margin(batch: Tensor) -> Tensor:
            logits: Tensor = self(batch)
            return logits.topk(2).values.diff()

        def detect_gradient() -> bool:
            with isolate_inspection("has gradient"), suppress(NoGradientError):
                batches = (x[:1], x[1 : get_max_batch_size(x)])
                return any(
                    compute_input_gradient(batch.clone(), compute_margin).any()
                    for batch in batches
                    if len(batch)
                )
            return False

        return cache_during_attack((self, "has_gradient"), detect_gradient)

    def train(self, mode: bool = True) -> Self:
        """Ignore `mode`, and return the model, which stays in evaluation mode."""
        return self

    @property
    def members(self) -> list[tuple[float, "Model"]]:
        """The weighted members of an ensemble. A single model is its own only member."""
        return [(1.0, self)]

    def get_loss_terms(self) -> list[tuple[float, "Model"]]:
        """Return the weights and models whose weighted losses add up to this model's loss."""
        if not self.sums_losses:
            return [(1.0, self)]
        return [
            (member_weight * term_weight, term)
            for member_weight, member in self.members
            for term_weight, term in member.get_loss_terms()
        ]

    def supports_input_size(self, x: Tensor, size: Size) -> bool:
        """Determine whether rescaled images reach the network at their new scale.

        Args:
            x: Images at their original size.
            size: The height and width after an input transform.

        Returns:
            False if the model resizes them back.
        """
        return False

    def get_num_classes(self, x: Tensor) -> int:
        """Return the number of logits for images like `x`."""

        def count_classes() -> int:
            with isolate_inspection("class count"), torch.no_grad():
                return int(self(x[:1]).shape[1])

        return cache_during_attack((self, "class_count"), count_classes)

    def layers(self, x: Tensor) -> list[LayerInfo]:
        """List the layers that `tap` accepts.

        Args:
            x: Images. The first is used.

        Returns:
            The layers, in the order in which they finish.

        Raises:
            InputError: The model gives no access to its layers.
        """
        raise InputError(NO_LAYER_ACCESS)

    def tap(
        self, x: Tensor, read: Sequence[str], edits: Mapping[str, AffineIntervention] | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Compute logits while reading and editing layer outputs.

        Args:
            x: NCHW images in [0, 1].
            read: The names of the layers to read.
            edits: The scale and shift to apply to a layer's output, by layer name.

        Returns:
            The logits and the outputs of the layers in `read`, differentiable in `x` and in `edits`.

        Raises:
            InputError: The model gives no access to its layers.
        """
        raise InputError(NO_LAYER_ACCESS)

    def with_backward_rules(self, rules: Sequence[BackwardRule], x: Tensor) -> "Model":
        """Return a model with the same outputs, whose gradients follow backward rules.

        Each network of an ensemble, or behind a defense, is presented to the rules separately. This costs
        one uncounted forward pass of one image, once in each attack. The model itself is not modified.

        Args:
            rules: The rules. If several select a site, their functions are chained; at a `relu` or a
                `max_pool`, the last one is used.
            x: Images. The first is used.

        Returns:
            The new model, or this model itself if no rule selects a site.
        """
        return self

    def supports_backward_rule(self, rule: BackwardRule, x: Tensor) -> bool:
        """Return whether `rule` selects a site in any network of this model, for images like `x`."""
        return self.with_backward_rules([rule], x) is not self

    def make_trainable_copy(self, x: Tensor) -> "Model":
        """Copy the model so that its parameters have gradients of any order.

        Args:
            x: Images like those that the copy will receive.

        Returns:
            The copy.

        Raises:
            InputError: The model is not a single PyTorch module.
        """
        raise InputError("Only a single PyTorch module gives access to all its parameters.")

    def compute_fingerprint(self, shape: Sequence[int]) -> str | None:
        """Digest the model's current weights, code, state and configuration, without calling it.

        Args:
            shape: Channels, height and width of the images.

        Returns:
            The digest, or `None` if the state cannot be read and results must not be reused.
        """
        return None
