"""Sparse-RS (Croce et al., AAAI 2022): random search over the values that change. It needs no gradient."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from advhub import InputError
from advhub.attacks import AdversarialTracker, AttackState, QueryResult, StepEngine, StepRule
from advhub.threats import L0ThreatModel, L1ThreatModel, ThreatModel, project_onto_l1_box
from advhub_plugins.whitebox.base import PositiveCount, TrackedAttack

_HALVING_QUERIES = (20, 100, 400, 1600)  # the resampled fraction halves after each
_L1_SLOTS_PER_EPS = 2  # a value moves by 0.5 on average when it is set to 0 or 1
_L1_PROJECTION_ITERATIONS = 6


def supports_sparse_search(threat_model: ThreatModel) -> bool:
    """Return whether Sparse-RS is defined for `threat_model`."""
    return isinstance(threat_model.unmasked, L0ThreatModel | L1ThreatModel)


def _view_units(x: Tensor, threat_model: ThreatModel) -> Tensor:
    """Return `x` with the shape (N, values in a unit, units). A unit is what the norm counts."""
    base = threat_model.unmasked
    return x.flatten(2) if isinstance(base, L0ThreatModel) and base.counts_pixels else x.flatten(1)[:, None]


@dataclass(frozen=True)
class _SparseSearchRule(StepRule):
    """Each slot holds the index of a unit and its new values. A query resamples a few slots."""

    initial_fraction: float
    x_start: Tensor | None

    def initialize_state(self, state: AttackState) -> None:
        threat_model = state.threat_model
        buffers = state.buffers
        is_free = _view_units(threat_model.apply_mask(torch.ones_like(state.x)), threat_model).amax(1)
        buffers["free_indices"] = is_free.argsort(dim=1, descending=True, stable=True)
        buffers["free_count"] = is_free.sum(1, keepdim=True)
        slots_per_eps = _L1_SLOTS_PER_EPS if isinstance(threat_model.unmasked, L1ThreatModel) else 1
        slot_count = min(math.ceil(slots_per_eps * threat_model.require_eps()), is_free.shape[1])
        buffers["indices"], buffers["values"] = self._sample_slots(state, slot_count)
        if self.x_start is not None:
            x_start = _view_units(self.x_start[state.run_indices], threat_model)
            changes, indices = (
                (x_start - _view_units(state.x, threat_model)).abs().sum(1, keepdim=True).topk(slot_count)
            )
            values = x_start.gather(2, indices.expand_as(buffers["values"]))
            buffers["indices"] = indices.where(changes > 0, buffers["indices"])
            buffers["values"] = values.where(changes > 0, buffers["values"])

    def _sample_slots(self, state: AttackState, slot_count: int) -> tuple[Tensor, Tensor]:
        """Draw units within the mask, and a corner of the color cube for each."""
        row_count, value_count, _ = _view_units(state.x, state.threat_model).shape
        positions = (state.sample_uniform(0, 1, row_count, slot_count) * state.buffers["free_count"]).long()
        free_indices = state.buffers["free_indices"]
        indices = free_indices.gather(1, positions.clamp_(max=free_indices.shape[1] - 1))[:, None]
        clean = _view_units(state.x, state.threat_model).gather(2, indices.expand(-1, value_count, -1))
        # The further end of the range is the likelier, and a value is never set to what it already is.
        return indices, (state.sample_uniform(0, 1, *clean.shape) >= clean).to(clean)

    def propose_iterates(self, state: AttackState) -> None:
        buffers = state.buffers
        threat_model = state.threat_model
        indices = buffers["proposed_indices"] = buffers["indices"].clone()
        values = buffers["proposed_values"] = buffers["values"].clone()
        if state.step:
            slot_count = indices.shape[2]
            fraction = self.initial_fraction / 2 ** bisect_left(_HALVING_QUERIES, state.step)
            slots = torch.from_numpy(
                state.rng.permutation(slot_count)[: max(round(fraction * slot_count), 1)]
            )
            indices[..., slots], values[..., slots] = self._sample_slots(state, len(slots))
        # Two slots may hold one unit, and a plain scatter would then not be reproducible on a GPU.
        units = _view_units(state.x, threat_model).scatter_reduce(
            2, indices.expand_as(values), values, "amax", include_self=False
        )
        state.x_adv = threat_model.apply_mask(units.view_as(state.x), state.x)
        if isinstance(threat_model.unmasked, L1ThreatModel):
            eps = threat_model.require_eps()
            state.x_adv = project_onto_l1_box(state.x, state.x_adv, eps, _L1_PROJECTION_ITERATIONS)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        buffers = state.buffers
        is_accepted = (query.margin >= buffers["best_value"]).view(-1, 1, 1)  # a tie crosses a plateau
        for name in ("indices", "values"):
            buffers[name] = buffers[f"proposed_{name}"].where(is_accepted, buffers[name])


def run_sparse_search(
    tracker: AdversarialTracker,
    sample_indices: Tensor,
    queries: int,
    initial_fraction: float = 0.4,
    x_start: Tensor | None = None,
) -> Tensor:
    """Run Sparse-RS.

    Args:
        tracker: Receives the best candidates. `supports_sparse_search` must hold for its threat model.
        sample_indices: The sample of each run.
        queries: The maximum number of queries in each run.
        initial_fraction: The fraction of the changed units that the first queries resample.
        x_start: A permitted image for each run, whose largest changes are kept. Default: random starts.

    Returns:
        The best margin in each run.
    """
    tracker.stage = "sparse-rs"
    rule = _SparseSearchRule(initial_fraction, x_start)
    return StepEngine(steps=queries, rule=rule).run_until_adversarial(tracker, sample_indices)


@dataclass(frozen=True)
class SparseRandomSearch(TrackedAttack):
    """Random search over the values that are set to 0 or 1, under L0 or L1. It needs no gradient.

    Args:
        queries: The maximum number of queries for each image. Default: 5,000.
        share: The fraction of the changed values that the first queries resample. Default: 0.4.
    """

    queries: PositiveCount = 5000
    share: Annotated[float, Field(gt=0, le=1)] = 0.4

    needs_gradient = False

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps, and a norm for which the attack is defined."""
        super().validate_threat_model(threat_model)
        if not supports_sparse_search(threat_model):
            raise InputError(
                f"sparse-rs supports norm='l0', 'l0-pixels' and 'l1', not norm={threat_model.norm!r}."
            )

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Run the search once."""
        run_sparse_search(tracker, tracker.active_indices, self.queries, self.share)
