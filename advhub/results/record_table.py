"""A run's records, which are written and read in blocks: those of one row of the results."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import pandas as pd
import pyarrow as pa

from advhub.errors import InputError
from advhub.results.arrow_tables import create_arrow_table, escape_surrogates
from advhub.results.schema import RECORDS_FILE, ROW_KEY_COLUMNS
from advhub.results.spill_store import SpillStore

_BATCH_ROW_COUNT = 16_384


class RecordBlocks:
    """Compressed Arrow tables in a `SpillStore`, indexed by the row of the results that they belong to.

    Attributes:
        schema: The columns of all blocks. A block that lacks one has nulls there.
        row_count: The number of records.
    """

    def __init__(self) -> None:
        self.schema = pa.schema([])
        self.row_count = 0
        self._store = SpillStore()
        self._block_ids: dict[tuple[str, ...], list[int]] = defaultdict(list)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Return the blocks of the records `frame`, whose rows may be in any order."""
        blocks = cls()
        table = create_arrow_table(frame)
        blocks.schema = table.schema
        if len(frame):
            for indices in sorted(frame.groupby(ROW_KEY_COLUMNS).indices.values(), key=lambda item: item[0]):
                blocks.append_block(table.take(indices))
        return blocks

    def append_block(self, table: pa.Table) -> None:
        """Add `table`, which has at least one record, and one value in each of `ROW_KEY_COLUMNS`."""
        self.schema = pa.unify_schemas([self.schema, table.schema], promote_options="permissive")
        self.row_count += len(table)
        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        key = tuple(table[name][0].as_py() for name in ROW_KEY_COLUMNS)
        self._block_ids[key].append(self._store.store_object(sink.getvalue().to_pybytes()))

    def _load_blocks(self, block_ids: Iterable[int], schema: pa.Schema) -> Iterator[pa.Table]:
        for block_id in block_ids:
            content = self._store.load_object(block_id)
            names = pa.ipc.open_stream(content).schema.names
            indices = [index for index, name in enumerate(names) if name in schema.names]
            options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
            table = pa.ipc.open_stream(content, options=options).read_all()
            columns = [table[name] if name in names else pa.nulls(len(table)) for name in schema.names]
            yield pa.Table.from_arrays(columns, schema=schema)

    def select_blocks(self, key: Sequence[str], columns: Sequence[str]) -> list[pa.Table]:
        """Return the `columns` of the blocks whose values of `ROW_KEY_COLUMNS` are `key`."""
        block_ids = self._block_ids.get(tuple(map(escape_surrogates, key)), [])
        return list(self._load_blocks(block_ids, pa.schema(map(self.schema.field, columns))))

    def iterate_batches(self) -> Iterator[pa.Table]:
        """Yield all records in order, in at least one table. Small blocks are joined."""
        block_ids = sorted(block_id for ids in self._block_ids.values() for block_id in ids)
        tables = [self.schema.empty_table()]
        row_count = 0
        for table in self._load_blocks(block_ids, self.schema):
            if row_count >= _BATCH_ROW_COUNT:
                yield pa.concat_tables(tables)
                tables = []
                row_count = 0
            tables.append(table)
            row_count += len(table)
        yield pa.concat_tables(tables)

    def compute_digest(self, ignored_column: str) -> str:
        """Return a digest of all columns but `ignored_column`."""
        digest = hashlib.sha256(str(self.schema).encode())
        for table in self.iterate_batches():
            for batch in table.drop_columns(ignored_column).to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()


RecordContent = pd.DataFrame | RecordBlocks


class RecordTable:
    """Gives access to the records of one row of the results, without holding all of them in memory.

    Args:
        source: The records, or a function that reads them when they are first needed.
    """

    def __init__(self, source: RecordContent | Callable[[], RecordContent]) -> None:
        self._source = source

    @cached_property
    def _content(self) -> RecordContent:
        return self._source if isinstance(self._source, RecordContent) else self._source()

    @cached_property
    def blocks(self) -> RecordBlocks:
        """All records, outside the memory."""
        content = self._content
        return content if isinstance(content, RecordBlocks) else RecordBlocks.from_frame(content)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """All records, in memory."""
        if isinstance(self._content, pd.DataFrame):
            return self._content
        frame: pd.DataFrame = pa.concat_tables(self._content.iterate_batches()).to_pandas(use_threads=False)
        return frame

    def select_records(self, row: Any, columns: Sequence[str]) -> Any:
        """Load the records of one row of the results.

        Args:
            row: Has the attributes `case`, `target` and `defense`.
            columns: The columns to load.

        Returns:
            A DataFrame with a row for each image.

        Raises:
            InputError: There are no such records, or their file cannot be read.
        """
        tables = self.blocks.select_blocks([getattr(row, name) for name in ROW_KEY_COLUMNS], columns)
        if not tables:
            raise InputError(f"{RECORDS_FILE} has no rows for {row.case} on {row.target}. Run it again.")
        return pa.concat_tables(tables).to_pandas(use_threads=False)
