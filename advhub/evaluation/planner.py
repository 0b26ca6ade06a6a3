"""Builds a run's plan. It checks all that can be checked before an attack, and writes nothing."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from advhub import component_spec, keys
from advhub.attacks import UniversalAttack, attack
from advhub.errors import InputError, make_unknown_name_error, prefix_errors
from advhub.evaluation.cache.result_cache import Dependencies, ResultCache
from advhub.evaluation.config.cases import (
    NO_DEFENSE,
    EvaluationCase,
    assign_case_names,
    assign_labels,
    expand_trials,
)
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.plan import EvaluationPlan, PreparedMetric, RunOptions, RunResources
from advhub.evaluation.prepare.chunks import (
    ChunkGroup,
    choose_gpu_batch_size,
    concatenate_arrays,
    get_max_group_size,
    group_chunks,
)
from advhub.evaluation.prepare.clean_accuracy import check_accuracy
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.evaluation.prepare.inputs import open_dataset, prepare_data, prepare_models, read_example_images
from advhub.evaluation.prepare.labels import choose_goals, choose_labels
from advhub.evaluation.prepare.masks import load_mask
from advhub.evaluation.prepare.model_pool import ModelPool, PreparedModel
from advhub.evaluation.prepare.universal_cases import (
    load_saved_artifacts,
    needs_fit,
    validate_universal_cases,
)
from advhub.evaluation.protocols import EvaluationProtocol
from advhub.evaluation.protocols.seed_repetition import repeat_cases_for_seeds
from advhub.metrics import Array
from advhub.progress import report_progress
from advhub.registry import get_registry
from advhub.results.chunk_cache import Arrays, ChunkCache
from advhub.runtime.malloc_tuning import disable_malloc_trim
from advhub.threats import restrict_to_mask

STANDARD_METRICS = [
    "transfer-rate",
    "clean-accuracy",
    "robust-accuracy",
    "rmsd",
    "linf",
    "l2",
    "matching-rate",
    "top-5",
    "detection",
]


def _prepare_metrics(requested_metrics: list[tuple[str, Any]]) -> dict[str, PreparedMetric]:
    metrics = {}
    standard_metrics = [("", name) for name in STANDARD_METRICS]
    for label, metric in assign_labels(standard_metrics + requested_metrics, "metrics").items():
        if isinstance(metric, str):
            metrics[label] = PreparedMetric(
                *get_registry().build("metrics", *component_spec.parse_spec(metric))
            )
        elif callable(metric):
            metrics[label] = PreparedMetric(metric, None)
        else:
            raise InputError(f"Give metrics by name or as functions, not as {metric!r}.")
    return metrics


def _choose_batch_size(
    model_pool: ModelPool, images: ImageCache, cases: Sequence[EvaluationCase]
) -> int | None:
    if model_pool.oom_policy.batch_size or model_pool.device.type != "cuda":
        return model_pool.oom_policy.batch_size
    memory_bytes = torch.cuda.get_device_properties(model_pool.device).total_memory
    return choose_gpu_batch_size(memory_bytes, images.shape, max(len(case.source.members) for case in cases))


def _score_clean_images(
    images: ImageCache,
    groups: Sequence[ChunkGroup],
    targets: Sequence[PreparedModel],
    resources: RunResources,
    options: RunOptions,
) -> list[Arrays]:
    """Load or compute each target's scores on all images."""
    key_prefix = ("clean", options.source_digest, options.seed)
    device_pixels: dict[str, torch.Tensor] = {}

    def score_group(target: PreparedModel, group: ChunkGroup, next_group: ChunkGroup | None) -> Arrays:
        if group.key not in device_pixels:
            device_pixels[group.key] = images.load_group(group, next_group).to(resources.model_pool.device)
        try:
            return resources.score_images(target, device_pixels[group.key], options.seed, group.key)
        except Exception as error:
            raise InputError(f"Model {target.name!r} fails on clean images: {error}") from error

    scores: list[list[Arrays]] = [[] for _ in targets]
    with (
        disable_malloc_trim(),
        report_progress("Clean accuracy", len(images), options.shows_progress) as progress,
    ):
        for group, next_group in zip(groups, [*groups[1:], groups[0]], strict=True):
            device_pixels.clear()
            for target_scores, target in zip(scores, targets, strict=True):
                chunk_keys = [
                    keys.combine_cache_keys(key_prefix, chunk.key, target.cache_key)
                    for chunk in group.chunks.values()
                ]
                compute = partial(score_group, target, group, next_group)
                dependencies = Dependencies(targets=[target])
                target_scores.append(
                    resources.cache.load_or_compute("score", group, chunk_keys, dependencies, compute)
                )
            progress.advance(len(group.sample_indices), reused=not device_pixels)
    return [concatenate_arrays(target_scores) for target_scores in scores]


