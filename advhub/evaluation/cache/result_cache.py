"""A cache whose entries are valid only while their models reproduce the replay records that they name."""

import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from advhub import keys
from advhub.evaluation.cache.background_writer import BackgroundWriter
from advhub.evaluation.cache.replay import ModelReplayer, Quantity
from advhub.evaluation.config.cases import ModelSpec
from advhub.evaluation.prepare.chunks import ChunkGroup, concatenate_arrays
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.evaluation.prepare.model_pool import PreparedModel
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy
from advhub.metrics import Array
from advhub.results.chunk_cache import Arrays, ChunkCache

_REPLAY_SECTION = "replay"
_RECORD_IDS = "replay_record_ids"


class Dependencies(NamedTuple):
    """The models that a cached result was computed from.

    Attributes:
        source: The model whose outputs and gradients were used, if any.
        targets: The models of which only outputs were used.
    """

    source: PreparedModel | None = None
    targets: Sequence[PreparedModel] = ()

    def list_quantities(self) -> list[tuple[PreparedModel, Quantity]]:
        """Return each model with each quantity of it that must be unchanged.

        An ensemble is represented by its members, whose records other cases share.
        """
        quantities: list[tuple[PreparedModel, Quantity]] = [
            (model, "outputs") for target in self.targets for model in target.members or [target]
        ]
        if self.source:
            for model in self.source.members or [self.source]:
                quantities.append((model, "outputs"))
                if not model.has_published_gradient:
                    quantities.append((model, "gradient"))
        return quantities


