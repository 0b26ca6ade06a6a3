"""Paths of datasets, and the split that is evaluated when a dataset has several."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from advhub import InputError

_EVALUATION_SPLITS = ("test", "t10k", "validation", "valid", "val")  # in order of preference


def resolve_data_path(source: str) -> Path:
    """Expand a path, and check that it exists.

    Args:
        source: The path as the user wrote it.

    Returns:
        The path with `~` expanded.

    Raises:
        InputError: Nothing exists at the path, or it cannot be accessed.
    """
    path = Path(source).expanduser()
    try:
        path.stat()
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"The data path {source} {describe_dangling_link(path)}.") from None
        raise InputError(f"The data path {source} does not exist.") from None
    except OSError as error:
        raise InputError(f"Cannot access the data path {source}: {error.strerror}.") from None
    return path


def describe_dangling_link(path: Path) -> str:
    """Return the predicate of a sentence about `path`, a symbolic link without a target."""
    return f"is a symbolic link to {path.readlink()}, which does not exist"


def select_split(split_names: Collection[str]) -> str | None:
    """Select the split to evaluate.

    Args:
        split_names: The names of the available splits.

    Returns:
        The test split or else the validation split; `None` if there is neither.
    """
    return next((name for name in _EVALUATION_SPLITS if name in split_names), None)


def select_split_files(paths: Sequence[Path], root: Path) -> list[Path]:
    """Select the files of the split to evaluate, by the words in their paths.

    Args:
        paths: Files under `root`.
        root: The dataset's directory. Its own path is not searched for split names.

    Returns:
        The files of the split that `select_split` prefers, or all files if it prefers none.
    """
    words = {path: set(re.split(r"[\W_]+", str(path.relative_to(root)).lower())) for path in paths}
    split_name = select_split(set().union(*words.values()))
    return [path for path in paths if split_name is None or split_name in words[path]]
