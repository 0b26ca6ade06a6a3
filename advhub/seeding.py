"""Seeds the global generators that models, defenses and other libraries draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from advhub import keys


def _list_torch_generators() -> list[torch.Generator]:
    cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *cuda_generators]


@contextmanager
def fork_seeded_rng(*parts: object) -> Iterator[int]:
    """Seed torch's, NumPy's and Python's global generators in a `with` block, and restore them afterwards.

    Args:
        *parts: JSON-serializable values from which the seed is derived.

    Yields:
        The seed.
    """
    seed = int(keys.compute_digest(*parts)[:8], 16) >> 1
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    torch_states = [(generator, generator.get_state()) for generator in _list_torch_generators()]
    try:
        for generator, _ in torch_states:
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield seed
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        for generator, state in torch_states:
            generator.set_state(state)


def get_generator_states() -> list[object]:
    """Return a value that changes whenever a global generator, on the CPU or a GPU, is drawn from."""
    _, key, position, *_ = np.random.get_state()  # noqa: NPY002
    torch_states = [generator.get_state().numpy().tobytes() for generator in _list_torch_generators()]
    return [random.getstate(), bytes(key), position, *torch_states]  # type: ignore[arg-type]
