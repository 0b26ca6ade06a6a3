"""The bundled threat models."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_norms() -> list[Entry]:
    """Return the bundled threat models."""
    return [
        Entry("linf", "advhub.threats:LinfThreatModel", "Each pixel value changes by at most eps"),
        Entry("l2", "advhub.threats:L2ThreatModel", "The perturbation's Euclidean length is at most eps"),
        Entry("l1", "advhub.threats:L1ThreatModel", "The absolute changes sum to at most eps"),
        Entry("l0", "advhub.threats:L0ThreatModel", "At most eps values change; a color pixel has three"),
        Entry("l0-pixels", "advhub.threats:PixelL0ThreatModel", "At most eps pixels change, to any color"),
        Entry(
            "patch", "advhub.threats:PatchThreatModel", "One square changes; eps is its fraction of the area"
        ),
    ]
