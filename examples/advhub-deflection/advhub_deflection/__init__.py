"""A defense as a third party would ship it: NumPy code, with no gradient written."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_defenses() -> list[Entry]:
    summary = "Replace random pixels by neighbours, and then smooth"
    return [Entry("deflection", f"{__name__}.defense:deflection", summary, "after Prakash et al., CVPR 2018")]
