"""Foolbox's attacks on any model, and models to and from Foolbox."""

from advhub import Entry, hookimpl
from advhub_plugins.foolbox import catalog


def _list_exemptions(class_name: str) -> tuple[tuple[str, str], ...]:
    exemptions = []
    if catalog.needs_starting_point(class_name) or class_name == "DatasetAttack":
        exemptions.append(("batch-mates", "it uses other images of the batch"))
    if class_name == "HopSkipJumpAttack":
        reason = "it asks for decisions on the boundary, where rounding changes them"
        exemptions.append(("both-frameworks", reason))
    return tuple(exemptions)


@hookimpl
def advhub_attacks() -> list[Entry]:
    """Return an entry for each of Foolbox's attacks and aliases."""
    class_names = {name: name for name in [*catalog.ATTACKS, *catalog.UNUSABLE_ATTACKS]} | catalog.ALIASES
    return [
        Entry(
            f"foolbox:{name}",
            f"{__name__}.attacks:create_attack_factory",
            f"Foolbox's {class_name}",
            "Rauber, Zimmermann, Bethge and Brendel, JOSS 2020",
            requires=("foolbox", "numba") if "BrendelBethge" in class_name else ("foolbox",),
            extra="foolbox",
            variant=class_name,
            unusable=catalog.UNUSABLE_ATTACKS.get(name, ""),
            trial=catalog.get_trial_parameters(class_name),
            exempt=_list_exemptions(class_name),
        )
        for name, class_name in class_names.items()
    ]


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the loader and exporter of Foolbox models."""
    return [
        Entry(
            "foolbox",
            f"{__name__}.models:load_foolbox_model",
            "A Foolbox model, from Python",
            requires=("foolbox",),
            extra="foolbox",
            wraps=("foolbox",),
            export=f"{__name__}.models:export_foolbox_model",
        )
    ]