def _select_correct_samples(predictions: dict[str, Array], labels: Array) -> list[int]:
    is_correct = np.all([model_predictions == labels for model_predictions in predictions.values()], 0)
    if not is_correct.any():
        raise InputError("No image is right on every model. Add images, or drop --only-correct.")
    return list(np.flatnonzero(is_correct).tolist())


def _validate_baseline(experiment: ExperimentConfig, cases: Sequence[EvaluationCase]) -> None:
    labels = [NO_DEFENSE, *assign_labels(experiment.defenses, "defenses")]
    labels += [label for case in cases for label in (case.label, case.source.name)]
    if experiment.baseline is not None and experiment.baseline not in labels:
        raise make_unknown_name_error("baseline", experiment.baseline, dict.fromkeys(labels))


def _restrict_cases(cases: Sequence[EvaluationCase], mask: torch.Tensor | None) -> list[EvaluationCase]:
    restricted_cases = [
        replace(case, threat_model=restrict_to_mask(case.threat_model, mask)) for case in cases
    ]
    for case in restricted_cases:
        with prefix_errors(case.label):
            case.attack.validate_threat_model(case.threat_model)
    return restricted_cases


def _omit_fits(cases: Sequence[EvaluationCase]) -> list[EvaluationCase]:
    """Replace the attacks that need a fit, whose cost does not grow with the evaluated images."""
    labels = list(dict.fromkeys(case.label for case in cases if needs_fit(case)))
    if labels:
        warnings.warn(f"The estimate leaves out the one-time fit of {', '.join(labels)}.", stacklevel=1)
    unchanged = attack(lambda _model, x, _y, **_settings: x)
    return [replace(case, attack=unchanged) if needs_fit(case) else case for case in cases]


