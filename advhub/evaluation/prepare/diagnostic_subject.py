"""Loads the models and images of a diagnostic, which caches no results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from advhub.data import open_data
from advhub.diagnostics import LabeledImages, Subject
from advhub.errors import InputError
from advhub.evaluation.config.cases import NO_DEFENSE, ModelSpec
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.clean_accuracy import check_accuracy
from advhub.evaluation.prepare.image_cache import ImageCache, as_float
from advhub.evaluation.prepare.inputs import open_dataset, prepare_data, prepare_models
from advhub.evaluation.prepare.labels import ResolvedLabels, choose_labels, list_label_candidates
from advhub.metrics import Array
from advhub.models import Model
from advhub.runtime import predict_in_batches, use_original_model
from advhub.threats import create_threat_model

_ACCURACY_CHECK_IMAGE_COUNT = 32


@use_original_model()
def _predict_classes(models: Mapping[str, Model], images: ImageCache, count: int) -> dict[str, Array]:
    predictions: dict[str, list[Array]] = {name: [] for name in models}
    for chunk in images.list_chunks(range(min(count, len(images)))):
        x = as_float(images.read_pixels(chunk.sample_indices))
        for name, model in models.items():
            predictions[name].append(predict_in_batches(model, x).argmax(1).cpu().numpy())
    return {name: np.concatenate(parts) for name, parts in predictions.items()}


def _label_images(
    images: ImageCache,
    candidates: Sequence[ResolvedLabels],
    models: Mapping[str, Model],
    expects_accuracy: bool,
) -> LabeledImages:
    predictions = _predict_classes(models, images, len(images)) if len(candidates) > 1 else {}
    labels = choose_labels(candidates, predictions, expects_accuracy)
    return LabeledImages(
        lambda indices: as_float(images.read_pixels(indices)),
        torch.tensor(labels.class_indices),
        images.dataset.names[: len(images)],
    )


def load_subject(experiment: ExperimentConfig) -> Subject:
    """Load what a diagnostic examines.

    Args:
        experiment: The settings. With `defenses`, each model is examined behind each defense.

    Returns:
        The models, images, attack and threat model.

    Raises:
        InputError: A setting is invalid, or there are several values of `eps` or `attacks`.
    """
    budgets = experiment.list_budgets(None)
    if experiment.mask is not None:
        raise InputError("A diagnostic perturbs the whole image, so the setting mask does not apply.")
    if len(budgets) > 1 or len(experiment.attacks) > 1:
        raise InputError(
            "A diagnostic takes one eps and one attack, "
            f"not {len(budgets)} and {len(experiment.attacks) or 1}."
        )
    dataset = open_dataset(experiment)
    threat_model = create_threat_model(*budgets[0])
    model_pool = prepare_models(experiment)
    specs = [
        ModelSpec((name,), defense=label)
        for label in model_pool.defenses or [NO_DEFENSE]
        for name in model_pool.models
    ]
    data = prepare_data(experiment, dataset, model_pool, specs, [threat_model])
    images = _label_images(data.images, data.label_candidates, model_pool.models, experiment.check_accuracy)
    if experiment.check_accuracy:
        predictions = _predict_classes(model_pool.models, data.images, _ACCURACY_CHECK_IMAGE_COUNT)
        labels = images.y[:_ACCURACY_CHECK_IMAGE_COUNT].numpy()
        for name, model_predictions in predictions.items():
            check_accuracy(name, model_predictions, labels, data.classes.count)

    def open_other_data(source: Any) -> LabeledImages:
        other_dataset = open_data(source)
        other_images = data.images.read_other_dataset(other_dataset, len(other_dataset.names))
        candidates = list_label_candidates(other_dataset, len(other_images), data.classes)
        return _label_images(other_images, candidates, model_pool.models, experiment.check_accuracy)

    models = {spec.title: model_pool.get_model(spec) for spec in specs}
    attack = experiment.attacks[0][1] if experiment.attacks else "pgd"
    return Subject(models, images, threat_model, attack, experiment.seed, open_other_data)
