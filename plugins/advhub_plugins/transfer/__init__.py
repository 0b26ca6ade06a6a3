"""Attacks made to transfer from one model to others."""

from advhub import Entry, hookimpl

_LIU = "Liu, Chen, Liu and Song, ICLR 2017"
_LIN = "Lin, Song, He, Wang and Hopcroft, ICLR 2020"

# module: (name, summary, citation); the factory is named after the attack
_ATTACKS = {
    "auto_transfer": [("auto-transfer", "The default: many cheap steps, each on one random view", "")],
    "liu2017": [
        ("fgsm", "One step along the gradient's sign", "Goodfellow, Shlens and Szegedy, ICLR 2015"),
        ("fg", "One step along the gradient", _LIU),
        ("optimization", "Adam on the chance of success", _LIU),
        ("gaussian-noise", "Random noise, as a baseline", _LIU),
    ],
    "momentum_family": [
        ("bim", "Repeated sign steps", "Kurakin, Goodfellow and Bengio, ICLR workshop 2017"),
        ("pgd", "Repeated sign steps from a random start", "Madry et al., ICLR 2018"),
        ("mi-fgsm", "Sign steps with momentum", "Dong et al., CVPR 2018"),
        ("ni-fgsm", "Momentum, with the gradient taken a step ahead", _LIN),
        ("di-fgsm", "Momentum, on randomly resized and padded images", "Xie et al., CVPR 2019"),
        ("ti-fgsm", "Momentum, on a blurred gradient", "Dong, Pang, Su and Zhu, CVPR 2019"),
        ("si-fgsm", "Momentum, over ever darker copies", _LIN),
        ("admix", "Darker copies, with other images mixed in", "Wang, He, Wang and He, ICCV 2021"),
        ("dem", "Logits pooled over five resize-and-pad rates", "Zou et al., ECCV 2020"),
        ("vmi-fgsm", "Momentum, corrected by the neighbours' gradients", "Wang and He, CVPR 2021"),
        ("pgn", "Seeks flat regions of the loss", "Ge et al., NeurIPS 2023"),
        ("sia", "Copies whose blocks are changed one by one", "Wang, Zhang and Zhang, ICCV 2023"),
        ("bsr", "Copies whose blocks are shuffled and rotated", "Wang, He, Wang and Wang, CVPR 2024"),
        ("logit", "Many steps on the target's logit", "Zhao, Liu and Larson, NeurIPS 2021"),
    ],
    "backward_family": [
        ("sgm", "Momentum, with less gradient through residual branches", "Wu et al., ICLR 2020"),
        ("bpa", "Momentum, with smooth derivatives for ReLU and max pooling", "Wang et al., NeurIPS 2023"),
        ("tgr", "Momentum, without a transformer's extreme token gradients", "Zhang et al., CVPR 2023"),
    ],
    "feature_level": [
        ("bfa", "Suppresses a middle layer's important features", "Wang et al., Neurocomputing 2024"),
    ],
    "cfm": [("cfm", "Many steps on the logit, with clean features mixed in", "Byun et al., CVPR 2023")],
    "everywhere": [
        ("everywhere", "CFM on the image and on single cells of a grid", "Zeng et al., AAAI 2025")
    ],
    "ops": [("ops", "Noisy copies under random sequences of transforms", "Guo et al., CVPR 2025")],
}
_SHARING = {
    "admix": "it mixes in other images of the batch",
    "cfm": "it mixes in other images' features",
    "everywhere": "it mixes in other images' features",
    "auto-transfer": "it chooses the strength of its views from the batch's first images",
}
_MODEL_CHECKS = ("shapes-and-range", "input-untouched", "seeding", "batch-mates", "both-frameworks")
_TRIALS = {"auto-transfer": "budget=5", "ops": "steps=3, neighbours=2, copies=2"} | dict.fromkeys(
    ["logit", "cfm", "everywhere", "optimization", "pgn", "sia", "bsr"], "steps=3"
)


def _list_exemptions(module: str, name: str) -> tuple[tuple[str, str], ...]:
    if module == "backward_family":
        return tuple((check, "the toy model has no operation that it changes") for check in _MODEL_CHECKS)
    return (("batch-mates", _SHARING[name]),) if name in _SHARING else ()


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return the transfer attacks."""
    return [
        Entry(
            name,
            f"{__name__}.{module}:{name.replace('-', '_')}",
            summary,
            citation,
            exempt=_list_exemptions(module, name),
            trial=_TRIALS.get(name, ""),
        )
        for module, listed in _ATTACKS.items()
        for name, summary, citation in listed
    ]
