"""Attacks with a query budget, for black-box audits."""

from advhub import Entry, hookimpl

# name, module and class, summary, citation
_ATTACKS = [
    (
        "auto-blackbox",
        "auto_blackbox:AutoBlackbox",
        "The black-box default: a transfer image, steered by the victim's answers",
        "",
    ),
    (
        "query-square",
        "square:SquareSearch",
        "Square Attack under a query budget; needs scores",
        "Andriushchenko, Croce, Flammarion and Hein, ECCV 2020",
    ),
    (
        "gfcs",
        "gfcs:GFCS",
        "Tries each surrogate's gradient on the victim; needs scores",
        "Lord, Mueller and Bertinetto, ICLR 2022",
    ),
    (
        "bases",
        "bases:BASES",
        "Searches the weights of the surrogates; needs scores",
        "Cai et al., NeurIPS 2022",
    ),
    ("rays", "rays:RayS", "Flips blocks of a sign vector; needs labels only", "Chen and Gu, KDD 2020"),
    (
        "cgba",
        "cgba:CGBA",
        "Follows the boundary on half circles; needs labels only",
        "Reza, Rahmati, Wu and Dai, ICCV 2023",
    ),
]
_TRIALS = {"bases": "queries=3, steps=2", "gfcs": "queries=5"}


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return the entries of the query-based attacks."""
    return [
        Entry(name, f"{__name__}.{factory}", summary, citation, trial=_TRIALS.get(name, "queries=20"))
        for name, factory, summary, citation in _ATTACKS
    ]
