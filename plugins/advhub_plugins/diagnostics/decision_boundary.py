"""The space around images: planes, lines and gradients. Distances are RMSDs on the 0–255 scale."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from advhub import InputError
from advhub.attacks import losses
from advhub.criteria import Criterion
from advhub.diagnostics import Diagnosis, Subject
from advhub.figures import create_subplots, draw_heat_map, escape_label
from advhub.models import Model
from advhub.runtime import compute_input_gradient, get_max_batch_size, use_original_model
from advhub.threats import compute_rmsd

PointCount = Annotated[int, Field(ge=3, le=1001)]

_MAX_STORED_DIRECTION_VALUES = 3 * 64 * 64
_MAX_PLOTTED_CLASSES = 8
_TRUE_CLASS_COLOR = colormaps["tab20"](1)
_CLASS_COLORS = [colormaps["tab20"](index) for index in (2, 6, 4, 8, 10, 12, 16, 18, 3, 7, 5)]
_REMAINING_CLASSES_COLOR = (0.6, 0.6, 0.6, 1.0)


def _compute_loss_gradient(model: Model, x: Tensor, y: Tensor) -> Tensor:
    """Compute a gradient with the direction of cross-entropy's, which does not vanish when it saturates."""
    return compute_input_gradient(x, lambda images: losses.log_odds(model(images), y, False))


def _predict_at_offsets(
    model: Model,
    x: Tensor,
    directions: Tensor,
    coordinates: Tensor,
    reduce_logits: Callable[[Tensor], Tensor],
) -> Any:
    """Return `reduce_logits` of the logits at `x + coordinates @ directions`, for each row of coordinates."""
    x = x.to(model.device)
    directions = directions.flatten(1).to(model.device)
    outputs = []
    for batch in coordinates.to(model.device).split(get_max_batch_size(x)):
        images = torch.addmm(x.flatten(), batch, directions).clamp_(0, 1)
        outputs.append(reduce_logits(model(images.view(-1, *x.shape[1:]))))
    return torch.cat(outputs).cpu().numpy()


@dataclass(frozen=True)
class DecisionPlane:
    """Plot each model's classes on a plane through one image.

    One axis follows the first model's gradient, and the other is random and orthogonal to it.

    Args:
        image: The image's index. Default: 0.
        direction: `fgsm` (default) for the gradient's sign, or `gradient`.
        extent: The distance from the image to each edge, as an RMSD on the 0–255 scale. Default: 20.
        points: The number of points along each axis. Default: 101.
    """

    image: NonNegativeInt = 0
    direction: Literal["fgsm", "gradient"] = "fgsm"
    extent: PositiveFloat = 20
    points: PointCount = 101

    def _create_directions(self, source_name: str, gradient: Tensor) -> Tensor:
        """Return the two axes, each with an RMSD of 1."""
        ascent = gradient.sign() if self.direction == "fgsm" else gradient / gradient.abs().max()
        if not compute_rmsd(ascent) > 0:
            raise InputError(
                f"The gradient of {source_name} is zero on image {self.image}, so it spans no plane."
            )
        orthogonal = torch.randn_like(gradient)
        orthogonal -= (orthogonal * ascent).sum() / ascent.square().sum() * ascent
        return torch.cat([direction / compute_rmsd(direction) for direction in (ascent, orthogonal)])

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        x, y = subject.images.read_sample(self.image)
        source_name, source = next(iter(subject.models.items()))
        directions = self._create_directions(source_name, _compute_loss_gradient(source, x, y))
        axis = torch.linspace(-self.extent, self.extent, self.points)
        coordinates = torch.cartesian_prod(axis, axis).flip(1)
        planes = {}
        for name, model in subject.models.items():
            predictions = _predict_at_offsets(
                model, x, directions, coordinates, lambda logits: logits.argmax(1)
            )
            planes[name] = predictions.reshape(self.points, -1)
        class_counts = {name: len(np.unique(plane)) for name, plane in planes.items()}
        numbers = {"axis": axis.numpy(), "classes": planes, "classes_seen": class_counts}
        if x.numel() <= _MAX_STORED_DIRECTION_VALUES:
            numbers["directions"] = directions.cpu().numpy()
        counts_text = ", ".join(f"{count} for {name}" for name, count in class_counts.items())
        summary = f"Classes on the plane through {subject.images.names[self.image]}: {counts_text}."
        return Diagnosis(summary, numbers, self._plot_planes(subject, planes, int(y), source_name))

    def _plot_planes(self, subject: Subject, planes: dict[str, Any], label: int, source_name: str) -> Figure:
        areas = Counter(np.concatenate(list(planes.values())).ravel().tolist())
        wrong_classes = [index for index, _ in areas.most_common() if index != label]
        colors = {label: _TRUE_CLASS_COLOR} | dict(zip(wrong_classes, _CLASS_COLORS, strict=False))
        color_table = np.tile(_REMAINING_CLASSES_COLOR, (max(label, *areas) + 1, 1))
        color_table[list(colors)] = list(colors.values())
        figure, subplots = create_subplots(len(planes), size=(4.6 if len(planes) == 1 else 3.4, 3.9))
        for axes, (name, plane) in zip(subplots, planes.items(), strict=True):
            bounds = (-self.extent, self.extent, -self.extent, self.extent)
            axes.imshow(color_table[plane], origin="lower", extent=bounds, interpolation="nearest")
            axes.plot(0, 0, "k+")
            axes.set_title(f"{escape_label(name, 28)}: {len(np.unique(plane))} classes", size=10)
            axes.set(
                xlabel=f"{self.direction} of {escape_label(source_name, 18)}, RMSD", ylabel="random, RMSD"
            )
        patches = []
        for index, color in colors.items():
            class_name = escape_label(subject.get_class_name(index), 20)
            patches.append(Patch(color=color, label=f"{class_name} (true)" if index == label else class_name))
        remaining_count = len(wrong_classes) - len(_CLASS_COLORS)
        if remaining_count > 0:
            patches.append(Patch(color=_REMAINING_CLASSES_COLOR, label=f"{remaining_count} more"))
        column_count = 2 + min(len(planes), 3)
        figure.legend(
            handles=patches, loc="outside lower center", ncols=column_count, frameon=False, fontsize=8
        )
        return figure


