"""Orthogonal PGD (Bryniarski et al., ICLR 2022), for models with a detector."""

from dataclasses import dataclass

from torch import Tensor

from advhub.attacks import AdversarialTracker, AttackState, QueryResult, StepEngine, StepRule, losses
from advhub.threats import compute_batch_norms, expand_to_image_dims
from advhub_plugins.whitebox.base import PositiveCount, TrackedAttack, decay_geometrically

# Step sizes, in units of eps.
_FIRST_STEP_SIZE = 0.25
_LAST_STEP_SIZE = 0.01


@dataclass(frozen=True)
class _OrthogonalRule(StepRule):
    tracker: AdversarialTracker
    sample_indices: Tensor

    is_capturable = True

    def initialize_state(self, state: AttackState) -> None:
        state.x_adv = self.tracker.x_best[self.sample_indices[state.run_indices]]
        state.buffers["step_size"] = state.x.new_empty(len(state.x), 1, 1, 1)

    def prepare_step(self, state: AttackState) -> None:
        relative_step_size = decay_geometrically(_FIRST_STEP_SIZE, _LAST_STEP_SIZE, state.step / state.steps)
        state.buffers["step_size"].fill_(state.threat_model.require_eps() * relative_step_size)

    def apply_directions(
        self, state: AttackState, directions: list[Tensor], query: QueryResult | None
    ) -> None:
        assert query
        (margin_gradient,) = directions
        detector_gradient = self.tracker.query_model(
            self.sample_indices[state.run_indices], state.x_adv, lambda _logits, alarm, _runs: -alarm
        ).gradient
        is_misclassified = expand_to_image_dims(query.value > 0)
        gradient = detector_gradient.where(is_misclassified, margin_gradient)
        constraint = margin_gradient.where(is_misclassified, detector_gradient)
        constraint = constraint / compute_batch_norms(constraint).clamp_min(1e-30)
        orthogonal_gradient = gradient - (gradient * constraint).sum((1, 2, 3), keepdim=True) * constraint
        direction = state.threat_model.get_ascent_direction(orthogonal_gradient)
        state.x_adv = state.project(state.x_adv + state.buffers["step_size"] * direction)


def run_orthogonal_pgd(tracker: AdversarialTracker, sample_indices: Tensor, steps: int) -> None:
    """Run orthogonal PGD from each sample's best candidate.

    Args:
        tracker: Provides the starts, and receives the best iterates.
        sample_indices: The sample of each run.
        steps: The number of steps.
    """
    tracker.stage = "orthogonal-pgd"
    tracker.log_method("orthogonal PGD against the detector")
    engine = StepEngine(
        steps=steps,
        rule=_OrthogonalRule(tracker, sample_indices),
        objective=tracker.make_objective(losses.margin, sample_indices),
        updates=[],
    )
    engine.run_until_adversarial(tracker, sample_indices)


@dataclass(frozen=True)
class OrthogonalPGD(TrackedAttack):
    """Fools the classifier and then its detector, each orthogonally to the other's gradient.

    Args:
        steps: The number of steps, each of two gradients. Default: 100.
    """

    steps: PositiveCount = 100

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Run orthogonal PGD once."""
        run_orthogonal_pgd(tracker, tracker.active_indices, self.steps)