def create_plan(
    experiment: ExperimentConfig,
    protocol: EvaluationProtocol,
    storage: ChunkCache,
    max_image_count: int | None = None,
) -> tuple[EvaluationPlan, RunResources]:
    """Load the models and data, score the clean images, and list the cases.

    Args:
        experiment: The settings.
        protocol: The evaluation protocol.
        storage: The cached results. New entries are held back until the cache's writer is started.
        max_image_count: Read at most this many images, for an estimate.

    Returns:
        The plan, and the resources with which it is executed.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    metrics = _prepare_metrics(experiment.metrics)
    dataset = open_dataset(experiment)
    experiment = protocol.prepare_experiment(experiment, dataset)
    trials = experiment.list_trials()
    for trial in trials:
        protocol.validate_trial(trial)
    model_names = list(experiment.models)
    requested_cases = expand_trials(trials, model_names, protocol.default_attack, dataset.targets is not None)
    requested_cases = load_saved_artifacts(requested_cases)
    _validate_baseline(experiment, requested_cases)
    threat_models = [case.threat_model for case in requested_cases]
    undefended_specs = protocol.list_targets(requested_cases, model_names)

    model_pool = prepare_models(experiment)
    target_specs = model_pool.list_defended_variants(undefended_specs)
    data = prepare_data(
        experiment,
        dataset,
        model_pool,
        target_specs,
        threat_models,
        show_progress=experiment.progress,
        max_count=max_image_count,
        choose_resizing=protocol.choose_resizing,
        fits_attack=any(map(needs_fit, requested_cases)),
    )
    images = data.images
    requested_cases = _restrict_cases(
        requested_cases, load_mask(experiment.mask, images, data.full_image_count)
    )
    options = RunOptions(
        protocol_name=protocol.name,
        source_digest=keys.compute_source_digest("advhub"),
        seed=experiment.seed,
        precision=experiment.precision,
        is_quantized=images.is_uint8 and protocol.quantizes_images,
        tolerates_missing_gradient=protocol.tolerates_missing_gradient,
        stores_perturbations=experiment.keep_changes,
        saves_images=experiment.save_images,
        shows_progress=experiment.progress,
    )
    if options.is_quantized:
        for threat_model in threat_models:
            threat_model.validate_quantization()
    model_pool.oom_policy.batch_size = _choose_batch_size(model_pool, images, requested_cases)
    resources = RunResources(model_pool, ResultCache(storage, images, model_pool.oom_policy), data.fit_images)
    example_images = read_example_images(images)
    targets = [model_pool.prepare_model(spec, example_images) for spec in target_specs]

    max_group_size = get_max_group_size(model_pool.device, images.shape)
    clean_groups = group_chunks(images.list_chunks(range(len(images))), max_group_size)
    clean_scores = _score_clean_images(images, clean_groups, targets, resources, options)
    predictions = {
        target.name: scores["top"][:, 0, 0]
        for target, scores in zip(targets, clean_scores, strict=True)
        if target.defense == NO_DEFENSE
    }
    labels = choose_labels(data.label_candidates, predictions, experiment.check_accuracy)
    goals = {
        setting: choose_goals(setting, labels, data.classes, images, experiment.seed)
        for setting in dict.fromkeys(case.targets for case in requested_cases)
    }
    validate_universal_cases(requested_cases, images, goals)
    if max_image_count:
        requested_cases = _omit_fits(requested_cases)
    if experiment.check_accuracy:
        for name, model_predictions in predictions.items():
            check_accuracy(name, model_predictions, labels.class_indices, data.classes.count)
    sample_indices = list(range(len(images)))
    if experiment.only_correct:
        sample_indices = _select_correct_samples(predictions, labels.class_indices)

    chunks = images.list_chunks(sample_indices, wide=protocol.uses_wide_chunks)
    plan = EvaluationPlan(
        options=options,
        images=images,
        image_names=list(dataset.names[: len(images)]),
        full_image_count=data.full_image_count,
        labels=labels.class_indices,
        labeling="" if labels.is_default else labels.description,
        goals=goals,
        targets=targets,
        clean_scores=clean_scores,
        metrics=metrics,
        sample_indices=sample_indices,
        chunks=chunks,
        groups=group_chunks(chunks, max_group_size),
    )
    cases = protocol.list_cases(requested_cases, plan, resources)
    cases = repeat_cases_for_seeds(cases, experiment.seeds, plan, model_pool)
    return add_cases(plan, cases, protocol, model_pool), resources


def add_cases(
    plan: EvaluationPlan, cases: Sequence[EvaluationCase], protocol: EvaluationProtocol, model_pool: ModelPool
) -> EvaluationPlan:
    """Extend a plan.

    Args:
        plan: The plan so far.
        cases: New cases, without names.
        protocol: Chooses their targets and sweeps.
        model_pool: Builds their sources.

    Returns:
        A plan in which the new cases and sweeps follow the existing ones.
    """
    new_cases = assign_case_names([*plan.cases, *cases])[len(plan.cases) :]
    example_images = read_example_images(plan.images)
    sources = {case.source: model_pool.prepare_model(case.source, example_images) for case in new_cases}
    target_indices = {
        case.name: [
            index for index, target in enumerate(plan.targets) if protocol.is_scored_on(case, target.spec)
        ]
        for case in new_cases
    }
    # A sweep carries images over to the next eps, but a universal case must apply its own artifact to all.
    sweeps = protocol.group_into_sweeps(
        [case for case in new_cases if not isinstance(case.attack, UniversalAttack)]
    )
    sweeps += [(case,) for case in new_cases if isinstance(case.attack, UniversalAttack)]
    return replace(
        plan,
        cases=plan.cases + new_cases,
        sweeps=plan.sweeps + sweeps,
        sources=plan.sources | sources,
        target_indices=plan.target_indices | target_indices,
    )
