"""Reads records.csv."""

import hashlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from advhub.results.csv_tables import read_csv
from advhub.results.manifest import Manifest
from advhub.results.record_table import RecordBlocks, RecordContent
from advhub.results.schema import RECORDS_FILE, ROW_KEY_COLUMNS, TEXT_COLUMNS

_SEGMENT_BYTES = 2**21


def _read_segments(file: IO[bytes]) -> Iterator[bytes]:
    """Yield whole rows. A line break is inside a cell if an odd number of quotes precede it."""
    while segment := file.read(_SEGMENT_BYTES):
        lines = [segment + file.readline()]
        quote_count = lines[0].count(b'"')
        while quote_count % 2 and lines[-1]:
            lines.append(file.readline())
            quote_count += lines[-1].count(b'"')
        yield b"".join(lines)


def _parse_segment(header: bytes, segment: bytes) -> pa.Table:
    # Arrow's own buffer, as its I/O thread could otherwise release a Python object during shutdown.
    sink = pa.BufferOutputStream()
    sink.write(header)
    sink.write(segment)
    table = csv.read_csv(
        pa.BufferReader(sink.getvalue()),
        csv.ReadOptions(use_threads=False, block_size=len(header) + len(segment)),
        csv.ParseOptions(newlines_in_values=True),
        csv.ConvertOptions(column_types=dict.fromkeys(TEXT_COLUMNS, pa.string()), null_values=[""]),
    )
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_null(column.type):
            column = column.cast(pa.float64())
        elif name in TEXT_COLUMNS and pc.any(pc.starts_with(column, "'")).as_py():
            column = pc.replace_substring_regex(column, "^'", "", max_replacements=1)
        columns[name] = column
    return pa.table(columns)


def _split_into_blocks(table: pa.Table) -> Iterator[pa.Table]:
    has_new_key = np.any(
        [pc.not_equal(table[name][1:], table[name][:-1]).to_numpy() for name in ROW_KEY_COLUMNS], 0
    )
    for start, end in pairwise([0, *np.flatnonzero(has_new_key) + 1, len(table)]):
        yield table.slice(start, end - start)


def _stream_unmodified_records(path: Path, expected_digest: str) -> RecordBlocks | None:
    """Return `None` unless the file's SHA-256 is `expected_digest`. Both passes read one open file."""
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != expected_digest:
            return None
        file.seek(0)
        header = file.readline()
        blocks = RecordBlocks()
        for segment in _read_segments(file):
            for block in _split_into_blocks(_parse_segment(header, segment)):
                blocks.append_block(block)
    return blocks


def read_records(directory: Path, manifest: Manifest, expected_row_count: int) -> RecordContent:
    """Read a run's records.

    A file that advhub wrote is streamed. One that was modified, as by a spreadsheet, or that has no digest in
    the manifest, is read into memory.

    Args:
        directory: The run's local or remote directory.
        manifest: The run's manifest.
        expected_row_count: The number of records that the results count.

    Returns:
        The records.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is damaged, or has another number of rows.
    """
    path = directory / RECORDS_FILE
    digest = manifest.get("files", {}).get(RECORDS_FILE)
    blocks = _stream_unmodified_records(path, digest) if digest else None
    records = blocks or read_csv(path)
    row_count = records.row_count if isinstance(records, RecordBlocks) else len(records)
    if row_count != expected_row_count:
        raise ValueError(f"{RECORDS_FILE} has {row_count} rows, but results.csv counts {expected_row_count}")
    if manifest["format"] == 1 and not isinstance(records, RecordBlocks):
        is_correct = records.clean_prediction == records.label
        is_robust = is_correct & (records.prediction == records.label)
        return records.assign(correct=is_correct.astype(float), robust=is_robust.astype(float))
    return records
