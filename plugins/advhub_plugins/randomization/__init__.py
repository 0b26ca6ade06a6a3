"""Random resizing and padding, randomized smoothing, and scenarios of attack on a random defense."""

from advhub import Entry, hookimpl

_XIE_CITATION = "Xie, Wang, Zhang, Ren and Yuille, ICLR 2018"


@hookimpl
def advhub_defenses() -> list[Entry]:
    """List the randomization defenses."""
    return [
        Entry("resize-pad", f"{__name__}.resize_pad:ResizePad", "Enlarge and pad at random", _XIE_CITATION),
        Entry(
            "smoothing",
            f"{__name__}.smoothing:Smoothing",
            "Vote under Gaussian noise, or abstain; an audit also certifies it",
            "Cohen, Rosenfeld and Kolter, ICML 2019",
            exempt=(("gradients", "votes have none, so it is that of the mean probabilities"),),
            trial="sigma=0.02, max_votes=32",
        ),
    ]


@hookimpl
def advhub_attacks() -> list[Entry]:
    """List the attack that models what is known of a random defense."""
    summary = "Another attack, knowing none, one, some or all of a random defense's patterns"
    return [
        Entry("scenario", f"{__name__}.scenarios:create_scenario", summary, _XIE_CITATION, trial="patterns=2")
    ]
