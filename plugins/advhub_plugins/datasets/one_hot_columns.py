"""Label tables with one column for each class."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

from advhub import InputError

_IS_SET = re.compile(r"1([.,]0*)?(e\+?0+)?|true", re.IGNORECASE)
_IS_CLEAR = re.compile(r"(0([.,]0*)?(e\+?0+)?|false)?", re.IGNORECASE)
_TARGET_PREFIX = re.compile(r"target(ed)?([\W_]?(label|class))?([\W_]|(?=\d))", re.IGNORECASE)
_CLASS_PREFIX = re.compile(rf"{_TARGET_PREFIX.pattern}|(label|class|category)([\W_]|(?=\d))", re.IGNORECASE)

Columns = Mapping[str, Sequence[str]]  # the cells of each column, by its name


@lru_cache(maxsize=64)
def _parse_bit(cell: str) -> bool | None:
    """Return whether `cell` is 1 rather than 0 or empty, or `None` if it is anything else."""
    text = unicodedata.normalize("NFKC", cell)
    if _IS_SET.fullmatch(text):
        return True
    return False if _IS_CLEAR.fullmatch(text) else None


def find_one_hot_columns(columns: Columns) -> tuple[Columns, Columns]:
    """Find the columns whose cells are mostly 0 or 1. Decoding then names any other cell.

    Args:
        columns: The columns that have no other role.

    Returns:
        The label columns, and the target columns, whose names start like `target_`. A group of fewer than
        two columns is returned empty.
    """
    label_columns: dict[str, Sequence[str]] = {}
    target_columns: dict[str, Sequence[str]] = {}
    for name, cells in columns.items():
        filled_cells = list(filter(None, cells))
        if sum(_parse_bit(cell) is not None for cell in filled_cells) > len(filled_cells) / 2:
            (target_columns if _TARGET_PREFIX.match(name) else label_columns)[name] = cells
    return label_columns if len(label_columns) > 1 else {}, target_columns if len(target_columns) > 1 else {}


def is_strictly_one_hot(columns: Columns) -> bool:
    """Return whether there are `columns`, and exactly one of them is set in every row."""
    rows = zip(*columns.values(), strict=True)
    return bool(columns) and all(list(map(_parse_bit, row)).count(True) == 1 for row in rows)


def list_class_names(columns: Columns) -> list[str]:
    """Return the names of one-hot `columns`, without a prefix such as `label_` if all of them have one."""
    if not all(_CLASS_PREFIX.match(name) for name in columns):
        return list(columns)
    return [_CLASS_PREFIX.sub("", name, count=1) for name in columns]


def decode_one_hot_columns(columns: Columns, line_numbers: Sequence[int]) -> list[str]:
    """Convert one-hot columns to class names.

    Args:
        columns: A group from `find_one_hot_columns`.
        line_numbers: The line of each row, for error messages.

    Returns:
        For each row, the name of the class whose column is set, or an empty string if none is.

    Raises:
        InputError: A row has several columns set, or a cell that is neither 0 nor 1.
    """
    class_names = list_class_names(columns)
    labels = []
    for line_number, *cells in zip(line_numbers, *columns.values(), strict=True):
        bits = list(map(_parse_bit, cells))
        if None in bits:
            index = bits.index(None)
            raise InputError(
                f"line {line_number} has {cells[index]!r:.40} in the one-hot column "
                f"{list(columns)[index]!r}, which takes 0 or 1."
            )
        set_names = [name for name, is_set in zip(class_names, bits, strict=True) if is_set]
        if len(set_names) > 1:
            raise InputError(
                f"line {line_number} has a 1 in the columns {set_names[:5]}. One-hot columns need a single 1 "
                "in each row; remove any 0/1 column that is not a class."
            )
        labels.append(set_names[0] if set_names else "")
    return labels
