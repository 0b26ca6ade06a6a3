"""The report's section on patches and universal perturbations."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from advhub.report.formatting import (
    format_attack,
    format_interval,
    format_percent,
    format_target,
    format_threat,
)
from advhub.report.table import Table, TableCell, append_error_count
from advhub.results.run import Run
from advhub.results.schema import ARTIFACT_DIRECTORY, PATCH_NORM, WORST_CASE

_MAX_ARTIFACTS = 24
_MAX_PATCH_TABLES = 12


def _encode_picture(path: Path, is_perturbation: bool) -> bytes:
    """Return the file as a PNG without metadata. A perturbation is amplified to the whole range."""
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        picture = ImageOps.autocontrast(image, preserve_tone=True) if is_perturbation else image.copy()
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def load_artifact_pictures(run: Run) -> Iterator[tuple[bytes, str]]:
    """Yield a PNG file and a caption for each artifact that the stored `run` has."""
    for entry in run.manifest.get("artifacts", [])[:_MAX_ARTIFACTS] if run.output_directory else []:
        assert run.output_directory
        row = run.results[run.results.case == entry["case"]].iloc[0]
        file_name = f"{ARTIFACT_DIRECTORY}/{Path(entry['file']).name}"  # a run may come from someone else
        is_perturbation = row.eps > 0 and row.norm != PATCH_NORM
        details = [
            f"fitted on {entry['fit_images']} other images"
            if entry["fit_images"]
            else "its fit images are unknown",
            *(["contrast stretched"] if is_perturbation else []),
            file_name,
        ]
        with suppress(OSError):
            picture = _encode_picture(run.output_directory / file_name, is_perturbation)
            yield picture, f"{format_attack(row)}, {format_threat(row)}; {'; '.join(details)}"


def group_patch_rows(run: Run) -> list[Any]:
    """Return the rows of `run` under the patch threat model, for each source, target, defense and goal."""
    rows = run.results[(run.results.norm == PATCH_NORM) & (run.results.attack != WORST_CASE)].dropna(
        subset="eps"
    )
    keys = [
        "source",
        "fusion",
        "weights",
        "target",
        "defense",
        "targets",
        *(["seed"] if "seed" in rows else []),
    ]
    groups = [group for _, group in rows.sort_values("eps", kind="stable").groupby(keys, sort=False)]
    return sorted(groups, key=lambda group: bool(group.white_box.iloc[0]))[:_MAX_PATCH_TABLES]


def format_patch_title(rows: Any) -> str:
    """Return the title of one group of `group_patch_rows`."""
    row = rows.iloc[0]
    details = ["white-box" if row.white_box else "held out"]
    details += [f"targeted ({row.targets})"] if row.targeted else []
    details += [f"seed {row.seed}"] if "seed" in rows else []
    return f"From {row.source} to {format_target(row)}, {', '.join(details)}: success by area"


def build_patch_table(rows: Any) -> Table:
    """Return the table of attack × area for one group of `group_patch_rows`."""
    areas = list(dict.fromkeys(rows.eps))
    table = Table(format_patch_title(rows), ["attack", *(f"{100 * area:.3g}%" for area in areas)])
    for attack, attack_rows in rows.groupby("attack", sort=False):
        cells = {
            row.eps: TableCell(
                format_percent(row.rate),
                append_error_count("", row.errors).lstrip(", "),
                severity=row.rate if row.eligible else None,
                interval=format_interval(row.rate_low, row.rate_high),
            )
            for row in attack_rows.itertuples()
        }
        table.rows.append([TableCell(attack), *(cells.get(area, TableCell("")) for area in areas)])
    return table
