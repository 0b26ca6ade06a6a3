"""Ensembles of transform models, and the detectors that compare their members."""

from importlib import import_module
from typing import Any

from advhub import Entry, hookimpl

_ATHENA_CITATION = "Meng, Su, O'Kane and Jamshidi, arXiv 2001.00308"


@hookimpl
def advhub_defenses() -> list[Entry]:
    """List the transform ensemble and the detectors."""
    return [
        Entry(
            "transform-ensemble",
            f"{__name__}.transform_ensemble:TransformEnsemble",
            "Combine the answers under several transforms",
            _ATHENA_CITATION,
        ),
        Entry(
            "vote-detector",
            f"{__name__}.vote_detector:VoteDetector",
            "Reject when too few members agree, else answer by vote",
            _ATHENA_CITATION,
        ),
        Entry(
            "distance-detector",
            f"{__name__}.distance_detector:DistanceDetector",
            "Reject when the members' outputs lie far apart",
            _ATHENA_CITATION,
        ),
        Entry(
            "stacked-detector",
            f"{__name__}.stacked_detector:StackedDetector",
            "Reject by a classifier trained on the members' outputs",
            "Monteiro, Akhtar and Falk, arXiv 1802.07770",
            requires=("sklearn",),
            extra="detectors",
        ),
    ]


@hookimpl
def advhub_diagnostics() -> list[Entry]:
    """List the diagnostics of an ensemble's members."""
    return [
        Entry(
            "member-accuracy",
            f"{__name__}.diagnostics:MemberAccuracy",
            "Box plots of a transform ensemble's accuracies, by attack",
            _ATHENA_CITATION,
        ),
        Entry(
            "member-distances",
            f"{__name__}.diagnostics:MemberDistances",
            "Heat maps of the distances between members, by attack",
            _ATHENA_CITATION,
        ),
    ]


def __getattr__(name: str) -> Any:
    if name != "train_members":
        raise AttributeError(name)
    return import_module(f"{__name__}.training").train_members
