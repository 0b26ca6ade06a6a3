"""Measures one row."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from peers import Job
from rows import Jobs, list_group_benchmarks
from rows.passes import Clock, time_model_passes

MIN_ROUND_COUNT = 3
MAX_ROUND_COUNT = 25
MIN_SECONDS = 1.0  # short jobs get more rounds, until they have taken this long


@dataclass(eq=False)
class SharedJob:
    """A long peer job of several rows. The median of its first `round_count` calls serves them all."""

    job: Job
    round_count: int
    seconds: float | None = field(default=None, init=False)

    def __call__(self) -> Any:
        return self.job()


def get_cpu_time() -> float:
    """Return the CPU seconds of this process and its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def time_job(job: Job, clock: Clock) -> float:
    if isinstance(job, SharedJob):
        job.seconds = job.seconds or statistics.median(
            time_job(job.job, clock) for _ in range(job.round_count)
        )
        return job.seconds
    start_time = clock()
    job()
    return clock() - start_time


def repeat_rounds(time_round: Callable[[], tuple[float, float]]) -> list[tuple[float, float]]:
    rounds = [time_round() for _ in range(MIN_ROUND_COUNT)]
    while len(rounds) < MAX_ROUND_COUNT and sum(map(sum, rounds)) < MIN_SECONDS:
        rounds.append(time_round())
    return rounds


def select_fastest_peer(jobs: Jobs, clock: Clock) -> str:
    """Call every job once as a warm-up. Of several peers, return the fastest in a second call."""
    for job in (jobs.job, *jobs.peers.values()):
        job()
    if len(jobs.peers) > 1:
        return min(jobs.peers, key=lambda name: time_job(jobs.peers[name], clock))
    return next(iter(jobs.peers), "")


def time_both_jobs(job: Job, peer_job: Job, clock: Clock) -> tuple[float, float]:
    return time_job(job, clock), time_job(peer_job, clock)


def measure_benchmark(group: str, name: str, is_quick: bool, uses_cpu_time: bool) -> dict[str, Any]:
    """Return the peer's name, the median seconds of both sides, each round, and the duration of the row."""
    start_time = time.perf_counter()
    clock = get_cpu_time if uses_cpu_time else time.perf_counter
    (benchmark,) = (item for item in list_group_benchmarks(group, is_quick) if item.name == name)
    torch.manual_seed(0)
    jobs = benchmark.create_jobs()
    round_count = 1 if is_quick else benchmark.round_count
    if round_count:
        peer, *other_peers = jobs.peers or [""]
        for other_peer in other_peers:  # only a smoke test has any
            jobs.peers[other_peer]()
    else:
        peer = select_fastest_peer(jobs, clock)
    if peer:
        time_round = partial(time_both_jobs, jobs.job, jobs.peers[peer], clock)
    else:
        time_round = partial(time_model_passes, jobs.job, clock)
    rounds = [time_round() for _ in range(round_count)] if round_count else repeat_rounds(time_round)
    seconds, peer_seconds = map(statistics.median, zip(*rounds, strict=True))
    return {
        "peer": peer or "its model passes",
        "seconds": seconds,
        "peer_seconds": peer_seconds,
        "rounds": rounds,
        "row_seconds": time.perf_counter() - start_time,
    }
