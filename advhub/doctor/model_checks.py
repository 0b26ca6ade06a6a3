"""Checks the user's models on the user's data."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, islice, product
from typing import Any

import torch
from torch import Tensor

from advhub.data import Dataset, open_data
from advhub.doctor import FAILED, NOTE, OK, Finding
from advhub.errors import InputError, NoGradientError
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.prepare.inputs import read_images
from advhub.evaluation.prepare.labels import choose_labels, list_label_candidates
from advhub.evaluation.prepare.model_pool import find_common_classes, load_models
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy
from advhub.models import ClassIndex, Decision, Model
from advhub.models.classifier import Classifier
from advhub.models.gradient_check import TOLERANCE, compute_gradient_error
from advhub.runtime import predict_in_batches

_DEFAULT_IMAGE_COUNT = 64
_MAX_IMAGE_COUNT = 1000
_SEARCH_IMAGE_COUNT = 24  # for each alternative preprocessing
_MAX_PAIR_COUNT = 15
_GOOD_ACCURACY = 0.9
_MIN_ACCURACY_GAIN = 0.15
_UNCHANGED_CONFIG_BONUS = 0.05
_EQUIVALENCE_TOLERANCE = 1e-3  # in probability
_NO_NORMALIZATION = {"mean": 0, "std": 1, "channel_order": "rgb"}
_COMMON_PREPROCESSING: list[dict[str, Any]] = [
    {"input_range": (0, 1)},
    {"input_range": (0, 255)},
    {"input_range": (-1, 1)},
    {"input_range": (0, 1), "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},  # ImageNet
    {"input_range": (0, 1), "mean": 0.1307, "std": 0.3081},  # MNIST
    {"input_range": (0, 255), "mean": (103.939, 116.779, 123.68), "channel_order": "bgr"},  # Caffe
    *({"input_range": limits, "channel_order": "bgr"} for limits in ((0, 1), (0, 255), (-1, 1))),
    {"input_range": (0, 1), "mean": (0.4914, 0.4822, 0.4465), "std": (0.247, 0.2435, 0.2616)},  # CIFAR-10
]
_LABEL_OFFSETS = {
    0: "",
    1: "the labels counted from 1: subtract 1 from each",
    -1: "the model's classes counted from 1: add 1 to each label",
}


def _report_decisions(name: str, model: Model, x: Tensor) -> Iterator[Finding]:
    """Report each setting with its reason, including those that nothing stated."""
    defaults = [
        Decision("size", str(tuple(x.shape[2:])), "the model states none, so it gets the images' size"),
        Decision("classes", "unnamed", "the model states no names, so a label is the index of an output"),
    ]
    decisions = {decision.setting: decision for decision in [*defaults, *model.get_decisions()]}
    for setting, value, reason in decisions.values():
        yield Finding(OK, f"{name}: {setting} = {value}, because {reason}.")


def _suggest_preprocessing(model: Model, x: Tensor, y: Tensor) -> str:
    """Describe the common preprocessing and label offset that clearly improve accuracy, if any do."""
    candidates = {"": model}
    if isinstance(model, Classifier):
        is_color = x.shape[1] == 3 and model.channels != 1
        for changes in _COMMON_PREPROCESSING:
            if is_color or not isinstance(changes.get("mean"), tuple):
                description = ", ".join(f"{option}={value!r}" for option, value in changes.items())
                candidates[description] = model.with_config(**_NO_NORMALIZATION | changes)
    predictions = {
        description: predict_in_batches(candidate, x).argmax(1)
        for description, candidate in candidates.items()
    }
    accuracies = {
        (description, offset): float((predictions[description] == y - offset).float().mean())
        for offset, description in product(_LABEL_OFFSETS, predictions)
    }
    description, offset = max(
        accuracies, key=lambda key: accuracies[key] + (0 if key[0] else _UNCHANGED_CONFIG_BONUS)
    )
    if accuracies[description, offset] < accuracies["", 0] + _MIN_ACCURACY_GAIN:
        return ""
    remedy = " and ".join(filter(None, [description, _LABEL_OFFSETS[offset]]))
    return f"With {remedy}, it gets {accuracies[description, offset]:.0%} right."


def _check_accuracy(name: str, model: Model, x: Tensor, y: Tensor, logits: Tensor) -> Finding:
    correct_count = int((logits.argmax(1) == y).sum())
    accuracy = correct_count / len(y)
    summary = f"{name} gets {correct_count} of {len(y)} clean images right ({accuracy:.0%})."
    if accuracy < _GOOD_ACCURACY:
        suggestion = _suggest_preprocessing(model, x[:_SEARCH_IMAGE_COUNT], y[:_SEARCH_IMAGE_COUNT])
        if suggestion:
            return Finding(FAILED, f"{summary} {suggestion}")
    chance_accuracy = 1 / logits.shape[1]
    if accuracy < chance_accuracy + (1 - chance_accuracy) / 4:
        advice = "No common preprocessing or label offset fits; check the weights and the class order."
        return Finding(FAILED, f"{summary} {advice}")
    return Finding(OK, summary)


def _check_determinism(name: str, model: Model, x: Tensor, logits: Tensor) -> Finding:
    if model.is_random(x):
        advice = "If that is not intended, look for dropout in training mode."
        return Finding(NOTE, f"{name} is random. Runs score it over several draws. {advice}")
    if (predict_in_batches(model, x[:1]) - logits[:1]).abs().max() > 1e-2 * logits[0].abs().max():
        example = "as with batch norm saved in training mode"
        return Finding(FAILED, f"{name}'s answer depends on the other images in a batch, {example}.")
    return Finding(OK, f"{name} answers the same each time, alone or in a batch.")


def _check_gradient(name: str, model: Model, x: Tensor) -> Finding:
    try:
        error = compute_gradient_error(model, x[:1])
    except NoGradientError:
        return Finding(NOTE, f"{name} has no gradient. It serves as a target, and for gradient-free attacks.")
    if error <= TOLERANCE:
        return Finding(OK, f"{name}'s gradient is within {max(error, 0.001):.1%} of finite differences.")
    return Finding(
        NOTE,
        f"{name}'s gradient is zero or {error:.0%} off finite differences. It may be masked; "
        "`advhub audit` handles that.",
    )


def _compare_models(names: tuple[str, str], logits_by_model: dict[str, Tensor]) -> Finding:
    first, second = (logits_by_model[name] for name in names)
    agreement = float((first.argmax(1) == second.argmax(1)).float().mean())
    max_difference = float((first.softmax(1) - second.softmax(1)).abs().max())
    summary = (
        f"{names[0]} and {names[1]} agree on {agreement:.0%} of the images, with probabilities up to "
        f"{max_difference:.2g} apart."
    )
    if max_difference < _EQUIVALENCE_TOLERANCE:
        return Finding(OK, f"{summary} They are equivalent.")
    return Finding(NOTE, f"{summary} If they should be equivalent, their weights or preprocessing differ.")


def _resolve_labels(
    dataset: Dataset, count: int, classes: ClassIndex, logits_by_model: dict[str, Tensor]
) -> tuple[Tensor, list[Finding]]:
    """Choose the labels as a run does. One extra class is tolerated, to recognize labels counted from 1."""
    findings = []
    try:
        list_label_candidates(dataset, len(dataset.labels), classes)  # a run reads the other labels too
        candidates = list_label_candidates(dataset, count, classes)
    except InputError as error:
        findings.append(Finding(FAILED, str(error)))
        try:
            candidates = list_label_candidates(dataset, count, ClassIndex(classes.count + 1))
        except InputError:
            raise error from None
    predictions = {name: logits.argmax(1).cpu().numpy() for name, logits in logits_by_model.items()}
    try:
        labels = choose_labels(candidates, predictions)
    except InputError as error:
        labels = candidates[0]
        findings.append(Finding(NOTE, f"{error}\n  The first is used here; a run decides on all images."))
    else:
        if len(candidates) > 1 or not labels.is_default:
            reason = "clean accuracy favors it" if len(candidates) > 1 else "no other order fits the classes"
            findings.append(Finding(OK, f"Class order: {labels.description}, because {reason}."))
    return torch.tensor(labels.class_indices), findings


def _describe_images(dataset: Dataset, x: Tensor) -> Finding:
    format_counts = Counter(map(dataset.describe, range(len(x)))).most_common(6)
    formats = ", ".join(f"{count} {image_format}" for image_format, count in format_counts)
    return Finding(
        OK,
        f"{len(dataset.names)} images. The first {len(x)}: {formats}; read as "
        f"{'×'.join(map(str, x.shape[1:]))}, from {x.min():.2f} to {x.max():.2f}.",
    )


@torch.no_grad()
def check_models(settings: dict[str, Any]) -> Iterator[Finding]:
    """Check how the data is read, and each model's settings, accuracy, determinism and gradient.

    Args:
        settings: An experiment's settings. `limit` is the number of images, 64 by default.

    Yields:
        Each finding, as soon as it is known.

    Raises:
        InputError: A setting is invalid, or the data or a model cannot be loaded.
    """
    experiment = ExperimentConfig.from_dict({"limit": _DEFAULT_IMAGE_COUNT} | settings)
    dataset = open_data(experiment.data, experiment.labels, experiment.limit)
    oom_policy = OomRetryPolicy(None)
    models = load_models(experiment.models, experiment.device, oom_policy)
    image_count = min(len(dataset.names[: experiment.limit]), _MAX_IMAGE_COUNT)
    images = read_images(experiment, dataset, models, image_count)
    x = as_float(images.read_pixels(range(image_count)))
    yield _describe_images(dataset, x)
    classes = find_common_classes(models, x[:1], oom_policy)
    logits_by_model = {name: predict_in_batches(model, x) for name, model in models.items()}
    y, label_findings = _resolve_labels(dataset, len(x), classes, logits_by_model)
    yield from label_findings
    for name, model in models.items():
        yield Finding(
            OK, f"{name} runs in {model.framework} on {model.device}, with {classes.count} classes."
        )
        yield from _report_decisions(name, model, x)
        yield _check_accuracy(name, model, x, y, logits_by_model[name])
        yield _check_determinism(name, model, x, logits_by_model[name])
        yield _check_gradient(name, model, x)
    for names in islice(combinations(models, 2), _MAX_PAIR_COUNT):
        yield _compare_models(names, logits_by_model)
