"""The base class of attacks that track each sample's best candidate."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from advhub.attacks import AdversarialTracker, Attack, AttackProblem, AttackResult
from advhub.runtime import ExecutionContext, expecting
from advhub.threats import ThreatModel

PositiveCount = Annotated[int, Field(ge=1, le=1_000_000)]
NonNegativeCount = Annotated[int, Field(ge=0, le=1_000_000)]


class TrackedAttack(Attack):
    """Returns each sample's best candidate. Subclasses implement `run_stages`.

    Attributes:
        needs_gradient: Whether a sample without any gradient gets the status `zero-gradient`.
    """

    needs_gradient = True

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps."""
        threat_model.require_eps()

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the stages with a new tracker."""
        with expecting(allows_reduced_precision=not self.is_minimum_norm):
            tracker = AdversarialTracker(problem, context)
            self.run_stages(tracker)
        result = tracker.create_result()
        if not self.needs_gradient:
            return result
        has_no_gradient = tracker.is_active & ~tracker.has_nonzero_gradient & (tracker.best_margin <= 0)
        return result.with_status(has_no_gradient, "zero-gradient")

    def run_stages(self, tracker: AdversarialTracker) -> None:
        """Search for adversarial examples of the active samples of `tracker`."""
        raise NotImplementedError


def submit_projected_images(tracker: AdversarialTracker, sample_indices: Tensor, x_adv: Tensor) -> None:
    """Project `x_adv`, which may be overwritten, into eps, and submit it for `sample_indices`."""
    problem = tracker.problem.select_samples(sample_indices)
    tracker.submit_candidates(sample_indices, problem.threat_model.make_projector(problem.inputs)(x_adv))


def decay_geometrically(first_value: float, last_value: float, progress: float) -> float:
    """Return the geometric interpolation from `first_value` to `last_value` at `progress`, from 0 to 1."""
    return float(first_value * (last_value / first_value) ** progress)
