"""How the members of a transform ensemble respond to benign images and to each attack."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advhub.diagnostics import Diagnosis, Subject
from advhub.figures import create_subplots, draw_heat_map, escape_label
from advhub.runtime import use_original_model
from advhub_plugins.detectors.distance_detector import Distance, compute_distance_matrices
from advhub_plugins.detectors.ensemble_base import EnsembleDefendedModel, OneOrMany
from advhub_plugins.detectors.transform_ensemble import TransformEnsemble


@use_original_model()
def _compute_means(
    subject: Subject, attacks: OneOrMany, measure: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, Any]:
    """Average `measure(member_logits, y)` over the benign images and those of each attack, for each model."""
    numbers = {}
    for name, model in subject.models.items():
        ensemble = model if isinstance(model, EnsembleDefendedModel) else TransformEnsemble().wrap(model)
        image_sets = {"benign": subject.images} | {
            str(attack): subject.get_adversarial_images(ensemble.bare, attack) for attack in attacks
        }
        means = {}
        for set_name, images in image_sets.items():
            batch_sums = [measure(ensemble.compute_member_logits(x), y).sum(0) for x, y in images.batches()]
            means[set_name] = torch.stack(batch_sums).sum(0).cpu().numpy() / len(images)
        numbers[name] = {"members": ensemble.member_names, "means": means}
    return numbers


@dataclass(frozen=True)
class MemberAccuracy:
    """Plot the accuracies of an ensemble's members. A model that is no ensemble gets the default members.

    Args:
        against: The attacks, which run on the undefended model. Default: `fgsm` and `pgd`.
    """

    against: OneOrMany = ("fgsm", "pgd")

    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        numbers = _compute_means(subject, self.against, lambda logits, y: (logits.argmax(2) == y).T.float())
        figure, subplots = create_subplots(len(numbers), 2, (4.8, 3.4))
        sentences = []
        for axes, (name, result) in zip(subplots, numbers.items(), strict=True):
            means = result["means"]
            axes.boxplot(
                list(means.values()),
                whis=(0, 100),
                showmeans=True,
                tick_labels=[escape_label(set_name, 16) for set_name in means],
            )
            axes.set(title=escape_label(name), ylabel="accuracy of the members", ylim=(-0.02, 1.02))
            accuracies = ", ".join(
                f"{set_name} {values.mean():.0%} ({values.min():.0%} to {values.max():.0%})"
                for set_name, values in means.items()
            )
            sentences.append(f"Mean accuracy of the members of {name}: {accuracies}.")
        return Diagnosis(" ".join(sentences), numbers, figure)


@dataclass(frozen=True)
class MemberDistances:
    """Plot the mean distances between an ensemble's members. Other models get the default members.

    Args:
        against: The attacks, which run on the undefended model. Default: `fgsm` and `pgd`.
        distance: `l2` (default), `entropy`, `kl`, `cosine` or `correlation`, between probabilities.
    """

    against: OneOrMany = ("fgsm", "pgd")
    distance: Distance = "l2"

    def __call__(self, subject: Subject) -> Diagnosis:
        """Measure and plot each model of `subject`."""
        numbers = _compute_means(
            subject, self.against, lambda logits, _: compute_distance_matrices(logits, self.distance)
        )
        panels = [
            (name, set_name, matrix)
            for name, result in numbers.items()
            for set_name, matrix in result["means"].items()
        ]
        max_distance = max(matrix.max() for *_, matrix in panels)
        figure, subplots = create_subplots(len(panels), min(len(self.against) + 1, 3), (4, 3.6))
        for axes, (name, set_name, matrix) in zip(subplots, panels, strict=True):
            image = draw_heat_map(
                axes, matrix, numbers[name]["members"], cmap="Reds", vmin=0, vmax=max_distance
            )
            axes.set_title(f"{escape_label(name, 24)}: {escape_label(set_name, 20)}", size=10)
        figure.colorbar(image, ax=subplots, label=f"mean {self.distance} distance", shrink=0.7)
        distances = ", ".join(
            f"{matrix.mean():.3f} for {set_name} on {name}" for name, set_name, matrix in panels
        )
        return Diagnosis(f"The mean distance between members is {distances}.", numbers, figure)
