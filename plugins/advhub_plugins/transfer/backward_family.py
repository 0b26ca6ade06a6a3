"""MI-FGSM with a changed backward pass."""

from advhub.attacks import Iterative, make_bpa_rule, make_sgm_rule, make_tgr_rule
from advhub_plugins.transfer.momentum_family import create_momentum_attack
from advhub_plugins.transfer.parameter_types import NonNegativeFloat, PositiveCount, StepSize, UnitInterval


def sgm(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    gamma: UnitInterval = 0.2,
) -> Iterative:
    """Skip gradient method: MI-FGSM with less gradient through residual branches.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        gamma: The factor of the gradient through a residual branch. Default: 0.2.

    Returns:
        The attack.
    """
    return create_momentum_attack(steps, step_size, decay, backward_rules=[make_sgm_rule(gamma)])


def bpa(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    sharpness: NonNegativeFloat = 10.0,
) -> Iterative:
    """Backward propagation attack: MI-FGSM with smooth derivatives for late ReLUs and max pooling.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        sharpness: The inverse temperature of the softmax over each pooling window. Default: 10.

    Returns:
        The attack.
    """
    return create_momentum_attack(steps, step_size, decay, backward_rules=[make_bpa_rule(sharpness)])


def tgr(
    steps: PositiveCount = 10,
    step_size: StepSize = None,
    decay: NonNegativeFloat = 1.0,
    attention: UnitInterval = 0.25,
    qkv: UnitInterval = 0.75,
    mlp: UnitInterval = 0.5,
) -> Iterative:
    """Token gradient regularization: MI-FGSM on a vision transformer, without its extreme token gradients.

    Args:
        steps: The number of steps. Default: 10.
        step_size: The length of a step in the threat model's norm. Default: eps / steps.
        decay: The decay of the momentum. Default: 1.
        attention: The factor of the gradient at the attention logits. Default: 0.25.
        qkv: The factor at the queries, keys and values. Default: 0.75.
        mlp: The factor at the output of each MLP. Default: 0.5.

    Returns:
        The attack.
    """
    rule = make_tgr_rule(attention, qkv, mlp)
    return create_momentum_attack(steps, step_size, decay, backward_rules=[rule])
