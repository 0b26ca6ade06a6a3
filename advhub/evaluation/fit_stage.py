"""Fits the artifact of each universal attack once, before any image is scored."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import keys
from advhub.attacks import Artifact, Attack, AttackProblem, AttackResult, FitCheckpoint, UniversalAttack
from advhub.attacks.artifact import compute_image_digests
from advhub.evaluation import validator
from advhub.evaluation.cache.result_cache import Dependencies
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import EvaluationPlan, FittedArtifact, RunResources
from advhub.evaluation.prepare.masks import compute_mask_digest
from advhub.progress import report_progress
from advhub.results.chunk_cache import Arrays
from advhub.results.schema import ARTIFACT_DIRECTORY
from advhub.runtime import ExecutionContext, get_current_context
from advhub.seeding import fork_seeded_rng

_ARTIFACT_SECTION = "fit"
_CHECKPOINT_SECTION = "fitting"
_CHECKPOINT_SECONDS = 20
_STATE_PREFIX = "state."


@dataclass(frozen=True)
class _FailedFit(Attack):
    """Raises the error of a fit where an attack's own error would be raised, and so recorded."""

    error: Exception

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        raise self.error


@dataclass
class _CachedCheckpoint(FitCheckpoint):
    """Stores the state of a fit in the run's cache, with the cost so far."""

    resources: RunResources
    key: str | None
    dependencies: Dependencies
    context: ExecutionContext
    previous_cost: np.ndarray = field(default_factory=lambda: np.zeros(3))
    start_time: float = field(default_factory=time.perf_counter)
    saved_time: float = field(default_factory=time.perf_counter)

    def measure_cost(self) -> np.ndarray:
        """Return the queries, gradients and seconds of the fit, including those before an interruption."""
        counter = self.context.counter
        seconds = time.perf_counter() - self.start_time
        return np.asarray(
            self.previous_cost + np.array([counter.forward_count, counter.backward_count, seconds])
        )

    def load_state(self) -> dict[str, Tensor] | None:
        entry = self.resources.cache.load_result(_CHECKPOINT_SECTION, self.key, self.dependencies)
        if entry is None:
            return None
        self.previous_cost = entry.pop("cost")
        return {name.removeprefix(_STATE_PREFIX): torch.tensor(array) for name, array in entry.items()}

    def save_state(self, state: dict[str, Tensor]) -> None:
        if self.key and time.perf_counter() - self.saved_time >= _CHECKPOINT_SECONDS:
            entry = {_STATE_PREFIX + name: values.cpu().numpy().copy() for name, values in state.items()}
            entry["cost"] = self.measure_cost()
            self.resources.cache.store_result(_CHECKPOINT_SECTION, self.key, self.dependencies, entry)
            self.saved_time = time.perf_counter()


def _get_target_class(case: EvaluationCase, plan: EvaluationPlan) -> int | None:
    goals = plan.goals[case.targets]
    return int(goals[plan.sample_indices[0]]) if case.targeted and goals is not None else None


def _compute_fit_key(case: EvaluationCase, plan: EvaluationPlan, image_digests: list[str]) -> str | None:
    options = plan.options
    threat_model = case.threat_model
    return keys.combine_cache_keys(
        options.source_digest,
        plan.sources[case.source].cache_key,
        case.attack.cache_key,
        keys.compute_source_digest(type(threat_model.unmasked).__module__),
        [threat_model.norm, threat_model.eps, compute_mask_digest(threat_model)],
        [options.get_attack_seed(case), options.precision, _get_target_class(case, plan), image_digests],
    )


