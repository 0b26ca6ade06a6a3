"""report.html: a single file that runs no script and fetches nothing."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import yaml

from advhub.report import artifacts, charts, formatting, tables
from advhub.report.audit_tables import build_stage_tables
from advhub.report.comparison import Comparison, build_comparisons
from advhub.report.findings import describe_verdict
from advhub.report.kinds import get_report_kind
from advhub.report.sweeps import find_sweeps
from advhub.results.diagnostic_files import read_diagnostics
from advhub.results.paths import write_atomic
from advhub.results.run import Run
from advhub.results.schema import GALLERY_PANELS, REPORT_FILE, get_gallery_file

_MAX_TABLES = 60
_MAX_CHARTS = 12
_MAX_EXAMPLE_PREDICTIONS = 8


@cache
def _load_template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("advhub.report")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(name)


def _make_data_url(content: bytes, image_type: str = "svg+xml") -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def _embed_figure(figure: Any) -> str:
    return _make_data_url(charts.encode_figure(figure))


def _format_prediction(run: Run, record: Any) -> str:
    return "rejected" if record.get("alarm", 0) > 0 else formatting.format_class_name(run, record.prediction)


def _load_example_record(run: Run, row: Any, entry: dict[str, Any]) -> Any:
    """Prefer the image's name to its index, as a spreadsheet may have sorted the records."""
    records = run.record_table.select_records(row, run.record_table.blocks.schema.names)
    matches = records[records.image == entry.get("image")]
    return matches.iloc[0] if len(matches) == 1 else records.iloc[entry["place"]]


def _load_examples(run: Run, directory: Path) -> Iterator[dict[str, Any]]:
    for example_index, entry in enumerate(run.manifest.get("gallery", [])):
        rows = run.results[run.results.case == entry["case"]].head(_MAX_EXAMPLE_PREDICTIONS)
        records = [_load_example_record(run, row, entry) for row in rows.itertuples()]
        files = [directory / get_gallery_file(example_index, panel) for panel in GALLERY_PANELS]
        with suppress(FileNotFoundError):
            yield {
                "panels": [_make_data_url(file.read_bytes(), "png") for file in files],
                "record": records[0],
                "gain": entry["gain"],
                "label": formatting.format_class_name(run, records[0].label),
                "predictions": [
                    (formatting.format_target(record), _format_prediction(run, record), record.success)
                    for record in records
                ],
            }


def _load_diagnostics(directory: Path, include_images: bool) -> Iterator[dict[str, Any]]:
    for stem, diagnostic in read_diagnostics(directory).items():
        if include_images or not diagnostic["shows_images"]:
            with suppress(FileNotFoundError):
                yield diagnostic | {"figure": _make_data_url((directory / f"{stem}.png").read_bytes(), "png")}


def _build_summary_context(run: Run, comparisons: list[Comparison]) -> dict[str, Any]:
    report_kind = get_report_kind(run)
    main_tables = report_kind.build_main_tables(run, comparisons)
    return {
        "run": run,
        "findings": report_kind.list_findings(run, comparisons),
        "verdict": describe_verdict(run, comparisons),
        "threat": report_kind.describe_threat(run),
        "tables": [table.move_summary_forward() for table in main_tables[:_MAX_TABLES]],
        "omitted_table_count": len(main_tables) - _MAX_TABLES,
        "legend": report_kind.legend,
    }


def render_summary(run: Run) -> str:
    """Return the findings and main tables of `run` as an HTML fragment, for a notebook."""
    if run.results.empty:
        return "This shard has no results of its own."
    return _load_template("summary.html").render(_build_summary_context(run, build_comparisons(run)))


def render_report(run: Run, include_images: bool = True) -> str:
    """Render the whole report.

    Args:
        run: A finished run.
        include_images: Whether to show images of the dataset, if the run's settings allow it.

    Returns:
        The HTML document.
    """
    settings = run.manifest.get("settings", {})
    include_images = include_images and settings.get("report_images", True)
    directory = run.output_directory
    comparisons = build_comparisons(run)
    report_kind = get_report_kind(run)
    return _load_template("report.html").render(
        _build_summary_context(run, comparisons),
        title=report_kind.title,
        limitation=report_kind.limitation,
        kind_charts=[
            (chart.heading, _embed_figure(chart.figure))
            for chart in islice(report_kind.draw_charts(run), _MAX_CHARTS)
        ],
        manifest=run.manifest,
        sweep_charts=[
            _embed_figure(charts.draw_sweep(sweep)) for sweep in find_sweeps(comparisons)[:_MAX_CHARTS]
        ],
        cost_chart=_embed_figure(charts.draw_cost_chart(run)) if charts.has_cost_chart(run) else None,
        stage_tables=build_stage_tables(run)[:_MAX_TABLES],
        accuracy_charts=[
            _embed_figure(charts.draw_accuracy_curves(run, rows)) for rows in charts.group_curve_rows(run)
        ],
        artifacts=[
            (_make_data_url(picture, "png"), caption)
            for picture, caption in artifacts.load_artifact_pictures(run)
        ],
        patch_results=[
            (artifacts.build_patch_table(rows), _embed_figure(charts.draw_patch_curves(rows)))
            for rows in artifacts.group_patch_rows(run)
        ],
        class_tables=tables.build_class_tables(run),
        include_images=include_images,
        examples=list(_load_examples(run, directory)) if include_images and directory else [],
        detector_tables=tables.build_detector_tables(run),
        roc_charts=[
            (formatting.format_target(rows.iloc[0]), _embed_figure(charts.draw_roc_curves(run, rows)))
            for rows in islice(charts.group_detector_rows(run), _MAX_CHARTS)
        ],
        checks=[
            (formatting.format_target(rows.iloc[0]), list(rows.itertuples()))
            for _, rows in run.checks.groupby(["target", "defense"], sort=False)
        ],
        diagnostics=list(_load_diagnostics(directory, include_images)) if directory else [],
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None),
    )


def write_report(run: Run, include_images: bool = True, path: Path | None = None) -> Path:
    """Write the report.

    Args:
        run: A finished run.
        include_images: Whether to show images of the dataset, if the run's settings allow it.
        path: The file. Default: report.html in the run's output directory, or else in the current one.

    Returns:
        The file.
    """
    path = path or (run.output_directory or Path()) / REPORT_FILE
    write_atomic(path, render_report(run, include_images).encode(errors="backslashreplace"))
    return path
