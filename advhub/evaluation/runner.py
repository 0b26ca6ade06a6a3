"""Executes an experiment, from its settings to its published results."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pandas as pd

from advhub import component_spec
from advhub.errors import InputError
from advhub.evaluation.aggregate.case_results import CaseTargetResult, join_chunk_results
from advhub.evaluation.aggregate.chunk_result_store import ChunkResultStore
from advhub.evaluation.aggregate.example_images import write_gallery
from advhub.evaluation.aggregate.image_writer import ImageWriter
from advhub.evaluation.aggregate.manifest import TABLES_DIGEST, create_manifest
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.dispatcher import JobDispatcher
from advhub.evaluation.fit_stage import write_artifacts
from advhub.evaluation.plan import RunResources
from advhub.evaluation.planner import add_cases, create_plan
from advhub.evaluation.prepare.attack_keys import refresh_attack_keys
from advhub.evaluation.process_state import configure_torch_for_run
from advhub.evaluation.protocols import EvaluationProtocol, create_protocol
from advhub.evaluation.protocols.base import Executor
from advhub.evaluation.schedule import Schedule
from advhub.registry import get_registry
from advhub.results.chunk_cache import ChunkCache
from advhub.results.output_directory import OutputDirectory
from advhub.results.run import Run, open_run


def _create_executor(experiment: ExperimentConfig) -> Executor:
    ray_options = {"address": experiment.ray_address, "devices": tuple(experiment.devices)}
    options = {name: value for name, value in ray_options.items() if value}
    spec = "ray" if options and experiment.executor == "local" else experiment.executor
    name, parameters = component_spec.parse_spec(spec)
    executor: Executor = get_registry().build("executors", name, options | parameters)[0]
    return executor


def _validate_shardable(schedule: Schedule) -> None:
    for case_name, case_id in schedule.case_ids.items():
        if case_id is None:
            raise InputError(
                f"Shards share their work by cache keys, and {case_name} has none. "
                "Give its models, attack and defenses by name, not as functions."
            )


def _mark_in_progress(outline: dict[str, Any]) -> dict[str, Any]:
    """Until the replays have passed, published results under the same key may belong to another model."""
    return outline | {"key": f"{outline['key']}-in-progress"}


def _run_all_cases(
    schedule: Schedule,
    protocol: EvaluationProtocol,
    resources: RunResources,
    executor: Executor,
    store: ChunkResultStore,
    image_writer: ImageWriter | None,
) -> tuple[Schedule, list[CaseTargetResult]]:
    """Run a schedule, and then the protocol's follow-up cases. Return the final schedule and all results."""
    results: list[CaseTargetResult] = []
    finished_sweep_count = 0
    finished_case_count = 0
    while True:
        plan = schedule.plan
        dispatcher = JobDispatcher(schedule, resources, protocol)
        dispatcher.run_jobs(schedule.list_jobs(finished_sweep_count), executor, store, image_writer)
        results += join_chunk_results(plan, plan.cases[finished_case_count:], store)
        cases = protocol.list_followup_cases(results, plan, resources)
        if not cases:
            return schedule, results
        finished_sweep_count = len(plan.sweeps)
        finished_case_count = len(plan.cases)
        schedule = Schedule(add_cases(plan, cases, protocol, resources.model_pool))


def _find_identical_run(
    directory: OutputDirectory, manifest: dict[str, Any], has_gallery: bool
) -> Run | None:
    """Return the published run if it has the very tables that `manifest` describes."""
    if manifest["errors"] or not directory.has_complete_results(manifest["key"], has_gallery):
        return None
    run = open_run(directory.path)
    # A black-box audit that is started again has sent more queries, and its manifest must count them.
    names = (TABLES_DIGEST, "queries", "artifacts")
    is_identical = all(run.manifest.get(name) == manifest.get(name) for name in names)
    return run if is_identical else None


def execute_experiment(experiment: ExperimentConfig, command: str = "") -> Run:
    """Run an experiment, reusing what its output directory holds and the models still reproduce.

    Args:
        experiment: The settings.
        command: The command line, for the manifest.

    Returns:
        The run. For a shard that is not the last to finish, it has no results, and its manifest has the
        number of chunks that are still `waiting`.

    Raises:
        InputError: A setting, a model or the data is invalid.
        OSError: The results cannot be stored.
    """
    directory = OutputDirectory(experiment.out, experiment.data) if experiment.out else None
    executor = _create_executor(experiment)
    protocol = create_protocol(experiment.kind)
    has_gallery = experiment.report_images and protocol.perturbs_images
    with configure_torch_for_run(experiment.batch_size):
        plan, resources = create_plan(
            refresh_attack_keys(experiment),
            protocol,
            ChunkCache(directory.chunk_directory if directory else None),
        )
        schedule = Schedule(protocol.finalize_plan(plan))
        if experiment.shard:
            _validate_shardable(schedule)
        if directory:
            directory.initialize(_mark_in_progress(schedule.to_dict()))
        # In this order, so that no write into the staging directory outlasts it.
        with (
            directory.create_staging_directory() if directory else nullcontext(Path()) as staging_directory,
            resources.cache.writer.run_in_background(),
        ):
            if directory and experiment.shard:
                dispatcher = JobDispatcher(schedule, resources, protocol)
                shard_store = ChunkResultStore()
                dispatcher.run_jobs(schedule.list_shard_jobs(*experiment.shard), executor, shard_store)
                protocol.finish_shard()
                waiting_count = dispatcher.count_unfinished_chunks()
                if waiting_count:
                    status = {"errors": shard_store.list_errors(), "waiting": waiting_count}
                    return Run(pd.DataFrame(), pd.DataFrame(), status, directory.path)
                executor = map
            image_writer = None
            if experiment.save_images:
                image_writer = ImageWriter(staging_directory, plan.image_names, plan.options.is_quantized)
            store = ChunkResultStore()
            schedule, case_results = _run_all_cases(
                schedule, protocol, resources, executor, store, image_writer
            )

            plan = schedule.plan
            outline = schedule.to_dict()
            tables = protocol.build_tables(
                case_results, plan, image_writer.file_names if image_writer else None
            )
            models = {name: resources.model_pool.models[name] for name in experiment.models}
            manifest = create_manifest(experiment, plan, models, case_results, tables)
            errors = list(dict.fromkeys(store.list_errors() + tables.errors))
            manifest |= {"key": outline["key"], "command": command, "errors": errors}
            if resources.artifacts:
                artifact_parent = staging_directory if directory else None
                manifest["artifacts"] = write_artifacts(plan.cases, resources, artifact_parent)
            if directory is None:
                return Run(tables.results, tables.records, manifest, None)

            run = None if image_writer else _find_identical_run(directory, manifest, has_gallery)
            if run is None:
                if has_gallery:
                    manifest["gallery"] = write_gallery(plan, store, staging_directory)
                run = Run(tables.results, tables.records, manifest, directory.path)
                directory.publish(run, staging_directory)
            directory.initialize(outline)
            return run
