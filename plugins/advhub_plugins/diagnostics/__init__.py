"""Plots that explain why a model fails."""

from advhub import Entry, hookimpl

_LIU_CITATION = "Liu, Chen, Liu and Song, ICLR 2017"


@hookimpl
def advhub_diagnostics() -> list[Entry]:
    """List the diagnostics of activations, decision boundaries and training data."""
    return [
        Entry(
            "activation-histograms",
            f"{__name__}.activations:ActivationHistograms",
            "Each layer's activations, clean beside adversarial",
        ),
        Entry(
            "layer-perturbation",
            f"{__name__}.activations:LayerPerturbation",
            "How the change grows with depth, beside noise",
        ),
        Entry(
            "decision-plane",
            f"{__name__}.decision_boundary:DecisionPlane",
            "The classes on a plane through one image",
            _LIU_CITATION,
        ),
        Entry(
            "linear-combination",
            f"{__name__}.decision_boundary:LinearInterpolation",
            "The classes on the line between two images",
        ),
        Entry(
            "gradient-cosines",
            f"{__name__}.decision_boundary:GradientCosines",
            "How alike the models' gradients are",
            _LIU_CITATION,
        ),
        Entry(
            "influence",
            f"{__name__}.influence:InfluenceFunctions",
            "The training images that help and harm a prediction most",
            "Koh and Liang, ICML 2017",
        ),
    ]