def _fit_case(case: EvaluationCase, plan: EvaluationPlan, resources: RunResources, key: str | None) -> Arrays:
    """Fit against the source's own predictions, so that the images need no labels."""
    attack = case.attack
    x = resources.fit_images
    assert isinstance(attack, UniversalAttack)
    assert x is not None
    source = plan.sources[case.source]
    target_class = _get_target_class(case, plan)
    with fork_seeded_rng("fit", plan.options.get_attack_seed(case)) as seed:
        if target_class is None:
            y = validator.compute_outputs(source.model, x)[0].argmax(1)
        else:
            y = torch.full((len(x),), target_class)
        problem = AttackProblem.from_inputs(source.model, x, y, case.threat_model, targeted=case.targeted)
        max_batch_size = get_current_context().max_batch_size
        context = ExecutionContext(seed=seed, max_batch_size=max_batch_size, precision=plan.options.precision)
        checkpoint = _CachedCheckpoint(resources, key, Dependencies(source), context)
        artifact = attack.fit_artifact(problem, context, checkpoint)
    return {"pixels": artifact.pixels.numpy(), "cost": checkpoint.measure_cost()}


def _load_or_fit_artifact(
    case: EvaluationCase, plan: EvaluationPlan, resources: RunResources
) -> FittedArtifact:
    attack = case.attack
    assert isinstance(attack, UniversalAttack)
    if attack.artifact:
        return FittedArtifact(attack, attack.artifact)
    x = resources.fit_images
    assert x is not None
    source = plan.sources[case.source]
    image_digests = compute_image_digests(x)
    key = _compute_fit_key(case, plan, image_digests)
    entry = resources.cache.load_result(_ARTIFACT_SECTION, key, Dependencies(source))
    if entry is None:
        fit = partial(_fit_case, case, plan, resources, key)
        try:
            with report_progress(f"Fitting {case.label}", len(x), plan.options.shows_progress) as progress:
                entry = resources.model_pool.oom_policy.run_with_oom_retry(fit, [source.model], x)
                progress.advance(len(x))
        except OSError:  # the storage failed, not the attack
            raise
        except Exception as error:
            return FittedArtifact(_FailedFit(error), None)
        # Another shard may have finished first. With its artifact, none of its chunks is scored again.
        stored_entry = resources.cache.load_result(_ARTIFACT_SECTION, key, Dependencies(source))
        if stored_entry is None:
            resources.cache.store_result(_ARTIFACT_SECTION, key, Dependencies(source), entry)
        entry = stored_entry or entry
    artifact = Artifact(torch.tensor(entry["pixels"]), tuple(image_digests))
    return FittedArtifact(attack.with_artifact(artifact), artifact, tuple(entry["cost"].tolist()))


def fit_artifacts(plan: EvaluationPlan, resources: RunResources) -> None:
    """Add the artifact of each universal case to `resources.artifacts`, from the cache or from a new fit.

    Args:
        plan: The plan.
        resources: The fit images, and the cache, whose writer must be running.
    """
    for case in plan.cases:
        if isinstance(case.attack, UniversalAttack) and case.name not in resources.artifacts:
            resources.artifacts[case.name] = _load_or_fit_artifact(case, plan, resources)


def write_artifacts(
    cases: Sequence[EvaluationCase], resources: RunResources, directory: Path | None
) -> list[dict[str, Any]]:
    """Save the artifacts of a run as PNG files.

    Args:
        cases: The run's cases.
        resources: Holds their artifacts.
        directory: The files are written to its subdirectory `artifacts`. With `None`, nothing is written.

    Returns:
        The manifest's `artifacts`: for each, its `case`, `file`, `digest` and number of `fit_images`.
    """
    entries = []
    for case in cases:
        artifact = resources.artifacts[case.name].artifact if case.name in resources.artifacts else None
        if artifact is None:
            continue
        file_name = f"{ARTIFACT_DIRECTORY}/{case.name}.png"
        if directory:
            (directory / ARTIFACT_DIRECTORY).mkdir(exist_ok=True)
            artifact.save_png(directory / file_name)
        entries.append(
            {
                "case": case.name,
                "file": file_name if directory else "",
                "digest": artifact.compute_digest(),
                "fit_images": len(artifact.fit_image_digests),
            }
        )
    return entries
