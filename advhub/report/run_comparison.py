"""Compares the methods of several runs, and names what differs between the runs. It needs no framework."""

import os
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from advhub.errors import InputError
from advhub.redaction import redact_credentials
from advhub.report.comparison import LABEL_FIELDS, Comparison, find_baseline_field, list_labels
from advhub.report.comparison_summary import build_comparison_frame
from advhub.report.formatting import format_budget
from advhub.report.methods import group_items, read_methods
from advhub.report.table import Table, TableCell
from advhub.results.run import Run, open_run

RunSource = Run | str | os.PathLike[str]

_DIGEST_LENGTH = 12
_UNKNOWN = "unknown"


def open_runs(sources: Iterable[RunSource] | Mapping[str, RunSource]) -> dict[str, Run]:
    """Open runs and name them.

    Args:
        sources: Runs, paths or URLs; or a mapping from names to them.

    Returns:
        The runs by name: the last component of each location or, if two coincide, the whole location.

    Raises:
        InputError: There is no run, one is given twice or cannot be read, or only some are audits.
    """
    if isinstance(sources, Run | str | os.PathLike):
        sources = [sources]
    items = list(sources.values() if isinstance(sources, Mapping) else sources)
    if not items:
        raise InputError("runs is empty. Give the directories of the runs to compare.")
    runs = [item if isinstance(item, Run) else open_run(item) for item in items]
    if isinstance(sources, Mapping):
        names = list(map(str, sources))
    else:
        locations = [
            redact_credentials(
                str((item.output_directory or f"run{number}") if isinstance(item, Run) else item)
            )
            for number, item in enumerate(items, 1)
        ]
        names = [PurePosixPath(location).name or location for location in locations]
        names = names if len(set(names)) == len(names) else locations
    for name, run in zip(names, runs, strict=True):
        if names.count(name) > 1:
            raise InputError(f"The run {name} is given twice.")
        if run.results.empty:
            raise InputError(
                f"The run {name} is a shard without results. Give its directory once all finish."
            )
        if (run.is_audit, run.is_certification) != (runs[0].is_audit, runs[0].is_certification):
            raise InputError(
                f"The runs differ in kind: {names[0]} is {runs[0].kind}, and {name} is {run.kind}. "
                "An audit can only be compared with audits, and a certification with certifications."
            )
    return dict(zip(names, runs, strict=True))


def _join_distinct(values: Iterable[Any]) -> str:
    return ", ".join(sorted(set(map(str, values))))


def _list_properties(run: Run) -> dict[str, Any]:
    """Return all that may explain a difference in results. `None` means that the run does not record it."""
    manifest = run.manifest
    settings = manifest.get("settings", {})
    rows: list[Any] = list(run.headline.itertuples())
    attacks = manifest.get("attacks") or dict.fromkeys(run.results.attack, "")
    defenses = settings.get("defenses")
    if not isinstance(defenses, dict):
        defenses = dict.fromkeys(run.results.defense, "")
    properties = {
        "kind": run.kind,
        "attacks": _join_distinct(attacks),
        "eps": _join_distinct(map(format_budget, rows)),
        "targets": _join_distinct(row.targets if row.targeted else "untargeted" for row in rows),
        "sources": _join_distinct(row.source for row in rows),
        "fusion": _join_distinct(f"{row.fusion} {row.weights}".strip() for row in rows if row.fusion) or None,
        "defenses": _join_distinct(run.results.defense),
        "models": _join_distinct(manifest["models"]),
        "data": manifest.get("data"),
        "data digest": manifest.get("data_digest", "")[:_DIGEST_LENGTH] or None,
        "mask": manifest.get("mask", {}).get("digest", "none")[:_DIGEST_LENGTH],
        "images": manifest["images"],
        "image size": " × ".join(map(str, manifest["shape"])),
        "8-bit rounding": manifest.get("eight_bit"),
        "seed": manifest["seed"],
        "seeds": _join_distinct(settings.get("seeds", [])) or "none",
        "precision": manifest.get("precision"),
        "errors": len(run.errors),
        "advhub": manifest["advhub"],
        **manifest.get("versions", {}),
    }
    for name, default in {"only_correct": False, "resize": "crop", "calibration": "none"}.items():
        properties[name] = settings.get(name, default) if settings else None
    for noun, components in (("attack", attacks), ("defense", defenses)):
        properties |= {f"{noun} {label}": spec or None for label, spec in components.items()}
    for name, model in manifest["models"].items():
        model_settings = settings.get("models", {}).get(name)
        options = model_settings if isinstance(model_settings, dict) else {}
        properties |= {
            f"model {name}": model["source"],
            f"model {name} options": _join_distinct(
                f"{key}={value}" for key, value in options.items() if key != "source"
            )
            or "none",
            f"model {name} weights": (model.get("digest") or "")[:_DIGEST_LENGTH] or None,
            f"model {name} device": model["device"],
        }
    return properties


