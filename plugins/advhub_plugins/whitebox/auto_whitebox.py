"""The audit's default attack: short runs on all images, and then more wherever the evidence justifies it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from advhub.attacks import AdversarialTracker, Attack, AttackProblem, AttackResult
from advhub.models import SurrogateKind
from advhub.queries import SQUARE_SAMPLERS
from advhub.runtime import ExecutionContext, expecting, get_compute_dtype, use_precision
from advhub.threats import L0ThreatModel, L1ThreatModel, SupportThreatModel, ThreatModel
from advhub_plugins.whitebox.apgd import run_apgd
from advhub_plugins.whitebox.base import NonNegativeCount
from advhub_plugins.whitebox.families import (
    AttackFamily,
    GradientFamily,
    GradientSource,
    Optimizer,
    OrthogonalFamily,
    SparseSearchFamily,
    SquareFamily,
    get_min_efficient_batch_size,
    refine_best_candidates,
    restart_sigma_zero,
    run_fab_and_refine,
)
from advhub_plugins.whitebox.radius_annealing import run_radius_annealing
from advhub_plugins.whitebox.scheduler import EvidenceScheduler, StageAccounting
from advhub_plugins.whitebox.sparse_rs import supports_sparse_search

_SCREENING_APGD_STEPS = 10
_SCREENING_APGD_STEPS_IF_RANDOM = 30
_SCREENING_ANNEALING_STEPS = 25
_SCREENING_SPARSE_STEPS = 50
# The number of runs and their steps, at each level.
_RESTART_SCHEDULE = ((1, 30), (2, 40), (2, 80), (4, 100), (8, 100))
_RIVAL_SCHEDULE = ((2, 25), (3, 40), (4, 60), (9, 60), (9, 120))
_FAB_SCHEDULE = ((1, 25), (2, 40), (4, 60), (9, 60))
_SPARSE_SCHEDULE = ((1, 100), (2, 150), (4, 200), (6, 350))
_REFINEMENT_SCHEDULE = ((1, 20), (1, 50), (1, 100), (1, 200))
# After proposals in reduced precision, the nearest survivors take further steps in float32.
_EXACT_STEPS = 30
_EXACT_FRACTION = 0.1
_MIN_EXACT_COUNT = 16


class _NormStages(NamedTuple):
    """The stages that join APGD, which adapts to the threat model itself.

    Attributes:
        description: Names them, for the log.
        screening: The stage, optimizer and steps of the second run on every sample.
        families: Each family's stage, optimizer and schedule, and whether it targets the rival classes.
    """

    description: str
    screening: tuple[str, Optimizer, int]
    families: tuple[tuple[str, Optimizer, tuple[tuple[int, int], ...], bool], ...]


def _choose_stages(threat_model: ThreatModel) -> _NormStages:
    long_apgd = ("apgd", run_apgd, _SCREENING_SPARSE_STEPS)
    if isinstance(threat_model.unmasked, L0ThreatModel):
        return _NormStages(
            "sparse PGD and sigma-zero",
            ("sigma-zero", restart_sigma_zero, _SCREENING_SPARSE_STEPS),
            tuple(("sigma-zero", restart_sigma_zero, _SPARSE_SCHEDULE, flag) for flag in (False, True)),
        )
    if isinstance(threat_model.unmasked, SupportThreatModel):
        return _NormStages("sparse PGD", long_apgd, ())
    if isinstance(threat_model.unmasked, L1ThreatModel):
        return _NormStages(
            "L1-APGD and sigma-zero", long_apgd, (("sigma-zero", restart_sigma_zero, _SPARSE_SCHEDULE, True),)
        )
    return _NormStages(
        "APGD, radius annealing and FAB",
        ("inward", run_radius_annealing, _SCREENING_ANNEALING_STEPS),
        (
            ("inward", run_radius_annealing, _RIVAL_SCHEDULE, True),
            ("fab", run_fab_and_refine, _FAB_SCHEDULE, True),
        ),
    )


def _screen_samples(source: GradientSource, accounting: StageAccounting, surrogate_name: str) -> None:
    """Make two short runs on every active sample."""
    tracker = source.tracker
    apgd_steps = _SCREENING_APGD_STEPS_IF_RANDOM if tracker.is_random else _SCREENING_APGD_STEPS
    for stage, optimizer, steps in (
        ("apgd", run_apgd, apgd_steps),
        _choose_stages(tracker.problem.threat_model).screening,
    ):
        sample_indices = tracker.active_indices
        if len(sample_indices):
            with accounting.measure_stage(surrogate_name or stage, sample_indices):
                source.run_optimizer(optimizer, sample_indices, steps)


def _is_surrogate_needed(tracker: AdversarialTracker, surrogate_name: str) -> bool:
    """Return whether the surrogate has broken an image, or the model lacks a gradient on a survivor."""
    lacks_gradient = bool((tracker.is_active & ~tracker.has_nonzero_gradient).any())
    return lacks_gradient or surrogate_name in tracker.create_result().stage


def _list_gradient_families(source: GradientSource, surrogate_name: str) -> list[AttackFamily]:
    families = [
        GradientFamily("apgd-t", source, run_apgd, _RIVAL_SCHEDULE, uses_rivals=True),
        GradientFamily("apgd", source, run_apgd, _RESTART_SCHEDULE),
        *(
            GradientFamily(stage, source, optimizer, schedule, uses_rivals)
            for stage, optimizer, schedule, uses_rivals in _choose_stages(
                source.tracker.problem.threat_model
            ).families
        ),
        GradientFamily("apgd", source, refine_best_candidates, _REFINEMENT_SCHEDULE, is_deterministic=True),
    ]
    if not source.rival_classes.shape[1]:
        families = families[1:]
    # A precise optimum of another model does not transfer.
    is_other_model = surrogate_name.startswith((SurrogateKind.UNDEFENDED, SurrogateKind.SUBMODULE))
    if is_other_model or (surrogate_name and not _is_surrogate_needed(source.tracker, surrogate_name)):
        families = families[:1]
    elif surrogate_name:
        families = [family for family in families if family.optimizer is not run_fab_and_refine]
    return [replace(family, stage=surrogate_name or family.stage) for family in families]


def _finish_in_float32(source: GradientSource, accounting: StageAccounting, surrogate_name: str) -> None:
    """Refine the nearest survivors, whose last distance to the boundary may be below the rounding error."""
    tracker = source.tracker
    survivors = tracker.active_indices
    if not len(survivors):
        return
    min_count = max(_MIN_EXACT_COUNT, get_min_efficient_batch_size(tracker.problem.inputs))
    order = source.margins[survivors].argsort(descending=True, stable=True)
    nearest = survivors[order[: max(min_count, round(_EXACT_FRACTION * len(survivors)))]]
    tracker.log_method("a final refinement of the nearest survivors in float32")
    with use_precision("exact"), accounting.measure_stage(surrogate_name or "apgd", nearest):
        source.run_optimizer(refine_best_candidates, nearest, _EXACT_STEPS)


@dataclass(frozen=True)
class AutoWhitebox(Attack):
    """Short gradient runs on all images, and then each attack family for as long as it raises margins.

    The result's `evidence` holds, for each sample, `breakable_probability` (the estimated probability that
    more search would break it), `is_conclusive`, `has_gradient`, and each stage's cost.

    Args:
        rivals: The maximum number of wrong classes that are targeted. Default: 9.
        queries: The maximum number of Square Attack's or Sparse-RS's queries for each image. Default: 5,000.
    """

    rivals: NonNegativeCount = 9
    queries: NonNegativeCount = 5000

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps."""
        threat_model.require_eps()

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the stages, and attach the evidence."""
        with expecting(allows_reduced_precision=True):
            tracker = AdversarialTracker(problem, context)
            accounting = StageAccounting(tracker)
            evidence = self._run_stages(tracker, accounting)
        evidence["has_gradient"] = tracker.has_nonzero_gradient
        evidence = {name: values.cpu().double() for name, values in evidence.items()}
        return replace(tracker.create_result(), evidence=evidence | accounting.evidence)

    def _run_stages(self, tracker: AdversarialTracker, accounting: StageAccounting) -> dict[str, Tensor]:
        sources = self._screen_with_each_source(tracker, accounting)
        if not tracker.is_active.any():
            return {"breakable_probability": tracker.is_active, "is_conclusive": ~tracker.is_active}
        scheduler = EvidenceScheduler(tracker, self._list_families(sources), accounting)
        scheduler.run_until_converged()
        if get_compute_dtype(tracker.problem.inputs.is_cuda) != "float32":
            for surrogate_name, source in sources.items():
                _finish_in_float32(source, accounting, surrogate_name)
        return {
            "breakable_probability": torch.from_numpy(scheduler.estimate_breakable()),
            "is_conclusive": torch.from_numpy(scheduler.find_conclusive_samples()),
        }

    def _screen_with_each_source(
        self, tracker: AdversarialTracker, accounting: StageAccounting
    ) -> dict[str, GradientSource]:
        """Return the sources that were used, by surrogate name. The model's own name is empty."""
        model = tracker.problem.model
        description = _choose_stages(tracker.problem.threat_model).description
        tracker.log_method(f"{description}, on losses that do not saturate")
        if not tracker.is_active.any():
            return {}
        sources = {"": GradientSource(tracker, model, self.rivals)}
        _screen_samples(sources[""], accounting, "")
        if model.has_detector and tracker.is_active.any():
            sample_indices = tracker.active_indices
            family = OrthogonalFamily("orthogonal-pgd", sources[""])
            with accounting.measure_stage(family.stage, sample_indices):
                family.run_level(sample_indices, 0)
        surrogates = model.get_surrogates(tracker.problem.inputs) if tracker.is_active.any() else {}
        for name, surrogate in surrogates.items():
            if tracker.is_active.any():
                tracker.log_method(name)
                sources[name] = GradientSource(tracker, surrogate, self.rivals)
                _screen_samples(sources[name], accounting, name)
        return sources

    def _list_families(self, sources: dict[str, GradientSource]) -> list[AttackFamily]:
        original = sources[""]
        tracker = original.tracker
        tracker.log_method("restarts and rival classes on the nearest survivors, while they raise margins")
        families = [
            family for name, source in sources.items() for family in _list_gradient_families(source, name)
        ]
        if original.model.has_detector:
            families.append(OrthogonalFamily("orthogonal-pgd", original))
        if self.queries and tracker.problem.threat_model.norm in SQUARE_SAMPLERS:
            tracker.log_method("Square, which needs no gradient")
            families.append(SquareFamily("square", original, self.queries))
        elif self.queries and supports_sparse_search(tracker.problem.threat_model):
            tracker.log_method("Sparse-RS, which needs no gradient")
            families.append(SparseSearchFamily("sparse-rs", original, self.queries))
        return families
