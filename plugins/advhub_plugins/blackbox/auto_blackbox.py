"""The default black-box attack: a transfer image first, then a search that the surrogates guide."""

import math
from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from advhub.attacks import AttackProblem, attack
from advhub.models import ensemble
from advhub.queries import Access, QueryAttack, QueryBatch, QueryLimit, Sample, Search
from advhub.runtime import get_current_context
from advhub.threats import LinfThreatModel, ThreatModel
from advhub_plugins.blackbox.cgba import search_boundary
from advhub_plugins.blackbox.guided_search import LabelSearch, ScoreSearch
from advhub_plugins.blackbox.rays import search_rays
from advhub_plugins.blackbox.square import search_squares
from advhub_plugins.blackbox.surrogate_walk import SurrogateWalk


def _create_label_search(sample: Sample, initial_signs: Tensor | None = None) -> Search:
    if isinstance(sample.threat_model, LinfThreatModel) and not sample.criterion.targeted:
        return search_rays(sample, initial_signs)
    return search_boundary(sample)


def _continue_search(sample: Sample, initial_signs: Tensor) -> Search:
    """Return no status: a sample for which CGBA has no start returns to the guided search."""
    if not sample.criterion.targeted or sample.target_example is not None:
        yield from _create_label_search(sample, initial_signs)
    return None


@dataclass(frozen=True)
class AutoBlackbox(QueryAttack):
    """Submits a transfer image, then keeps those parts of further transfer steps that help on the victim.

    The victim's answers select the class to move toward, and weight the surrogates. Without surrogates, it is
    Square, RayS or CGBA.

    Args:
        queries: The budget for each image. Default: `max_queries` in a black-box audit, else 1,000.
        transfer: The attack on the surrogates that makes the first query. Default: `auto-transfer`.
        steps: The steps on the surrogates before each further query. Default: 6.
        views: The random windows in each step, which share one batch. Default: 2.
        guided_queries: With labels, the number of queries after which RayS or CGBA takes over. Default: 100.
    """

    queries: QueryLimit | None = None
    transfer: str = "auto-transfer"
    steps: PositiveInt = 6
    views: PositiveInt = 2
    guided_queries: NonNegativeInt = 100

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require that the transfer attack exists, and supports `threat_model` too."""
        super().validate_threat_model(threat_model)
        attack(self.transfer).validate_threat_model(threat_model)

    def uses_target_examples(self, access: Access, surrogate_count: int) -> bool:
        """Return whether the search may end with CGBA."""
        return not access.has_scores

    def search_sample(self, sample: Sample) -> Search:
        """Return the search with labels and without surrogates."""
        return _create_label_search(sample)

    def search_batch(self, batch: QueryBatch) -> None:
        """Select the search by the access level and the presence of surrogates."""
        if not batch.surrogates:
            return search_squares(batch) if batch.access.has_scores else super().search_batch(batch)
        criterion = batch.criterion
        problem = AttackProblem.from_inputs(
            ensemble(batch.surrogates),
            batch.x,
            criterion.labels,
            batch.threat_model,
            targeted=criterion.targeted,
        )
        start = attack(self.transfer).generate(problem, get_current_context()).x_adv.to(batch.x.device)
        answers = batch.submit_queries(start, "transfer")
        walk = SurrogateWalk(batch, answers.images, self.steps, self.views)
        if batch.access.has_scores:
            return ScoreSearch(batch, walk, answers).run_until(math.inf)
        search = LabelSearch(batch, walk, answers)
        search.run_until(self.guided_queries)
        signs = (batch.buffers["best_images"] >= batch.x) * 2.0 - 1
        batch.run_searches(lambda sample, row: _continue_search(sample, signs[row : row + 1]))
        search.run_until(math.inf)
        return None
