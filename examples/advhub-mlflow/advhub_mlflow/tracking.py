"""Converts a run to MLflow's parameters, metrics and artifacts."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import mlflow

from advhub import Run, keys
from advhub.report.figure_files import write_figures
from advhub.report.html import write_report

T = TypeVar("T")

_MAX_NAME_BYTES = 230  # MLflow allows 250 characters, and the file store uses names as file names
_MAX_PARAMETER_LENGTH = 6000
_RESULT_TAG = "advhub.result_id"


def _assign_names(items: Iterable[tuple[list[str], T]], separator: str) -> dict[str, T]:
    """Join the parts of each name with the characters that MLflow accepts, keeping the names distinct."""
    values_by_name = {}
    for index, (parts, value) in enumerate(items):
        valid_parts = [re.sub(r"[^\w.-]+", "_", part).strip("._") or "_" for part in parts]
        name = separator.join(valid_parts).encode()[:_MAX_NAME_BYTES].decode(errors="ignore").rstrip("/.")
        while name in values_by_name:
            name += f"-{index}"
        values_by_name[name] = value
    return values_by_name


def _flatten_settings(value: Any, parts: list[str]) -> Iterator[tuple[list[str], str]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flatten_settings(item, [*parts, name])
        return
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    yield parts, text[:_MAX_PARAMETER_LENGTH]


def _iterate_metrics(run: Run) -> Iterator[tuple[list[str], float]]:
    columns = run.results.select_dtypes("number").columns
    for row in run.results.to_dict("records"):
        for column in columns:
            if math.isfinite(row[column]):
                yield [column, row["case"], row["target"], row["defense"]], float(row[column])


def _write_artifacts(run: Run, directory: Path) -> None:
    run.write_tables(directory)
    (directory / "manifest.json").write_text(json.dumps(run.manifest, indent=1))
    write_report(run, path=directory / "report.html")
    write_figures(run, directory / "figures", "svg")


def log_run(run: Run) -> None:
    """Log a run, unless the active experiment has it already.

    Args:
        run: A finished run, also one from `advhub.open_run`.

    Raises:
        mlflow.MlflowException: The store cannot be reached, or refuses the run.
    """
    manifest = run.manifest
    result_id = keys.compute_digest(manifest)
    if mlflow.search_runs(filter_string=f"tags.`{_RESULT_TAG}` = '{result_id}'", output_format="list"):
        return
    name = run.output_directory.name if run.output_directory else run.kind
    tags = {
        "advhub.version": manifest["advhub"],
        "advhub.kind": run.kind,
        "advhub.data_digest": manifest.get("data_digest", ""),
    }
    parent = mlflow.active_run()
    experiment_id = parent.info.experiment_id if parent else None
    mlflow.start_run(experiment_id=experiment_id, run_name=name, nested=parent is not None, tags=tags)
    status = "FAILED"
    try:
        settings = manifest.get("settings", {}) | {"seed": manifest.get("seed")}
        mlflow.log_params(_assign_names(_flatten_settings(settings, []), "."))
        mlflow.log_metrics(_assign_names(_iterate_metrics(run), "/"))
        with TemporaryDirectory() as directory:
            _write_artifacts(run, Path(directory))
            mlflow.log_artifacts(directory)
        mlflow.set_tag(_RESULT_TAG, result_id)  # last, so that an interrupted upload is repeated
        if not run.errors:
            status = "FINISHED"
    finally:
        mlflow.end_run(status)
