"""Class directories, and directories with a label table."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path, PurePosixPath

from torch import Tensor

from advhub import InputError
from advhub.data import Dataset, Label, Labeling
from advhub.errors import make_aggregate_error
from advhub_plugins.datasets.image_decoding import (
    decode_image,
    describe_image,
    get_image_suffixes,
    has_image_header,
)
from advhub_plugins.datasets.label_file import LabelRow, read_label_table
from advhub_plugins.datasets.paths import describe_dangling_link, resolve_data_path

_TABLE_NAMES = ("labels.csv", "labels.tsv", "labels.xlsx")  # in order of preference
# Files with any other unknown suffix are opened, to see whether they are images.
_DOCUMENT_SUFFIXES = {".txt", ".csv", ".tsv", ".xlsx", ".json", ".xml", ".yaml", ".md", ".db", ".ini"}


def _is_index(label: Label) -> bool:
    return str(label).isascii() and str(label).isdecimal()


@dataclass
class _ImageFileDataset(Dataset):
    root: Path  # absolute, since other processes read it too
    names: Sequence[str]
    labels: Sequence[Label]
    targets: Sequence[Label] | None = None

    threads = True

    def read(self, index: int) -> Tensor:
        return decode_image(self.root / self.names[index])

    def describe(self, index: int) -> str:
        return describe_image(self.root / self.names[index])

    def _map_labels(self, description: str, convert: Callable[[Label], Label]) -> Labeling:
        targets = self.targets and [convert(target) for target in self.targets]
        return Labeling(description, [convert(label) for label in self.labels], targets)


class _ClassDirectoryDataset(_ImageFileDataset):
    def list_labelings(self, class_count: int) -> list[Labeling]:
        directory_names = set(map(str, self.labels))
        if not all(map(_is_index, directory_names)):
            return super().list_labelings(class_count)
        text_order = "sorted as text, as ImageFolder and Keras do"
        index_names = set(map(str, range(class_count)))
        class_orders = {}
        if len(directory_names) == class_count:
            class_orders[text_order] = sorted(directory_names)
            class_orders["sorted as numbers"] = sorted(directory_names, key=int)
        elif directory_names <= index_names:
            class_orders[text_order] = sorted(index_names)
        labelings = [Labeling("the directory names as class indices", self.labels)]
        offered_indices = [[int(label) for label in self.labels]]
        for description, class_order in class_orders.items():
            index_by_name = {name: index for index, name in enumerate(class_order)}
            indices = [index_by_name[str(label)] for label in self.labels]
            if indices not in offered_indices:
                offered_indices.append(indices)
                example = ", ".join(class_order[:4])
                labelings.append(Labeling(f"the directories {description} ({example}, ...)", indices))
        return labelings


@dataclass
class _LabelTableDataset(_ImageFileDataset):
    one_hot_classes: Sequence[str] = field(default=(), compare=False)
    may_count_from_one: bool = field(default=False, compare=False)

    def list_labelings(self, class_count: int) -> list[Labeling]:
        if len(self.one_hot_classes) == class_count:
            index_by_name: dict[Label, int] = {name: index for index, name in enumerate(self.one_hot_classes)}
            return [
                Labeling("the names of the one-hot columns", self.labels, self.targets),
                self._map_labels(
                    "the order of the one-hot columns", lambda name: index_by_name.get(name, name)
                ),
            ]
        labelings = super().list_labelings(class_count)
        classes = [*self.labels, *filter(None, self.targets or ())]
        if self.may_count_from_one and all(_is_index(label) and int(label) > 0 for label in classes):
            description = "the labels counted from 1, as in NIPS 2017"
            labelings.append(self._map_labels(description, lambda label: label and int(label) - 1))
        return labelings


def read_image_directory(source: str, labels: str | os.PathLike[str] | None) -> Dataset:
    """Open a directory of images.

    Args:
        source: The directory.
        labels: The path of a label table. Default: `labels.csv`, `.tsv` or `.xlsx` in the directory or,
            without one, the names of the subdirectories.

    Returns:
        The dataset.

    Raises:
        InputError: There are no images, an image has no label, or the table does not match the images.
    """
    root = resolve_data_path(source)
    if not root.is_dir():
        raise InputError(f"{source} is a file, but the folder reader takes a directory.")
    image_names = list_image_files(root)
    if not image_names:
        raise InputError(f"There are no images in {root}. Expected files such as .png or .jpg.")
    return create_directory_dataset(root, image_names, labels)


def create_directory_dataset(root: Path, image_names: list[str], labels: object) -> Dataset:
    """Label the images of a directory.

    Args:
        root: The directory.
        image_names: The result of `list_image_files`.
        labels: The path of a label table, or `None`, as for `read_image_directory`.

    Returns:
        The dataset.

    Raises:
        InputError: An image has no label, or the table does not match the images.
    """
    if not isinstance(labels, str | os.PathLike | None):
        raise InputError(
            f"For a directory, labels must be the path of a table, not a {type(labels).__name__}."
        )
    paths = {path.name.lower(): path for path in root.iterdir()}
    table_path = labels or next((paths[name] for name in _TABLE_NAMES if name in paths), None)
    if table_path:
        return _label_by_table(root, image_names, Path(table_path).expanduser())
    return _label_by_directory(root, image_names)


def _is_image_file(directory: Path, name: str) -> bool:
    suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122
    if name.startswith(".") or suffix in _DOCUMENT_SUFFIXES:
        return False
    if suffix in get_image_suffixes():
        return True
    path = directory / name
    # A dangling link may stand for an image or a whole class, so it is listed, and refused when it is used.
    return has_image_header(path) if path.is_file() else not path.exists()


def list_image_files(root: Path) -> list[str]:
    """List the images under a directory, except in hidden directories and in the output of runs.

    Args:
        root: The directory. Symbolic links are followed.

    Returns:
        Sorted POSIX paths, relative to `root`.

    Raises:
        InputError: A directory cannot be listed.
    """

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"Cannot list the data directory: {error}")

    image_names = []
    for path, subdirectories, file_names in os.walk(root, followlinks=True, onerror=raise_input_error):
        directory = Path(path)
        is_run = "manifest.json" in file_names and "chunks" in subdirectories and directory != root
        is_cycle = directory.is_symlink() and any(map(directory.samefile, directory.parents))
        if is_run or is_cycle:
            subdirectories.clear()
            continue
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        relative_directory = directory.relative_to(root)
        image_names += [
            (relative_directory / name).as_posix() for name in file_names if _is_image_file(directory, name)
        ]
    return sorted(image_names)


def _label_by_directory(root: Path, image_names: list[str]) -> Dataset:
    names_by_class = defaultdict(list)
    for name in image_names:
        class_name, separator, _ = name.partition("/")
        if not separator and not (root / name).exists():
            raise InputError(f"{root / name} {describe_dangling_link(root / name)}. Restore or remove it.")
        if not separator:
            raise InputError(
                f"{root / name} has no label. Put each image in a directory named after its class, "
                "or give a table with the columns file,label (--labels, or labels.csv in the directory)."
            )
        names_by_class[class_name].append(name)
    # One image of each class in turn, so that a limit keeps the classes balanced.
    names = [name for group in zip_longest(*names_by_class.values()) for name in group if name]
    return _ClassDirectoryDataset(root.absolute(), names, [name.partition("/")[0] for name in names])


def _split_path(name: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/")).parts


class _PathResolver:
    """Finds an image by the end of its path, in any letter case, with or without its suffix."""

    def __init__(self, root: Path, image_names: list[str]) -> None:
        self._exact_names = set(image_names)
        self._names_by_tail = defaultdict(list)
        root_parts = _split_path(root.absolute().as_posix())
        for name in image_names:
            *directories, file_name = root_parts + _split_path(name)
            for last_part in {file_name, PurePosixPath(file_name).stem}:
                for start in range(len(directories) + 1):
                    self._names_by_tail[(*directories[start:], last_part)].append(name)

    def resolve_name(self, text: str) -> str:
        if text in self._exact_names:
            return text
        matches = self._names_by_tail.get(_split_path(text), [])
        if not matches:
            raise InputError(f"there is no image {text!r}")
        if len(matches) > 1:
            raise InputError(f"{text!r} could be {matches[0]} or {matches[1]}; write its full path")
        return matches[0]


def _label_by_table(root: Path, image_names: list[str], table_path: Path) -> Dataset:
    resolver = _PathResolver(root, image_names)
    table = read_label_table(table_path)
    problems = []
    row_by_name: dict[str, LabelRow] = {}
    for row in table.rows:
        try:
            if not row.label:
                raise InputError(f"{row.file!r} has no label")
            first_row = row_by_name.setdefault(resolver.resolve_name(row.file), row)
            if (first_row.label, first_row.target) != (row.label, row.target):
                raise InputError(f"{row.file!r} has other classes on line {first_row.line}")
        except InputError as error:
            problems.append(f"line {row.line}: {error}")
    if problems:
        raise make_aggregate_error(f"{table_path} does not match the images in {root}. Correct it:", problems)
    unlisted_names = [name for name in image_names if name not in row_by_name]
    if unlisted_names:
        warnings.warn(
            f"{len(unlisted_names)} images are not in {table_path} and are left out, such as "
            f"{unlisted_names[0]}.",
            stacklevel=1,
        )
    targets = [row.target for row in row_by_name.values()]
    return _LabelTableDataset(
        root.absolute(),
        list(row_by_name),
        [row.label for row in row_by_name.values()],
        targets if any(targets) else None,
        table.one_hot_classes,
        table.may_count_from_one,
    )
