"""Suspends the garbage collector while a framework is imported."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc_for_import(module_name: str) -> Iterator[None]:
    """Disable automatic garbage collection in a `with` block, unless `module_name` is imported already.

    Importing torch and timm creates about a million long-lived objects, and hardly any garbage.
    """
    if module_name in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # `unfreeze` would also release the objects that the caller froze
            # This moves all objects to the oldest generation without a traversal.
            gc.freeze()
            gc.unfreeze()
        gc.enable()
