"""A finished run, and reading it from its output directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from advhub.errors import InputError
from advhub.registry import get_registry
from advhub.results import schema
from advhub.results.csv_tables import encode_csv, encode_csv_batches, read_csv
from advhub.results.history import get_archive_directory
from advhub.results.manifest import Manifest, redact_manifest, require_manifest
from advhub.results.paths import resolve_path
from advhub.results.record_table import RecordBlocks, RecordContent, RecordTable
from advhub.results.records_file import read_records

_MAX_EAGER_RECORD_COUNT = 50_000


@dataclass(frozen=True, eq=False, init=False)
class Run:
    """The results of a transfer test or an audit.

    Attributes:
        results: One row for each attack, eps, source, target and defense.
        record_table: Loads the `records` of one row of the results at a time.
        manifest: The settings, versions, digests and errors. Credentials are masked.
        output_directory: Where the run is stored, or `None` without the setting `out`.
    """

    results: pd.DataFrame
    record_table: RecordTable = field(repr=False)
    manifest: Manifest = field(repr=False)
    output_directory: Path | None

    def __init__(
        self,
        results: pd.DataFrame,
        records: RecordContent | None = None,
        manifest: Manifest | None = None,
        output_directory: Path | None = None,
        *,
        record_table: RecordTable | None = None,
    ) -> None:
        # `records` is no field, so that `dataclasses.replace` accepts new ones but does not load the old.
        if records is not None or record_table is None:
            record_table = RecordTable(RecordBlocks() if records is None else records)
        vars(self).update(
            results=results,
            record_table=record_table,
            manifest={} if manifest is None else manifest,
            output_directory=output_directory,
        )
        redact_manifest(self.manifest)

    @property
    def records(self) -> pd.DataFrame:
        """The rows of `results` for each image. The first access loads all of them into memory."""
        return self.record_table.frame

    @property
    def errors(self) -> list[str]:
        """The failures. The images that they concern are excluded from all rates."""
        return list(self.manifest["errors"])

    @property
    def kind(self) -> str:
        """The setting `kind`: `transfer`, `audit`, `blackbox` and so on."""
        return str(self.manifest.get("kind", "transfer"))

    @property
    def is_audit(self) -> bool:
        """Whether `kind` is `audit`."""
        return self.kind == "audit"

    @property
    def is_certification(self) -> bool:
        """Whether `kind` is `certify`. Such a run has accuracies, but no attack and no success rate."""
        return self.kind == "certify"

    @property
    def checks(self) -> pd.DataFrame:
        """An audit's sanity checks; empty for other runs."""
        return pd.DataFrame(self.manifest.get("checks", []), columns=schema.CHECK_COLUMNS)

    @property
    def stages(self) -> pd.DataFrame:
        """The images attacked and broken by each stage of an audit, and its cost; empty before format 3."""
        return pd.DataFrame(self.manifest.get("stages", []), columns=schema.STAGE_COLUMNS)

    @property
    def headline(self) -> pd.DataFrame:
        """An audit's worst-case rows, or all rows of a transfer test."""
        return self.results[self.results.attack == schema.WORST_CASE] if self.is_audit else self.results

    def write_tables(self, directory: Path) -> None:
        """Write the CSV files into `directory`. Timings are separate, so equal results give equal files."""
        tables = {
            schema.RESULTS_FILE: self.results.drop(columns="seconds"),
            schema.TIMINGS_FILE: self.results[[*schema.ROW_KEY_COLUMNS, "seconds"]],
        }
        if self.is_audit:
            tables[schema.CHECKS_FILE] = self.checks
        for name, table in tables.items():
            (directory / name).write_bytes(encode_csv(table))
        with (directory / schema.RECORDS_FILE).open("wb") as file:
            for content in encode_csv_batches(self.record_table.blocks.iterate_batches()):
                file.write(content)

    def export(self, form: str) -> str:
        """Convert the run to text.

        Args:
            form: `markdown` or `latex` for the tables, `csv` for the records, `notebook` for an HTML
                fragment, or the name of a plugin's exporter.

        Returns:
            The text.

        Raises:
            InputError: No plugin offers `form`.
        """
        return str(get_registry().find("exporters", form).load_factory()(self))

    def _repr_html_(self) -> str:
        return self.export("notebook")


def open_run(location: str | os.PathLike[str]) -> Run:
    """Read a stored run.

    Args:
        location: The path or URL of its output directory, or of `history/N` within one.

    Returns:
        The run. If a later run was interrupted while replacing it, its copy in the history. More than
        50,000 records are read and checked only when they are first used.

    Raises:
        InputError: The directory contains no finished run, its format is too new, or a table is damaged.
    """
    directory = resolve_path(location)
    manifest = require_manifest(directory)
    if "previous_run" in manifest:
        directory = get_archive_directory(directory, int(manifest["previous_run"]))
        manifest = require_manifest(directory)
    if "finished" not in manifest:
        raise InputError(f"The run in {directory} has not finished. Run the same command again to resume it.")
    with _convert_read_errors(directory):
        results = _read_results(directory, manifest["format"])
    record_count = int(results.images.sum())
    load_records = partial(_load_records, directory, dict(manifest), record_count)
    source = load_records() if record_count <= _MAX_EAGER_RECORD_COUNT else load_records
    return Run(results, None, manifest, directory, record_table=RecordTable(source))


@contextmanager
def _convert_read_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read the run in {directory}: {error}. Run it again to restore it."
        ) from None


def _read_results(directory: Path, format_version: int) -> pd.DataFrame:
    results = read_csv(directory / schema.RESULTS_FILE)
    if format_version == 1:
        return results
    timings_path = directory / schema.TIMINGS_FILE
    if not timings_path.exists():
        return results.assign(seconds=float("nan"))
    return results.merge(read_csv(timings_path), "left", schema.ROW_KEY_COLUMNS, validate="1:1")


def _load_records(directory: Path, manifest: Manifest, record_count: int) -> RecordContent:
    """Raise `InputError` rather than return the records of a later run in the same directory."""
    current_manifest = require_manifest(directory)
    if any(current_manifest.get(name) != manifest.get(name) for name in ("files", "key")):
        raise InputError(
            f"Another run has replaced the one in {directory} since it was opened. "
            f"Open it again from {schema.HISTORY_DIRECTORY}/."
        )
    with _convert_read_errors(directory):
        return read_records(directory, manifest, record_count)
