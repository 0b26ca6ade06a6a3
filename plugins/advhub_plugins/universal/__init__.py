"""Attacks that fit one perturbation or patch for all images, and the baselines of a patch."""

from advhub import Entry, hookimpl

_SHARED = (("batch-mates", "one artifact serves all images"),)


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return the entries of the universal attacks."""
    return [
        Entry(
            "universal",
            f"{__name__}.perturbation:UniversalPerturbation",
            "One perturbation for all images, fitted on others",
            "Shafahi et al., AAAI 2020",
            exempt=_SHARED,
            trial="steps=3",
        ),
        Entry(
            "patch",
            f"{__name__}.patch:AdversarialPatch",
            "One patch for all images, at a random position, scale, rotation and lighting",
            "Brown, Mané, Roy, Abadi and Gilmer, 2017",
            exempt=_SHARED,
            trial="steps=3",
        ),
        Entry("random-patch", f"{__name__}.patch:RandomPatch", "A patch of random noise, as a baseline"),
        Entry("occlusion", f"{__name__}.patch:Occlusion", "A gray patch, as a baseline"),
    ]
