"""Reads a label table as people save it: any separator, any letter case, title rows and empty rows."""

import csv
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

from advhub import InputError
from advhub.errors import prefix_errors
from advhub_plugins.datasets.columns import ColumnIndices, find_table_columns, normalize_column_name
from advhub_plugins.datasets.one_hot_columns import (
    decode_one_hot_columns,
    find_one_hot_columns,
    is_strictly_one_hot,
    list_class_names,
)

_MAX_BYTES = 200_000_000
_MAX_ROWS_BEFORE_HEADER = 100
_SEPARATORS = ",;\t|"

_Line = tuple[int, list[str]]  # the line number and the cells


class LabelRow(NamedTuple):
    """One row of a label table. A missing label or target is an empty string."""

    line: int
    file: str
    label: str
    target: str


@dataclass(frozen=True)
class LabelTable:
    """The content of a label table.

    Attributes:
        rows: The rows that are not empty.
        one_hot_classes: The class of each one-hot label column, in order. Empty for a single label column.
        may_count_from_one: Whether the header is that of NIPS 2017, whose class indices start at 1.
    """

    rows: list[LabelRow]
    one_hot_classes: list[str]
    may_count_from_one: bool


class _Header(NamedTuple):
    names: list[str]
    columns: ColumnIndices
    body: Iterator[_Line]


def _validate_size(byte_count: int) -> None:
    if byte_count > _MAX_BYTES:
        raise InputError(f"it has {byte_count:,} bytes, more than {_MAX_BYTES:,}. Split it.")


def _split_text(path: Path) -> Iterator[Iterator[_Line]]:
    """Yield the file's lines once for each separator."""
    from bs4 import UnicodeDammit  # a dataset without a label file does not import it

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    for separator in _SEPARATORS:
        yield _parse_lines(text or "", separator)


def _parse_lines(text: str, separator: str) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def _split_workbook(path: Path) -> Iterator[Iterator[_Line]]:
    """Yield the lines of each sheet."""
    from openpyxl import load_workbook

    with ZipFile(path) as archive:
        _validate_size(sum(entry.file_size for entry in archive.infolist()))
    workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers state them wrongly
        yield enumerate((["" if cell is None else str(cell) for cell in row] for row in sheet.values), 1)


def _find_header(lines: Iterator[_Line], requires_label: bool) -> _Header | None:
    for _, cells in islice(lines, _MAX_ROWS_BEFORE_HEADER):
        columns = find_table_columns(cells)
        names = [cell.strip() for cell in cells]
        has_labels = columns.label is not None if requires_label else sum(map(bool, names)) > 1
        if columns.image is not None and has_labels:
            return _Header(names, columns, lines)
    return None


def _select_header(path: Path) -> _Header:
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    for requires_label in (True, False):
        candidates = _split_workbook(path) if is_workbook else _split_text(path)
        headers = filter(None, (_find_header(lines, requires_label) for lines in candidates))
        header = next(headers, None)
        if is_workbook and next(headers, None):
            raise InputError("it has several sheets with file and label columns. Keep one.")
        if header:
            return header
    raise InputError("it has no header row. Save it as CSV or xlsx with the columns: file,label")


def _read_body(header: _Header) -> list[_Line]:
    """Return the rows that hold data, each with as many stripped cells as the header has."""
    lines = []
    width = len(header.names)
    for line_number, raw_cells in header.body:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells[width:]):
            raise InputError(
                f"line {line_number} has more cells than the header's {width}. Quote text that holds the "
                "separator."
            )
        if any(cells) and cells != header.names:
            lines.append((line_number, cells[:width] + [""] * (width - len(cells))))
    return lines


def _validate_unique_names(header: _Header, names_in_use: list[str]) -> None:
    counts = Counter(name.casefold() for name in header.names)
    for name in names_in_use:
        if counts[name.casefold()] > 1:
            raise InputError(f"it has more than one {name!r} column. Keep one.")


def _parse_table(header: _Header) -> LabelTable:
    lines = _read_body(header)
    if not lines:
        raise InputError("it has no rows below its header.")
    line_numbers = [line_number for line_number, _ in lines]
    columns = [[cells[index] for _, cells in lines] for index in range(len(header.names))]
    roles = find_table_columns(header.names, allows_target_as_label=False)
    role_names = [header.names[index] for index in roles if index is not None]
    other_columns = {
        name: cells
        for name, cells in zip(header.names, columns, strict=True)
        if name and name not in role_names
    }
    label_columns, target_columns = find_one_hot_columns(other_columns)
    if header.columns.label is not None and not (roles.label is None and is_strictly_one_hot(label_columns)):
        roles = header.columns
        label_columns = {}
    elif not label_columns:
        label_columns = target_columns
        target_columns = {}
    _validate_unique_names(header, [*role_names, *label_columns, *target_columns])

    files, labels, targets = (None if index is None else columns[index] for index in roles)
    if label_columns:
        labels = decode_one_hot_columns(label_columns, line_numbers)
    elif labels is None and targets is None and len(other_columns) == 1:  # such as id,breed
        labels = next(iter(other_columns.values()))
    elif labels is None:
        raise InputError(f"none of its columns {header.names[:10]} is named label, and they are not one-hot.")
    if targets is None and target_columns:
        targets = decode_one_hot_columns(target_columns, line_numbers)
    return LabelTable(
        list(map(LabelRow, line_numbers, files or [], labels, targets or [""] * len(lines))),
        list_class_names(label_columns),
        may_count_from_one={"imageid", "truelabel"} <= set(map(normalize_column_name, role_names)),
    )


def read_label_table(path: Path) -> LabelTable:
    """Read a label table.

    Args:
        path: An xlsx file, or text whose separator is a comma, a semicolon, a tab or a bar.

    Returns:
        The table.

    Raises:
        InputError: The file cannot be read, or its header or a row is invalid.
    """
    with prefix_errors(f"Cannot read the label table {path}"):
        try:
            _validate_size(path.stat().st_size)
            return _parse_table(_select_header(path))
        except (OSError, csv.Error, BadZipFile, zlib.error, EOFError, KeyError, SyntaxError) as error:
            raise InputError(str(error)) from None
