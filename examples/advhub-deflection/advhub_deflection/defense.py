from collections.abc import Callable

import numpy as np
from scipy import ndimage


def deflection(share: float = 0.05, reach: int = 5, sigma: float = 0.5) -> Callable[[np.ndarray], np.ndarray]:
    """`share` of the pixels take the value of one up to `reach` away."""

    def defense(images: np.ndarray) -> np.ndarray:
        count, _, height, width = images.shape
        rng = np.random.default_rng(np.random.randint(2**31))  # noqa: NPY002  # advhub seeds the global generator
        jumps = rng.integers(-reach, reach + 1, (2, count, height, width)) * (
            rng.random((count, height, width)) < share
        )
        which, rows, columns = np.indices((count, height, width))
        moved = images.transpose(0, 2, 3, 1)[
            which, (rows + jumps[0]).clip(0, height - 1), (columns + jumps[1]).clip(0, width - 1)
        ]
        return ndimage.gaussian_filter(moved.transpose(0, 3, 1, 2), sigma, axes=(2, 3))

    return defense