@dataclass(frozen=True)
class LinearInterpolation:
    """Plot each model's probabilities for (1 − s)·image + s·other, as s runs from 0 to 1.

    Args:
        image: The index of the first image. Default: 0.
        other: The index of the second image. Default: the first image of another class.
        points: The number of values of s. Default: 101.
    """

    image: NonNegativeInt = 0
    other: NonNegativeInt | None = None
    points: PointCount = 101

    def _select_end_index(self, subject: Subject, label: Tensor) -> int:
        if self.other is not None:
            return self.other
        indices = (subject.images.y != label).nonzero().flatten()
        if not len(indices):
            raise InputError(f"All images are of class {int(label)}. Raise limit, or select one with other=.")
        return int(indices[0])

    def _measure_line(self, model: Model, start: Tensor, end: Tensor, labels: list[int]) -> dict[str, Any]:
        fractions = torch.linspace(0, 1, self.points)
        probabilities = _predict_at_offsets(
            model, start, end - start, fractions[:, None], lambda logits: logits.softmax(1)
        )
        predictions = probabilities.argmax(1)
        error_indices = np.flatnonzero(Criterion(labels[0]).is_satisfied(predictions))
        first_error = float(fractions[error_indices[0]]) if len(error_indices) else None
        class_indices = dict.fromkeys([*labels, *predictions.tolist()])
        return {
            "s": fractions.numpy(),
            "classes": predictions,
            "probabilities": {index: probabilities[:, index] for index in class_indices},
            "first_error": first_error,
            "distance": None if first_error is None else first_error * float(compute_rmsd(end - start)),
            "label_changes": int((predictions[1:] != predictions[:-1]).sum()),
        }

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        start, start_label = subject.images.read_sample(self.image)
        end, end_label = subject.images.read_sample(self._select_end_index(subject, start_label))
        labels = [int(start_label), int(end_label)]
        numbers = {
            name: self._measure_line(model, start, end, labels) for name, model in subject.models.items()
        }
        figure, subplots = create_subplots(len(numbers), 2, (4.8, 3.2))
        sentences = []
        for axes, (name, line) in zip(subplots, numbers.items(), strict=True):
            for index, probabilities in list(line["probabilities"].items())[:_MAX_PLOTTED_CLASSES]:
                axes.plot(line["s"], probabilities, label=escape_label(subject.get_class_name(index), 24))
            outcome = "never errs"
            if line["first_error"] is not None:
                axes.axvline(line["first_error"], color="k", linestyle=":", label="first error")
                outcome = f"first errs at s = {line['first_error']:.2f} (RMSD {line['distance']:.1f})"
            axes.set(title=escape_label(name), xlabel="weight of the second image", ylabel="probability")
            axes.set_ylim(0, 1.02)
            axes.legend(frameon=False, fontsize=8)
            sentences.append(f"{name} {outcome}; label changes: {line['label_changes']}.")
        return Diagnosis(" ".join(sentences), numbers, figure)


@dataclass(frozen=True)
class GradientCosines:
    """Plot the mean cosine between the input gradients of each pair of models. It has no parameters."""

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot the models of `subject`, of which there must be at least two."""
        names = list(subject.models)
        if len(names) < 2:
            raise InputError(f"gradient-cosines needs at least two models, not {len(names)}.")
        total = torch.zeros(len(names), len(names), dtype=torch.float64)
        for x, y in subject.images.batches():
            gradients = [_compute_loss_gradient(model, x, y).flatten(1) for model in subject.models.values()]
            unit_vectors = F.normalize(torch.stack(gradients, 1).double(), dim=2, eps=1e-300)
            total += (unit_vectors @ unit_vectors.mT).sum(0).cpu()
        cosines = (total / len(subject.images)).numpy()
        figure, (axes,) = create_subplots(size=(3.8 + 0.3 * len(names), 3 + 0.3 * len(names)))
        image = draw_heat_map(axes, cosines, names, cmap="RdBu_r", vmin=-1, vmax=1)
        figure.colorbar(image, label="mean cosine of input gradients")
        mean_cosine = cosines[np.triu_indices(len(names), 1)].mean()
        summary = f"The mean cosine between two models' gradients is {mean_cosine:.3f}."
        return Diagnosis(summary, {"models": names, "cosines": cosines}, figure)
