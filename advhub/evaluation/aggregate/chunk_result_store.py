"""Collects a run's chunk results outside the memory."""

from collections import defaultdict

from advhub.evaluation.worker.chunk_result import ChunkResult
from advhub.results.spill_store import SpillStore


class ChunkResultStore:
    """Receives chunk results in any order, and returns those of one case at a time.

    Attributes:
        spill_store: Holds the results, and the arrays that are derived from them.
    """

    def __init__(self) -> None:
        self.spill_store = SpillStore()
        self._object_ids: dict[str, dict[int, int]] = defaultdict(dict)
        self._first_error_keys: dict[str, tuple[int, str, int]] = {}

    def add_result(self, result: ChunkResult) -> None:
        """Store a copy of `result`. It replaces an earlier one of the same case and chunk."""
        self._object_ids[result.case_name][result.chunk_index] = self.spill_store.store_object(result)
        for error_index, error in enumerate(result.errors):
            key = (result.chunk_index, result.case_name, error_index)
            self._first_error_keys[error] = min(key, self._first_error_keys.get(error, key))

    def load_result(self, case_name: str, chunk_index: int) -> ChunkResult:
        """Return the result of the case `case_name` on the chunk `chunk_index`."""
        result: ChunkResult = self.spill_store.load_object(self._object_ids[case_name][chunk_index])
        return result

    def load_case_results(self, case_name: str) -> list[ChunkResult]:
        """Return the results of the case `case_name`, in the order of the chunks."""
        return [self.load_result(case_name, index) for index in sorted(self._object_ids[case_name])]

    def list_errors(self) -> list[str]:
        """Return the distinct errors, ordered by chunk and case, whichever job finished first."""
        return sorted(self._first_error_keys, key=self._first_error_keys.__getitem__)
