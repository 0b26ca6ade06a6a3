"""What an attack does inside a model. Activations are reduced batch by batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from advhub.diagnostics import Diagnosis, LabeledImages, Subject
from advhub.errors import make_unknown_name_error
from advhub.figures import create_subplots, escape_label
from advhub.models import Model
from advhub.runtime import use_original_model
from advhub.threats import compute_batch_norms

LayerNames = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: list(map(str, value if isinstance(value, list | tuple) else [value]))),
]


def _select_layers(
    model: Model, images: LabeledImages, requested_names: tuple[str, ...], max_count: int
) -> list[str]:
    """Return the requested layers, or else convolutions and dense layers at even intervals of depth."""
    layers = model.layers(images.read([0]))
    valid_names = [layer.name for layer in layers]
    for name in requested_names:
        if name not in valid_names:
            raise make_unknown_name_error("layer", name, valid_names)
    if requested_names:
        return list(requested_names)
    names = [layer.name for layer in layers if layer.weighted] or valid_names
    return [
        names[index] for index in np.unique(np.linspace(0, len(names) - 1, max_count).round().astype(int))
    ]


def _iterate_activations(
    model: Model, images: LabeledImages, layer_names: list[str]
) -> Iterator[list[Tensor]]:
    return (model.tap(x, layer_names)[1] for x, _ in images.batches())


def _compute_total_variation(histograms: dict[str, Any]) -> float:
    return float(abs(histograms["clean"] - histograms["adversarial"]).sum() / 2 / histograms["clean"].sum())


@dataclass(frozen=True)
class ActivationHistograms:
    """Plot histograms of each layer's activations on clean and on adversarial images.

    Args:
        layers: Layer names. Default: up to six convolutions and dense layers, at even intervals of depth.
        bins: The number of bins. Default: 60.
    """

    layers: LayerNames = ()
    bins: Annotated[int, Field(ge=2, le=1000)] = 60

    def _compute_histograms(self, subject: Subject, model: Model) -> dict[str, dict[str, Any]]:
        image_sets = {"clean": subject.images, "adversarial": subject.get_adversarial_images(model)}
        layer_names = _select_layers(model, subject.images, self.layers, 6)
        extremes = np.array(
            [
                [list(map(float, values.aminmax())) for values in activations]
                for images in image_sets.values()
                for activations in _iterate_activations(model, images, layer_names)
            ]
        )
        value_ranges = [
            (min_value, max(max_value, min_value + 1e-6))
            for min_value, max_value in zip(extremes[..., 0].min(0), extremes[..., 1].max(0), strict=True)
        ]
        histograms = {
            name: {"edges": np.linspace(*value_range, self.bins + 1)}
            for name, value_range in zip(layer_names, value_ranges, strict=True)
        }
        for set_name, images in image_sets.items():
            for activations in _iterate_activations(model, images, layer_names):
                for name, value_range, values in zip(layer_names, value_ranges, activations, strict=True):
                    counts = values.double().histc(self.bins, *value_range).cpu().numpy()
                    histograms[name][set_name] = histograms[name].get(set_name, 0) + counts
        return histograms

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        numbers = {name: self._compute_histograms(subject, model) for name, model in subject.models.items()}
        panels = [
            (name, layer_name, histograms)
            for name, layers in numbers.items()
            for layer_name, histograms in layers.items()
        ]
        figure, subplots = create_subplots(len(panels), size=(3.2, 2.2))
        for axes, (name, layer_name, histograms) in zip(subplots, panels, strict=True):
            axes.stairs(histograms["clean"], histograms["edges"], fill=True, alpha=0.45, label="clean")
            axes.stairs(histograms["adversarial"], histograms["edges"], color="C3", label="adversarial")
            axes.set_title(f"{escape_label(name, 30)}\n{escape_label(layer_name, 34)}", size=9)
            axes.set_yscale("log")
        figure.legend(
            *subplots[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
        )
        figure.supxlabel("activation", size=10)
        figure.supylabel("count", size=10)
        name, layer_name, histograms = max(panels, key=lambda panel: _compute_total_variation(panel[2]))
        shift = _compute_total_variation(histograms)
        summary = f"The attack shifts layer {layer_name} of {name} most: {shift:.1%} of its histogram."
        return Diagnosis(summary, numbers, figure)


def _sum_relative_changes(clean: Tensor, perturbed: Tensor) -> float:
    change_norms = compute_batch_norms((perturbed - clean).reshape(len(clean), 1, 1, -1))
    clean_norms = compute_batch_norms(clean.reshape(len(clean), 1, 1, -1))
    return float((change_norms / clean_norms.clamp_min(1e-12)).sum())


@dataclass(frozen=True)
class LayerPerturbation:
    """Plot the mean of ‖f(x) − f(x*)‖ / ‖f(x)‖ for each layer f, for the attack and for noise.

    The noise is the attack's perturbation with random signs.

    Args:
        layers: Layer names. Default: up to 16 convolutions and dense layers, at even intervals of depth.
    """

    layers: LayerNames = ()

    def _measure_changes(self, subject: Subject, model: Model) -> dict[str, Any]:
        layer_names = _select_layers(model, subject.images, self.layers, 16)
        totals = {name: np.zeros(len(layer_names) + 1) for name in ("adversarial", "noise")}
        adversarial_batches = subject.get_adversarial_images(model).batches()
        for (x, _), (x_adv, _) in zip(subject.images.batches(), adversarial_batches, strict=True):
            x_noisy = (x + (x_adv - x) * (torch.randint_like(x, 2) * 2 - 1)).clamp(0, 1)
            clean_activations = [x, *model.tap(x, layer_names)[1]]
            for name, images in (("adversarial", x_adv), ("noise", x_noisy)):
                activations = [images, *model.tap(images, layer_names)[1]]
                totals[name] += list(map(_sum_relative_changes, clean_activations, activations))
        means = {name: total / len(subject.images) for name, total in totals.items()}
        return {"layers": ["input", *layer_names], **means}

    @use_original_model()
    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        numbers = {name: self._measure_changes(subject, model) for name, model in subject.models.items()}
        figure, subplots = create_subplots(len(numbers), 2, (4.8, 4))
        for axes, (name, changes) in zip(subplots, numbers.items(), strict=True):
            axes.plot(changes["adversarial"], "o-", color="C3", markersize=4, label="adversarial")
            axes.plot(changes["noise"], "o--", color="gray", markersize=4, label="noise of the same size")
            labels = [escape_label(layer_name, 22) for layer_name in changes["layers"]]
            axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", size=7)
            axes.set(title=escape_label(name), ylabel="relative change", ylim=0)
        subplots[0].legend(frameon=False)
        final_changes = ", ".join(
            f"{changes['adversarial'][-1]:.0%} in {name} (noise: {changes['noise'][-1]:.0%})"
            for name, changes in numbers.items()
        )
        return Diagnosis(f"The attack changes the last layer shown by {final_changes}.", numbers, figure)
