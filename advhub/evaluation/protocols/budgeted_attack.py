"""Runs any attack on a victim through an oracle, as one attack of a black-box audit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from advhub import keys
from advhub.attacks import Attack, AttackProblem, AttackResult, Iterative, UniversalAttack, attack
from advhub.errors import InputError, NoGradientError, prefix_errors
from advhub.evaluation.cache.result_cache import Dependencies, ResultCache
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.prepare.model_pool import PreparedModel
from advhub.evaluation.protocols.query_journal import AnswerJournal, QueryLedger, delete_answers
from advhub.queries import Access, QueryAttack, QueryOracle, QueryProblem, run_attack_on_oracle
from advhub.queries.oracle_model import NO_GRADIENT_MESSAGE
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext

_QUERY_VARIANT_PREFIX = "query-"


def select_query_attack(case: EvaluationCase, access: Access, surrogate_count: int) -> Attack:
    """Return the attack that runs for `case`: `query-NAME` for `NAME` if it is registered, else its own.

    Args:
        case: A requested case.
        access: The run's access level.
        surrogate_count: The number of the run's surrogates.

    Raises:
        InputError: The attack needs a gradient, scores or surrogates that the run does not offer.
    """
    selected = case.attack
    variant = _QUERY_VARIANT_PREFIX + selected.name
    registered_names = {component.entry.name for component in get_registry().list_components("attacks")}
    with prefix_errors(case.label):
        case.threat_model.require_eps()
        if isinstance(selected, UniversalAttack):
            raise InputError("The fit of a universal attack would bypass max_queries. Use advhub transfer.")
        if selected.cache_key and variant.partition("(")[0] in registered_names:
            selected = attack(variant)
            selected.validate_threat_model(case.threat_model)
        if isinstance(selected, QueryAttack):
            selected.validate_access(access, surrogate_count)
        elif isinstance(selected, Iterative) or getattr(selected, "needs_gradient", False):
            raise NoGradientError(NO_GRADIENT_MESSAGE)
    return selected


def get_query_limit(selected: Attack, max_queries: int) -> int:
    """Return `max_queries`, or the `queries` parameter of the attack `selected` if that is lower."""
    return (
        min(selected.queries or max_queries, max_queries)
        if isinstance(selected, QueryAttack)
        else max_queries
    )


@dataclass(frozen=True, eq=False)
class QuerySession:
    """What the attacks of one black-box audit share.

    Attributes:
        access: What the answers reveal.
        max_queries: The budget for each image.
        surrogates: The models whose gradients are free.
        plan: The plan, without cases.
        cache: The run's cache.
        ledger: Counts the queries.
        finished_journals: For each finished attack call, its journal's keys and whether its result is cached.
    """

    access: Access
    max_queries: int
    surrogates: Sequence[PreparedModel]
    plan: EvaluationPlan
    cache: ResultCache
    ledger: QueryLedger
    finished_journals: dict[tuple[str, ...], bool] = field(default_factory=dict)

    def delete_journals(self, is_run_finished: bool) -> None:
        """Delete the journals that a resume cannot need, after the pending writes of their results."""
        for entry_keys, is_cached in list(self.finished_journals.items()):
            if is_cached or is_run_finished:
                del self.finished_journals[entry_keys]
                self.cache.writer.submit_write(partial(delete_answers, self.cache.storage, entry_keys))


class BudgetedAttack(Attack):
    """Gives an attack nothing of the victim but an oracle.

    Args:
        case: The requested case.
        target_index: The victim's index in the plan.
        session: The run's settings and resources.

    Attributes:
        max_queries: The budget for each image.
    """

    def __init__(self, case: EvaluationCase, target_index: int, session: QuerySession) -> None:
        plan = session.plan
        self._attack = select_query_attack(case, session.access, len(session.surrogates))
        self._session = session
        self._victim = plan.targets[target_index]
        self._case_parts = [case.label, repr(case.threat_model), case.targets]
        self._example_indices: dict[int, int] = {}
        uses_examples = isinstance(self._attack, QueryAttack) and self._attack.uses_target_examples(
            session.access, len(session.surrogates)
        )
        if case.targeted and uses_examples:
            scores = plan.clean_scores[target_index]
            for index in np.flatnonzero(scores["alarm"][:, 0] <= 0).tolist():
                self._example_indices.setdefault(int(scores["top"][index, 0, 0]), index)
        self.max_queries = get_query_limit(self._attack, session.max_queries)
        self.name = self._attack.name
        example_digests = [
            (label, plan.images.digests[index]) for label, index in self._example_indices.items()
        ]
        self.cache_key = keys.combine_cache_keys(
            self._attack.cache_key, [self.max_queries, str(session.access)], example_digests
        )

    def _open_journal(self, problem: AttackProblem) -> AnswerJournal | None:
        cache = self._session.cache
        if not self._victim.cache_key:
            return None
        # The record's ID changes if the victim no longer answers as it did. It must be stored first.
        record_ids = cache.record_models(Dependencies(targets=[self._victim]))
        cache.writer.wait_for_writes()
        key = keys.compute_digest(record_ids, self._case_parts, problem.sample_ids.tolist())
        return AnswerJournal(cache.storage, key, problem.model, self._session.ledger.store_counts)

    def _run_attack(
        self, problem: AttackProblem, oracle: QueryOracle, context: ExecutionContext
    ) -> AttackResult:
        if not isinstance(self._attack, QueryAttack):
            return run_attack_on_oracle(self._attack, problem, oracle, context)
        images = self._session.plan.images
        examples = {
            label: as_float(images.read_pixels([self._example_indices[label]])).to(problem.inputs.device)
            for label in self._example_indices.keys() & problem.criterion.labels.tolist()
        }
        surrogates = [surrogate.model for surrogate in self._session.surrogates]
        return self._attack.run_queries(problem, QueryProblem(oracle, surrogates, examples), context)

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the attack, with the answers of an interrupted call if there are any."""
        session = self._session
        options = session.plan.options
        journal = self._open_journal(problem)
        predict = journal.predict_outputs if journal else None
        oracle = QueryOracle(problem, self.max_queries, session.access, options.is_quantized, predict)
        try:
            result = self._run_attack(problem, oracle, context)
        finally:
            session.ledger.store_counts()
            if journal:
                journal.flush_answers()
        if journal:
            model_keys = [surrogate.cache_key for surrogate in session.surrogates]
            session.finished_journals[tuple(journal.entry_keys)] = all([self.cache_key, *model_keys])
        return result
