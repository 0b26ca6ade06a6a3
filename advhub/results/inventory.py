"""Records which files of an output directory advhub wrote. No other file is moved or overwritten."""

import json
from contextlib import suppress
from pathlib import Path, PurePosixPath

from advhub.results import schema
from advhub.results.csv_tables import read_csv
from advhub.results.manifest import Manifest
from advhub.results.paths import list_files, write_atomic


def write_inventory(directory: Path, names: set[str]) -> None:
    """Record `names`, which are POSIX paths relative to `directory`, as advhub's."""
    write_atomic(directory / schema.INVENTORY_FILE, json.dumps(sorted(names)).encode())


def read_inventory(directory: Path, manifest: Manifest) -> set[str]:
    """List the outputs that advhub wrote, except for the manifest and the diagnostics.

    Args:
        directory: The output directory.
        manifest: Its manifest.

    Returns:
        POSIX paths relative to `directory`. Some of the files may not exist.
    """
    try:
        names = set(json.loads((directory / schema.INVENTORY_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):  # formats 1 and 2 have none, and a copy may omit hidden files
        names = _infer_inventory(directory, manifest)
    # A run may come from someone else, and these names will be deleted.
    return {name for name in names if _is_output_name(name)} | {schema.REPORT_FILE}


def _is_output_name(name: str) -> bool:
    parts = PurePosixPath(name).parts
    valid_entries = (*schema.TABLE_FILES, *schema.IMAGE_DIRECTORIES, schema.DIAGNOSTIC_DIRECTORY)
    return bool(parts) and parts[0] in valid_entries and ".." not in parts and "\\" not in name


def _infer_inventory(directory: Path, manifest: Manifest) -> set[str]:
    names = set(schema.TABLE_FILES)
    for example_index in range(len(manifest.get("gallery", []))):
        names.update(schema.get_gallery_file(example_index, panel) for panel in schema.GALLERY_PANELS)
    with suppress(FileNotFoundError, ValueError):
        records = read_csv(directory / schema.RECORDS_FILE)
        if "file" in records and (records.file != "").any():
            names |= list_files(directory, ["clean", *(f"images/{case}" for case in records.case.unique())])
    return names
