"""The black-box protocol: each victim is attacked through an oracle, within a budget of queries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from advhub import keys
from advhub.data import Dataset
from advhub.errors import InputError
from advhub.evaluation.aggregate.case_results import CaseTargetResult, describe_sample_failures
from advhub.evaluation.aggregate.manifest import describe_model
from advhub.evaluation.aggregate.result_tables import Aggregation
from advhub.evaluation.cache.replay import MAX_OUTPUT_IMAGES
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec, assign_case_names, expand_trials
from advhub.evaluation.config.experiment_config import AttackConfig, ExperimentConfig
from advhub.evaluation.plan import EvaluationPlan, RunResources
from advhub.evaluation.prepare.inputs import open_dataset, prepare_models, read_example_images
from advhub.evaluation.prepare.model_pool import RANDOM_MODEL_DRAW_COUNT
from advhub.evaluation.protocols.base import EvaluationProtocol, Executor
from advhub.evaluation.protocols.budgeted_attack import (
    BudgetedAttack,
    QuerySession,
    get_query_limit,
    select_query_attack,
)
from advhub.evaluation.protocols.query_journal import (
    QueryCounts,
    QueryLedger,
    count_sent_queries,
    list_networks,
)
from advhub.evaluation.schedule import Job
from advhub.evaluation.validator import compute_success_mask
from advhub.evaluation.worker.chunk_result import FAILED
from advhub.metrics import Array
from advhub.models import Model
from advhub.queries import Access
from advhub.queries.oracle import QUERY_COUNT_EVIDENCE

_MAX_PROBE_COUNT = 40  # of a victim's input format, output kind and randomness
_MAX_REPLAYS_PER_CASE = 4  # adversarial images: two are recorded, and two of an earlier start verified


@dataclass(frozen=True)
class _SurrogateSource(ModelSpec):
    """What the tables show as the source. A case's real source is its victim."""

    @property
    def name(self) -> str:
        return "+".join(self.members) or "no surrogate"


@dataclass(frozen=True)
class _AccountingWorker:
    """Returns each job's results with the query counts and the finished journals of its process."""

    worker: Any
    session: QuerySession

    @property
    def device(self) -> str:
        return str(self.worker.device)

    def __call__(self, job: Job) -> tuple[Any, QueryCounts, dict[tuple[str, ...], bool]]:
        session = self.session
        results = self.worker(job)
        session.ledger.store_counts()  # with the queries that scored the job
        journals = dict(session.finished_journals)
        session.finished_journals.clear()
        return results, session.ledger.count_own_queries(), journals


def _get_query_counts(result: CaseTargetResult) -> Array:
    """Return 0 for an image that was not attacked, and NaN for one whose attack raised an exception."""
    status = result.arrays["status"]
    counts = np.nan_to_num(result.evidence.get(QUERY_COUNT_EVIDENCE, np.zeros(len(status))))
    return np.where(status == FAILED, np.nan, counts)


