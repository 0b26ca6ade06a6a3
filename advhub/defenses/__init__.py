"""Defenses: functions from images to images in front of a model, or guards that wrap the whole model."""

from advhub.defenses.bpda import Defense, straight_through
from advhub.defenses.defended_model import DefendedModel, PreprocessedModel
from advhub.defenses.detector import Detector, find_detectors
from advhub.defenses.factory import Guard, build_defense, defend
from advhub.defenses.smoothing import SmoothedModel

__all__ = [
    "DefendedModel",
    "Defense",
    "Detector",
    "Guard",
    "PreprocessedModel",
    "SmoothedModel",
    "build_defense",
    "defend",
    "find_detectors",
    "straight_through",
]
