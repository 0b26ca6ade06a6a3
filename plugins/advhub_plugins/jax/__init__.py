"""JAX models."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the `jax` loader."""
    return [
        Entry(
            "jax",
            f"{__name__}.adapter:from_function",
            "A JAX function from images to scores: jax:FILE.py:FUNCTION, or from Python",
            requires=("jax",),
            extra="jax",
            wraps=("jax", "jaxlib", "flax", "equinox"),
        )
    ]
