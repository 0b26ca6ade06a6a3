"""The stored diagnostics of an output directory: a JSON file and a PNG file for each."""

import json
from pathlib import Path
from typing import Any

from advhub.redaction import redact_nested, redact_spec
from advhub.results.file_names import UniqueNameAllocator
from advhub.results.paths import write_atomic
from advhub.results.schema import DIAGNOSTIC_DIRECTORY

_FIELDS = {"name", "summary", "shows_images", "numbers"}


def write_diagnostic(
    output_directory: Path, name: str, summary: str, shows_images: bool, numbers: Any, png_bytes: bytes
) -> Path:
    """Store a diagnostic under an unused file name, unless an identical one is stored already.

    Args:
        output_directory: A local or remote directory.
        name: The diagnostic's text form, from which the file name is derived.
        summary: Its result in a sentence.
        shows_images: Whether the figure contains images of the dataset.
        numbers: JSON-like data, which may contain arrays.
        png_bytes: The figure.

    Returns:
        The path of the PNG file.
    """
    name = redact_spec(name)
    fields = redact_nested(
        {"name": name, "summary": summary, "shows_images": shows_images, "numbers": numbers}
    )
    content = json.dumps(fields, default=lambda array: array.tolist()).encode()
    allocator = UniqueNameAllocator()
    while True:
        json_path = output_directory / f"{DIAGNOSTIC_DIRECTORY}/{allocator.allocate_name(name)}.json"
        png_path = json_path.with_suffix(".png")
        is_unused = not json_path.exists() and not png_path.exists()
        if is_unused or (json_path.is_file() and json_path.read_bytes() == content):
            break
    write_atomic(json_path, content)  # first, because it identifies the PNG file as advhub's
    write_atomic(png_path, png_bytes)
    return png_path


def read_diagnostics(output_directory: Path) -> dict[str, dict[str, Any]]:
    """Read the diagnostics that advhub stored, ignoring all other files in their directory.

    Args:
        output_directory: A local or remote directory.

    Returns:
        The fields of each JSON file, by its relative path without the suffix.
    """
    diagnostics = {}
    for path in sorted((output_directory / DIAGNOSTIC_DIRECTORY).glob("*.json")):
        try:
            fields = json.loads(path.read_bytes())
        except (OSError, ValueError):
            continue
        if isinstance(fields, dict) and fields.keys() == _FIELDS:
            diagnostics[f"{DIAGNOSTIC_DIRECTORY}/{path.stem}"] = fields
    return diagnostics
