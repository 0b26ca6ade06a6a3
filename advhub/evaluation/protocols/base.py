"""The interface of evaluation protocols."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import pandas as pd

from advhub.data import Dataset
from advhub.evaluation.aggregate.case_results import CaseTargetResult, describe_sample_failures
from advhub.evaluation.aggregate.result_tables import Aggregation, ResultTables, build_result_tables
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec
from advhub.evaluation.config.experiment_config import AttackConfig, ExperimentConfig
from advhub.evaluation.plan import CaseSweep, EvaluationPlan, RunResources
from advhub.evaluation.prepare.cropping import Resizing
from advhub.evaluation.schedule import Job

# Applies a picklable function of one job to each job, and yields its results in any order.
Executor = Callable[[Callable[[Job], Any], Sequence[Job]], Iterable[Any]]


class EvaluationProtocol(ABC):
    """Decides what a run attacks and what it reports. The methods are called in the order given here.

    An instance serves one run, in the main process only, and may keep state between its methods. Shards
    each have their own, so its answers must be deterministic.

    Attributes:
        name: The value of the `kind` setting that selects it.
        default_attack: The attack of a trial that names none.
        progress_label: The name of the progress bar of its cases.
        quantizes_images: Whether adversarial images of 8-bit data are rounded to 8 bits before scoring.
        perturbs_images: Whether its cases make adversarial images, which the report can show.
        uses_wide_chunks: See `wide` in `ImageCache.list_chunks`.
        tolerates_missing_gradient: See `RunOptions`.
    """

    name: ClassVar[str]
    default_attack: ClassVar[str]
    progress_label: ClassVar[str] = "Attacking"
    quantizes_images: bool = True
    perturbs_images: ClassVar[bool] = True
    uses_wide_chunks: ClassVar[bool] = False
    tolerates_missing_gradient: ClassVar[bool] = False

    def prepare_experiment(self, experiment: ExperimentConfig, dataset: Dataset) -> ExperimentConfig:
        """Translate the settings that only this protocol has.

        Args:
            experiment: The user's settings.
            dataset: The clean images.

        Returns:
            The settings from which the plan is built.

        Raises:
            InputError: A setting does not apply to this protocol.
        """
        return experiment

    def validate_trial(self, trial: AttackConfig) -> None:  # noqa: B027
        """Raise `InputError` if `trial` has a setting that this protocol does not support."""

    @abstractmethod
    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """List the models that are scored. The run also scores each behind each of its defenses.

        Args:
            requested_cases: The cases that the user's settings specify.
            model_names: The names of the run's models.

        Returns:
            The targets.

        Raises:
            InputError: The protocol does not support this combination of cases.
        """

    def choose_resizing(self, default: Resizing) -> Resizing:
        """Return how the clean images are resized. `default` follows the settings and the first model."""
        return default

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """List the cases to run. A protocol may examine the models here, and add cases accordingly.

        Args:
            requested_cases: The cases that the user's settings specify.
            plan: The plan so far, with its images, targets and clean scores, but without cases.
            resources: The models and the cache.

        Returns:
            The cases, without names. Their `targets` must occur among the requested cases.
        """
        return list(requested_cases)

    def is_scored_on(self, case: EvaluationCase, target: ModelSpec) -> bool:
        """Return whether the images of `case` are scored on `target`."""
        return True

    def group_into_sweeps(self, cases: Sequence[EvaluationCase]) -> list[CaseSweep]:
        """Arrange `cases` in sequences, in which each case skips the images that its predecessor broke."""
        return [(case,) for case in cases]

    def finalize_plan(self, plan: EvaluationPlan) -> EvaluationPlan:
        """Return `plan`, which has its cases and their sources now, as it is to be executed."""
        return plan

    def wrap_executor(self, executor: Executor) -> Executor:
        """Return `executor`, or one that also collects state from the processes that execute the jobs."""
        return executor

    def finish_shard(self) -> None:  # noqa: B027
        """Store what the last shard needs from this one, whose jobs have finished."""

    def list_followup_cases(
        self, results: Sequence[CaseTargetResult], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """List further cases once all earlier ones have finished. It is called until it returns none.

        With shards, the last one to finish runs them.

        Args:
            results: The results of all cases so far, on all images.
            plan: The plan with those cases.
            resources: The models and the cache.

        Returns:
            The new cases, as for `list_cases`.
        """
        return []

    def aggregate_results(self, results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Aggregation:
        """Derive the rows of the results table.

        Args:
            results: The result of each case on each of its targets.
            plan: The final plan.

        Returns:
            The rows, errors and manifest entries.
        """
        return Aggregation(list(results), describe_sample_failures(results))

    def build_tables(
        self, results: Sequence[CaseTargetResult], plan: EvaluationPlan, file_names: Sequence[str] | None
    ) -> ResultTables:
        """Build the run's tables from `aggregate_results`.

        Args:
            results: The result of each case on each of its targets.
            plan: The final plan.
            file_names: The file name of each saved image, or `None` if none were saved.

        Returns:
            The tables.
        """
        return build_result_tables(plan, self.aggregate_results(results, plan), file_names)

    def estimate_cost(self, experiment: ExperimentConfig) -> pd.DataFrame | None:
        """Return the dry run's table for `experiment`, or `None` for a trial on a few images."""
        return None
