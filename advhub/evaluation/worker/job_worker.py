"""The callable that executors apply to each job."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from advhub.evaluation.plan import RunResources
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.schedule import Job, Schedule
from advhub.evaluation.worker.chunk_result import ChunkResult
from advhub.evaluation.worker.task import GroupTask
from advhub.runtime import limit_batch_size
from advhub.runtime.malloc_tuning import disable_malloc_trim, release_memory

_SHORT_RUN_GROUP_COUNT = 6  # in so few groups, freed host memory does not accumulate


class Worker:
    """Executes the jobs of one schedule. It can be pickled and sent to another process.

    Args:
        schedule: The plan and its keys.
        resources: The models and the cache.
    """

    def __init__(self, schedule: Schedule, resources: RunResources) -> None:
        self._schedule = schedule
        self._resources = resources
        self._loaded_images: dict[tuple[int, torch.device], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded_images": {}}

    @property
    def device(self) -> str:
        """`cuda` if any model runs there, else `cpu`."""
        return self._resources.model_pool.device.type

    def _load_clean_images(self, group_index: int, device: torch.device) -> Tensor:
        """Upload a group as uint8 where possible, and keep it for the next job on the same group."""
        if (group_index, device) not in self._loaded_images:
            plan = self._schedule.plan
            self._loaded_images.clear()
            next_group = self._schedule.get_next_group(group_index)
            pixels = plan.images.load_group(plan.groups[group_index], next_group).to(device)
            self._loaded_images[group_index, device] = (
                pixels if plan.options.is_quantized else as_float(pixels)
            )
        return self._loaded_images[group_index, device]

    def __call__(self, job: Job) -> list[ChunkResult]:
        """Execute a job.

        Args:
            job: A job of the schedule.

        Returns:
            One result for each case of the job's sweep and each chunk of its group.

        Raises:
            InputError: A component rejects its input.
        """
        plan = self._schedule.plan
        if job.group_index >= _SHORT_RUN_GROUP_COUNT and self.device == "cpu":
            release_memory()
        group = plan.groups[job.group_index]
        load_clean_images = partial(self._load_clean_images, job.group_index)
        batch_size = self._resources.model_pool.oom_policy.batch_size
        results = []
        task = None
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            limit_batch_size(batch_size),
            disable_malloc_trim(),
        ):
            for case in plan.sweeps[job.sweep_index]:
                task = GroupTask(self._schedule, self._resources, case, group, load_clean_images, task)
                results += task.evaluate_case()
        return results