class ResultCache:
    """Stores each result with the IDs of replay records, and returns it only if they still hold.

    Keys contain no floating-point observation, so shards on different machines share their entries.

    Args:
        storage: Where entries are stored. Without a directory, nothing is stored or reused.
        images: The run's images.
        oom_policy: The policy for out-of-memory errors.

    Attributes:
        storage: The storage, for listing entries.
        writer: Executes the writes.
    """

    def __init__(self, storage: ChunkCache, images: ImageCache, oom_policy: OomRetryPolicy) -> None:
        self.storage = storage
        self.writer = BackgroundWriter()
        self._image_shape = images.shape
        self._replayer = ModelReplayer(images, oom_policy)
        self._unwritten_entries: dict[tuple[str, str], Arrays] = {}
        self._current_record_ids: dict[tuple[ModelSpec, Quantity], str] = {}
        self._verified_records: dict[tuple[ModelSpec, str], bool] = {}
        self._adversarial_record_keys: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_unwritten_entries": {}}

    def _read_entry(self, section: str, key: str) -> Arrays | None:
        return self._unwritten_entries.get((section, key)) or self.storage.get(section, key)

    def write_entry(self, section: str, key: str, arrays: Arrays) -> None:
        """Store `arrays` under `section` and `key`, without replay records. They must not change later."""
        self._unwritten_entries[section, key] = arrays

        def write() -> None:
            self.storage.put(section, key, arrays)
            self._unwritten_entries.pop((section, key), None)

        self.writer.submit_write(write, sum(array.nbytes for array in arrays.values()))

    def _verify_record_id(self, model: PreparedModel, quantity: Quantity, record_id: str) -> bool:
        """Replay the clean record with this ID, and the adversarial records that were added to it."""
        if (model.spec, record_id) not in self._verified_records:
            added_keys = [
                key for key in self.storage.list_keys(_REPLAY_SECTION) if key.startswith(f"{record_id}-")
            ]
            records = (self._read_entry(_REPLAY_SECTION, key) for key in [record_id, *sorted(added_keys)])
            self._verified_records[model.spec, record_id] = all(
                record and self._replayer.verify_record(model, quantity, record) for record in records
            )
        return self._verified_records[model.spec, record_id]

    def _get_current_record_id(self, model: PreparedModel, quantity: Quantity) -> str:
        """Return the ID of a record of the model as it is now. It is created if no stored one holds."""
        if (model.spec, quantity) not in self._current_record_ids:
            record = self._replayer.create_clean_record(model, quantity)
            prefix = keys.compute_digest(
                model.cache_key, quantity, self._image_shape, record["digests"].tolist()
            )
            stored_ids = sorted(
                key
                for key in self.storage.list_keys(_REPLAY_SECTION)
                if key.startswith(prefix) and "-" not in key
            )
            record_id = next(
                (key for key in stored_ids if self._verify_record_id(model, quantity, key)), None
            )
            if record_id is None:
                record_id = prefix + uuid.uuid4().hex[:16]
                self.write_entry(_REPLAY_SECTION, record_id, record)
                self._verified_records[model.spec, record_id] = True
            self._current_record_ids[model.spec, quantity] = record_id
        return self._current_record_ids[model.spec, quantity]

    def record_models(self, dependencies: Dependencies) -> list[str]:
        """Record the behavior of the models in `dependencies` that have a cache key, once for each.

        Returns:
            The IDs of the records.
        """
        return [
            self._get_current_record_id(model, quantity)
            for model, quantity in dependencies.list_quantities()
            if model.cache_key
        ]

    def record_adversarial_images(
        self, dependencies: Dependencies, case_id: str, indices: Sequence[int], perturbation: Array
    ) -> None:
        """Add a few adversarial images to the replay records of models, once for each case.

        A model that changes only on such images then invalidates its results too.

        Args:
            dependencies: The case's source and targets.
            case_id: Identifies the case.
            indices: The images' dataset indices.
            perturbation: Their perturbations.
        """
        for model, quantity in dependencies.list_quantities():
            if quantity == "outputs" and model.cache_key:
                key = f"{self._get_current_record_id(model, quantity)}-{case_id}"
                if key not in self._adversarial_record_keys:
                    self._adversarial_record_keys.add(key)
                    record = self._replayer.create_record(model, quantity, indices, perturbation)
                    self.write_entry(_REPLAY_SECTION, key, record)

    def load_result(self, section: str, key: str | None, dependencies: Dependencies) -> Arrays | None:
        """Load a result, if it still holds.

        Args:
            section: The subdirectory of the cache.
            key: The entry's key. `None` is never found.
            dependencies: The same models as when it was stored, as they are now.

        Returns:
            The arrays; `None` if the entry is missing or damaged, or if a replay differs or is impossible.
        """
        entry = self._read_entry(section, key) if key else None
        if not entry or not self._verify_entry(entry, dependencies):
            return None
        return {name: array for name, array in entry.items() if name != _RECORD_IDS}

    def _verify_entry(self, entry: Arrays, dependencies: Dependencies) -> bool:
        quantities = dependencies.list_quantities()
        record_ids = entry[_RECORD_IDS].tolist() if _RECORD_IDS in entry else []
        return len(record_ids) == len(quantities) and all(
            self._verify_record_id(model, quantity, record_id)
            for (model, quantity), record_id in zip(quantities, record_ids, strict=True)
        )

    def store_result(self, section: str, key: str | None, dependencies: Dependencies, arrays: Arrays) -> None:
        """Store a result in the background.

        Args:
            section: The subdirectory of the cache.
            key: The entry's key. With `None`, nothing is stored.
            dependencies: The models that it was computed from.
            arrays: The result. It must not change afterwards.
        """
        if key:
            record_ids = np.array(self.record_models(dependencies), str)
            self.write_entry(section, key, arrays | {_RECORD_IDS: record_ids})

    def load_or_compute(
        self,
        section: str,
        group: ChunkGroup,
        chunk_keys: Sequence[str | None],
        dependencies: Dependencies,
        compute: Callable[[], Arrays],
    ) -> Arrays:
        """Load the per-sample result of a group of chunks. If any chunk is missing, compute and store all.

        Args:
            section: The subdirectory of the cache.
            group: The chunks.
            chunk_keys: The key of each chunk's entry.
            dependencies: The models that `compute` uses.
            compute: Returns arrays with one row for each image of the group. An empty result is not stored.

        Returns:
            Those arrays.
        """
        entries = []
        for key in chunk_keys:
            entry = self.load_result(section, key, dependencies)
            if entry is None:
                break
            entries.append(entry)
        else:
            return concatenate_arrays(entries)
        arrays = compute()
        if arrays:
            for key, chunk_arrays in zip(chunk_keys, group.split_arrays(arrays), strict=True):
                self.store_result(section, key, dependencies, chunk_arrays)
        return arrays
