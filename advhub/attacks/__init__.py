"""The attack contract, the step engine, and the parts from which attacks are assembled."""

from advhub.attacks import estimators, losses, updates, views
from advhub.attacks.artifact import Artifact
from advhub.attacks.backward_rules import make_bpa_rule, make_sgm_rule, make_tgr_rule
from advhub.attacks.base import Attack, attack
from advhub.attacks.engine import StepEngine, StepRule
from advhub.attacks.iterative import Iterative, rescale_to_rmsd
from advhub.attacks.library_adapter import LibraryAttackAdapter, copy_signature
from advhub.attacks.problem import AttackProblem
from advhub.attacks.resizing import resize_and_pad
from advhub.attacks.result import AttackResult, AttackWarning
from advhub.attacks.state import (
    AttackState,
    BatchContext,
    Estimator,
    Gradient,
    InputTransform,
    Loss,
    ModelLoss,
    Objective,
    Update,
)
from advhub.attacks.tracker import AdversarialTracker, QueryResult
from advhub.attacks.universal import (
    FitCheckpoint,
    UniversalAttack,
    add_perturbation,
    encode_perturbation,
    validate_additive_threat_model,
)

__all__ = [
    "AdversarialTracker",
    "Artifact",
    "Attack",
    "AttackProblem",
    "AttackResult",
    "AttackState",
    "AttackWarning",
    "BatchContext",
    "Estimator",
    "FitCheckpoint",
    "Gradient",
    "InputTransform",
    "Iterative",
    "LibraryAttackAdapter",
    "Loss",
    "ModelLoss",
    "Objective",
    "QueryResult",
    "StepEngine",
    "StepRule",
    "UniversalAttack",
    "Update",
    "add_perturbation",
    "attack",
    "copy_signature",
    "encode_perturbation",
    "estimators",
    "losses",
    "make_bpa_rule",
    "make_sgm_rule",
    "make_tgr_rule",
    "rescale_to_rmsd",
    "resize_and_pad",
    "updates",
    "validate_additive_threat_model",
    "views",
]
