"""The base class of attacks that query their victim through an oracle."""

from typing import Annotated

from pydantic import Field

from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.errors import InputError
from advhub.queries.access import Access
from advhub.queries.batch import QueryBatch, QueryProblem
from advhub.queries.oracle import QueryOracle
from advhub.queries.search import Sample, Search
from advhub.runtime import ExecutionContext, expecting
from advhub.threats import L2ThreatModel, LinfThreatModel, ThreatModel

DEFAULT_MAX_QUERIES = 1000

QueryLimit = Annotated[int, Field(ge=1, le=100_000_000)]


class QueryAttack(Attack):
    """An attack on a victim without gradients. Subclasses implement `search_sample` or `search_batch`.

    Outside a black-box audit, the model that it is given is the victim, with access to its scores. For an
    attack that needs surrogates, that model's members are also the surrogates.

    Attributes:
        queries: The budget for each image. In a black-box audit, `max_queries` is the default and the upper
            limit; elsewhere the default is 1,000.
        needs_scores: Whether it cannot work with labels alone.
        needs_surrogates: Whether it cannot work without surrogates.
    """

    queries: int | None = None
    needs_scores = False
    needs_surrogates = False

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps, and the L∞ or L2 norm on the whole image."""
        threat_model.require_eps()
        if not isinstance(threat_model, LinfThreatModel | L2ThreatModel):
            raise InputError(
                f"This attack supports norm='linf' and 'l2' without a mask, but norm={threat_model.norm!r} "
                f"gives a {type(threat_model).__name__}."
            )

    def validate_access(self, access: Access, surrogate_count: int) -> None:
        """Raise `InputError` if the attack needs more than `access` and `surrogate_count` surrogates."""
        if self.needs_scores and not access.has_scores:
            raise InputError(
                "This attack needs scores, but access='labels'. Use auto-blackbox, rays or cgba."
            )
        if self.needs_surrogates and not surrogate_count:
            raise InputError("This attack needs surrogates, but there are none. Add some with --surrogate.")

    def uses_target_examples(self, access: Access, surrogate_count: int) -> bool:
        """Return whether a search reads `Sample.target_example`, with `access` and `surrogate_count`."""
        return False

    def search_sample(self, sample: Sample) -> Search:
        """Return the search for an adversarial example of `sample`."""
        raise NotImplementedError

    def search_batch(self, batch: QueryBatch) -> None:
        """Query until the samples of `batch` are finished. The default runs `search_sample` for each."""
        batch.run_searches(lambda sample, row: self.search_sample(sample))

    def run_queries(
        self, problem: AttackProblem, query_problem: QueryProblem, context: ExecutionContext
    ) -> AttackResult:
        """Run the searches.

        Args:
            problem: The samples. Its model is not called.
            query_problem: The oracle for those samples, and the attacker's other resources.
            context: The seed and execution settings.

        Returns:
            The oracle's result.
        """
        batch = QueryBatch(problem, query_problem, context.seed)
        with expecting(allows_reduced_precision=True):  # for the surrogates; the oracle undoes it
            self.search_batch(batch)
        return query_problem.oracle.create_result(batch.statuses)

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Attack the problem's model through an oracle with access to its scores."""
        oracle = QueryOracle(problem, self.queries or DEFAULT_MAX_QUERIES, Access(), is_quantized=False)
        surrogates = [member for _, member in problem.model.members] if self.needs_surrogates else []
        return self.run_queries(problem, QueryProblem(oracle, surrogates), context)
