"""The output directory, and the protocol that replaces its run without losing one."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from advhub.errors import InputError, make_aggregate_error
from advhub.results import paths, schema
from advhub.results.diagnostic_files import read_diagnostics
from advhub.results.history import archive_run
from advhub.results.inventory import read_inventory, write_inventory
from advhub.results.manifest import (
    Manifest,
    create_manifest_header,
    read_manifest,
    redact_manifest,
    write_manifest,
)
from advhub.results.run import Run

_RESERVED_NAMES = (
    *schema.TABLE_FILES,
    schema.REPORT_FILE,
    *schema.IMAGE_DIRECTORIES,
    schema.MANIFEST_FILE,
    schema.INVENTORY_FILE,
    schema.CHUNK_DIRECTORY,
    schema.HISTORY_DIRECTORY,
)
_STAGING_EXPIRY_SECONDS = 24 * 3600  # an older staging directory belongs to a process that was killed


def _compute_table_digests(directory: Path) -> dict[str, str]:
    files = (directory / name for name in (schema.RESULTS_FILE, schema.RECORDS_FILE))
    return {file.name: paths.compute_sha256(file) for file in files if file.exists()}


class OutputDirectory:
    """The directory that a run writes to. Construction validates it and changes nothing.

    Args:
        location: The `out` setting: a path or a URL.
        data: The `data` setting, which must not be the same directory.

    Attributes:
        path: The directory, without credentials.
        chunk_directory: The directory of its `ChunkCache`.

    Raises:
        InputError: The directory is not writable, is the data directory, or contains no run but a file
            or directory with a name that runs use.
    """

    def __init__(self, location: str | os.PathLike[str], data: Any) -> None:
        self.path = paths.resolve_path(location)
        self.chunk_directory = self.path / schema.CHUNK_DIRECTORY
        if paths.is_local(self.path):
            ancestor = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
            if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
                raise InputError(f"Cannot write to out={location}: {ancestor} is not a writable directory.")
            if (
                isinstance(data, str | os.PathLike)
                and Path(data).expanduser().resolve() == self.path.resolve()
            ):
                raise InputError(f"out={location} is the data directory. Choose a separate directory.")
        # The manifest is read last, because a shard that is initializing the directory writes it first.
        existing_names = [name for name in _RESERVED_NAMES if (self.path / name).exists()]
        if existing_names and read_manifest(self.path) is None:
            raise InputError(
                f"out={location} is not an advhub run, but contains {existing_names[0]}. "
                "Choose another directory."
            )

    def initialize(self, plan_summary: dict[str, Any]) -> None:
        """Mark the directory as a run's, and delete expired staging directories.

        Args:
            plan_summary: The run's `key`, `cases` and `chunks`, which `advhub status` reads.
        """
        if read_manifest(self.path) is None:
            write_manifest(self.path, create_manifest_header("started"))
        paths.write_atomic(self.path / schema.PLAN_FILE, json.dumps(plan_summary).encode())
        if paths.is_local(self.path):
            self._delete_expired_staging_directories()

    def _delete_expired_staging_directories(self) -> None:
        for directory in self.path.iterdir():
            if paths.TEMPORARY_NAME_PATTERN.fullmatch(directory.name):
                with suppress(FileNotFoundError):
                    modified_at = max(path.stat().st_mtime for path in (directory, *directory.rglob("*")))
                    if modified_at < time.time() - _STAGING_EXPIRY_SECONDS:
                        shutil.rmtree(directory, ignore_errors=True)

    def has_complete_results(self, key: str, has_gallery: bool) -> bool:
        """Test whether a run's results are stored, free of errors and unmodified.

        Args:
            key: The run's key.
            has_gallery: Whether its report must show example images.

        Returns:
            Whether there is nothing to publish.
        """
        manifest = read_manifest(self.path) or {}
        if manifest.get("key") != key or manifest["errors"] or ("gallery" in manifest) != has_gallery:
            return False
        if manifest.get("gallery") and not (self.path / schema.get_gallery_file(0, "adversarial")).exists():
            return False
        if not all((self.path / entry["file"]).exists() for entry in manifest.get("artifacts", [])):
            return False
        return manifest.get("files") == _compute_table_digests(self.path)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary local directory in which to build the outputs for `publish`."""
        parent = self.path if paths.is_local(self.path) else Path(gettempdir())
        directory = parent / paths.make_temporary_name()
        directory.mkdir(mode=0o700)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def publish(self, run: Run, staging_directory: Path) -> None:
        """Make `run` the directory's run, and archive a different previous one.

        At every step, `open_run` finds one complete run. The previous run is first copied to the history.
        The manifest then refers to that copy while the files are replaced, and is itself replaced last.

        Args:
            run: The finished run. Its manifest receives the digests of its tables.
            staging_directory: Contains the run's images. Its files are moved away.

        Raises:
            InputError: An output would overwrite a file that advhub did not write. Nothing was changed.
        """
        run.write_tables(staging_directory)
        run.manifest["files"] = _compute_table_digests(staging_directory)
        redact_manifest(run.manifest)
        new_names = paths.list_files(staging_directory)
        previous_manifest = read_manifest(self.path) or {}
        # Listed before the inventory is read, because a concurrent shard records its files first.
        existing_names = paths.list_files(self.path, {name.partition("/")[0] for name in new_names})
        previous_names = read_inventory(self.path, previous_manifest)
        foreign_names = sorted((new_names & existing_names) - previous_names)
        if foreign_names:
            headline = f"advhub did not write these files in {self.path}. Move them, and run again:"
            raise make_aggregate_error(headline, foreign_names)

        if self._contains_different_run(previous_manifest, run.manifest):
            stems = read_diagnostics(self.path)
            previous_names |= {stem + suffix for stem in stems for suffix in (".json", ".png")}
            archive_number = archive_run(self.path, previous_manifest, previous_names)
            previous_manifest = create_manifest_header("started") | {"previous_run": archive_number}
        write_inventory(self.path, previous_names | new_names)
        if "previous_run" in previous_manifest:
            write_manifest(self.path, previous_manifest)
        paths.delete_files(self.path, previous_names - new_names)
        paths.apply_to_files(
            lambda name: paths.install_file(staging_directory / name, self.path / name), self.path, new_names
        )
        write_inventory(self.path, new_names)
        write_manifest(self.path, run.manifest)

    def _contains_different_run(self, previous_manifest: Manifest, manifest: Manifest) -> bool:
        if "finished" not in previous_manifest:
            return False
        has_same_tables = _compute_table_digests(self.path).items() <= manifest["files"].items()
        return not has_same_tables or previous_manifest.get("key") != manifest["key"]
