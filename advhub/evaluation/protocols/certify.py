"""The protocol that certifies models by randomized smoothing."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

from advhub.data import Dataset
from advhub.defenses import SmoothedModel
from advhub.errors import InputError
from advhub.evaluation.aggregate.case_results import CaseTargetResult, describe_sample_failures
from advhub.evaluation.aggregate.result_tables import ResultTables
from advhub.evaluation.certification.certifier import Certifier
from advhub.evaluation.certification.sequential_test import SequentialTest
from advhub.evaluation.certification.tables import build_certification_tables
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.plan import EvaluationPlan, RunResources
from advhub.evaluation.protocols.base import EvaluationProtocol

_DEFAULT_RADII = (0.0, 0.5, 1.0, 1.5, 2.0)  # in units of sigma
_ATTACK_SETTINGS = (
    *("attacks", "trials", "leave_one_out", "targeted", "targets"),
    *("metrics", "save_images", "mask", "threats"),
)
_MAX_PLAUSIBLE_SIGMA = 4.0


def _validate_settings(experiment: ExperimentConfig) -> None:
    if not experiment.sigma:
        raise InputError(
            "Certification needs sigma, the noise with which the model was trained, such as sigma=0.25."
        )
    for sigma in experiment.sigma:
        if not 0 < sigma <= _MAX_PLAUSIBLE_SIGMA:
            raise InputError(f"sigma must be above 0 and at most 4, for pixels in [0, 1]; not {sigma:g}.")
    if not all(0 <= radius < math.inf for radius in experiment.radii):
        raise InputError(f"radii must be finite numbers from 0 up, not {experiment.radii}.")
    if experiment.eps != [None]:
        raise InputError(f"Certification takes radii, not eps={experiment.eps}. They are L2 distances.")
    if "norm" in experiment.model_fields_set and experiment.norm != "l2":
        raise InputError(f"Gaussian smoothing certifies L2 radii, not norm={experiment.norm!r}.")
    for name in _ATTACK_SETTINGS:
        value = getattr(experiment, name)
        if value if isinstance(value, list | dict | bool) else value is not None:
            raise InputError(
                f"Certification runs no attack, so the setting {name} does not apply. Remove it."
            )


def _create_test(experiment: ExperimentConfig, sigma: float) -> SequentialTest:
    radii = sorted(set(experiment.radii)) or [round(sigma * factor, 12) for factor in _DEFAULT_RADII]
    test = SequentialTest(sigma, tuple(radii), experiment.alpha, experiment.max_votes)
    if radii[-1] >= test.max_radius:
        warnings.warn(
            f"With sigma={sigma:g}, alpha={test.alpha:g} and max_votes={test.max_votes}, no radius above "
            f"{max(test.max_radius, 0):.3g} can be certified, so the accuracy at {radii[-1]:g} is 0 for any "
            "model.",
            stacklevel=1,
        )
    return test


class CertifyProtocol(EvaluationProtocol):
    """Smooths each model, bare and behind each defense, and bounds its accuracy at each radius from below."""

    name = "certify"
    default_attack = ""
    progress_label = "Certifying"
    quantizes_images = False
    perturbs_images = False

    def prepare_experiment(self, experiment: ExperimentConfig, dataset: Dataset) -> ExperimentConfig:
        """Return settings with one `Certifier` for each sigma."""
        _validate_settings(experiment)
        self._tests = {
            f"certify(sigma={sigma!r})": _create_test(experiment, sigma) for sigma in experiment.sigma
        }
        attacks = [(label, Certifier(test)) for label, test in self._tests.items()]
        return experiment.model_copy(update={"attacks": attacks, "norm": "l2"})

    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """Return the requested sources."""
        return list(dict.fromkeys(case.source for case in requested_cases))

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """Return each case on each variant of its source. The noise is added in front of a defense."""
        for target in plan.targets:
            if any(isinstance(module, SmoothedModel) for module in target.model.modules()):
                raise InputError(
                    f"Model {target.spec.title!r} is smoothed already, and certification would smooth it "
                    "again. Certify it without that defense, or audit it to see both bounds."
                )
        return [
            replace(case, source=variant)
            for case in requested_cases
            for variant in resources.model_pool.list_defended_variants([case.source])
        ]

    def is_scored_on(self, case: EvaluationCase, target: ModelSpec) -> bool:
        """Score a case on its own source only."""
        return case.source == target

    def build_tables(
        self, results: Sequence[CaseTargetResult], plan: EvaluationPlan, file_names: Sequence[str] | None
    ) -> ResultTables:
        """Return one row for each case and radius."""
        tables = build_certification_tables([(result, self._tests[result.label]) for result in results], plan)
        return ResultTables(*tables, describe_sample_failures(results), {})
