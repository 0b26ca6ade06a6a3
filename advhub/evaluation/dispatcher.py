"""Loads the finished jobs of a schedule from the cache, and hands the others to an executor."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from advhub.evaluation import validator
from advhub.evaluation.aggregate.chunk_result_store import ChunkResultStore
from advhub.evaluation.aggregate.image_writer import ImageWriter
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.fit_stage import fit_artifacts
from advhub.evaluation.plan import RunResources
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.protocols.base import EvaluationProtocol, Executor
from advhub.evaluation.schedule import Job, Schedule
from advhub.evaluation.worker.chunk_result import ChunkResult
from advhub.evaluation.worker.crafting import COST_NAMES
from advhub.evaluation.worker.job_worker import Worker
from advhub.progress import report_progress
from advhub.redaction import redact_credentials

_ARTIFACT_DIGEST = "artifact_digest"


class JobDispatcher:
    """Obtains the results of jobs, and stores those that are new.

    Args:
        schedule: The plan and its keys.
        resources: The models and the cache, whose writer must be running.
        protocol: Names the progress bar, and may wrap the executor.
    """

    def __init__(self, schedule: Schedule, resources: RunResources, protocol: EvaluationProtocol) -> None:
        self._protocol = protocol
        self._schedule = schedule
        self._plan = schedule.plan
        self._resources = resources
        self._cache = resources.cache
        self._cases = {case.name: case for case in self._plan.cases}

    def _list_case_chunks(self, job: Job) -> Iterator[tuple[EvaluationCase, int]]:
        for case in self._plan.sweeps[job.sweep_index]:
            for chunk_index in self._plan.groups[job.group_index].chunks:
                yield case, chunk_index

    def _load_chunk_result(
        self, case: EvaluationCase, chunk_index: int, done_keys: set[str]
    ) -> ChunkResult | None:
        key = self._schedule.get_done_key(case, chunk_index)
        craft_key = self._schedule.get_craft_key(case, chunk_index)
        if key not in done_keys or self._cache.storage.is_modified_after_completion(craft_key, key):
            return None
        arrays = self._cache.load_result("done", key, self._schedule.get_dependencies(case))
        # Shards that fit at the same time may get different artifacts, but a row must have a single one.
        if arrays is None or arrays.pop(_ARTIFACT_DIGEST) != self._resources.get_artifact_digest(case):
            return None
        return ChunkResult.from_arrays(case.name, chunk_index, arrays, self._plan.target_indices[case.name])

    def _load_job_results(self, job: Job, done_keys: set[str]) -> list[ChunkResult] | None:
        results = []
        for case, chunk_index in self._list_case_chunks(job):
            result = self._load_chunk_result(case, chunk_index, done_keys)
            if result is None:
                return None
            results.append(result)
        return results

    def count_unfinished_chunks(self) -> int:
        """Return the number of chunks, over all cases, that no shard has finished or failed on.

        The entries are not verified here. The last shard recomputes those that turn out to be invalid.
        """
        stored_keys = self._cache.storage.list_keys("done") | self._cache.storage.list_keys("failed")
        return sum(
            self._schedule.get_done_key(case, chunk_index) not in stored_keys
            for job in self._schedule.list_jobs()
            for case, chunk_index in self._list_case_chunks(job)
        )

    def run_jobs(
        self,
        jobs: Sequence[Job],
        executor: Executor,
        store: ChunkResultStore,
        image_writer: ImageWriter | None = None,
    ) -> None:
        """Load or execute jobs.

        Args:
            jobs: Jobs of the schedule.
            executor: Applies a worker to the jobs that are not cached.
            store: Receives the result of each case of each job on each of its chunks.
            image_writer: Saves the adversarial images, if given.

        Raises:
            InputError: A component rejects its input.
            OSError: A result cannot be stored.
        """
        plan = self._plan
        fit_artifacts(plan, self._resources)
        # A finished result has no perturbations, so saving images takes them from the `craft` entries.
        done_keys = set() if image_writer else self._cache.storage.list_keys("done")
        image_count = sum(
            len(plan.groups[job.group_index].sample_indices) * len(plan.sweeps[job.sweep_index])
            for job in jobs
        )
        reused_count = 0
        remaining_jobs = []
        with report_progress(
            self._protocol.progress_label, image_count, plan.options.shows_progress
        ) as progress:
            for job in jobs:
                job_results = self._load_job_results(job, done_keys)
                if job_results is None:
                    remaining_jobs.append(job)
                for result in job_results or []:
                    store.add_result(self._add_fit_cost(result))
                    reused_count += len(result)
            progress.advance(reused_count, reused=True)
            for job_results in self._execute_jobs(remaining_jobs, executor):
                for result in job_results:
                    self._store_result(result, image_writer)
                    store.add_result(self._add_fit_cost(result))
                    progress.advance(len(result), result.is_reused)
            self._cache.writer.wait_for_writes()

    def _add_fit_cost(self, result: ChunkResult) -> ChunkResult:
        """Divide the cost of a universal attack's fit evenly among the evaluated images."""
        if result.case_name in self._resources.artifacts:
            costs = zip(COST_NAMES, self._resources.artifacts[result.case_name].cost, strict=True)
            image_count = len(self._plan.sample_indices)
            result.samples = result.samples | {
                name: result.samples[name] + cost / image_count for name, cost in costs
            }
        return result

    def _execute_jobs(self, jobs: Sequence[Job], executor: Executor) -> Iterable[list[ChunkResult]]:
        if not jobs:
            return []
        for case in self._plan.cases:  # once here, rather than in each worker process
            self._cache.record_models(self._schedule.get_dependencies(case))
        return self._protocol.wrap_executor(executor)(Worker(self._schedule, self._resources), jobs)

    def _store_result(self, result: ChunkResult, image_writer: ImageWriter | None) -> None:
        case = self._cases[result.case_name]
        key = self._schedule.get_done_key(case, result.chunk_index)
        if result.errors:
            result.errors = list(map(redact_credentials, result.errors))
            self._cache.write_entry("failed", key, {"errors": np.array(result.errors)})
        else:
            arrays = result.to_arrays() | {
                _ARTIFACT_DIGEST: np.array(self._resources.get_artifact_digest(case))
            }
            self._cache.store_result("done", key, self._schedule.get_dependencies(case), arrays)
        if image_writer and result.perturbation is not None:
            sample_indices = self._plan.chunks[result.chunk_index].sample_indices
            clean = self._plan.images.read_pixels(sample_indices)
            if not self._plan.options.is_quantized:
                clean = as_float(clean)
            adversarial = validator.apply_perturbation(clean, result.perturbation)
            is_valid = result.samples["status"] == validator.OK
            write = partial(
                image_writer.write_images, case.name, sample_indices, clean, adversarial, is_valid
            )
            self._cache.writer.submit_write(write, clean.nbytes + adversarial.nbytes)
        result.perturbation = None
