"""ART's attacks and defenses on any model, and models to and from ART."""

from advhub import Entry, hookimpl
from advhub_plugins.art import catalog

_CITATION = "Nicolae et al., arXiv 1807.01069"


def _create_entry(name: str, factory: str, trial: str = "", unusable: str = "") -> Entry:
    dependence = catalog.BATCH_DEPENDENT_ATTACKS.get(name)
    return Entry(
        f"art:{name}",
        f"{__name__}.{factory}",
        f"ART's {name}",
        _CITATION,
        requires=("art", *catalog.REQUIREMENTS.get(name, ())),
        extra="art",
        variant=name,
        unusable=unusable,
        trial=trial,
        exempt=(("batch-mates", dependence),) if dependence else (),
    )


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return an entry for each of ART's evasion attacks."""
    factory = "attacks:create_attack_factory"
    return [
        *(_create_entry(name, factory, trial) for name, trial in catalog.ATTACKS.items()),
        *(_create_entry(name, factory, unusable=reason) for name, reason in catalog.UNUSABLE_ATTACKS.items()),
    ]


@hookimpl
def advhub_defenses() -> list[Entry]:
    """Return an entry for each of ART's preprocessors and postprocessors."""
    factory = "defenses:create_preprocessor_factory"
    return [
        *(_create_entry(name, factory) for name in catalog.PREPROCESSORS),
        *(_create_entry(name, "defenses:create_postprocessor_factory") for name in catalog.POSTPROCESSORS),
        *(
            _create_entry(name, factory, unusable=reason)
            for name, reason in catalog.UNUSABLE_DEFENSES.items()
        ),
    ]


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the loader and exporter of ART classifiers."""
    return [
        Entry(
            "art",
            f"{__name__}.models:load_estimator",
            "An ART classifier, from Python",
            requires=("art",),
            extra="art",
            wraps=("art",),
            export=f"{__name__}.models:export_estimator",
        )
    ]
