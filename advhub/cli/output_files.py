"""Prints or writes what `advhub report` and `advhub compare` produce."""

from collections.abc import Iterable
from pathlib import Path

import typer

from advhub.errors import InputError
from advhub.results.schema import MANIFEST_FILE, TABLE_FILES

FIGURE_FORMATS = ("pdf", "svg")


def validate_output_file(out: Path | None) -> None:
    """Raise `InputError` if writing the file `out` would damage a run."""
    from advhub.results.manifest import read_manifest

    if out and out.name.lower() in (MANIFEST_FILE, *TABLE_FILES) and read_manifest(out.parent):
        raise InputError(f"--out {out} is part of a run. Choose another file.")


def emit_text(text: str, out: Path | None) -> None:
    """Write `text` to the file `out` or, without one, print it."""
    from advhub.results.paths import write_atomic

    if out:
        write_atomic(out, text.encode(errors="backslashreplace"))
    else:
        typer.echo(text, nl=False)


def get_figure_directory(out: Path | None) -> Path:
    """Return `out`, or the default `figures`. Raise `InputError` if `out` names a file."""
    if out and (out.suffix[1:].lower() in FIGURE_FORMATS or out.is_file()):
        raise InputError(f"--out {out} is a file, but each figure gets its own. Give a directory.")
    return out or Path("figures")


def print_figure_paths(paths: Iterable[Path]) -> None:
    """Print each of `paths` on a line."""
    for path in paths:
        typer.echo(f"Figure: {path}")
