"""Converts a network's output to logits."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from advhub.errors import InputError
from advhub.models.model_config import OutputKind

Activation = Literal["softmax", "log_softmax", "sigmoid"]

_SUM_TOLERANCE = 1e-3
_RANGE_TOLERANCE = 1e-6
# Covers a head that computes in bfloat16, whose unit roundoff is 2**-8.
_RECOVERY_TOLERANCE = 2e-2
_MIN_PROBABILITY = torch.finfo(torch.float32).tiny
# Replaces infinite scores. Differences and sums of such values stay finite in float32.
_MAX_LOGIT = 1e30


class NetworkOutput(NamedTuple):
    """A network's real output, with the input of its final activation where that is known.

    Attributes:
        scores: What the model returns.
        logits: The tensor of the same pass for which `scores == activation(logits)`, or `None`.
        activation: The final activation over the class axis, or `None`. `log_softmax` also denotes the
            logarithm of a softmax.
    """

    scores: Tensor
    logits: Tensor | None = None
    activation: Activation | None = None


def reshape_to_rows(scores: Tensor, image_count: int) -> Tensor:
    """Return class scores as one row for each image.

    Args:
        scores: A network's output. Axes of length 1 may be missing or added.
        image_count: The number of images in the network's input.

    Returns:
        A tensor of shape (image_count, output_count).

    Raises:
        InputError: `scores` does not hold one row for each image.
    """
    if scores.ndim == 2 and len(scores) == image_count:
        return scores
    lengths = [length for length in scores.shape if length != 1]
    batch_lengths = [image_count] if image_count > 1 else []
    if lengths[: len(batch_lengths)] != batch_lengths or len(lengths) > len(batch_lengths) + 1:
        raise InputError(
            f"A classifier returns one row for each image, but this model returned shape "
            f"{tuple(scores.shape)} for {image_count} images."
        )
    return scores.reshape(image_count, -1)


def is_in_unit_range(scores: Tensor) -> bool:
    """Return whether no element of `scores` is outside [0, 1], apart from rounding."""
    return not bool(((scores < -_RANGE_TOLERANCE) | (scores > 1 + _RANGE_TOLERANCE)).any())


def resembles_probabilities(scores: Tensor) -> bool:
    """Determine whether every row could be a probability distribution.

    Args:
        scores: One row for each image. Values that were computed in half precision and then converted are
            recognized by their trailing zero bits.

    Returns:
        Whether all values are in [0, 1] and, with several outputs, each row without NaN sums to 1.
    """
    if not is_in_unit_range(scores):
        return False
    if scores.shape[1] == 1:
        return True
    scores = scores.detach().float()
    scores = scores[~scores.isnan().any(1)]
    tolerance = _SUM_TOLERANCE
    for dtype in (torch.float16, torch.bfloat16):
        if torch.equal(scores.to(dtype).float(), scores):
            tolerance = 3 * torch.finfo(dtype).eps
    return bool(((scores.sum(1) - 1).abs() <= tolerance).all())


def _expand_binary_logit(logits: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def convert_to_logits(scores: Tensor, output_kind: OutputKind) -> Tensor:
    """Convert a real output to float32 logits with the same order of classes. One output becomes two.

    Args:
        scores: One row for each image.
        output_kind: What the rows hold.

    Returns:
        The logits, or the logarithms of the probabilities.
    """
    scores = scores.float()
    if output_kind == "logits":
        return _expand_binary_logit(scores)
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores, scores], 1)
    return scores.clamp_min(_MIN_PROBABILITY).log()


def clamp_infinite_logits(logits: Tensor) -> Tensor:
    """Replace infinite `logits`, such as the logarithm of a zero probability, with large finite values."""
    return logits.clamp(-_MAX_LOGIT, _MAX_LOGIT)


def select_logits(output: NetworkOutput, output_kind: OutputKind, is_proposal: bool) -> Tensor:
    """Return recovered logits for the rows where they reproduce the real output, without waiting for a GPU.

    Args:
        output: A network's output, with `scores` as one row for each image.
        output_kind: What `output.scores` holds.
        is_proposal: Whether the result only guides an attack. If not, it is the same function as
            `convert_to_logits` without the underflow, and has the same top class.

    Returns:
        Float32 logits. Rows that fail the comparison come from `convert_to_logits`.
    """
    is_logarithm = output.activation == "log_softmax"
    if output.logits is None or not (is_proposal or is_logarithm or output_kind == "probabilities"):
        return convert_to_logits(output.scores, output_kind)
    recovered = output.logits.float()
    if recovered.shape != output.scores.shape:
        recovered = recovered.reshape(output.scores.shape)
    expected = (
        recovered.detach().sigmoid() if output.activation == "sigmoid" else recovered.detach().softmax(1)
    )
    errors = expected.sub_(output.scores.detach().exp() if is_logarithm else output.scores.detach()).abs_()
    recovered = _expand_binary_logit(recovered)
    # Reading a value costs nothing on the CPU, and saves the fallback's forward and backward operations.
    if is_proposal and errors.is_cpu and errors.numel() and errors.max().item() <= _RECOVERY_TOLERANCE:
        return recovered
    is_verified = errors.amax(1, keepdim=True) <= _RECOVERY_TOLERANCE
    real_logits = convert_to_logits(output.scores, output_kind)
    if is_logarithm:
        # The backward pass of log(softmax) divides by zero where a probability has underflowed.
        real_logits = clamp_infinite_logits(real_logits.detach()) + (recovered - recovered.detach())
    if not is_proposal:
        is_multilabel = output.activation == "sigmoid" and output.scores.shape[1] > 1
        recovered = torch.nn.functional.logsigmoid(recovered) if is_multilabel else recovered.log_softmax(1)
        is_verified &= recovered.argmax(1, keepdim=True) == real_logits.argmax(1, keepdim=True)
    return torch.where(is_verified, recovered, real_logits)
