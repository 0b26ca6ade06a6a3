"""Runs diagnostics, and stores their results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from advhub import component_spec
from advhub.diagnostics import Diagnosis
from advhub.errors import prefix_errors
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.diagnostic_subject import load_subject
from advhub.evaluation.process_state import configure_torch_for_run
from advhub.registry import get_registry
from advhub.results.diagnostic_files import write_diagnostic
from advhub.results.manifest import read_manifest
from advhub.results.paths import resolve_path
from advhub.seeding import fork_seeded_rng

DEFAULT_LIMIT = 32


def diagnose(name: str, models: Any, data: Any, **settings: Any) -> Diagnosis:
    """Run one diagnostic.

    Args:
        name: A registered diagnostic, with optional parameters.
        models: A mapping from names to `LOADER:NAME` strings or to models.
        data: A directory, `(x, y)` arrays or a dataset.
        **settings: The settings of a run, such as `eps`, `attacks` (default `pgd`), `defenses` and `limit`
            (default 32). Any others are the diagnostic's parameters. With `out`, the figure and numbers are
            stored, and added to the report of a run in that directory.

    Returns:
        The summary, numbers and figure.

    Raises:
        InputError: The name, a parameter, a setting, a model or the data is invalid.
    """
    parameters = {
        key: settings.pop(key) for key in list(settings) if key not in ExperimentConfig.model_fields
    }
    ((diagnosis, _),) = diagnose_all([name], settings | {"models": models, "data": data}, **parameters)
    return diagnosis


def diagnose_all(
    names: Sequence[str], settings: dict[str, Any], /, **parameters: Any
) -> list[tuple[Diagnosis, Path | None]]:
    """Run several diagnostics on the same models and images.

    Args:
        names: Registered diagnostics, each with optional parameters.
        settings: The settings of a run.
        **parameters: Further parameters of every diagnostic.

    Returns:
        Each diagnosis, with the path of its figure if `out` is set.

    Raises:
        InputError: A name, a parameter, a setting, a model or the data is invalid.
    """
    experiment = ExperimentConfig.from_dict({"limit": DEFAULT_LIMIT} | settings)
    directory = resolve_path(experiment.out) if experiment.out else None
    diagnostics = [
        get_registry().build("diagnostics", name, parsed_parameters | parameters)[0]
        for name, parsed_parameters in map(component_spec.parse_spec, names)
    ]
    results = []
    with configure_torch_for_run(experiment.batch_size):
        subject = load_subject(experiment)
        for name, diagnostic in zip(names, diagnostics, strict=True):
            with prefix_errors(name), fork_seeded_rng("diagnose", experiment.seed):
                diagnosis = diagnostic(subject)
            results.append((diagnosis, _store_diagnosis(directory, name, diagnosis) if directory else None))
    if directory and "finished" in (read_manifest(directory) or {}):
        from advhub.report.html import write_report
        from advhub.results.run import open_run

        write_report(open_run(directory))
    return results


def _store_diagnosis(directory: Path, name: str, diagnosis: Diagnosis) -> Path:
    return write_diagnostic(
        directory, name, diagnosis.summary, diagnosis.shows_images, diagnosis.numbers, diagnosis._repr_png_()
    )
