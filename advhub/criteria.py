"""The definition of a successful attack. It imports no framework, so that metrics can use it too."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from torch import Tensor

NO_ANSWER = -1  # the predicted class of an image for which the model's output is not finite

# Relative to the largest logit, so that the rounding of another batch cannot undo a success.
_CLEARANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Criterion:
    """An attack succeeds where the model accepts the image, and misses its label or predicts its target.

    Attributes:
        labels: One class index for each sample, as a tensor or a NumPy array: the true class or, when
            `targeted`, the target class.
        targeted: Whether the prediction must equal `labels` rather than differ from it.
    """

    labels: Any
    targeted: bool = False

    def select_samples(self, indices: Any) -> Self:
        """Return the criterion for `labels[indices]`."""
        return type(self)(self.labels[indices], self.targeted)

    def is_satisfied(self, predictions: Any, alarm: Any = 0.0) -> Any:
        """Decide which predictions are successes.

        Args:
            predictions: Predicted classes, broadcastable against `labels`. `NO_ANSWER` never succeeds.
            alarm: The detector's score for each prediction. Above 0, the image is rejected.

        Returns:
            A boolean tensor or array.
        """
        has_expected_class = (predictions == self.labels) == self.targeted
        return has_expected_class & (predictions != NO_ANSWER) & (alarm <= 0)

    def compute_margin(self, logits: "Tensor") -> "Tensor":
        """Compute the differentiable gap between the labeled class and the best other class.

        Args:
            logits: One row for each sample.

        Returns:
            One value for each sample, positive where the predicted class is a success.
        """
        labels = self.labels[:, None]
        gap = logits.scatter(1, labels, -math.inf).amax(1) - logits.gather(1, labels)[:, 0]
        return -gap if self.targeted else gap

    def evaluate_outputs(self, logits: "Tensor", alarm: "Tensor | None" = None) -> tuple["Tensor", "Tensor"]:
        """Rank model outputs, and find the successes that rounding errors cannot undo.

        Args:
            logits: One row for each sample.
            alarm: The detector's score for each sample, or `None` for a model without a detector.

        Returns:
            The margin, positive only for a success, and a mask of the clear successes. A misclassified
            but rejected sample has a margin just below 0, which rises as its alarm falls.
        """
        margin = self.compute_margin(logits).nan_to_num(-math.inf)
        is_adversarial = margin > _CLEARANCE * logits.abs().amax(1).clamp(max=1e3)
        if alarm is None:
            return margin, is_adversarial
        margin = margin.where((margin <= 0) | (alarm <= 0), -1e-9 * alarm)
        return margin, is_adversarial & (alarm < -_CLEARANCE)
