"""Converts result tables to and from CSV files that are safe to open in a spreadsheet."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from advhub.results.arrow_tables import create_arrow_table
from advhub.results.schema import RECORDS_FILE, REQUIRED_COLUMNS, RESULTS_FILE, TEXT_COLUMNS

# A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it.
_FORMULA_START = r"^([\s\p{Z}\x0b\x1c-\x1f\x85]*[=+\-@]|['\t\r])"  # RE2 syntax
_SEPARATOR_HINT = re.compile(r"\Asep=.\r?\n")
_SEPARATORS = ",;\t"
# A spreadsheet saves booleans in its user's language.
_TRUE_WORDS = [
    "TRUE",
    "WAHR",
    "VRAI",
    "VERDADERO",
    "VERDADEIRO",
    "VERO",
    "WAAR",
    "SANT",
    "SAND",
    "PRAWDA",
    "PRAVDA",
    "ИСТИНА",
]
_FALSE_WORDS = ["FALSE", "FALSCH", "FAUX", "FALSO", "ONWAAR", "FALSKT", "FALSK", "FAŁSZ", "NEPRAVDA", "ЛОЖЬ"]
_BOOLEAN_COLUMNS = {
    RESULTS_FILE: ["white_box", "adaptive", "targeted"],
    RECORDS_FILE: ["eligible", "success"],
}
_FRACTION_COLUMNS = [
    "rate",
    "rate_low",
    "rate_high",
    "clean_accuracy",
    "robust_accuracy",
    "correct",
    "robust",
]


def _unescape_cell(cell: str) -> str:
    return cell.removeprefix("'")


def _format_values(values: pa.Array, escapes_formulas: bool) -> pa.Array:
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False")
    texts = values.cast(pa.string())
    if pa.types.is_floating(values.type):  # a whole number keeps its `.0`, so that it is read as a float
        is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
        texts = pc.binary_join_element_wise(texts, pc.if_else(is_whole, ".0", ""), "")
        return pc.if_else(pc.is_nan(values), "", texts)
    if not pa.types.is_string(values.type):
        return texts
    if escapes_formulas:
        texts = pc.replace_substring_regex(texts, _FORMULA_START, r"'\1")
    quoted_texts = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(texts, r'[",\r\n]'), quoted_texts, texts)


def _format_column(column: pa.ChunkedArray, escapes_formulas: bool) -> pa.Array:
    encoded = column.combine_chunks().dictionary_encode()  # most columns have few distinct values
    return _format_values(encoded.dictionary, escapes_formulas).take(encoded.indices).fill_null("")


def encode_csv_batches(tables: Iterable[pa.Table]) -> Iterator[bytes]:
    """Encode consecutive parts of one table as CSV.

    Arrow's CSV writer would quote all text, and write booleans in lowercase and whole floats as integers.

    Args:
        tables: The parts, which have the same columns.

    Yields:
        The header, and the rows of each part: UTF-8 with CRLF line ends. Text that starts like a formula
        gets a leading apostrophe.
    """
    for index, table in enumerate(tables):
        if index == 0:
            names = _format_values(pa.array(table.column_names, pa.string()), escapes_formulas=True)
            yield (",".join(names.to_pylist()) + "\r\n").encode()
        if len(table):
            columns = [_format_column(table[name], name in TEXT_COLUMNS) for name in table.column_names]
            lines = pc.binary_join_element_wise(*columns, ",").cast(pa.binary())
            yield b"\r\n".join([*lines.to_pylist(), b""])


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table`, without its index, as `encode_csv_batches` encodes it."""
    return b"".join(encode_csv_batches([create_arrow_table(table)]))


def _parse_table(content: bytes) -> pd.DataFrame:
    from bs4 import UnicodeDammit  # a run that only writes its tables does not import it

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    text = _SEPARATOR_HINT.sub("", text)
    separator = max(_SEPARATORS, key=text.partition("\n")[0].count)
    content = re.sub(rf"(?:\r?\n{separator}+)+\s*\Z", "\n", text).encode()  # empty rows at the end
    header = pd.read_csv(io.BytesIO(content), sep=separator, nrows=0)
    return pd.read_csv(
        io.BytesIO(content),
        sep=separator,
        usecols=[column for column in header if not str(column).startswith("Unnamed: ")],
        converters=dict.fromkeys(TEXT_COLUMNS, _unescape_cell),
        keep_default_na=False,
        na_values={str(column): [""] for column in header if column not in TEXT_COLUMNS},
        true_values=_TRUE_WORDS,
        false_values=_FALSE_WORDS,
        low_memory=False,  # one type for a whole column
    )


def _restore_column_types(table: pd.DataFrame, file_name: str) -> None:
    for column in table.columns.difference(TEXT_COLUMNS):
        if not pd.api.types.is_numeric_dtype(table[column]):
            with suppress(ValueError, AttributeError):
                table[column] = pd.to_numeric(table[column].str.replace(",", "."))  # a decimal comma
    for column in table.columns.intersection(_BOOLEAN_COLUMNS.get(file_name, [])):
        if table[column].isin([0, 1]).all():
            table[column] = table[column].astype(bool)


def _validate_columns(table: pd.DataFrame, file_name: str) -> None:
    required_columns = REQUIRED_COLUMNS.get(file_name, [])
    for column in required_columns:
        if column not in table:
            raise ValueError(f"it has no column {column!r}")
    fraction_columns = table.columns.intersection(_FRACTION_COLUMNS)
    for column in [*required_columns, *fraction_columns]:
        if len(table) and column not in TEXT_COLUMNS and not pd.api.types.is_numeric_dtype(table[column]):
            raise ValueError(f"its column {column!r} is not numeric")
    for column in fraction_columns:
        if (table[column] > 1).any():
            raise ValueError(f"its column {column!r} exceeds 1, as when a spreadsheet drops decimal points")


def read_csv(path: Path) -> pd.DataFrame:
    """Read a table that `encode_csv` wrote, and that a spreadsheet may have saved since.

    Args:
        path: A local or remote file. Its name selects the required columns.

    Returns:
        The table. An empty cell is `""` in a text column, and NaN in any other.

    Raises:
        OSError: The file cannot be read.
        ValueError: A required column is missing, a numeric column contains text, or a rate exceeds 1.
    """
    content = path.read_bytes()
    try:
        table = _parse_table(content)
        _restore_column_types(table, path.name)
        _validate_columns(table, path.name)
    except ValueError as error:
        raise ValueError(f"{path.name} was modified or damaged: {error}") from None
    return table.rename(columns=_unescape_cell)
