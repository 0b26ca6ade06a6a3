"""Foolbox's attacks, so that listing them imports nothing. A test compares this with the library."""

_ITERATIVE_GRADIENT_ATTACKS = [
    *(
        f"{norm}{method}"
        for norm in ("L1", "L2", "Linf")
        for method in (
            "ProjectedGradientDescentAttack",
            "AdamProjectedGradientDescentAttack",
            "BasicIterativeAttack",
            "AdamBasicIterativeAttack",
            "MomentumIterativeFastGradientMethod",
        )
    ),
    *(f"{norm}BrendelBethgeAttack" for norm in ("L0", "L1", "L2", "Linfinity")),
    *(f"{norm}FMNAttack" for norm in ("L0", "L1", "L2", "LInf")),
    "DDNAttack",
    "EADAttack",
    "L2CarliniWagnerAttack",
    "L2DeepFoolAttack",
    "LinfDeepFoolAttack",
    "NewtonFoolAttack",
    "SparseL1DescentAttack",
    "VirtualAdversarialAttack",
]
GRADIENT_ATTACKS = [
    *_ITERATIVE_GRADIENT_ATTACKS,
    *(f"{norm}FastGradientAttack" for norm in ("L1", "L2", "Linf")),
]
_ITERATIVE_GRADIENT_FREE_ATTACKS = [
    "BoundaryAttack",
    "GaussianBlurAttack",
    "GenAttack",
    "HopSkipJumpAttack",
    "LinearSearchBlendedUniformNoiseAttack",
    "LinearSearchContrastReductionAttack",
    "SaltAndPepperNoiseAttack",
]
ATTACKS = [
    *GRADIENT_ATTACKS,
    *_ITERATIVE_GRADIENT_FREE_ATTACKS,
    *(
        f"L2{aware}{repeated}Additive{noise}NoiseAttack"
        for aware in ("", "ClippingAware")
        for repeated in ("", "Repeated")
        for noise in ("Gaussian", "Uniform")
    ),
    "LinfAdditiveUniformNoiseAttack",
    "LinfRepeatedAdditiveUniformNoiseAttack",
    "BinarySearchContrastReductionAttack",
    "DatasetAttack",
    "InversionAttack",
    "L2ContrastReductionAttack",
    "PointwiseAttack",
    "SpatialAttack",
]
_STARTING_POINT_NAME_PARTS = ("Boundary", "HopSkipJump", "BrendelBethge", "Pointwise")
UNUSABLE_ATTACKS = {
    "BinarizationRefinementAttack": (
        "it refines given adversarial images, for models that binarize their input"
    )
}
ALIASES = {
    **{
        f"{norm}{adam}PGD": f"{norm or 'Linf'}{adam}ProjectedGradientDescentAttack"
        for norm in ("", "L1", "L2", "Linf")
        for adam in ("", "Adam")
    },
    "FGM": "L2FastGradientAttack",
    "FGSM": "LinfFastGradientAttack",
    "MIFGSM": "LinfMomentumIterativeFastGradientMethod",
}
_TRIAL_PARAMETERS = {
    "HopSkipJumpAttack": ", initial_gradient_eval_steps=5",
    "LinearSearchBlendedUniformNoiseAttack": ", directions=5",
    "EADAttack": ", binary_search_steps=2",
    "L2CarliniWagnerAttack": ", binary_search_steps=2",
}


def needs_starting_point(name: str) -> bool:
    """Return whether the attack class `name` starts from an image that is already adversarial."""
    return any(part in name for part in _STARTING_POINT_NAME_PARTS)


def get_trial_parameters(name: str) -> str:
    """Return the parameters with which the attack class `name` ends quickly, for the conformance checks."""
    if name in _ITERATIVE_GRADIENT_ATTACKS + _ITERATIVE_GRADIENT_FREE_ATTACKS:
        return f"steps={20 if 'BrendelBethge' in name else 10}{_TRIAL_PARAMETERS.get(name, '')}"
    if name == "PointwiseAttack":
        return "l2_binary_search=false"
    return "repeats=3" if "Repeated" in name else ""
