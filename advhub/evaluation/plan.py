"""The plan of a run, which is plain data, and the resources with which it is executed."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from advhub.attacks import Artifact, Attack
from advhub.evaluation import validator
from advhub.evaluation.cache.result_cache import ResultCache
from advhub.evaluation.config.cases import EvaluationCase, ModelSpec
from advhub.evaluation.prepare.chunks import Chunk, ChunkGroup
from advhub.evaluation.prepare.image_cache import ImageCache
from advhub.evaluation.prepare.model_pool import ModelPool, PreparedModel
from advhub.metrics import Array, Metric
from advhub.results.chunk_cache import Arrays
from advhub.runtime import Precision

CaseSweep = tuple[EvaluationCase, ...]


class PreparedMetric(NamedTuple):
    """A metric with its cache key, which is `None` for a plain function."""

    metric: Metric
    cache_key: str | None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The settings that workers read.

    Attributes:
        protocol_name: The name of the evaluation protocol.
        source_digest: A digest of advhub's source, which is part of every cache key.
        seed: The run's seed.
        precision: The arithmetic of the attacks.
        is_quantized: Whether adversarial images are rounded to 8 bits before they are scored.
        tolerates_missing_gradient: Whether a source without a gradient gives the status `zero-gradient`,
            rather than an input error.
        stores_perturbations: The `keep_changes` setting.
        saves_images: The `save_images` setting.
        shows_progress: The `progress` setting.
    """

    protocol_name: str
    source_digest: str | None
    seed: int
    precision: Precision
    is_quantized: bool
    tolerates_missing_gradient: bool
    stores_perturbations: bool
    saves_images: bool
    shows_progress: bool

    def get_attack_seed(self, case: EvaluationCase) -> int:
        """Return the seed of the attack in `case`."""
        return self.seed if case.seed is None else case.seed


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluationPlan:
    """What a run attacks and scores. Arrays have one row for each image read, evaluated or not.

    Attributes:
        options: The settings that workers read.
        images: The images that were read.
        image_names: The name of each image.
        full_image_count: The number of images in the complete run, if this plan is for an estimate.
        labels: The class of each image.
        labeling: How the labels were interpreted, or an empty string for the dataset's default.
        goals: For each `targets` setting of the user's cases, the result of `choose_goals`.
        targets: The models that are scored.
        clean_scores: For each target, the result of `predict_top_k` on the clean images.
        metrics: The metrics by label.
        sample_indices: The indices of the evaluated images.
        chunks: Those images, in the units in which results are cached.
        groups: Those chunks, in the units in which they are executed.
        cases: The cases, in the order of the tables.
        sweeps: The same cases in sequences. A case skips the images that its predecessor has broken.
        sources: The source model of each case.
        target_indices: For each case by name, the indices of the `targets` that score it.
    """

    options: RunOptions
    images: ImageCache
    image_names: list[str]
    full_image_count: int
    labels: Array
    labeling: str
    goals: dict[int | str | None, Array | None]
    targets: list[PreparedModel]
    clean_scores: list[Arrays]
    metrics: dict[str, PreparedMetric]
    sample_indices: list[int]
    chunks: list[Chunk]
    groups: list[ChunkGroup]
    cases: list[EvaluationCase] = field(default_factory=list)
    sweeps: list[CaseSweep] = field(default_factory=list)
    sources: dict[ModelSpec, PreparedModel] = field(default_factory=dict)
    target_indices: dict[str, list[int]] = field(default_factory=dict)


class FittedArtifact(NamedTuple):
    """The outcome of a universal attack's fit.

    Attributes:
        attack: Applies the artifact or, if the fit failed, raises its error.
        artifact: The artifact, or `None` if the fit failed.
        cost: The queries, gradients and seconds of the fit.
    """

    attack: Attack
    artifact: Artifact | None
    cost: tuple[float, ...] = (0, 0, 0)


@dataclass(frozen=True)
class RunResources:
    """The stateful objects of a run.

    Attributes:
        model_pool: Builds the models, and holds the policy for out-of-memory errors.
        cache: Stores and verifies results.
        fit_images: The images on which universal attacks are fitted. Worker processes do not receive them.
        artifacts: For each universal case by name, its artifact, once `fit_artifacts` has run.
    """

    model_pool: ModelPool
    cache: ResultCache
    fit_images: Tensor | None = None
    artifacts: dict[str, FittedArtifact] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"fit_images": None}

    def get_artifact_digest(self, case: EvaluationCase) -> str:
        """Return a digest of the artifact that `case` applies, or an empty string if it has none."""
        artifact = self.artifacts[case.name].artifact if case.name in self.artifacts else None
        return artifact.compute_digest() if artifact else ""

    def score_images(self, model: PreparedModel, pixels: Tensor, *seed_parts: object) -> Arrays:
        """Return `predict_top_k` of `model` on `pixels` with `seed_parts`, retrying if memory runs out."""
        predict = partial(validator.predict_top_k, model.model, pixels, model.draw_count, *seed_parts)
        return self.model_pool.oom_policy.run_with_oom_retry(predict, [model.model], pixels)
