"""Divides a plan into jobs, and gives each chunk of each case its cache keys."""

import uuid
from typing import Any, NamedTuple

from advhub import keys
from advhub.evaluation.cache.result_cache import Dependencies
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import CaseSweep, EvaluationPlan
from advhub.evaluation.prepare.chunks import ChunkGroup
from advhub.evaluation.prepare.masks import compute_mask_digest
from advhub.metrics import Measured
from advhub.results.chunk_cache import make_done_key

_ID_LENGTH = 16


class Job(NamedTuple):
    """One group of chunks under one sweep of cases, by their indices in the plan."""

    group_index: int
    sweep_index: int


class Schedule:
    """The jobs of a plan, and their cache keys.

    Args:
        plan: The plan.

    Attributes:
        plan: The plan.
        case_ids: For each case by name, a digest of all that its results depend on but the images; `None`
            if a model, the attack or a metric has no cache key.
    """

    def __init__(self, plan: EvaluationPlan) -> None:
        self.plan = plan
        # All cases have the run's mask.
        mask_digests = [
            [
                compute_mask_digest(case.threat_model.select_samples(chunk.sample_indices))
                for case in plan.cases[:1]
            ]
            for chunk in plan.chunks
        ]
        self._goal_digests = {
            targets: [
                keys.compute_digest(
                    "" if goals is None else goals[chunk.sample_indices].tolist(), mask_digest
                )
                for chunk, mask_digest in zip(plan.chunks, mask_digests, strict=True)
            ]
            for targets, goals in plan.goals.items()
        }
        self._chunk_ids = [
            keys.compute_digest(chunk.key, sorted(digests[index] for digests in self._goal_digests.values()))
            for index, chunk in enumerate(plan.chunks)
        ]
        self._input_keys: dict[str, str | None] = {}
        self._attack_keys: dict[str, str | None] = {}
        self.case_ids: dict[str, str | None] = {}
        for sweep in plan.sweeps:
            self._compute_sweep_keys(sweep)
        # A case without an ID gets a random one, so that `advhub status` can count its chunks.
        self._stored_case_ids = {
            name: case_id or uuid.uuid4().hex[:_ID_LENGTH] for name, case_id in self.case_ids.items()
        }
        # Every case gets its first group early, so that an error in the last case shows soon. The other
        # small groups come last, so that the workers finish together.
        self._group_order = sorted(
            range(len(plan.groups)), key=lambda index: (index > 0, -len(plan.groups[index].sample_indices))
        )
        self._next_group_indices = dict(zip(self._group_order, self._group_order[1:], strict=False))

    def _compute_sweep_keys(self, sweep: CaseSweep) -> None:
        plan = self.plan
        options = plan.options
        metric_keys = [key for metric, key in plan.metrics.values() if isinstance(metric, Measured)]
        previous_key: str | None = ""
        for case in sweep:
            threat_model = case.threat_model
            input_key = keys.combine_cache_keys(
                options.source_digest,
                plan.sources[case.source].cache_key,
                [options.seed, case.targeted, options.protocol_name, options.precision],
            )
            attack_key = keys.combine_cache_keys(
                input_key,
                previous_key,
                case.attack.cache_key,
                [options.get_attack_seed(case)],
                [threat_model.eps, threat_model.norm, sorted(case.skipped_samples)],
                keys.compute_source_digest(type(threat_model.unmasked).__module__),
            )
            target_keys = [plan.targets[index].cache_key for index in plan.target_indices[case.name]]
            case_key = keys.combine_cache_keys(
                attack_key, str(case.targets), *target_keys, *metric_keys, list(plan.metrics)
            )
            self._input_keys[case.name] = input_key
            self._attack_keys[case.name] = attack_key
            self.case_ids[case.name] = case_key and case_key[:_ID_LENGTH]
            previous_key = attack_key

    def list_jobs(self, first_sweep_index: int = 0) -> list[Job]:
        """Return the jobs of all sweeps from `first_sweep_index` on, in the order of execution."""
        sweep_indices = range(first_sweep_index, len(self.plan.sweeps))
        return [Job(group_index, index) for group_index in self._group_order for index in sweep_indices]

    def list_shard_jobs(self, shard_index: int, shard_count: int) -> list[Job]:
        """Return the jobs of shard `shard_index` of `shard_count`. Each gets cheap and costly cases alike."""
        return [job for job in self.list_jobs() if sum(job) % shard_count == shard_index]

    def get_next_group(self, group_index: int) -> ChunkGroup | None:
        """Return the group that is executed after the one at `group_index`, if there is one."""
        next_index = self._next_group_indices.get(group_index)
        return None if next_index is None else self.plan.groups[next_index]

    def get_dependencies(self, case: EvaluationCase) -> Dependencies:
        """Return the source and all targets of `case`."""
        targets = [self.plan.targets[index] for index in self.plan.target_indices[case.name]]
        return Dependencies(self.plan.sources[case.source], targets)

    def _combine_with_chunk(self, key: str | None, case: EvaluationCase, chunk_index: int) -> str | None:
        goal_digest = self._goal_digests[case.targets][chunk_index]
        return keys.combine_cache_keys(key, self.plan.chunks[chunk_index].key, goal_digest)

    def get_input_key(self, case: EvaluationCase, chunk_index: int) -> str | None:
        """Return a key of the source, images and goals of `case` on chunk `chunk_index`."""
        return self._combine_with_chunk(self._input_keys[case.name], case, chunk_index)

    def get_craft_key(self, case: EvaluationCase, chunk_index: int) -> str | None:
        """Return the key of the perturbations of `case` on chunk `chunk_index`."""
        return self._combine_with_chunk(self._attack_keys[case.name], case, chunk_index)

    def get_done_key(self, case: EvaluationCase, chunk_index: int) -> str:
        """Return the key of the complete result of `case` on chunk `chunk_index`."""
        return make_done_key(self._stored_case_ids[case.name], self._chunk_ids[chunk_index][:_ID_LENGTH])

    def to_dict(self) -> dict[str, Any]:
        """Return what `advhub status` reads: the run's `key`, and the IDs of its `cases` and `chunks`."""
        plan = self.plan
        run_key = keys.compute_digest(
            self._stored_case_ids,
            self._chunk_ids,
            plan.image_names,
            plan.labels.tolist(),
            [(case.name, case.label) for case in plan.cases],
            [(target.name, target.defense) for target in plan.targets],
            [key or uuid.uuid4().hex for _, key in plan.metrics.values()],
        )
        return {
            "key": run_key,
            "cases": {case.name: self._stored_case_ids[case.name] for case in plan.cases},
            "chunks": [
                [chunk_id[:_ID_LENGTH], len(chunk.sample_indices)]
                for chunk_id, chunk in zip(self._chunk_ids, plan.chunks, strict=True)
            ],
        }
