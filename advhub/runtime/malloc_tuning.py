"""Keeps freed memory for the next pass of a model.

By default glibc returns a pass's activations to the kernel, which must then zero them again page by page.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameter numbers of mallopt(3).
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_NO_TRIM_OPTIONS = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# The values that glibc's dynamic adjustment reaches in a process that frees large tensors.
_DEFAULT_OPTIONS = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65536}
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_active_blocks: set[object] = set()


def _set_malloc_options(options: dict[int, int]) -> None:
    if _glibc:
        for parameter, value in options.items():
            _glibc.mallopt(parameter, value)


@contextmanager
def disable_malloc_trim() -> Iterator[None]:
    """Keep freed memory in the process until the last of all active `with` blocks ends."""
    token = object()
    _active_blocks.add(token)
    _set_malloc_options(_NO_TRIM_OPTIONS)
    try:
        yield
    finally:
        _active_blocks.remove(token)
        if not _active_blocks:
            _set_malloc_options(_DEFAULT_OPTIONS)


def release_memory() -> None:
    """Return free heap pages to the kernel. Small results fragment the heap, which would otherwise grow."""
    if _glibc:
        _glibc.malloc_trim(0)
