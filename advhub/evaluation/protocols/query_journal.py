"""Stores a victim's answers while an attack runs, and the number of queries that each start of a run sent."""

import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from advhub import keys
from advhub.evaluation.prepare.chunks import concatenate_arrays
from advhub.models import Model, ModelOutput, Network
from advhub.queries import query_victim
from advhub.results.chunk_cache import Arrays, ChunkCache

_ANSWER_SECTION = "answers"
_LEDGER_SECTION = "queries"
_LOCAL_FLUSH_SECONDS = 5


def list_networks(model: Model) -> list[Network]:
    """Return the networks inside `model`."""
    return [module for module in model.modules() if isinstance(module, Network)]


def count_sent_queries(model: Model) -> int:
    """Return the number of images that the networks inside `model` have received since they were loaded."""
    return sum(network.query_count for network in list_networks(model))


class QueryCounts(NamedTuple):
    """The queries that the process `process_key` has sent so far, by the name of the victim."""

    process_key: str
    by_victim: dict[str, int]


class QueryLedger:
    """Counts all that the victims receive, over all starts, shards and worker processes of a run.

    A copy in another process counts that process's queries, under a key of its own.

    Args:
        storage: The run's cache.
        victims: The undefended victims by name.
        initial_counts: `count_sent_queries` before the run, for victims that were loaded already.
    """

    def __init__(
        self, storage: ChunkCache, victims: Mapping[str, Model], initial_counts: Mapping[str, int]
    ) -> None:
        self._storage = storage
        self._victims = victims
        self._initial_counts = initial_counts
        self._key = uuid.uuid4().hex
        self._worker_counts: dict[str, dict[str, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_worker_ledger, (self._storage, self._victims)

    def count_own_queries(self) -> QueryCounts:
        """Return the counts of this process."""
        counts = {
            name: count_sent_queries(victim) - self._initial_counts.get(name, 0)
            for name, victim in self._victims.items()
        }
        return QueryCounts(self._key, counts)

    def store_counts(self) -> None:
        """Store the counts of this process."""
        counts = self.count_own_queries().by_victim
        arrays = {"victims": np.array(list(counts)), "counts": np.array(list(counts.values()))}
        self._storage.put(_LEDGER_SECTION, self._key, arrays)

    def add_worker_counts(self, counts: QueryCounts) -> None:
        """Record the latest `counts` of a worker process, which cannot store them in a run without `out`."""
        self._worker_counts[counts.process_key] = counts.by_victim

    def sum_counts(self) -> dict[str, int]:
        """Return each victim's count over this process, its workers, and all that have stored theirs."""
        counts_by_process = dict(self._worker_counts)
        for key in self._storage.list_keys(_LEDGER_SECTION):
            entry = self._storage.get(_LEDGER_SECTION, key)
            if entry:
                counts_by_process[key] = dict(
                    zip(entry["victims"].tolist(), entry["counts"].tolist(), strict=True)
                )
        counts_by_process[self._key] = self.count_own_queries().by_victim
        return {
            name: sum(counts.get(name, 0) for counts in counts_by_process.values()) for name in self._victims
        }


def _create_worker_ledger(storage: ChunkCache, victims: Mapping[str, Model]) -> QueryLedger:
    """A pickled network arrives with the count of the main process. One that is loaded again starts at 0."""
    initial_counts = {
        name: sum(network.query_count for network in list_networks(victim) if not network.reload)
        for name, victim in victims.items()
    }
    return QueryLedger(storage, victims, initial_counts)


def delete_answers(storage: ChunkCache, entry_keys: Iterable[str]) -> None:
    """Remove the `entry_keys` of an `AnswerJournal` from `storage`, once the attack's result is stored."""
    for entry_key in entry_keys:
        storage.delete(_ANSWER_SECTION, entry_key)


class AnswerJournal:
    """Queries a victim, unless an interrupted attack has stored the answer to the same image.

    Each stored answer is used once, so a repeated query still gets a new draw from a random victim.

    Args:
        storage: The run's cache.
        key: Identifies the victim as it is now, and the attack call.
        victim: The victim. A remote one's answers are stored at once, and a local one's every five seconds.
        after_flush: Is called whenever answers were stored.

    Attributes:
        entry_keys: The keys of its entries in `storage`.
    """

    def __init__(self, storage: ChunkCache, key: str, victim: Model, after_flush: Callable[[], None]) -> None:
        self._storage = storage
        self._key = key
        self._victim = victim
        self._after_flush = after_flush
        is_remote = any(network.is_remote for network in list_networks(victim))
        self._flush_seconds = 0 if is_remote else _LOCAL_FLUSH_SECONDS
        self._flush_time = time.monotonic()
        self._unstored: list[Arrays] = []
        self._answers: dict[str, deque[tuple[np.ndarray, np.ndarray]]] = defaultdict(deque)
        self.entry_keys = sorted(name for name in storage.list_keys(_ANSWER_SECTION) if name.startswith(key))
        for entry_key in self.entry_keys:
            self._load_answers(storage.get(_ANSWER_SECTION, entry_key))

    def _load_answers(self, entry: Arrays | None) -> None:
        if entry:
            for digest, logits, alarm in zip(entry["digests"], entry["logits"], entry["alarm"], strict=True):
                self._answers[str(digest)].append((logits, alarm))

    def predict_outputs(self, images: Tensor) -> ModelOutput:
        """Return the victim's outputs for `images`, as `query_victim` does."""
        digests = [keys.compute_array_digest(image) for image in images.cpu().numpy()]
        rows = {
            index: self._answers[digest].popleft()
            for index, digest in enumerate(digests)
            if self._answers.get(digest)
        }
        new_indices = [index for index in range(len(images)) if index not in rows]
        if new_indices:
            logits, alarm = (
                output.cpu().numpy() for output in query_victim(self._victim, images[new_indices])
            )
            rows.update(zip(new_indices, zip(logits, alarm, strict=True), strict=True))
            self._unstored.append(
                {"digests": np.array(digests)[new_indices], "logits": logits, "alarm": alarm}
            )
            if time.monotonic() - self._flush_time >= self._flush_seconds:
                self.flush_answers()
        columns = zip(*(rows[index] for index in range(len(images))), strict=True)
        return ModelOutput(*(torch.from_numpy(np.stack(column)).to(images.device) for column in columns))

    def flush_answers(self) -> None:
        """Store the answers that are only in memory."""
        if self._unstored:
            self.entry_keys.append(f"{self._key}-{len(self.entry_keys):09}")
            self._storage.put(_ANSWER_SECTION, self.entry_keys[-1], concatenate_arrays(self._unstored))
            self._unstored = []
        self._flush_time = time.monotonic()
        self._after_flush()
