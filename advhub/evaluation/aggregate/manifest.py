"""Builds the manifest: what a run records so that it can be understood and repeated."""

import hashlib
import os
import platform
import sys
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel

from advhub import keys
from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.aggregate.result_tables import ResultTables
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.plan import EvaluationPlan
from advhub.evaluation.prepare.masks import compute_mask_digest
from advhub.models import Model, Network
from advhub.results.csv_tables import encode_csv
from advhub.results.manifest import create_manifest_header

TABLES_DIGEST = "tables_digest"

_LIBRARIES = (
    "torch",
    "tensorflow",
    "keras",
    "jax",
    "onnxruntime",
    "timm",
    "transformers",
    "art",
    "foolbox",
    "numpy",
)
_EXECUTION_SETTINGS = {"progress", "shard", "ray_address", "executor", "devices"}  # they change no result
_MAX_LIST_LENGTH = 1000


def _to_json_value(value: Any) -> Any:
    """Return plain data as it is, and the name or type of anything else."""
    if isinstance(value, dict):
        return {str(name): _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= _MAX_LIST_LENGTH:
        return [_to_json_value(item) for item in value]
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, BaseModel):
        names = value.model_fields_set - _EXECUTION_SETTINGS
        return {name: _to_json_value(_unpack_labeled_pairs(item)) for name, item in value if name in names}
    if isinstance(value, str | int | float | None):
        return value
    name = getattr(value, "name", None)
    return name if name and isinstance(name, str) else f"<{type(value).__name__}>"


def _unpack_labeled_pairs(value: Any) -> Any:
    """Return (label, component) pairs as the mapping or list that the user wrote."""
    if (
        isinstance(value, list)
        and value
        and all(isinstance(item, tuple) and len(item) == 2 for item in value)
    ):
        return dict(value) if value[0][0] else [component for _, component in value]
    return value


def _describe_source(source: Any) -> str:
    if isinstance(source, dict):
        source = source.get("source", source)
    return str(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def describe_model(model: Model, source: Any, has_digest: bool) -> dict[str, Any]:
    """Return the manifest's entry for `model`, loaded from `source`, with a digest if `has_digest`."""
    networks = [module for module in model.modules() if isinstance(module, Network)]
    digest = None
    if has_digest:
        digest = keys.combine_cache_keys(*(network.compute_weights_digest() for network in networks))
    description = {
        "source": _describe_source(source),
        "framework": model.framework,
        "device": str(model.device),
        "digest": digest,
        "decisions": [decision._asdict() for decision in model.get_decisions()],
    }
    weights_keys = [decision.value for decision in model.get_decisions() if decision.setting == "weights_key"]
    if weights_keys:
        description["weights_key"] = ", ".join(weights_keys)
    return description


def _collect_attack_names(plan: EvaluationPlan) -> dict[str, str]:
    """Trials may give one label to several attacks. It then lists each, or is empty if one has no name."""
    names: dict[str, dict[str, None]] = {}
    for case in plan.cases:
        if not case.is_added:
            names.setdefault(case.label, {})[case.attack.name] = None
    return {label: "" if "" in specs else "; ".join(specs) for label, specs in names.items()}


def _collect_attack_logs(results: Iterable[CaseTargetResult]) -> dict[str, list[str]]:
    logs: dict[str, dict[str, None]] = {}
    for result in results:
        if result.log:
            logs.setdefault(result.case.source.title, {}).update(dict.fromkeys(result.log))
    return {title: list(methods) for title, methods in logs.items()}


def _compute_tables_digest(tables: ResultTables, experiment: ExperimentConfig) -> str:
    """Digest all results but the timings and the names of saved files, and the settings of the report."""
    return keys.compute_digest(
        hashlib.sha256(encode_csv(tables.results.drop(columns="seconds"))).hexdigest(),
        tables.records.compute_digest(ignored_column="file"),
        tables.manifest_entries.get("checks"),
        [experiment.baseline, experiment.seeds],
    )


def _describe_mask(plan: EvaluationPlan) -> dict[str, Any]:
    threat_model = plan.cases[0].threat_model.select_samples(plan.sample_indices)
    mask = threat_model.mask
    if mask is None:
        return {}
    fraction = int(mask.count_nonzero()) / mask.numel()
    return {
        "mask": {"digest": compute_mask_digest(threat_model), "fraction": fraction, "shared": len(mask) == 1}
    }


def create_manifest(
    experiment: ExperimentConfig,
    plan: EvaluationPlan,
    models: Mapping[str, Model],
    case_results: Iterable[CaseTargetResult],
    tables: ResultTables,
) -> dict[str, Any]:
    """Describe a finished run.

    Args:
        experiment: The settings.
        plan: The plan.
        models: The loaded models by name.
        case_results: The results of its cases.
        tables: Its tables.

    Returns:
        The manifest as JSON values, but for the `key`, `command`, `errors` and `gallery`.
    """
    class_names = next((model.classes for model in models.values() if model.classes), ())
    image_digests = [plan.images.digests[index] for index in plan.sample_indices]
    library_versions = {
        name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules
    }
    return create_manifest_header("finished") | {
        "kind": experiment.kind,
        "settings": _to_json_value(experiment),
        "models": {
            name: describe_model(model, experiment.models[name], has_digest=bool(experiment.out))
            for name, model in models.items()
        },
        "attacks": _collect_attack_names(plan),
        "tried": _collect_attack_logs(case_results),
        "checks": [],
        "data": _describe_source(experiment.data),
        "data_digest": keys.compute_digest(image_digests, plan.labels[plan.sample_indices].tolist()),
        "labeling": plan.labeling,
        "images_read": len(plan.labels),
        "images": len(plan.sample_indices),
        "shape": list(plan.images.shape),
        "eight_bit": plan.options.is_quantized,
        "seed": experiment.seed,
        "precision": experiment.precision,
        "torch": version("torch"),
        "versions": {"python": platform.python_version()} | library_versions,
        "classes": [name.partition(",")[0] for name in class_names],
        TABLES_DIGEST: _compute_tables_digest(tables, experiment),
        **_describe_mask(plan),
        **tables.manifest_entries,
    }
