"""The Python functions that start a run."""

import os
import warnings
from pathlib import Path
from typing import Any

import pandas as pd

from advhub.attacks import AttackWarning
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.config.yaml_loader import read_settings
from advhub.evaluation.cost_estimate import estimate_cost
from advhub.evaluation.runner import execute_experiment
from advhub.registry import get_registry
from advhub.results.run import Run
from advhub.results.schema import REPORT_FILE


def transfer(models: Any, data: Any, **settings: Any) -> Run:
    """Craft adversarial images on each source model, and score them on every model.

    Args:
        models: A mapping from names to `LOADER:NAME` strings or to models.
        data: A directory, `(x, y)` arrays or a dataset.
        **settings: The settings of docs/runs.md, such as `attacks` (default `auto-transfer`), `eps` (for
            pixels in [0, 1]), `norm` (default `linf`), `targeted`, `sources`, `defenses`, `labels`, `limit`
            and `seed` (default 0). With `out`, the same call resumes; without it, nothing is stored.

    Returns:
        The run. If it is incomplete, an `AttackWarning` is issued and `run.errors` has the causes.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    return _run_and_warn(settings | {"models": models, "data": data, "kind": "transfer"})


def audit(models: Any, data: Any, **settings: Any) -> Run:
    """Attack each model itself, bare and behind each defense.

    Args:
        models: A mapping from names to `LOADER:NAME` strings or to models.
        data: A directory, `(x, y)` arrays or a dataset.
        **settings: As for `transfer`. The default attack is `auto-whitebox`.

    Returns:
        The run. `run.headline` has the worst cases, and `run.checks` the sanity checks.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    return _run_and_warn(settings | {"models": models, "data": data, "kind": "audit"})


def audit_blackbox(models: Any, data: Any, **settings: Any) -> Run:
    """Attack each model through queries alone, and count them.

    Args:
        models: The victims, as for `transfer`.
        data: As for `transfer`.
        **settings: As for `transfer`, without `sources`, and with `surrogates` (like `models`; default:
            none), `max_queries` for each image (default 1,000) and `access` (`scores`, the default, `labels`
            or `top-K`). `eps` is required. The default attack is `auto-blackbox`.

    Returns:
        The run. Its records have `queries`, and its results `queries_mean` and `queries_median`.

    Raises:
        InputError: A setting, a model or the data is invalid, or a served model stays unavailable.
    """
    return _run_and_warn(settings | {"models": models, "data": data, "kind": "blackbox"})


def score_images(models: Any, data: Any, adversarial: Any, **settings: Any) -> Run:
    """Validate images that another tool crafted, and score them on every model and behind every defense.

    Args:
        models: As for `transfer`.
        data: The clean images, as for `transfer`.
        adversarial: A directory, whose files are matched with the clean images by name; an array, or a
            .npy, .npz or .pt file, whose rows are matched by index; or a mapping from labels to these.
        **settings: As for `transfer`, without `attacks`. `eps` is required. `sources` names the model or
            ensemble on which the images were crafted, so that its cells are marked as white-box.

    Returns:
        The run. Missing, ambiguous, unreadable, resized and over-budget images count in no rate. They cause
        an `AttackWarning`, `run.errors` names them, and `run.records` has their `status`.

    Raises:
        InputError: A setting, a model or the data is invalid, or no image has a counterpart.
    """
    return _run_and_warn(
        settings | {"models": models, "data": data, "adversarial": adversarial, "kind": "score"}
    )


def certify_models(models: Any, data: Any, **settings: Any) -> Run:
    """Prove a lower bound on each smoothed model's accuracy within L2 radii. The models need no gradient.

    Args:
        models: As for `transfer`.
        data: As for `transfer`.
        **settings: `sigma` (the noise's standard deviation, for pixels in [0, 1]), `radii` (default: five, up
            to twice `sigma`), `alpha` (each image's probability of any false certificate; default 0.001) and
            `max_votes` (default 100,000). The others are as for `transfer`, without attacks.

    Returns:
        The run. Its results have `certified_accuracy`, `abstention_rate` and `queries_mean` at each `radius`.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    return _run_and_warn(settings | {"models": models, "data": data, "kind": "certify"})


def run(experiment: str | os.PathLike[str], **overrides: Any) -> Run:
    """Run an experiment file.

    Args:
        experiment: The path of the YAML file.
        **overrides: Settings that replace those in the file.

    Returns:
        The run.

    Raises:
        InputError: The file, a setting, a model or the data is invalid.
    """
    return _run_and_warn(read_settings(Path(experiment).expanduser()) | overrides)


def estimate(models: Any, data: Any, **settings: Any) -> pd.DataFrame:
    """Estimate the cost of a run from four images.

    Args:
        models: As for `transfer`.
        data: As for `transfer`.
        **settings: As for `transfer`, with `kind="audit"` or `kind="blackbox"` for those runs.

    Returns:
        The gradients, seconds and bytes that each case would take; for a black-box audit, the most queries.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    return estimate_cost(ExperimentConfig.from_dict(settings | {"models": models, "data": data}))


def run_and_write_report(experiment: ExperimentConfig, command: str = "") -> Run:
    """Execute an experiment, write the report if its output directory has none, and notify the plugins.

    Args:
        experiment: The settings.
        command: The command line, for the manifest.

    Returns:
        The result of `execute_experiment`.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    result = execute_experiment(experiment, command)
    directory = result.output_directory
    if directory and "finished" in result.manifest and not (directory / REPORT_FILE).exists():
        from advhub.report.html import write_report

        write_report(result)
    if "finished" in result.manifest:
        get_registry().emit_run_finished(result)
    return result


def _run_and_warn(settings: dict[str, Any]) -> Run:
    result = run_and_write_report(ExperimentConfig.from_dict(settings))
    if result.errors:
        warnings.warn("\n".join(["The run is incomplete:", *result.errors]), AttackWarning, stacklevel=3)
    return result
