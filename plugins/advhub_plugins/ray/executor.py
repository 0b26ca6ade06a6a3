"""Ray actors keep their models between jobs. Ray restarts an actor that dies, and resubmits its job."""

import logging
import math
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
import torch
from pydantic import NonNegativeInt, PositiveInt
from ray._private import ray_constants, services
from ray.util import ActorPool

from advhub import InputError
from advhub.models import list_user_modules

_MAX_JOB_RETRIES = 5
_CONNECT_TIMEOUT_SECONDS = 10


def _check_address_reachable(address: str) -> None:
    """Fail quickly, as Ray itself would retry for many minutes."""
    host, _, port = address.rpartition(":")
    if host and port.isdecimal() and "://" not in address:
        try:
            endpoint = (services.resolve_ip_for_localhost(host.strip("[]")), int(port))
            socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot join Ray at {address}: {error}") from None


@contextmanager
def restrict_ray_to_loopback() -> Iterator[None]:
    """Make a Ray that starts in a `with` block listen on the loopback only, as it has no authentication.

    Its API server is not started: even with usage statistics off, that queries the metadata addresses of
    cloud providers. Ray has no public setting for either.
    """
    with (
        patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(services, "start_api_server", return_value=(None, None)),
    ):
        yield


def serialize_with_user_code(value: Any) -> bytes:
    """Pickle `value` with the code from each `FILE.py:NAME`, which Ray's processes cannot import."""
    for module in list_user_modules():
        ray.cloudpickle.register_pickle_by_value(module)
    return bytes(ray.cloudpickle.dumps(value))


class _WorkerActor:
    def __init__(self, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(thread_count)
        self._worker: Any = None

    def execute_job(self, job: Any, worker_references: list[Any]) -> Any:
        """Ray does not resolve a reference inside a list, so the worker is fetched and loaded only once."""
        try:
            if self._worker is None:
                self._worker = ray.cloudpickle.loads(ray.get(worker_references[0]))
            return self._worker(job)
        except (InputError, OSError) as error:  # returned, so that it keeps its type and message
            return error


@dataclass(frozen=True)
class RayExecutor:
    """Execute jobs on Ray actors.

    Args:
        address: The `HOST:PORT` of a running cluster. Default: start Ray on this machine.
        devices: The indices of this machine's GPUs to use. Default: all.
        workers: The number of actors. Default: one for each GPU or, without GPUs, for each machine.
        threads: The CPU cores of each actor. Default: an equal part of its machine's.

    Raises:
        InputError: Both `address` and `devices` are given, or a device does not exist.
    """

    address: str | None = None
    devices: tuple[NonNegativeInt, ...] = ()
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.devices and self.address:
            raise InputError(
                f"Give either devices ({list(self.devices)}), which are this machine's, "
                f"or a Ray address ({self.address})."
            )
        if self.devices and max(self.devices) >= torch.cuda.device_count():
            raise InputError(
                f"devices includes {max(self.devices)}, but PyTorch sees {torch.cuda.device_count()} GPUs."
            )

    @contextmanager
    def _connect_to_ray(self) -> Iterator[None]:
        if ray.is_initialized():
            yield
            return
        if self.address:
            _check_address_reachable(self.address)
        environment = {"RAY_USAGE_STATS_ENABLED": "0"}
        if self.devices:
            visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                visible_devices[index] if visible_devices[0] else str(index) for index in self.devices
            )
        with (
            patch.dict(os.environ, environment),
            nullcontext() if self.address else restrict_ray_to_loopback(),
        ):
            try:
                ray.init(self.address or "local", log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise InputError(f"Cannot join Ray at {self.address}: {error}") from None
            try:
                yield
            finally:
                ray.shutdown()

    def _choose_actor_resources(self, uses_gpus: bool) -> tuple[int, int]:
        """Return the number of actors, and the number of cores of each."""
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [
            (int(node["CPU"]), int(node.get("GPU", 0)))
            for node in resources
            if node.get("CPU") and (node.get("GPU") or not uses_gpus)
        ]
        if not nodes:
            raise InputError(f"Ray has no {'GPU' if uses_gpus else 'CPU'} to work on.")
        actors_per_node = math.ceil((self.workers or 1) / len(nodes))
        thread_count = self.threads or max(
            1,
            min(
                core_count // (gpu_count if uses_gpus else actors_per_node) for core_count, gpu_count in nodes
            ),
        )
        capacity = sum(
            min(core_count // thread_count, gpu_count if uses_gpus else core_count)
            for core_count, gpu_count in nodes
        )
        actor_count = self.workers or (capacity if uses_gpus or self.threads else len(nodes))
        if not 0 < actor_count <= capacity:
            raise InputError(
                f"Ray has resources for {capacity} workers with threads={thread_count}, "
                f"not for workers={actor_count or 1}."
            )
        return actor_count, thread_count

    def __call__(self, worker: Any, jobs: Iterable[Any]) -> Iterator[Any]:
        """Apply a worker to each job.

        Args:
            worker: A picklable function of one job. If its `device` is `cuda`, each actor gets a GPU.
            jobs: The jobs.

        Yields:
            The result of each job, in the order of completion.

        Raises:
            InputError: The worker cannot be pickled, or Ray is unreachable or has too few resources.
            OSError: An actor failed repeatedly.
        """
        try:
            pickled_worker = serialize_with_user_code(worker)
        except Exception as error:
            raise InputError(
                f"The run cannot be sent to Ray ({error}). Give its models and data by name or as files."
            ) from error
        with self._connect_to_ray():
            uses_gpus = getattr(worker, "device", "cpu") == "cuda"
            actor_count, thread_count = self._choose_actor_resources(uses_gpus)
            worker_reference = ray.put(pickled_worker)
            actor_class = ray.remote(_WorkerActor).options(
                num_cpus=thread_count,
                num_gpus=int(uses_gpus),
                max_restarts=-1,
                max_task_retries=_MAX_JOB_RETRIES,
            )
            actors = [actor_class.remote(thread_count) for _ in range(actor_count)]
            try:
                for result in ActorPool(actors).map_unordered(
                    lambda actor, job: actor.execute_job.remote(job, [worker_reference]), list(jobs)
                ):
                    if isinstance(result, Exception):
                        raise result
                    yield result
            except ray.exceptions.RayError as error:
                raise OSError(f"A Ray worker kept failing: {error}") from None
            finally:
                for actor in actors:
                    ray.kill(actor)
