"""Training methods."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_recipes() -> list[Entry]:
    """List the training methods."""
    return [
        Entry(
            "pgd-at",
            f"{__name__}.pgd_at:PgdTraining",
            "Cross-entropy on PGD's images, or on those of any attack",
            "Madry, Makelov, Schmidt, Tsipras and Vladu, ICLR 2018",
        ),
        Entry(
            "trades",
            f"{__name__}.trades:Trades",
            "Clean cross-entropy, plus the divergence under attack",
            "Zhang, Yu, Jiao, Xing, El Ghaoui and Jordan, ICML 2019",
        ),
        Entry(
            "fast-at",
            f"{__name__}.fast_at:FastTraining",
            "One step from a random start",
            "Wong, Rice and Kolter, ICLR 2020",
        ),
        Entry(
            "ensemble-at",
            f"{__name__}.ensemble_at:EnsembleTraining",
            "Also on images from fixed models; resists transfer only",
            "Tramèr, Kurakin, Papernot, Goodfellow, Boneh and McDaniel, ICLR 2018",
        ),
        Entry(
            "gaussian",
            f"{__name__}.gaussian:GaussianTraining",
            "Gaussian noise, for randomized smoothing",
            "Cohen, Rosenfeld and Kolter, ICML 2019",
        ),
        Entry("standard", "advhub.recipes:Recipe", "Cross-entropy on clean images"),
    ]
