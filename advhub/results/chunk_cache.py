"""Stores the results of chunks, under keys that cover all of their inputs."""

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from advhub.metrics import Array
from advhub.results.paths import delete_file, is_local, write_atomic

Arrays = dict[str, Array]

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def make_done_key(case_id: str, chunk_id: str) -> str:
    """Return the key of one chunk of one case, in the categories `done` and `failed`."""
    return f"{case_id}-{chunk_id}"


def _compute_checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


class ChunkCache:
    """A key-value store of arrays. Each entry is `CATEGORY/KEY.npz`, followed by its SHA-256.

    The key `None` means that a result must not be reused: it is neither stored nor found.

    Args:
        directory: A local or remote directory. With `None`, nothing is stored or found.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def _get_path(self, category: str, key: str | None) -> Path | None:
        return self.directory / f"{category}/{key}.npz" if self.directory and key else None

    def _read_verified(self, category: str, key: str | None) -> bytes | None:
        path = self._get_path(category, key)
        if path is None:
            return None
        try:
            content = path.read_bytes()
        except (FileNotFoundError, IsADirectoryError):
            return None
        payload = content[:-_CHECKSUM_BYTES]
        return payload if _compute_checksum(payload) == content[-_CHECKSUM_BYTES:] else None

    def get(self, category: str, key: str | None) -> Arrays | None:
        """Return the arrays under `category` and `key`, or `None` if they are missing or damaged."""
        payload = self._read_verified(category, key)
        return None if payload is None else dict(np.load(io.BytesIO(payload), allow_pickle=False))

    def put(self, category: str, key: str | None, arrays: Mapping[str, Array]) -> None:
        """Store `arrays` atomically under `category` and `key`."""
        path = self._get_path(category, key)
        if path is not None:
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **arrays)
            write_atomic(path, buffer.getvalue() + _compute_checksum(buffer.getvalue()))

    def delete(self, category: str, key: str | None) -> None:
        """Remove the entry under `category` and `key`, if there is one."""
        path = self._get_path(category, key)
        if path is not None:
            delete_file(path)

    def list_keys(self, category: str) -> set[str]:
        """Return the keys in `category`, from a single directory listing."""
        if self.directory is None:
            return set()
        try:
            return {file.name.removesuffix(".npz") for file in (self.directory / category).iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def verify_checksum(self, category: str, key: str) -> bool:
        """Return whether a listed entry is undamaged. Remote stores verify their content themselves."""
        if self.directory is None or not is_local(self.directory):
            return True
        return self._read_verified(category, key) is not None

    def is_modified_after_completion(self, craft_key: str | None, done_key: str) -> bool:
        """Test whether a stored perturbation is newer than its chunk's result, and must be read again.

        Args:
            craft_key: The perturbation's key, in the category `craft`.
            done_key: The result's key, in the category `done`.

        Returns:
            False also if either is missing, or the store is remote.
        """
        craft_path = self._get_path("craft", craft_key)
        done_path = self._get_path("done", done_key)
        if craft_path is None or done_path is None or not is_local(craft_path):
            return False
        try:
            return craft_path.stat().st_mtime_ns > done_path.stat().st_mtime_ns
        except FileNotFoundError:
            return False
