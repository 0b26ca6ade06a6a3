"""Digests of the current content of files and directories."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

MAX_FILE_COUNT = 10_000

# A write within one tick of the file system's clock (2 s on FAT) may leave the timestamps unchanged.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_RUN_DIRECTORY_ENTRIES = {"manifest.json", "chunks"}
_MAX_PATH_LENGTH = 4096


def combine_digests(digests: Iterable[str]) -> str:
    """Return one digest of a sequence of strings."""
    return hashlib.sha256("\0".join(digests).encode(errors="backslashreplace")).hexdigest()[:32]


def _hash_file(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@lru_cache(maxsize=4 * MAX_FILE_COUNT)
def _hash_file_version(path: str, version: tuple[int, ...]) -> str:
    return _hash_file(path)


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    """Compute the SHA-256 of a file. It is read again only if its inode, size or timestamps have changed.

    Args:
        path: A local file.

    Returns:
        The hexadecimal digest.

    Raises:
        OSError: The file cannot be read.
    """
    path = os.fspath(path)
    status = os.stat(path)  # noqa: PTH116 (creating a Path costs more than the system call)
    if time.time_ns() - max(status.st_mtime_ns, status.st_ctime_ns) < _TIMESTAMP_RESOLUTION_NS:
        return _hash_file(path)
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_file_version(path, version)


def iterate_files(directory: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the regular files under a directory, in a fixed order.

    Hidden entries, bytecode, logs and advhub's output directories are omitted, because running changes them.

    Args:
        directory: A local directory. Symbolic links are followed, to each directory once.

    Yields:
        Paths that start with `directory`.
    """
    visited = set()
    pending = [os.fspath(directory)]
    while pending:
        current = pending.pop()
        status = os.stat(current)  # noqa: PTH116
        if (status.st_dev, status.st_ino) in visited:
            continue
        visited.add((status.st_dev, status.st_ino))
        with os.scandir(current) as iterator:
            entries = {entry.name: entry for entry in iterator}
        if entries.keys() >= _RUN_DIRECTORY_ENTRIES:
            continue
        for name, entry in sorted(entries.items()):
            if name.startswith(".") or name == "__pycache__" or name.endswith(".log"):
                continue
            if entry.is_dir():
                pending.append(entry.path)
            elif entry.is_file():
                yield entry.path


def compute_path_digest(path: str | os.PathLike[str]) -> str | None:
    """Compute a digest of a file, or of the relative names and contents of the files under a directory.

    Args:
        path: A local file or directory.

    Returns:
        The digest, or `None` ("never reuse") if it is unreadable or has more than `MAX_FILE_COUNT` files.
    """
    path = Path(path)
    try:
        if path.is_file():
            return compute_file_digest(path)
        files = list(islice(iterate_files(path), MAX_FILE_COUNT + 1))
        if len(files) > MAX_FILE_COUNT:
            return None
        return combine_digests(file.removeprefix(str(path)) + compute_file_digest(file) for file in files)
    except OSError:
        return None


def find_named_paths(value: Any) -> Iterator[Path]:
    """Yield the existing files and directories that a value names.

    Args:
        value: A string or a path, or containers of them. In `LOADER:file.py:name`, a part may name a file.

    Yields:
        Paths, with `~` expanded. Output directories, and separators such as `/` and `.`, are omitted.
    """
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from find_named_paths(item)
    elif isinstance(value, str | os.PathLike) and len(str(value)) < _MAX_PATH_LENGTH:
        # Unlike `Path`, the functions of `os.path` accept any text.
        candidates = [os.path.expanduser(text) for text in (str(value), *str(value).split(":"))]  # noqa: PTH111
        yield from map(Path, filter(os.path.isfile, dict.fromkeys(candidates)))
        if any(map(str.isalnum, str(value))) and os.path.isdir(candidates[0]):  # noqa: PTH112
            directory = Path(candidates[0])
            if not all(os.path.lexists(directory / name) for name in _RUN_DIRECTORY_ENTRIES):
                yield directory
