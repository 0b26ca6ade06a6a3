"""Checks the cases of universal attacks before anything is fitted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from advhub.attacks import UniversalAttack
from advhub.errors import InputError, prefix_errors
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.metrics import Array


def load_saved_artifacts(cases: Iterable[EvaluationCase]) -> list[EvaluationCase]:
    """Return `cases`, in which each attack that names a `file` holds that file's artifact.

    Raises:
        InputError: A file cannot be read.
    """
    loaded_cases = []
    for case in cases:
        if isinstance(case.attack, UniversalAttack) and case.attack.file and not case.attack.artifact:
            with prefix_errors(case.label):
                artifact = case.attack.load_artifact()
            assert artifact
            loaded = case.attack.with_artifact(artifact)
            vars(loaded)["cache_key"] = case.attack.cache_key  # a run adds the artifact's digest
            case = replace(case, attack=loaded)
        loaded_cases.append(case)
    return loaded_cases


def needs_fit(case: EvaluationCase) -> bool:
    """Return whether the attack of `case` is universal, and has no artifact yet."""
    return isinstance(case.attack, UniversalAttack) and case.attack.artifact is None


def validate_universal_cases(
    cases: Sequence[EvaluationCase], images: ImageCache, goals: dict[int | str | None, Array | None]
) -> None:
    """Check that each universal attack has one goal, and has not seen the evaluated images.

    Args:
        cases: The result of `load_saved_artifacts`.
        images: The evaluated images.
        goals: `EvaluationPlan.goals`.

    Raises:
        InputError: The targets differ between images, or an artifact was fitted on evaluated images.
    """
    for case in cases:
        if not isinstance(case.attack, UniversalAttack):
            continue
        case_goals = goals[case.targets]
        if case.targeted and (case_goals is None or len(np.unique(case_goals)) > 1):
            raise InputError(
                f"{case.label} uses one artifact, so it cannot aim at targets={case.targets!r}. "
                "Set targets to one class."
            )
        artifact = case.attack.artifact
        overlap_count = artifact.count_fitted_images(images.compute_level_digests()) if artifact else 0
        if overlap_count:
            raise InputError(
                f"{case.label} was fitted on {overlap_count} of the images that it would be scored on, which "
                "would overstate its success. Use other data, or a limit that excludes them."
            )
