"""Digests that decide whether a stored result may be reused. The key `None` means "never reuse"."""

import hashlib
import json
from functools import lru_cache
from typing import Any

from advhub.file_digests import compute_file_digest, compute_path_digest
from advhub.source_digests import compute_source_digest

__all__ = [
    "combine_cache_keys",
    "compute_array_digest",
    "compute_digest",
    "compute_file_digest",
    "compute_image_digest",
    "compute_path_digest",
    "compute_source_digest",
]

# Creating an encoder, or formatting a dtype, takes longer than hashing a small image.
_encode_json = json.JSONEncoder(sort_keys=True).encode
_format_dtype = lru_cache(str)


def compute_digest(*parts: Any) -> str:
    """Compute a digest of JSON-like values.

    Args:
        *parts: Numbers, strings, `None`, and lists and dicts of them.

    Returns:
        32 hexadecimal digits.

    Raises:
        TypeError: A part is not JSON-like.
    """
    return hashlib.sha256(_encode_json(parts).encode()).hexdigest()[:32]


def combine_cache_keys(*parts: Any) -> str | None:
    """Combine keys and other values into one key.

    Args:
        *parts: Keys, and JSON-like values.

    Returns:
        Their digest, or `None` if a part is `None` or is not JSON-like.
    """
    try:
        return None if any(part is None for part in parts) else compute_digest(*parts)
    except TypeError:
        return None


def compute_array_digest(array: Any) -> str:
    """Return a digest of the dtype, shape and values of the NumPy array `array`."""
    return compute_digest(
        _format_dtype(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    )


def compute_image_digest(pixels: Any) -> str:
    """Return a digest of the NumPy image `pixels` that is equal for uint8 and for floats in [0, 1]."""
    levels = pixels if pixels.dtype == "uint8" else (pixels * 255).round().astype("uint8")
    return compute_array_digest(levels)[:16]
