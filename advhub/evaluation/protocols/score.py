"""The protocol for images that another tool crafted."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from advhub.data import Dataset
from advhub.errors import InputError
from advhub.evaluation.aggregate.case_results import CaseTargetResult, describe_sample_failures
from advhub.evaluation.aggregate.result_tables import Aggregation
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec, assign_labels
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.plan import EvaluationPlan, RunResources
from advhub.evaluation.prepare.cropping import Resizing
from advhub.evaluation.protocols.base import EvaluationProtocol
from advhub.evaluation.supplied.image_set import open_image_sets
from advhub.evaluation.supplied.rejections import describe_rejections
from advhub.evaluation.supplied.resizing import find_stored_size, infer_resizing, sample_image_pairs
from advhub.threats import create_threat_model

_ATTACK_SETTINGS = ("attacks", "trials", "leave_one_out")


@dataclass(frozen=True)
class _ExternalSource(ModelSpec):
    """Stands for a source that is not among the run's models. Its member only provides the device."""

    @property
    def name(self) -> str:
        return "external"


def _validate_settings(experiment: ExperimentConfig, dataset: Dataset) -> None:
    if experiment.adversarial is None:
        raise InputError(
            "Scoring needs adversarial: the directory, .npy or .pt file with the crafted images."
        )
    if experiment.threats:
        raise InputError("Scoring checks one norm, so the setting threats does not apply. Use norm and eps.")
    if None in experiment.eps:
        raise InputError("Scoring needs eps, the budget that the images must keep, such as eps=16/255.")
    for name in _ATTACK_SETTINGS:
        if getattr(experiment, name):
            raise InputError(f"Scoring runs no attack, so the setting {name} does not apply. Remove it.")
    if len(experiment.sources) > 1:
        raise InputError(
            f"sources={experiment.sources} must be the one model or ensemble on which the images were "
            f"crafted, such as {'+'.join(experiment.sources)}."
        )
    if experiment.targeted and experiment.targets is None and dataset.targets is None:
        raise InputError(
            "targeted=True needs the classes at which the images aim. Add a target column to the labels, "
            "or set targets to one class."
        )
    if experiment.targets == "least-likely" and not experiment.sources:
        raise InputError("targets='least-likely' depends on the source model. Name it in sources.")


class ScoreProtocol(EvaluationProtocol):
    """Scores supplied images as they are, on every model and behind every defense."""

    name = "score"
    default_attack = ""
    progress_label = "Scoring"

    def prepare_experiment(self, experiment: ExperimentConfig, dataset: Dataset) -> ExperimentConfig:
        """Open `experiment.adversarial`, and return settings with one attack for each set of images."""
        _validate_settings(experiment, dataset)
        self._experiment = experiment
        self._threat_model = create_threat_model(experiment.norm, max(eps or 0 for eps in experiment.eps))
        self._image_sets = open_image_sets(experiment.adversarial, dataset, experiment.limit)
        self._sample_pairs = sample_image_pairs(dataset, self._image_sets.values())
        self.quantizes_images = all(image_set.is_8_bit for image_set in self._image_sets.values())
        settings = {
            "attacks": list(self._image_sets.items()),
            "sources": experiment.sources or list(experiment.models)[:1],
            "size": experiment.size or find_stored_size(self._sample_pairs),
        }
        return experiment.model_copy(update=settings)

    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """Return every model of the run."""
        return [ModelSpec((name,)) for name in model_names]

    def choose_resizing(self, default: Resizing) -> Resizing:
        """Return the resizing with which the images were crafted, or `default` if no other fits better."""
        mode = self._experiment.resize if "resize" in self._experiment.model_fields_set else None
        resizing, self._resizing = infer_resizing(self._sample_pairs, default, mode, self._threat_model)
        self._sample_pairs = []
        return resizing

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """Return one case for each set of images and eps."""
        cases = list(requested_cases)
        if not self._experiment.sources:
            cases = [replace(case, source=_ExternalSource(case.source.members)) for case in cases]
        if len({chunk.key for chunk in plan.chunks}) < len(plan.chunks):
            # Chunks of equal clean images share their cache entries, but not their supplied images.
            cases = [replace(case, attack=copy.copy(case.attack)) for case in cases]
            for case in cases:
                case.attack.cache_key = None
        return cases

    def aggregate_results(self, results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Aggregation:
        """Name the rejected images, and leave the cost of crafting unknown."""
        unknown_costs = dict.fromkeys(
            ("queries", "gradients", "seconds"), np.full(len(plan.sample_indices), np.nan)
        )
        rows = [
            replace(
                result,
                arrays=result.arrays | unknown_costs,
                is_white_box=result.is_white_box and bool(self._experiment.sources),
            )
            for result in results
        ]
        image_sets = assign_labels(self._image_sets.items(), "attacks")
        errors = []
        described_statuses: set[str] = set()
        for row in {row.case.name: row for row in rows}.values():
            messages = describe_rejections(
                image_sets[row.case.label],
                plan.images,
                dict(zip(plan.sample_indices, row.arrays["status"].tolist(), strict=True)),
                row.case.threat_model,
                self._resizing,
            )
            described_statuses.update(messages)
            errors += [f"{row.label}: {message}" for message in messages.values()]
        errors += describe_sample_failures(rows, lambda case: described_statuses)
        return Aggregation(rows, errors, {"clean_resizing": self._resizing})
