"""The state of an attack that queries all of its unfinished samples at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advhub.attacks import AttackProblem
from advhub.models import Model
from advhub.queries.oracle import OracleAnswers, QueryOracle
from advhub.queries.search import Sample, Search, dither_images, run_searches


@dataclass(frozen=True, eq=False)
class QueryProblem:
    """What a black-box attacker has besides the images.

    Attributes:
        oracle: The access to the victim.
        surrogates: The models whose gradients are free.
        target_examples: By class, an image with the shape (1, C, H, W) that the victim assigns to it.
    """

    oracle: QueryOracle
    surrogates: Sequence[Model] = ()
    target_examples: dict[int, Tensor] = field(default_factory=dict)


class QueryBatch:
    """The samples that have neither succeeded nor spent their budget. Each tensor has one row for each.

    Args:
        problem: The samples. Its model is not called.
        query_problem: The oracle for those samples, and the attacker's other resources.
        seed: The attack's seed.

    Attributes:
        x: The clean images.
        criterion: Their labels or target classes.
        threat_model: The permitted perturbations.
        access: What the answers reveal.
        surrogates: The models whose gradients are free.
        rng: A generator for draws that all rows share, so that no result depends on the other samples.
        buffers: The attack's own tensors. `remove_finished_samples` removes their rows too.
        query_count: The number of calls of `submit_queries` so far.
        statuses: By sample index, the statuses that searches returned.
    """

    def __init__(self, problem: AttackProblem, query_problem: QueryProblem, seed: int) -> None:
        self.x = problem.inputs
        self.criterion = problem.criterion
        self.threat_model = problem.threat_model
        self.access = query_problem.oracle.access
        self.surrogates = query_problem.surrogates
        self.rng = np.random.default_rng(seed)
        self.buffers: dict[str, Tensor] = {}
        self.query_count = 0
        self.statuses: dict[int, str] = {}
        self._problem = problem
        self._oracle = query_problem.oracle
        self._target_examples = query_problem.target_examples
        self._seed = seed
        self._sample_indices = list(range(len(problem)))

    def submit_queries(self, images: Tensor, stages: str | Sequence[str]) -> OracleAnswers:
        """Send one image for each row. `stages` has one name for `found_by`, or one for each row."""
        self.query_count += 1
        row_stages = [stages] * len(images) if isinstance(stages, str) else stages
        return self._oracle.submit_queries(self._sample_indices, images, row_stages)

    def remove_finished_samples(self) -> bool:
        """Remove the rows that have no query left, and return whether any row remains."""
        count_queries = self._oracle.count_remaining_queries
        rows = [row for row, index in enumerate(self._sample_indices) if count_queries(index)]
        if len(rows) < len(self._sample_indices):
            self._sample_indices = [self._sample_indices[row] for row in rows]
            row_indices = torch.tensor(rows, dtype=torch.int64, device=self.x.device)
            self.x = self.x.index_select(0, row_indices)
            self.criterion = self.criterion.select_samples(row_indices)
            for name, buffer in self.buffers.items():
                self.buffers[name] = buffer.index_select(0, row_indices)
        return bool(rows)

    def project_images(self, images: Tensor) -> Tensor:
        """Return `images`, which may be overwritten, projected onto the permitted set around `x`."""
        return self.threat_model.project_images(self.x, images, self.threat_model.require_eps())

    @cached_property
    def _dither_offsets(self) -> Tensor:
        return torch.from_numpy(self.rng.uniform(0.01, 0.99, self.x.shape[1:])).to(self.x)

    def dither_images(self, images: Tensor) -> Tensor:
        """Round `images` with a fixed threshold for each value, so that changes under one level count."""
        return dither_images(images, self._dither_offsets) if self._oracle.is_quantized else images

    def run_searches(self, create_search: Callable[[Sample, int], Search]) -> None:
        """Finish each row with its own search: `create_search(sample, row)`. Their requests are batched."""
        sample_ids = self._problem.sample_ids.tolist()
        labels = self.criterion.labels.tolist()
        searches = {}
        for row, index in enumerate(self._sample_indices):
            sample = Sample(
                x=self.x[row : row + 1],
                criterion=self.criterion.select_samples(slice(row, row + 1)),
                threat_model=self.threat_model,
                access=self.access,
                max_queries=self._oracle.max_queries,
                is_quantized=self._oracle.is_quantized,
                surrogates=self.surrogates,
                target_example=self._target_examples.get(labels[row]),
                rng=np.random.default_rng([self._seed, sample_ids[index]]),
            )
            searches[index] = create_search(sample, row)
        self.statuses |= run_searches(self._oracle, searches)
