"""Estimates the cost of a run by executing each case on a few images. It stores nothing."""

import math
import time

import pandas as pd

from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.planner import create_plan
from advhub.evaluation.process_state import configure_torch_for_run
from advhub.evaluation.protocols import create_protocol
from advhub.evaluation.schedule import Schedule
from advhub.evaluation.worker.job_worker import Worker
from advhub.results.chunk_cache import ChunkCache

_TRIAL_IMAGE_COUNT = 4
_RECORD_BYTES = 200
_TRIAL_SETTINGS = {
    "out": None,
    "shard": None,
    "save_images": False,
    "only_correct": False,
    "check_accuracy": False,
}


def estimate_cost(experiment: ExperimentConfig) -> pd.DataFrame:
    """Extrapolate from four images to the whole run.

    Args:
        experiment: The settings.

    Returns:
        For each case: its `cells` (targets), `images`, any `error`, and the `gradients`, `seconds` and
        `bytes` of all its images. A black-box audit calls no model, and has the most `queries` instead.

    Raises:
        InputError: A setting, a model or the data is invalid.
    """
    estimate = create_protocol(experiment.kind).estimate_cost(experiment)
    if estimate is not None:
        return estimate
    trial = experiment.model_copy(update=_TRIAL_SETTINGS)
    rows = []
    with configure_torch_for_run(experiment.batch_size):
        plan, resources = create_plan(
            trial, create_protocol(trial.kind), ChunkCache(None), _TRIAL_IMAGE_COUNT
        )
        schedule = Schedule(plan)
        worker = Worker(schedule, resources)
        image_count = plan.full_image_count
        image_bytes = math.prod(plan.images.shape) * (1 if plan.options.is_quantized else 4)
        stored_bytes = image_bytes * sum([experiment.keep_changes, experiment.save_images])
        for job in schedule.list_jobs():
            start_time = time.perf_counter()
            results = worker(job)
            seconds = (time.perf_counter() - start_time) / sum(map(len, results))
            rows += [
                {
                    "case": result.case_name,
                    "cells": len(result.scores),
                    "images": image_count,
                    "error": " ".join(result.errors),
                    "gradients": result.samples["gradients"].mean() * image_count,
                    "seconds": seconds * image_count,
                    "bytes": (stored_bytes + len(result.scores) * _RECORD_BYTES) * image_count,
                }
                for result in results
            ]
    return pd.DataFrame(rows)
