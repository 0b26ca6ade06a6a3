"""White-box attacks, for audits."""

from advhub import Entry, hookimpl

_AUTOATTACK = "Croce and Hein, ICML 2020"


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return the entries of the white-box attacks."""
    return [
        Entry(
            "auto-whitebox",
            f"{__name__}.auto_whitebox:AutoWhitebox",
            "The audit's default: short runs first, then more for as long as they raise margins",
            trial="queries=20",
        ),
        Entry(
            "apgd",
            f"{__name__}.apgd:APGD",
            "Gradient steps that halve when they stop helping",
            _AUTOATTACK,
            trial="steps=10",
        ),
        Entry(
            "square",
            f"{__name__}.square:SquareAttack",
            "Random search with squares; needs no gradient",
            "Andriushchenko, Croce, Flammarion and Hein, ECCV 2020",
            trial="queries=20",
        ),
        Entry(
            "fmn",
            f"{__name__}.fmn:FMN",
            "The nearest adversarial image; needs no eps",
            "Pintor, Roli, Brendel and Biggio, NeurIPS 2021",
            trial="steps=10",
        ),
        Entry(
            "sigma-zero",
            f"{__name__}.sigma_zero:SigmaZero",
            "The adversarial image with the fewest changes, under L0; needs no eps",
            "Cinà, Villani, Pintor, Schönherr, Biggio and Pelillo, ICLR 2025",
            trial="steps=10",
        ),
        Entry(
            "sparse-rs",
            f"{__name__}.sparse_rs:SparseRandomSearch",
            "Random search under L0 or L1; needs no gradient",
            "Croce, Andriushchenko, Singh, Flammarion and Hein, AAAI 2022",
            trial="queries=20",
        ),
        Entry(
            "orthogonal-pgd",
            f"{__name__}.orthogonal_pgd:OrthogonalPGD",
            "Fools the classifier and its detector, each without undoing the other",
            "Bryniarski, Hingun, Pachuca, Wang and Carlini, ICLR 2022",
            trial="steps=10",
        ),
        Entry(
            "autoattack",
            f"{__name__}.autoattack:AutoAttack",
            "The reference AutoAttack, for figures comparable with RobustBench",
            _AUTOATTACK,
            requires=("pyautoattack",),
            extra="autoattack",
            trial="attacks=('apgd-ce',)",
        ),
    ]