class BlackboxProtocol(EvaluationProtocol):
    """Attacks each model, bare and behind each defense, with queries to it and the surrogates' gradients."""

    name = "blackbox"
    default_attack = "auto-blackbox"
    uses_wide_chunks = True

    def prepare_experiment(self, experiment: ExperimentConfig, dataset: Dataset) -> ExperimentConfig:
        """Return settings in which the surrogates are loaded after the victims, which are the sources."""
        if dict(experiment).get("mask") is not None:
            raise InputError("mask does not apply to a black-box audit, which changes the whole image.")
        for name in experiment.surrogates.keys() & experiment.models.keys():
            raise InputError(f"{name!r} names both a model and a surrogate. Name each one, as in a=SOURCE.")
        for trial in experiment.list_trials():
            for name in ("sources", "leave_one_out", "weights"):
                if getattr(trial, name):
                    raise InputError(f"{name} does not apply to a black-box audit. Use surrogates instead.")
        self._experiment = experiment
        self._access = Access.parse_name(experiment.access)
        sources = {
            name: model.get("source") if isinstance(model, Mapping) else model
            for name, model in experiment.models.items()
        }
        self._initial_counts = {
            name: count_sent_queries(source) for name, source in sources.items() if isinstance(source, Model)
        }
        settings = {"models": experiment.models | experiment.surrogates, "sources": list(experiment.models)}
        return experiment.model_copy(update=settings)

    def validate_trial(self, trial: AttackConfig) -> None:
        """Reject targets that only the victim's scores determine."""
        if trial.targets == "least-likely":
            raise InputError(
                "targets='least-likely' would read the victim outside the budget. Use table or random."
            )

    def list_targets(
        self, requested_cases: Sequence[EvaluationCase], model_names: Sequence[str]
    ) -> list[ModelSpec]:
        """Check the attacks before any query is sent, and return the victims."""
        for case in requested_cases:
            select_query_attack(case, self._access, len(self._experiment.surrogates))
        return [ModelSpec((name,)) for name in self._experiment.models]

    def _validate_victims(self, models: Mapping[str, Model]) -> None:
        surrogate_networks = {
            network for name in self._experiment.surrogates for network in list_networks(models[name])
        }
        for name in self._experiment.models:
            networks = list_networks(models[name])
            if surrogate_networks.intersection(networks):
                raise InputError(f"Model {name!r} is among its own surrogates. Use advhub audit for that.")
            if self._access.has_scores and not all(network.has_scores() for network in networks):
                raise InputError(
                    f"Model {name!r} returns only labels, but access={str(self._access)!r}. Use labels."
                )

    def list_cases(
        self, requested_cases: Sequence[EvaluationCase], plan: EvaluationPlan, resources: RunResources
    ) -> list[EvaluationCase]:
        """Return each case for its victim behind each defense. Images that need no attack are skipped."""
        pool = resources.model_pool
        self._validate_victims(pool.models)
        x = read_example_images(plan.images)
        surrogates = [pool.prepare_model(ModelSpec((name,)), x) for name in self._experiment.surrogates]
        victims = {name: pool.models[name] for name in self._experiment.models}
        ledger = QueryLedger(resources.cache.storage, victims, self._initial_counts)
        self._session = QuerySession(
            self._access, self._experiment.max_queries, surrogates, plan, resources.cache, ledger
        )
        cases = []
        for target_index, target in enumerate(plan.targets):
            for case in requested_cases:
                goals = plan.goals[case.targets]
                if case.source.members == target.spec.members and goals is not None:
                    is_done = compute_success_mask(plan.clean_scores[target_index], goals, case.targeted).all(
                        1
                    )
                    skipped_samples = frozenset(np.flatnonzero(is_done).tolist())
                    attack = BudgetedAttack(case, target_index, self._session)
                    cases.append(
                        replace(case, source=target.spec, attack=attack, skipped_samples=skipped_samples)
                    )
        return cases

    def is_scored_on(self, case: EvaluationCase, target: ModelSpec) -> bool:
        """Return whether `target` is the victim of `case`."""
        return case.source == target

    def finalize_plan(self, plan: EvaluationPlan) -> EvaluationPlan:
        """Make cached results depend on the surrogates too, and not on the victim's gradient."""
        surrogates = self._session.surrogates
        sources = {
            spec: replace(
                victim,
                cache_key=keys.combine_cache_keys(
                    victim.cache_key, *(model.cache_key for model in surrogates)
                ),
                members=(replace(victim, has_published_gradient=True), *surrogates),
            )
            for spec, victim in plan.sources.items()
        }
        return replace(plan, sources=sources)

    def wrap_executor(self, executor: Executor) -> Executor:
        """Return `executor`, with the queries of its workers added to the ledger."""
        session = self._session

        def execute_jobs(worker: Callable[[Job], Any], jobs: Sequence[Job]) -> Iterator[Any]:
            for results, counts, journals in executor(_AccountingWorker(worker, session), jobs):
                session.ledger.add_worker_counts(counts)
                yield results  # the caller submits their writes, which precede the deletions
                session.finished_journals.update(journals)
                session.delete_journals(is_run_finished=False)

        return execute_jobs

    def finish_shard(self) -> None:
        """Store the number of queries sent, even by a shard without jobs, and delete the journals."""
        self._session.delete_journals(is_run_finished=True)
        self._session.ledger.store_counts()

    def _create_row(self, result: CaseTargetResult, plan: EvaluationPlan) -> CaseTargetResult:
        assert isinstance(result.case.attack, BudgetedAttack)
        query_counts = _get_query_counts(result)
        is_eligible = np.any([records.eligible for records in result.create_records(plan)], 0)
        eligible_counts = pd.Series(query_counts[is_eligible])
        if not np.isnan(query_counts).any():
            query_counts = query_counts.astype(int)
        return replace(
            result,
            case=replace(result.case, source=_SurrogateSource(tuple(self._experiment.surrogates))),
            arrays=result.arrays | {"queries": query_counts},
            is_white_box=False,
            extra_record_columns=("queries",),
            extra_columns={
                "access": str(self._access),
                "max_queries": result.case.attack.max_queries,
                "queries_mean": eligible_counts.mean(),
                "queries_median": eligible_counts.median(),
            },
        )

    def aggregate_results(self, results: Sequence[CaseTargetResult], plan: EvaluationPlan) -> Aggregation:
        """Add the query statistics to each row, and each victim's total to the manifest."""
        session = self._session
        self.finish_shard()
        totals = {name: {"attacks": 0, "total": total} for name, total in session.ledger.sum_counts().items()}
        for result in results:
            totals[result.case.source.name]["attacks"] += int(np.nansum(_get_query_counts(result)))
        surrogates = {
            model.name: describe_model(
                model.model, self._experiment.surrogates[model.name], bool(model.cache_key)
            )
            for model in session.surrogates
        }
        rows = [self._create_row(result, plan) for result in results]
        return Aggregation(
            rows, describe_sample_failures(results), {"queries": totals, "surrogates": surrogates}
        )

    def estimate_cost(self, experiment: ExperimentConfig) -> pd.DataFrame:
        """Return the most `queries` that each case, and each victim's checks, may send. It sends none."""
        dataset = open_dataset(experiment)
        image_count = min(len(dataset.names), experiment.limit or len(dataset.names))
        prepared = self.prepare_experiment(experiment, dataset)
        trials = prepared.list_trials()
        for trial in trials:
            self.validate_trial(trial)
        requested_cases = expand_trials(trials, list(prepared.models), self.default_attack, False)
        victims = self.list_targets(requested_cases, list(prepared.models))
        rows = []
        for spec in prepare_models(prepared).list_defended_variants(victims):
            cases = [
                replace(case, source=spec) for case in requested_cases if case.source.members == spec.members
            ]
            for case in assign_case_names(cases):
                attack = select_query_attack(case, self._access, len(experiment.surrogates))
                rows.append(
                    (case.name, spec.name, image_count * get_query_limit(attack, experiment.max_queries))
                )
            # The clean images, and each case's results, are scored once for each draw of a random victim.
            check_count = _MAX_PROBE_COUNT + (1 + len(cases)) * (RANDOM_MODEL_DRAW_COUNT + 1) * image_count
            if experiment.out:
                check_count += 2 * min(image_count, MAX_OUTPUT_IMAGES) + _MAX_REPLAYS_PER_CASE * len(cases)
            rows.append((f"checks of {spec.title}", spec.name, check_count))
        return pd.DataFrame(rows, columns=["case", "target", "queries"]).assign(images=image_count, error="")
