"""Keeps the runs that later runs replaced, in history/N/."""

from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath

from advhub.results.manifest import Manifest, create_manifest_header, read_manifest, write_manifest
from advhub.results.paths import TEMPORARY_NAME_PATTERN, apply_to_files, copy_file, list_files
from advhub.results.schema import DIAGNOSTIC_DIRECTORY, HISTORY_DIRECTORY


def get_archive_directory(output_directory: Path, archive_number: int) -> Path:
    """Return the directory of the archived run `archive_number`, which counts from 1."""
    return output_directory / f"{HISTORY_DIRECTORY}/{archive_number}"


def archive_run(output_directory: Path, manifest: Manifest, names: set[str]) -> int:
    """Copy a finished run into the history, and leave the original unchanged.

    The copy receives the manifest last, so it opens only when it is complete. A repeated call, after an
    interruption or from another shard, continues the same copy.

    Args:
        output_directory: The run's directory.
        manifest: The run's manifest.
        names: The run's other files, relative to `output_directory`.

    Returns:
        The number of the archive.
    """
    placeholder = {"archive_of": [manifest["finished"], manifest.get("key"), manifest.get("files")]}
    for archive_number in count(1):
        archive = get_archive_directory(output_directory, archive_number)
        if _is_unused(archive):
            write_manifest(archive, create_manifest_header("started") | placeholder)
            break
        archived_manifest = read_manifest(archive)  # after the listing, as another shard writes it first
        if archived_manifest == manifest:
            # Another shard may have replaced the run's files since. Only diagnostics can have been added.
            names = {name for name in names if name.startswith(DIAGNOSTIC_DIRECTORY)}
            break
        if archived_manifest and archived_manifest.get("archive_of") == placeholder["archive_of"]:
            break

    def copy_if_missing(name: str) -> None:
        if not (archive / name).exists():
            with suppress(FileNotFoundError):
                copy_file(output_directory / name, archive / name)

    apply_to_files(copy_if_missing, output_directory, names)
    write_manifest(archive, manifest)
    return archive_number


def _is_unused(directory: Path) -> bool:
    names = list_files(directory.parent, [directory.name])
    return all(TEMPORARY_NAME_PATTERN.fullmatch(PurePosixPath(name).name) for name in names)
