"""The only path from an attack to its victim. It enforces the budget, and records successes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from advhub.attacks import AttackProblem, AttackResult
from advhub.criteria import NO_ANSWER
from advhub.models import Model, ModelOutput
from advhub.queries.access import Access
from advhub.runtime import get_max_batch_size, use_original_model

QUERY_COUNT_EVIDENCE = "victim queries"


class OracleAnswers(NamedTuple):
    """What an attack learns from a batch of queries.

    Attributes:
        images: The images as they were sent.
        logits: The result of `Access.restrict_logits`.
        margins: The criterion's margin on `logits`. It is not positive for a rejected image.
        is_rejected: Whether the victim's detector rejected each image.
        is_adversarial: Whether each answer satisfies the criterion, at any distance from the clean image.
    """

    images: Tensor
    logits: Tensor
    margins: Tensor
    is_rejected: Tensor
    is_adversarial: Tensor


@torch.no_grad()
def query_victim(victim: Model, images: Tensor) -> ModelOutput:
    """Run the unmodified model on copies of images, in batches.

    Args:
        victim: The model.
        images: NCHW images in [0, 1].

    Returns:
        The logits and alarms.
    """
    with use_original_model():
        outputs = [victim.screen(batch.clone()) for batch in images.split(get_max_batch_size(images))]
    return ModelOutput(*map(torch.cat, zip(*outputs, strict=True)))


class QueryOracle:
    """Answers queries for the samples of a problem, each until its first success or its last query.

    A success is a query that lies within the threat model and satisfies the criterion.

    Args:
        problem: The samples. Its model is the victim.
        max_queries: The budget of each sample.
        access: What the answers reveal.
        is_quantized: Whether each query is rounded to 8 bits.
        predict: Replaces `query_victim` on the problem's model, as a journal of answers does.

    Attributes:
        query_counts: The number of queries so far, for each sample.
    """

    def __init__(
        self,
        problem: AttackProblem,
        max_queries: int,
        access: Access,
        is_quantized: bool,
        predict: Callable[[Tensor], ModelOutput] | None = None,
    ) -> None:
        self.max_queries = max_queries
        self.access = access
        self.is_quantized = is_quantized
        self.query_counts = [0] * len(problem)
        self._problem = problem
        self._selection = (list(range(len(problem))), problem)
        self._predict = predict or partial(query_victim, problem.model)
        self._best_images = problem.inputs.clone()
        self._best_margins = [-math.inf] * len(problem)
        self._has_answer = [False] * len(problem)
        self._successful_stages: dict[int, str] = {}

    def has_succeeded(self, sample_index: int) -> bool:
        """Return whether a query for the sample at `sample_index` was a success."""
        return sample_index in self._successful_stages

    def count_remaining_queries(self, sample_index: int) -> int:
        """Return how many queries the sample at `sample_index` may still make; 0 after a success."""
        return 0 if self.has_succeeded(sample_index) else self.max_queries - self.query_counts[sample_index]

    def _select_problem(self, sample_indices: Sequence[int]) -> AttackProblem:
        """Keep the last selection, as consecutive batches mostly have the same samples."""
        if self._selection[0] != list(sample_indices):
            self._selection = (
                list(sample_indices),
                self._problem.select_samples(torch.tensor(sample_indices)),
            )
        return self._selection[1]

    def prepare_images(self, sample_indices: Sequence[int], images: Tensor) -> tuple[Tensor, Tensor]:
        """Turn candidates into valid images.

        Args:
            sample_indices: The sample of each candidate.
            images: The candidates. Values outside [0, 1] are clipped, and NaN becomes 0.

        Returns:
            The images, and whether each is within the threat model. Rounding moves none out of it.

        Raises:
            ValueError: `images` does not have the shape of the samples.
        """
        problem = self._select_problem(sample_indices)
        x = problem.inputs
        if images.shape != x.shape:
            raise ValueError(f"a query has the shape {tuple(images.shape)}, but {tuple(x.shape)} is expected")
        images = images.detach().to(x).nan_to_num(0).clamp_(0, 1)
        if not self.is_quantized:
            return images, problem.threat_model.is_within_budget(x, images)
        rounded = (images * 255).round_().div_(255)
        is_permitted = problem.threat_model.is_within_budget(x, rounded)
        if not is_permitted.all():
            is_displaced = ~is_permitted & problem.threat_model.is_within_budget(x, images)
            if is_displaced.any():
                displaced = problem.select_samples(is_displaced)
                clean = (displaced.inputs * 255).round().byte()
                rounded[is_displaced] = (
                    displaced.threat_model.quantize_images(clean, images[is_displaced]) / 255
                )
                is_permitted |= is_displaced
        return rounded, is_permitted

    def submit_queries(
        self, sample_indices: Sequence[int], images: Tensor, stages: Sequence[str]
    ) -> OracleAnswers:
        """Send one batch to the victim.

        Args:
            sample_indices: The sample that pays for each image. A sample may occur several times.
            images: The candidates; see `prepare_images`.
            stages: For each image, the name that is recorded if it is its sample's first success.

        Returns:
            The answers.

        Raises:
            ValueError: A sample has too few queries left, or `images` has the wrong shape. Nothing is sent.
        """
        images, is_permitted = self.prepare_images(sample_indices, images)
        query_counts = list(self.query_counts)
        for index in sample_indices:
            query_counts[index] += 1
            if query_counts[index] > self.max_queries or self.has_succeeded(index):
                raise ValueError(f"sample {index} has no query left of max_queries={self.max_queries}")
        self.query_counts = query_counts
        logits, alarm = self._predict(images)

        criterion = self._select_problem(sample_indices).criterion
        has_answer = logits.amax(1).isfinite() & ~alarm.isnan()
        is_adversarial = criterion.is_satisfied(logits.argmax(1).where(has_answer, NO_ANSWER), alarm)
        margins, is_clear = criterion.evaluate_outputs(logits, alarm)
        # The rounding errors of another batch must not undo a success. They do not affect an exact tie.
        is_success = is_permitted & is_adversarial & (is_clear | (margins == 0))
        margins = margins.where(is_permitted, -math.inf).where(~is_success, math.inf)
        best_rows = {}
        for row, (margin, is_answered) in enumerate(zip(margins.tolist(), has_answer.tolist(), strict=True)):
            index = sample_indices[row]
            self._has_answer[index] |= is_answered
            if is_answered and margin > self._best_margins[index]:
                self._best_margins[index] = margin
                best_rows[index] = row
                if margin == math.inf:
                    self._successful_stages[index] = stages[row]
        if best_rows:
            indices, rows = torch.tensor([list(best_rows), list(best_rows.values())], device=images.device)
            self._best_images.index_copy_(0, indices, images.index_select(0, rows))
        logits = self.access.restrict_logits(logits)
        margins = criterion.compute_margin(logits).nan_to_num(-math.inf)
        is_rejected = alarm > 0
        margins = margins.where(~is_rejected, margins.clamp(max=0))
        return OracleAnswers(images, logits, margins, is_rejected, is_adversarial)

    def create_result(self, statuses: dict[int, str], log: Sequence[str] = ()) -> AttackResult:
        """Return each sample's first success or, without one, its best permitted query.

        Args:
            statuses: By sample index, why the attack could not be applied. A success overrides it.
            log: The methods that were applied.

        Returns:
            The result, with the query counts in its evidence.
        """
        result = AttackResult.from_images(self._best_images, log)
        status = list(result.status)
        for index, query_count in enumerate(self.query_counts):
            if query_count and not self._has_answer[index]:
                status[index] = "no-answer"
            elif not self.has_succeeded(index):
                status[index] = statuses.get(index, status[index])
        counts = torch.tensor(self.query_counts, dtype=torch.float64)
        stages = [self._successful_stages.get(index, "") for index in range(len(counts))]
        return replace(
            result, status=status, stage=stages, query_count=counts, evidence={QUERY_COUNT_EVIDENCE: counts}
        )
