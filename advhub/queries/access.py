"""What an attacker sees of the victim's output."""

import re
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advhub.errors import InputError

_HIDDEN_LABEL_LOGIT = -10.0
_MIN_HIDDEN_GAP = 1e-3  # hidden classes rank strictly below the visible ones
_MIN_HIDDEN_PROBABILITY = 1e-6  # 1 minus a float32 sum is not more accurate


@dataclass(frozen=True)
class Access:
    """An access level.

    Attributes:
        has_scores: Whether any score is visible. Otherwise only the predicted class is.
        top_count: The number of classes whose probabilities are visible, or `None` for all scores.
    """

    has_scores: bool = True
    top_count: int | None = None

    @classmethod
    def parse_name(cls, name: str) -> Self:
        """Create an access level.

        Args:
            name: `scores`, `labels`, or `top-K` with K from 1 up.

        Returns:
            The access level.

        Raises:
            InputError: `name` is none of these.
        """
        if name in ("scores", "labels"):
            return cls(has_scores=name == "scores")
        match = re.fullmatch(r"top-([1-9][0-9]{0,8})", name)
        if not match:
            raise InputError(f"access must be 'scores', 'labels' or 'top-K', such as 'top-5', not {name!r}.")
        return cls(top_count=int(match[1]))

    def __str__(self) -> str:
        if self.top_count:
            return f"top-{self.top_count}"
        return "scores" if self.has_scores else "labels"

    def restrict_logits(self, logits: Tensor) -> Tensor:
        """Remove what this access level hides.

        Args:
            logits: The victim's output, with one row for each image.

        Returns:
            Logits of the same shape and top class. With `labels`, they are 0 for that class and -10 for the
            others. With `top-K`, they are log-probabilities, and the hidden classes share the rest evenly.
        """
        if not self.has_scores:
            return torch.full_like(logits, _HIDDEN_LABEL_LOGIT).scatter(1, logits.argmax(1, keepdim=True), 0)
        if self.top_count is None or self.top_count >= logits.shape[1]:
            return logits
        classes = logits.argsort(dim=1, descending=True, stable=True)[:, : self.top_count]
        visible = logits.log_softmax(1).gather(1, classes)
        remainder = (1 - visible.exp().sum(1, keepdim=True)).clamp_min(_MIN_HIDDEN_PROBABILITY)
        hidden = (remainder / (logits.shape[1] - self.top_count)).log()
        hidden = hidden.minimum(visible[:, -1:] - _MIN_HIDDEN_GAP)
        return hidden.expand_as(logits).scatter(1, classes, visible)
