"""Threat models: the sets of images that an attacker may choose from."""

from advhub.threats.base import ThreatModel, create_threat_model
from advhub.threats.l0 import L0ThreatModel, PixelL0ThreatModel
from advhub.threats.l1 import L1ThreatModel, project_onto_l1_box
from advhub.threats.l2 import L2ThreatModel
from advhub.threats.linf import LinfThreatModel
from advhub.threats.masked import convert_mask, restrict_to_mask
from advhub.threats.norms import (
    bisect_max_scale,
    compute_batch_norms,
    compute_rmsd,
    expand_to_image_dims,
    normalize_by_max_abs,
    remove_blocked_values,
    select_largest_values,
)
from advhub.threats.patch import PatchThreatModel
from advhub.threats.support import SupportThreatModel

__all__ = [
    "L0ThreatModel",
    "L1ThreatModel",
    "L2ThreatModel",
    "LinfThreatModel",
    "PatchThreatModel",
    "PixelL0ThreatModel",
    "SupportThreatModel",
    "ThreatModel",
    "bisect_max_scale",
    "compute_batch_norms",
    "compute_rmsd",
    "convert_mask",
    "create_threat_model",
    "expand_to_image_dims",
    "normalize_by_max_abs",
    "project_onto_l1_box",
    "remove_blocked_values",
    "restrict_to_mask",
    "select_largest_values",
]
