"""The distribution of the minimal transferable RMSD, as a diagnostic."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from advhub.diagnostics import Diagnosis, Subject
from advhub.figures import create_subplots, escape_label
from advhub.metrics import Array
from advhub.models import Model
from advhub.runtime import predict_in_batches, use_original_model
from advhub_plugins.metrics.minimal_rmsd import MinimalRmsd


@dataclass(frozen=True)
class MinimalRmsdDistribution(MinimalRmsd):
    """Plot the minimal RMSD that transfers from the first model to each, on the images that both get right.

    Args:
        direction: `fg` (default) for the first model's gradient, or `fgsm` for its sign.
        step: The step, as an RMSD before clipping on the 0–255 scale. Default: 0.5.
        most: The largest RMSD to try, on the same scale. Default: 100.
    """

    step: Annotated[float, Field(ge=0.001)] = 0.5

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:  # type: ignore[override]
        """Return the cumulative distributions, with each model's values as the numbers."""
        source_name, source = next(iter(subject.models.items()))
        rmsds = {name: self._measure_images(subject, source, model) for name, model in subject.models.items()}
        figure, (axes,) = create_subplots(size=(5.5, 3.4))
        for name, values in rmsds.items():
            finite_values = np.sort(values[np.isfinite(values)])
            fractions = np.arange(len(finite_values) + 1) / max(len(values), 1)
            steps = [0, *finite_values, self.most]
            axes.step(steps, [*fractions, fractions[-1]], where="post", label=escape_label(name))
        axes.set(
            xlabel=f"RMSD along the {self.direction} direction of {escape_label(source_name, 24)}",
            ylabel="share fooled",
            ylim=(0, 1.02),
        )
        axes.legend(frameon=False)
        medians = ", ".join(
            f"{self._format_median(values)} for {name}" for name, values in rmsds.items() if len(values)
        )
        summary = f"The median RMSD that transfers from {source_name} is {medians or 'unknown'}."
        return Diagnosis(summary, rmsds, figure)

    def _measure_images(self, subject: Subject, source: Model, target: Model) -> Array:
        values = [np.zeros(0)]
        for x, y in subject.images.batches():
            is_correct = predict_in_batches(source, x).argmax(1) == y
            is_correct &= predict_in_batches(target, x).argmax(1) == y
            if is_correct.any():
                values.append(self.measure(source, target, x[is_correct], y[is_correct], False))
        return np.concatenate(values)

    def _format_median(self, values: Array) -> str:
        median = np.median(np.where(np.isnan(values), np.inf, values))
        return f"over {self.most:g}" if np.isinf(median) else f"{median:.1f}"
