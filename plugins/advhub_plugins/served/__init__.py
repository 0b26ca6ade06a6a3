"""Models behind an inference server. They have no gradient."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the `oip` loader."""
    return [
        Entry(
            "oip",
            f"{__name__}.adapter:from_url",
            "A served model, by the Open Inference Protocol (KServe v2): oip:https://HOST/v2/models/NAME",
            requires=("httpx", "tenacity"),
            extra="served",
        )
    ]
