"""The minimal transferable RMSD."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from advhub.attacks import losses
from advhub.criteria import Criterion
from advhub.metrics import Array, Columns, Measured, Records
from advhub.models import Model
from advhub.runtime import (
    compute_input_gradient,
    get_max_batch_size,
    predict_in_batches,
    use_original_model,
)
from advhub.threats import L2ThreatModel, LinfThreatModel, compute_rmsd, expand_to_image_dims


@dataclass(frozen=True)
class MinimalRmsd(Measured):
    """Find the smallest perturbation along the source's gradient that fools both source and target.

    The ray is scanned in equal steps, because its adversarial points can form several intervals. The columns
    are `minimal_rmsd_DIRECTION`, the mean, and `minimal_rmsd_DIRECTION_found`, the number of images in it.

    Args:
        direction: `fg` (default) for the gradient, or `fgsm` for its sign.
        step: The step, as an RMSD before clipping on the 0–255 scale. Default: 0.1.
        most: The largest RMSD to try, on the same scale. Default: 100.
    """

    direction: Literal["fg", "fgsm"] = "fg"
    step: Annotated[float, Field(ge=0.001)] = 0.1
    most: Annotated[float, Field(gt=0, le=255)] = 100.0

    def measure(self, source: Model, target: Model, x: Tensor, y: Tensor, targeted: bool) -> Array:
        """Return the minimal RMSD of each image on the 0–255 scale, or NaN where the ray has none."""
        samples = zip(x.split(1), y.split(1), strict=True)
        return np.array(
            [self._scan_ray(source, target, image, Criterion(label, targeted)) for image, label in samples]
        )

    def _scan_ray(self, source: Model, target: Model, x: Tensor, criterion: Criterion) -> float:
        def compute_loss(image: Tensor) -> Tensor:
            return torch.stack(
                [
                    weight * losses.cross_entropy(term(image), criterion.labels, criterion.targeted)
                    for weight, term in source.get_loss_terms()
                ]
            )

        threat_model = LinfThreatModel() if self.direction == "fgsm" else L2ThreatModel()
        direction = threat_model.get_ascent_direction(compute_input_gradient(x, compute_loss))
        if not compute_rmsd(direction) > 0:
            return np.nan
        direction /= compute_rmsd(direction)
        all_distances = torch.arange(int(self.most / self.step) + 1, device=x.device) * self.step
        for distances in all_distances.split(get_max_batch_size(x)):
            points = (x + expand_to_image_dims(distances) * direction).clamp_(0, 1)
            for model in dict.fromkeys([target, source]):  # the target eliminates more points
                if len(points):
                    with use_original_model():
                        predictions = predict_in_batches(model, points).argmax(1)
                    points = points[criterion.is_satisfied(predictions)]
            if len(points):
                return float(compute_rmsd(points[:1] - x))
        return np.nan

    def __call__(self, records: Records) -> Columns:
        """Return the mean over the eligible images that have a value, and their number."""
        values = np.array([]) if records.measured is None else records.measured[records.eligible]
        values = values[np.isfinite(values)]
        column = f"minimal_rmsd_{self.direction}"
        return {column: float(values.mean()) if len(values) else np.nan, f"{column}_found": len(values)}
