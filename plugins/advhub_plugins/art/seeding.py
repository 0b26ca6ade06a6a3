"""Makes the ART attacks that seed a generator from the clock or the system follow NumPy's global seed."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

# BrendelBethgeAttack has such a generator too, but never uses it when it receives starting points.
_UNSEEDED_RANDOM_STATE = ("hop_skip_jump", "boundary")


def _create_random_state(seed: int | None = None) -> np.random.RandomState:
    return np.random.RandomState(np.random.randint(2**31) if seed is None else seed)  # noqa: NPY002


@contextmanager
def derive_library_seeds(attack: Any) -> Iterator[None]:
    """Draw the seeds of an attack's private generators from NumPy's global one, inside this block.

    Args:
        attack: An instance of an ART attack.
    """
    module = sys.modules[type(attack).__module__]
    with ExitStack() as stack:
        if module.__name__.endswith(_UNSEEDED_RANDOM_STATE):
            # Only that module sees the replacement: the model may test for the real class.
            random = SimpleNamespace(**vars(np.random) | {"RandomState": _create_random_state})
            stack.enter_context(patch.object(module, "np", SimpleNamespace(**vars(np) | {"random": random})))
        if getattr(attack, "es", None) == 0:  # CMA-ES, which reseeds the global generator from the clock
            cma = import_module("cma")
            options_class = cma.CMAOptions

            def create_options() -> Any:
                options = options_class()
                options.set("seed", np.nan)  # leaves the global generator as it is
                return options

            stack.enter_context(patch.object(cma, "CMAOptions", create_options))
        yield
