"""Losses of the form `f(logits, y, targeted)`.

`logits` has one row for each image. `y` holds each image's label or, when `targeted`, its target. The
result has one value for each image, which the attack maximizes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.criteria import Criterion


def _gather_logit(logits: Tensor, y: Tensor) -> Tensor:
    return logits.gather(1, y[:, None])[:, 0]


def _apply_softplus(value: Tensor) -> Tensor:
    # The derivative stops shrinking at e^-30, so that a very confident model still gives a direction.
    return F.softplus(value + (value.clamp_min(-30) - value).detach())


def log_odds(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return log((1 − p) / p) for the label, or its negative for a target. It never saturates."""
    odds = logits.scatter(1, y[:, None], -torch.inf).logsumexp(1) - _gather_logit(logits, y)
    return -odds if targeted else odds


def cross_entropy(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return −log p of the label, or log p of the target. The gradient stays accurate where p rounds to 1."""
    value = _apply_softplus(log_odds(logits, y, False))
    return -value if targeted else value


def log_success(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return log(1 − p) of the label, or log p of the target."""
    return -_apply_softplus(-log_odds(logits, y, targeted))


def logit(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return the target's logit, or the negative of the label's."""
    value = _gather_logit(logits, y)
    return value if targeted else -value


def margin(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return the gap to the best other class, which is positive once the attack has succeeded."""
    return Criterion(y, targeted).compute_margin(logits)


def dlr(logits: Tensor, y: Tensor, targeted: bool) -> Tensor:
    """Return the difference of logits ratio (Croce and Hein, 2020) or, with too few classes, the margin."""
    if logits.shape[1] < get_min_dlr_classes(targeted):
        return margin(logits, y, targeted)
    return margin(logits, y, targeted) / compute_dlr_denominator(logits, targeted)


def get_min_dlr_classes(targeted: bool) -> int:
    """Return the number of classes that the DLR loss needs."""
    return 4 if targeted else 3


def compute_dlr_denominator(logits: Tensor, targeted: bool) -> Tensor:
    """Return the highest logit minus the third or, when `targeted`, minus the mean of third and fourth."""
    top_logits = logits.topk(get_min_dlr_classes(targeted)).values
    return top_logits[:, 0] - top_logits[:, 2:].mean(1) + 1e-12
