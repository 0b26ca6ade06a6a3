"""Temporary storage for per-image values, whose total size may exceed the memory."""

import pickle
import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from advhub.metrics import Array

_CACHE_KIBIBYTES = 8192


class SpillStore:
    """Holds objects in a private SQLite database, which is deleted with the store or the process.

    Beyond 8 MiB, the content is in a file in `SQLITE_TMPDIR`, `TMPDIR` or `/var/tmp`.
    """

    def __init__(self) -> None:
        self._connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._connection.close)
        self._connection.executescript(
            f"PRAGMA page_size = 16384; PRAGMA cache_size = -{_CACHE_KIBIBYTES}; PRAGMA journal_mode = OFF;"
            "CREATE TABLE objects (id INTEGER PRIMARY KEY, content BLOB)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return SpillStore, (), self._connection.execute("SELECT id, content FROM objects").fetchall()

    def __setstate__(self, rows: list[tuple[int, bytes]]) -> None:
        self._connection.executemany("INSERT INTO objects VALUES (?, ?)", rows)

    def store_object(self, value: Any) -> int:
        """Store a copy of `value`, and return its ID.

        Raises:
            OSError: The temporary directory is full or not writable.
        """
        content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            cursor = self._connection.execute("INSERT INTO objects VALUES (NULL, ?)", (content,))
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot write a temporary file ({error}). Set TMPDIR to a larger disk") from None
        assert cursor.lastrowid is not None
        return cursor.lastrowid

    def load_object(self, object_id: int) -> Any:
        """Return a new copy of the object with the ID `object_id`."""
        query = "SELECT content FROM objects WHERE id = ?"
        return pickle.loads(self._connection.execute(query, (object_id,)).fetchall()[0][0])


class SpilledArrays(Mapping[str, Array]):
    """Named arrays that are loaded on each access. `arrays | more_arrays` adds to the same store.

    Args:
        store: Holds the arrays.
        object_ids: The ID of each array in `store`. Default: no arrays.
    """

    def __init__(self, store: SpillStore, object_ids: dict[str, int] | None = None) -> None:
        self._store = store
        self._object_ids = object_ids or {}

    def __getitem__(self, name: str) -> Array:
        array: Array = self._store.load_object(self._object_ids[name])
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._object_ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._object_ids)

    def __len__(self) -> int:
        return len(self._object_ids)

    def __or__(self, arrays: Mapping[str, Array]) -> "SpilledArrays":
        new_ids = {name: self._store.store_object(array) for name, array in arrays.items()}
        return SpilledArrays(self._store, self._object_ids | new_ids)
