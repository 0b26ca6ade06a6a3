"""Assertions on runs, and the conformance checks for plugins. Names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advhub.testing.assertions import assert_robust, assert_transfer
    from advhub.testing.conformance import checks

__all__ = ["assert_robust", "assert_transfer", "checks"]

_MODULES_BY_NAME = {"assert_robust": "assertions", "assert_transfer": "assertions", "checks": "conformance"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'advhub.testing' has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)
