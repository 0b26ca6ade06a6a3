"""ART's attacks and defenses, so that listing them imports nothing. A test compares this with ART."""

_FEW_STEPS = "max_iter=3"
_ONE_RESTART = "max_iter=5, nb_random_init=1"

# The parameters with which each attack ends quickly, for the conformance checks.
ATTACKS = {
    "AdversarialPatch": _FEW_STEPS,
    "AdversarialPatchPyTorch": _FEW_STEPS,
    "AutoAttack": "",
    "AutoConjugateGradient": _ONE_RESTART,
    "AutoProjectedGradientDescent": _ONE_RESTART,
    "BasicIterativeMethod": _FEW_STEPS,
    "BoundaryAttack": "max_iter=2, num_trial=2, sample_size=4",
    "BrendelBethgeAttack": "steps=20",
    "CarliniL0Method": "max_iter=1, binary_search_steps=1",
    "CarliniL2Method": "max_iter=2, binary_search_steps=2",
    "CarliniLInfMethod": "max_iter=2, initial_const=5.0",
    "CompositeAdversarialAttackPyTorch": "max_iter=1, max_inner_iter=1",
    "DeepFool": _FEW_STEPS,
    "ElasticNet": "max_iter=2, binary_search_steps=2",
    "FastGradientMethod": "",
    "HopSkipJump": "max_iter=2, max_eval=10, init_eval=5",
    "MomentumIterativeMethod": _FEW_STEPS,
    "NewtonFool": _FEW_STEPS,
    "PixelAttack": "th=1, max_iter=1",
    "ProjectedGradientDescent": _FEW_STEPS,
    "ProjectedGradientDescentNumpy": _FEW_STEPS,
    "ProjectedGradientDescentPyTorch": _FEW_STEPS,
    "RescalingAutoConjugateGradient": _ONE_RESTART,
    "SaliencyMapMethod": "gamma=0.01",
    "ShadowAttack": "nb_steps=2",
    "SignOPTAttack": "max_iter=1, num_trial=3, k=3, query_limit=50",
    "SimBA": _FEW_STEPS,
    "SpatialTransformation": "",
    "SquareAttack": _FEW_STEPS,
    "TargetedUniversalPerturbation": "max_iter=1",
    "ThresholdAttack": "th=8, es=1, max_iter=1",
    "UniversalPerturbation": "max_iter=1",
    "VirtualAdversarialMethod": "max_iter=1",
    "Wasserstein": (
        "max_iter=1, conjugate_sinkhorn_max_iter=2, projected_sinkhorn_max_iter=2, kernel_size=3, "
        "regularization=100.0"
    ),
    "ZooAttack": "max_iter=2, nb_parallel=8",
}
REQUIREMENTS = {
    "AdversarialPatchPyTorch": ("torchvision",),
    "AutoAttack": ("multiprocess",),
    "BrendelBethgeAttack": ("numba",),
    "CompositeAdversarialAttackPyTorch": ("kornia",),
    "SpatialSmoothingPyTorch": ("kornia",),
    "ThresholdAttack": ("cma",),
}


def _index_by_name(reasons: dict[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in reasons.items() for name in names.split()}


UNUSABLE_ATTACKS = _index_by_name(
    {
        "it attacks speech recognisers": "CarliniWagnerASR ImperceptibleASR ImperceptibleASRPyTorch",
        "it attacks object detectors": "DPatch RobustDPatch OverloadPyTorch SNAL",
        "it attacks video models": (
            "AdversarialTexturePyTorch FrameSaliencyAttack OverTheAirFlickeringPyTorch"
        ),
        "it attacks models of tables or programs": "LowProFool MalwareGDTensorFlow",
        "it needs a decision tree or a Gaussian process": "DecisionTreeAttack HighConfidenceLowUncertainty",
        "it needs a guide image for each input": (
            "FeatureAdversariesNumpy FeatureAdversariesPyTorch FeatureAdversariesTensorFlowV2"
        ),
        "it needs object masks and target images": "GRAPHITEBlackbox GRAPHITEWhiteboxPyTorch",
        "it calls numpy.mat, which NumPy 2 removed": "GeoDA",
        "it needs a laser generator; call it on export_model(model, 'art')": "LaserAttack",
        "its PyTorch form serves every model": (
            "AdversarialPatchNumpy AdversarialPatchTensorFlowV2 ProjectedGradientDescentTensorFlowV2"
        ),
    }
)
PREPROCESSORS = [
    "FeatureSqueezing",
    "GaussianAugmentation",
    "JpegCompression",
    "SpatialSmoothing",
    "SpatialSmoothingPyTorch",
    "TotalVarMin",
]
POSTPROCESSORS = ["ClassLabels", "GaussianNoise", "HighConfidence", "ReverseSigmoid", "Rounded"]
UNUSABLE_DEFENSES = _index_by_name(
    {
        "it applies only in training": (
            "CutMix CutMixPyTorch CutMixTensorFlowV2 Cutout CutoutPyTorch CutoutTensorFlowV2 "
            "LabelSmoothing Mixup MixupPyTorch MixupTensorFlowV2"
        ),
        "it is for audio or video": (
            "Mp3Compression Mp3CompressionPyTorch Resample VideoCompression VideoCompressionPyTorch"
        ),
        "it needs a model trained with it; load the ART classifier that holds both": (
            "PixelDefend ThermometerEncoding"
        ),
        "its PyTorch form serves every model": "SpatialSmoothingTensorFlowV2",
    }
)
BATCH_DEPENDENT_ATTACKS = _index_by_name(
    {
        "one change serves all images": (
            "AdversarialPatch AdversarialPatchPyTorch SpatialTransformation "
            "TargetedUniversalPerturbation UniversalPerturbation"
        ),
        "it starts from another image of the batch": "BoundaryAttack BrendelBethgeAttack HopSkipJump",
    }
)
