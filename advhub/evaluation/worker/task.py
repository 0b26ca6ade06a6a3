"""One case on one group of chunks: loads or crafts the perturbations, and loads or computes their scores."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from advhub import keys
from advhub.errors import InputError, prefix_errors
from advhub.evaluation import validator
from advhub.evaluation.cache.result_cache import Dependencies
from advhub.evaluation.config.cases import EvaluationCase
from advhub.evaluation.plan import RunResources
from advhub.evaluation.prepare.chunks import ChunkGroup, concatenate_arrays
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.prepare.model_pool import PreparedModel
from advhub.evaluation.schedule import Schedule
from advhub.evaluation.worker.chunk_result import MEASURED_PREFIX, ChunkResult
from advhub.evaluation.worker.crafting import AttackBatch, CraftedImages, craft_images, create_failed_samples
from advhub.metrics import Array, Measured
from advhub.redaction import redact_credentials
from advhub.results.chunk_cache import Arrays
from advhub.runtime import use_original_model
from advhub.seeding import fork_seeded_rng

_EXAMPLE_COUNT = 4
_REPLAYED_EXAMPLE_COUNT = 2


class GroupTask:
    """Evaluates one case on one group of chunks.

    If any chunk of the group is missing from the cache, the whole group is computed again, so that a
    resumed run makes the same calls as an uninterrupted one.

    Args:
        schedule: The plan and its keys.
        resources: The models and the cache.
        case: The case.
        group: The chunks.
        load_clean_images: Returns the group's images on a device, in the dtype that the run scores.
        previous_task: The finished task of the previous case in the sweep, if there is one.
    """

    def __init__(
        self,
        schedule: Schedule,
        resources: RunResources,
        case: EvaluationCase,
        group: ChunkGroup,
        load_clean_images: Callable[[torch.device], Tensor],
        previous_task: "GroupTask | None",
    ) -> None:
        self.group = group
        self._schedule = schedule
        self._plan = schedule.plan
        self._resources = resources
        self._case = case
        self._source = self._plan.sources[case.source]
        self._load_clean_images = load_clean_images
        self._seed_parts = (self._plan.options.seed, group.key)
        # Once the previous case succeeds, this one has other inputs. Until then it is incomplete too.
        self._errors: list[str] = list(previous_task._errors) if previous_task else []
        self._previous_task = None if self._errors else previous_task
        self._craft_keys = [schedule.get_craft_key(case, index) for index in group.chunks]
        if case.name in resources.artifacts:
            self._case = replace(case, attack=resources.artifacts[case.name].attack)
            digest = resources.get_artifact_digest(case)
            self._craft_keys = [keys.combine_cache_keys(key, digest) for key in self._craft_keys]
        if self._errors or not self._plan.options.stores_perturbations:
            self._craft_keys = [None] * len(group.chunks)
        self._is_reused = True
        self._samples: Arrays = {}
        self._log: list[str] = []
        self._craft_ids: list[str] = []
        self._perturbation: Tensor | None = None

    def evaluate_case(self) -> list[ChunkResult]:
        """Attack and score the group.

        Returns:
            One result for each chunk. An exception of the attack, a target or a metric is recorded in it.

        Raises:
            InputError: A component rejects its input.
        """
        if not self._load_perturbations():
            self._craft_perturbations()
        self._previous_task = None  # frees its images
        scores: dict[int, Arrays] = {index: {} for index in self._plan.target_indices[self._case.name]}
        if self._perturbation is None:
            self._samples = create_failed_samples(len(self.group.sample_indices))
        else:
            scores = {index: self._score_target(self._plan.targets[index]) for index in scores}
        return self._split_into_chunk_results(scores)

    @contextmanager
    def _record_failure(self, subject: str) -> Iterator[None]:
        """Record an exception instead of raising it. Nothing is cached then, so the next run tries again."""
        try:
            with prefix_errors(subject):
                yield
        except InputError:
            raise
        except Exception as error:
            self._errors.append(redact_credentials(f"{subject} failed: {type(error).__name__}: {error}"))

    @property
    def _clean(self) -> Tensor:
        return self._load_clean_images(self._source.model.device)

    @cached_property
    def _adversarial(self) -> Tensor:
        assert self._perturbation is not None
        return validator.apply_perturbation(self._clean, self._perturbation.to(self._source.model.device))

    @cached_property
    def _host_perturbation(self) -> Array:
        assert self._perturbation is not None
        return self._perturbation.cpu().numpy()

    def _load_perturbations(self) -> bool:
        entries = []
        for key in self._craft_keys:
            entry = self._resources.cache.load_result("craft", key, Dependencies(self._source))
            if entry is None:
                return False
            self._log = entry.pop("log").tolist()
            self._craft_ids.append(entry.pop("craft_id").item())
            entries.append(entry)
        self._samples = concatenate_arrays(entries)
        self._perturbation = torch.from_numpy(self._samples.pop("perturbation"))
        return True

    def _craft_perturbations(self) -> None:
        self._is_reused = False
        clean = self._clean  # an unreadable image is no failure of the attack
        oom_policy = self._resources.model_pool.oom_policy
        with self._record_failure(f"Attack {self._case.label} on {self._source.name}"):
            crafted = oom_policy.run_with_oom_retry(self.run_attack, [self._source.model], clean)
            self._perturbation, self._samples, self._log = crafted
        if self._perturbation is None:
            return
        # Scores are cached under this ID, as an attack that is repeated may differ in rounding.
        craft_id = uuid.uuid4().hex
        self._craft_ids = [craft_id] * len(self._craft_keys)
        if any(self._craft_keys):
            # Only the perturbation is stored, not the user's images.
            chunk_arrays = self.group.split_arrays(self._samples | {"perturbation": self._host_perturbation})
            shared_arrays = {"log": np.array(self._log, str), "craft_id": np.array(craft_id)}
            for key, arrays in zip(self._craft_keys, chunk_arrays, strict=True):
                self._resources.cache.store_result(
                    "craft", key, Dependencies(self._source), arrays | shared_arrays
                )

    def run_attack(self) -> CraftedImages:
        """Run the attack on the group, without the cache, and return its validated result."""
        with fork_seeded_rng(self._plan.options.get_attack_seed(self._case), self.group.key) as seed:
            batch = self._create_attack_batch()
            return craft_images(self._case, self._source.model, batch, self._plan.options, seed)

    def _create_attack_batch(self) -> AttackBatch:
        sample_indices = self.group.sample_indices
        all_goals = self._plan.goals[self._case.targets]
        if all_goals is None:  # the least likely class
            goals = validator.compute_outputs(self._source.model, self._clean)[0].argmin(1).cpu().numpy()
        else:
            goals = all_goals[sample_indices]
        is_skipped = np.isin(sample_indices, list(self._case.skipped_samples.intersection(sample_indices)))
        mask = self._case.threat_model.select_samples(sample_indices).mask
        if mask is not None:  # an empty mask leaves nothing to attack
            is_skipped |= ~mask.flatten(1).any(1).numpy()
        previous = self._previous_task
        if previous is None:
            return AttackBatch(self._clean, sample_indices, goals, is_skipped, None, np.full(len(goals), ""))
        scores = self._resources.score_images(self._source, previous._adversarial, *self._seed_parts)
        is_broken = validator.compute_success_mask(scores, goals, self._case.targeted).all(1)
        is_broken &= previous._samples["status"] == validator.OK
        stages = np.where(is_broken, previous._samples["found_by"], "")
        return AttackBatch(
            self._clean,
            sample_indices,
            goals,
            is_skipped | is_broken,
            as_float(previous._adversarial),
            stages,
        )

    def _load_or_compute_scores(
        self,
        subject: str,
        chunk_keys: list[str | None],
        dependencies: Dependencies,
        compute: Callable[[], Arrays],
    ) -> Arrays:
        """Return no arrays if `compute` fails. Errors of the storage are raised."""

        def compute_or_record_failure() -> Arrays:
            self._is_reused = False
            with self._record_failure(subject):
                return compute()
            return {}

        cache = self._resources.cache
        return cache.load_or_compute("score", self.group, chunk_keys, dependencies, compute_or_record_failure)

    def _score_target(self, target: PreparedModel) -> Arrays:
        score_keys = [
            keys.combine_cache_keys(craft_key, craft_id, target.cache_key)
            for craft_key, craft_id in zip(self._craft_keys, self._craft_ids, strict=True)
        ]
        scores = self._load_or_compute_scores(
            f"Model {target.name}",
            score_keys,
            Dependencies(targets=[target]),
            partial(self._predict_classes, target),
        )
        for label, (metric, metric_key) in self._plan.metrics.items():
            if isinstance(metric, Measured):
                metric_keys = [
                    keys.combine_cache_keys(
                        self._schedule.get_input_key(self._case, index), target.cache_key, metric_key
                    )
                    for index in self.group.chunks
                ]
                measured = self._load_or_compute_scores(
                    f"Metric {label}",
                    metric_keys,
                    Dependencies(self._source, [target]),
                    partial(self._measure_metric, metric, target),
                )
                if measured:
                    scores = scores | {MEASURED_PREFIX + label: measured["values"]}
        return scores

    def _predict_classes(self, target: PreparedModel) -> Arrays:
        return self._resources.score_images(target, self._adversarial, *self._seed_parts)

    def _measure_metric(self, metric: Measured, target: PreparedModel) -> Arrays:
        models = [self._source.model, target.model]
        x = as_float(self._clean).to("cpu", copy=True)
        goals = torch.tensor(self._samples["goal"])
        measure = partial(metric.measure, self._source.model, target.model, x, goals, self._case.targeted)
        with fork_seeded_rng("measure", *self._seed_parts), use_original_model():
            values = self._resources.model_pool.oom_policy.run_with_oom_retry(measure, models, x)
        return {"values": np.asarray(values, float).reshape(len(x))}

    def _split_into_chunk_results(self, scores: dict[int, Arrays]) -> list[ChunkResult]:
        chunk_samples = self.group.split_arrays(self._samples)
        chunk_scores = {index: self.group.split_arrays(arrays) for index, arrays in scores.items()}
        results = [
            ChunkResult(
                self._case.name,
                chunk_index,
                chunk_samples[position],
                {index: parts[position] for index, parts in chunk_scores.items()},
                self._log,
                errors=self._errors,
                is_reused=self._is_reused,
            )
            for position, chunk_index in enumerate(self.group.chunks)
        ]
        if self._perturbation is not None and self._plan.options.saves_images:
            parts = self.group.split_arrays({"perturbation": self._host_perturbation})
            for result, arrays in zip(results, parts, strict=True):
                result.perturbation = arrays["perturbation"]
        if not self._errors:
            self._record_examples(results[0])
        return results

    def _record_examples(self, result: ChunkResult) -> None:
        """Select the images of the group's first chunk that fool most targets, for replay and the gallery."""
        assert self._perturbation is not None
        plan = self._plan
        sample_indices = np.array(plan.chunks[result.chunk_index].sample_indices)
        priority = np.zeros(len(result))
        for index, scores in result.scores.items():
            is_correct = plan.clean_scores[index]["top"][sample_indices, 0, 0] == plan.labels[sample_indices]
            success_rate = validator.compute_success_mask(scores, result.samples["goal"], self._case.targeted)
            priority += is_correct * (1 + success_rate.mean(1))
        indices = np.argsort(-priority, kind="stable")[:_EXAMPLE_COUNT]
        perturbation = self._perturbation[indices.tolist()].cpu().numpy()
        if result.chunk_index == 0:
            result.examples = {"indices": indices, "perturbation": perturbation}
        case_id = self._schedule.case_ids[self._case.name]
        if case_id:
            self._resources.cache.record_adversarial_images(
                self._schedule.get_dependencies(self._case),
                case_id,
                sample_indices[indices[:_REPLAYED_EXAMPLE_COUNT]].tolist(),
                perturbation[:_REPLAYED_EXAMPLE_COUNT],
            )
