"""The garbage collector's state around an import."""

import gc
import weakref
from contextlib import suppress

import pytest

from advhub.garbage_collection import suspend_gc_for_import


class Cycle:
    def __init__(self):
        self.reference = self


def test_collection_resumes_after_a_failed_import_and_frees_its_garbage():
    with suppress(ImportError), suspend_gc_for_import("missing_module"):
        assert not gc.isenabled()
        cycle = weakref.ref(Cycle())
        raise ImportError
    assert gc.isenabled()
    gc.collect()
    assert cycle() is None


def test_collection_stays_enabled_for_an_imported_module():
    with suspend_gc_for_import("gc"):
        assert gc.isenabled()


@pytest.mark.parametrize(("change", "restore"), [(gc.disable, gc.enable), (gc.freeze, gc.unfreeze)])
def test_callers_settings_are_preserved(change, restore):
    change()
    try:
        expected = (gc.isenabled(), gc.get_freeze_count() > 0)
        with suspend_gc_for_import("missing_module"):
            pass
        assert (gc.isenabled(), gc.get_freeze_count() > 0) == expected
    finally:
        restore()
