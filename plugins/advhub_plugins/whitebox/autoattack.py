"""The reference implementation of AutoAttack, as packaged in pyautoattack."""

from dataclasses import dataclass
from typing import Literal

import pyautoattack
import torch

from advhub import InputError
from advhub.attacks import Attack, AttackProblem, AttackResult, losses
from advhub.runtime import ExecutionContext, get_max_batch_size
from advhub.threats import L1ThreatModel, L2ThreatModel, LinfThreatModel, ThreatModel

_NORM_NAMES: dict[type, str] = {LinfThreatModel: "Linf", L2ThreatModel: "L2", L1ThreatModel: "L1"}
_MIN_CLASS_COUNTS = {
    "apgd-dlr": losses.get_min_dlr_classes(False),
    "apgd-t": losses.get_min_dlr_classes(True),
}


@dataclass(frozen=True)
class AutoAttack(Attack):
    """The reference AutoAttack, for figures that are comparable with RobustBench.

    Args:
        version: `standard`, `plus` or `rand`. Default: `rand` for a random model, else `standard`.
        attacks: Individual attacks to run instead of a version. Default: none.
    """

    version: Literal["standard", "plus", "rand"] | None = None
    attacks: tuple[Literal["apgd-ce", "apgd-dlr", "apgd-t", "fab", "fab-t", "square"], ...] = ()

    def validate_threat_model(self, threat_model: ThreatModel) -> None:
        """Require eps, a norm that the reference implements, and no mask."""
        threat_model.require_eps()
        if type(threat_model.unmasked) not in _NORM_NAMES:
            raise InputError(
                f"AutoAttack supports norm='linf', 'l2' and 'l1', not norm={threat_model.norm!r}."
            )
        if threat_model.mask is not None:
            raise InputError("AutoAttack takes no mask. Use auto-whitebox.")

    def validate_targeted(self, targeted: bool) -> None:
        """Refuse a targeted criterion."""
        if targeted:
            raise InputError("AutoAttack cannot be targeted. Use auto-whitebox.")

    @torch.enable_grad()
    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Run the reference, with cross-entropy where the model has too few classes for DLR."""
        model = problem.model
        x = problem.inputs
        version = "custom" if self.attacks else self.version or ("rand" if model.is_random(x) else "standard")
        reference = pyautoattack.AutoAttack(
            model,
            attacks=list(self.attacks) or None,
            device=x.device,
            eps=problem.threat_model.require_eps(),
            norm=_NORM_NAMES[type(problem.threat_model)],
            seed=context.seed,
            version=version,
        )
        class_count = model.get_num_classes(x)
        for stage in (reference.apgd_targeted, reference.fab):
            stage.n_target_classes = min(stage.n_target_classes, class_count - 1)
        log = []
        names = [
            name if class_count >= _MIN_CLASS_COUNTS.get(name, 0) else "apgd-ce"
            for name in reference.attacks_to_run
        ]
        if names != reference.attacks_to_run:
            log.append(f"APGD on cross-entropy in place of DLR, which needs more than {class_count} classes")
            reference.attacks_to_run = list(dict.fromkeys(names))
        log.append(f"AutoAttack: {', '.join(reference.attacks_to_run)}")
        x_adv, _ = reference.run_standard_evaluation(
            x, problem.criterion.labels, batch_size=get_max_batch_size(x)
        )
        if isinstance(problem.threat_model, L1ThreatModel):  # its float32 sums can exceed eps slightly
            x_adv = problem.threat_model.make_projector(x)(x_adv.detach())
        return AttackResult.from_images(x_adv, log)
