"""Cross-framework adversarial tests for image classifiers.

Importing this package imports no framework: names that need one are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from advhub.errors import InputError
from advhub.garbage_collection import suspend_gc_for_import
from advhub.hookspecs import Entry, Progress, hookimpl

if TYPE_CHECKING:
    from advhub.api import audit, audit_blackbox, certify_models, estimate, run, score_images, transfer
    from advhub.attacks import attack
    from advhub.defenses import defend
    from advhub.models import ensemble, export_model, load_model
    from advhub.recipes import AdversarialLoss
    from advhub.registry import register_component
    from advhub.report.run_comparison import compare_runs
    from advhub.results.run import Run, open_run
    from advhub.run_diagnostics import diagnose
    from advhub.training import train_model

__all__ = [
    "AdversarialLoss",
    "Entry",
    "InputError",
    "Progress",
    "Run",
    "attack",
    "audit",
    "audit_blackbox",
    "certify_models",
    "compare_runs",
    "defend",
    "diagnose",
    "ensemble",
    "estimate",
    "export_model",
    "hookimpl",
    "load_model",
    "open_run",
    "register_component",
    "run",
    "score_images",
    "train_model",
    "transfer",
]

_MODULES_BY_NAME = {
    "attack": "attacks",
    "audit": "api",
    "audit_blackbox": "api",
    "compare_runs": "report.run_comparison",
    "defend": "defenses",
    "diagnose": "run_diagnostics",
    "estimate": "api",
    "ensemble": "models",
    "export_model": "models",
    "load_model": "models",
    "register_component": "registry",
    "run": "api",
    "score_images": "api",
    "transfer": "api",
    "AdversarialLoss": "recipes",
    "certify_models": "api",
    "train_model": "training",
    "Run": "results.run",
    "open_run": "results.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'advhub' has no attribute {name!r}")
    module_name = f"advhub.{_MODULES_BY_NAME[name]}"
    with suspend_gc_for_import(module_name):
        return getattr(import_module(module_name), name)


def __dir__() -> list[str]:
    return __all__