def find_differences(runs: Mapping[str, Run]) -> dict[str, dict[str, str]]:
    """Return each property in which `runs` are known to differ, with its value by run name."""
    properties = {name: _list_properties(run) for name, run in runs.items()}
    differences = {}
    for key in dict.fromkeys(key for values in properties.values() for key in values):
        values = {
            name: _UNKNOWN if item.get(key) is None else str(item[key]) for name, item in properties.items()
        }
        if len(set(values.values()) - {_UNKNOWN}) > 1:
            differences[key] = values
    return differences


def build_difference_table(runs: Mapping[str, Run]) -> Table:
    """Return `find_differences` of `runs` as a table, with a column for each run."""
    rows = [list(map(TableCell, [key, *values.values()])) for key, values in find_differences(runs).items()]
    notes = [] if rows else ["Nothing that the runs record differs."]
    return Table("What differs between the runs", ["property", *runs], rows, len(runs) + 1, notes)


def build_run_comparisons(runs: Mapping[str, Run], baseline: str | None = None) -> list[Comparison]:
    """Compare the methods of runs.

    Args:
        runs: The result of `open_runs`.
        baseline: As for `compare_runs`.

    Returns:
        One comparison for each threat, defense and source; or one for all, where the runs differ in those.

    Raises:
        InputError: `baseline` is unknown.
    """
    has_accuracies = any(run.is_audit or run.is_certification for run in runs.values())
    metric: Any = "robust_accuracy" if has_accuracies else "rate"
    methods = read_methods(runs, metric)
    dimension = "run" if len(runs) > 1 else "defense" if has_accuracies else "attack"
    if baseline is not None:
        baseline = os.fspath(baseline)
        directory_name = PurePosixPath(baseline).name
        if directory_name in runs and not any(
            baseline in list_labels(methods, field) for field in LABEL_FIELDS
        ):
            baseline = directory_name
        dimension = find_baseline_field(methods, baseline, ("run", "attack", "defense", "source"))
    methods_by_run = group_items(methods, lambda method: method.run)
    shared_fields = [
        field
        for field in ("threat", "defense", "source")
        if field != dimension and len({frozenset(list_labels(group, field)) for group in methods_by_run}) == 1
    ]
    groups = group_items(methods, lambda method: tuple(getattr(method, field) for field in shared_fields))
    return [Comparison(group, metric, dimension, baseline) for group in groups]


def compare_runs(
    runs: Iterable[RunSource] | Mapping[str, RunSource], baseline: str | None = None
) -> pd.DataFrame:
    """Compare attacks or defenses across runs.

    Args:
        runs: Runs, or their paths or URLs; or a mapping from names to them.
        baseline: The run, attack, defense or source to subtract. Default: the first run.

    Returns:
        One row for each run, attack, source, defense and threat, with a column for each target: the success
        rate or, for audits, the robust accuracy, as a fraction. docs/comparing.md has the other columns.
        `differs` names the properties in which the runs differ, and `attrs["differences"]` has their values.

    Raises:
        InputError: A run cannot be read, only some runs are audits, or `baseline` is unknown.
    """
    named_runs = open_runs(runs)
    differences = find_differences(named_runs)
    frame = build_comparison_frame(build_run_comparisons(named_runs, baseline))
    frame["differs"] = ", ".join(differences)
    frame.attrs["differences"] = differences
    return frame
