"""The usual names of the image, label and target columns, in tables and in datasets of dictionaries."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_CLASS = "(label|class|category)(s|es)?(id|index|idx|name|number)?"

# Each tuple is in order of preference, and is matched against normalized names.
_FILE_PATTERNS = (
    "file",
    "filename",
    "image",
    "path",
    "photo",
    "(image|img|photo|picture|file)s?(file)?(name|path)?s?|fname",
    "(image|img|photo|file)id",
    "id(code)?",
    "name",
)
_IMAGE_PATTERNS = ("images?", "imgs?", "pixelvalues", "x", "jpe?g|png|webp|photo|picture|pixels|imagebytes")
_LABEL_PATTERNS = (
    f"(true|gt|groundtruth){_CLASS}",
    "label",
    "class",
    "labels",
    "category",
    f"(original|clean|correct|source|fine)?{_CLASS}",
    "groundtruth|gt|ytrue",
)
_BARE_TARGET_PATTERN = "targets?"
_TARGET_PATTERNS = (
    f"(attack|adv|adversarial)?target(ed)?{_CLASS}|{_CLASS}target",
    f"(attack|adv|adversarial)(targets?|{_CLASS})|target(id|index|idx|name)|ytarget",
    _BARE_TARGET_PATTERN,
)


class ColumnIndices(NamedTuple):
    """The index of the column in each role, or `None` where there is no such column."""

    image: int | None
    label: int | None
    target: int | None


def normalize_column_name(name: object) -> str:
    """Return `name` in lower case, with letters and digits only."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _find_columns(
    header: Sequence[object], image_patterns: Sequence[str], label_patterns: Sequence[str]
) -> ColumnIndices:
    names = [normalize_column_name(name) for name in header]

    def find_column(patterns: Sequence[str]) -> int | None:
        matches = (
            index for pattern in patterns for index, name in enumerate(names) if re.fullmatch(pattern, name)
        )
        return next(matches, None)

    label_index = find_column(label_patterns)
    target_index = find_column(_TARGET_PATTERNS)
    if target_index == label_index:
        target_index = None
    return ColumnIndices(find_column(image_patterns), label_index, target_index)


def find_table_columns(header: Sequence[str], allows_target_as_label: bool = True) -> ColumnIndices:
    """Assign roles to the columns of a label table.

    Args:
        header: The column names.
        allows_target_as_label: Whether, without a label column, one named `target` holds the labels, as on
            Kaggle.

    Returns:
        The indices of the file, label and target columns.
    """
    label_patterns = (*_LABEL_PATTERNS, _BARE_TARGET_PATTERN) if allows_target_as_label else _LABEL_PATTERNS
    return _find_columns(header, _FILE_PATTERNS, label_patterns)


def find_example_fields(keys: Sequence[object]) -> ColumnIndices:
    """Assign roles to the fields of an example that is a dictionary.

    Args:
        keys: Its keys.

    Returns:
        The indices of the image, label and target fields.
    """
    return _find_columns(keys, _IMAGE_PATTERNS, (*_LABEL_PATTERNS, "y|cls", _BARE_TARGET_PATTERN))
