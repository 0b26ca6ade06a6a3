"""Resolves a dataset's labels to class indices, and chooses the class that each attack aims at."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from advhub import keys
from advhub.data import Dataset, Label
from advhub.errors import InputError, make_aggregate_error
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.metrics import Array
from advhub.models import ClassIndex


@dataclass(frozen=True, eq=False)
class ResolvedLabels:
    """One interpretation of a dataset's labels.

    Attributes:
        class_indices: The class of each image.
        targets: The dataset's unresolved target class of each image, or `None`.
        description: How the labels were interpreted.
        is_default: Whether this is the dataset's first interpretation.
    """

    class_indices: Array
    targets: Sequence[Label] | None
    description: str
    is_default: bool


def list_label_candidates(dataset: Dataset, count: int, classes: ClassIndex) -> list[ResolvedLabels]:
    """Resolve each labeling that a dataset offers.

    Args:
        dataset: The dataset.
        count: The number of images, from the first.
        classes: The models' classes.

    Returns:
        The distinct valid interpretations; at least one.

    Raises:
        InputError: No labeling matches the classes.
    """
    candidates: list[ResolvedLabels] = []
    errors = []
    for index, labeling in enumerate(dataset.list_labelings(classes.count)):
        labels = labeling.labels[:count]
        try:
            class_indices = np.array(classes.indices(labels))
        except InputError as error:
            errors.append(error)
            continue
        if not any(np.array_equal(class_indices, candidate.class_indices) for candidate in candidates):
            targets = None if labeling.targets is None else labeling.targets[:count]
            candidates.append(ResolvedLabels(class_indices, targets, labeling.description, index == 0))
        if index == 0 and all(isinstance(label, str) and classes.matches(label) for label in set(labels)):
            break  # a model states these class names, and with them their order
    if not candidates:
        raise errors[0]
    return candidates


def _find_best_candidate(candidates: Sequence[ResolvedLabels], predictions: Array) -> int | None:
    """Return the index of the candidate that one model clearly agrees with, if there is one."""
    labels = np.stack([candidate.class_indices for candidate in candidates])
    is_correct = labels == predictions
    best_index = int(is_correct.sum(1).argmax())
    for other_index in set(range(len(candidates))) - {best_index}:
        is_different = labels[best_index] != labels[other_index]
        best_count, other_count = is_correct[[best_index, other_index]][:, is_different].sum(1)
        is_majority = best_count >= is_different.sum() / 2
        is_significant = best_count - other_count > 3 * math.sqrt(best_count + other_count)  # a sign test
        if best_count <= 2 * other_count or not (is_majority or is_significant):
            return None
    return best_index


def choose_labels(
    candidates: Sequence[ResolvedLabels], predictions: Mapping[str, Array], expects_accuracy: bool = True
) -> ResolvedLabels:
    """Let clean accuracy decide between interpretations of the labels.

    Args:
        candidates: The result of `list_label_candidates`.
        predictions: For each undefended model by name, the predicted class of each clean image.
        expects_accuracy: The `check_accuracy` setting. If false, and no model prefers a candidate, the
            first is taken with a warning.

    Returns:
        The interpretation that the models agree with.

    Raises:
        InputError: Clean accuracy does not decide, or the models prefer different candidates.
    """
    if len(candidates) == 1:
        return candidates[0]
    votes = [
        _find_best_candidate(candidates, model_predictions) for model_predictions in predictions.values()
    ]
    best_indices = {index for index in votes if index is not None}
    if len(best_indices) == 1:
        return candidates[best_indices.pop()]
    if not best_indices and not expects_accuracy:
        warnings.warn(f"The class order is ambiguous; using {candidates[0].description}.", stacklevel=1)
        return candidates[0]
    accuracies = [
        f"{candidate.description}: "
        + ", ".join(
            f"{name} {np.mean(model_predictions == candidate.class_indices):.1%}"
            for name, model_predictions in predictions.items()
        )
        for candidate in candidates
    ]
    raise make_aggregate_error(
        "The labels have several possible class orders, and clean accuracy does not select one for all "
        "models. Load each model with classes=[...] in the order of its outputs, or give a label table:",
        accuracies,
    )


def choose_goals(
    targets: int | str | None, labels: ResolvedLabels, classes: ClassIndex, images: ImageCache, seed: int
) -> Array | None:
    """Choose the class that an attack moves each image away from or, when targeted, towards.

    Args:
        targets: The `targets` setting, or `None` for an untargeted attack.
        labels: The images' labels.
        classes: The models' classes.
        images: The images.
        seed: The run's seed.

    Returns:
        One class index for each image; `None` for `least-likely`, which depends on the source model.

    Raises:
        InputError: `targets` is no class, or is `table` and an image has no valid target.
    """
    if targets is None:
        return labels.class_indices
    if targets == "least-likely":
        return None
    if targets == "random":  # an image's target does not depend on which other images are in the run
        offsets = np.array([int(keys.compute_digest(seed, digest)[:12], 16) for digest in images.digests])
        return np.asarray((labels.class_indices + 1 + offsets % (classes.count - 1)) % classes.count)
    if targets != "table":
        (class_index,) = classes.indices([targets], "targets (other than table, random and least-likely)")
        return np.full(len(images), class_index)
    table_targets = [""] * len(images) if labels.targets is None else labels.targets
    names_without_target = [
        images.dataset.names[index] for index, target in enumerate(table_targets) if target == ""
    ]
    if names_without_target:
        raise make_aggregate_error(
            "These images have no target. Fill a target column, or use --targets random:",
            names_without_target,
            5,
        )
    return np.array(classes.indices(table_targets, "targets"))
