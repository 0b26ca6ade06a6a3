"""Expands trials into evaluation cases: combinations of source model, attack and threat model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from advhub.attacks import Attack, attack
from advhub.errors import InputError, make_unknown_name_error, prefix_errors
from advhub.evaluation.config.experiment_config import AttackConfig
from advhub.models import Fusion
from advhub.models.ensembles import validate_ensemble_weights
from advhub.redaction import redact_labels
from advhub.results.file_names import UniqueNameAllocator
from advhub.threats import ThreatModel, create_threat_model

NO_DEFENSE = "none"


@dataclass(frozen=True)
class ModelSpec:
    """Identifies a model of a run: one model or an ensemble, with or without a defense.

    Attributes:
        members: The names of the loaded models.
        fusion: How an ensemble combines its members.
        weights: One weight for each member of an ensemble; empty for a single model.
        defense: The label of a defense, `NO_DEFENSE` for the model as loaded, or `None` to remove even the
            defense that it was loaded with.
    """

    members: tuple[str, ...]
    fusion: Fusion = "logits"
    weights: tuple[float, ...] = ()
    defense: str | None = NO_DEFENSE

    @property
    def name(self) -> str:
        """The members' names, joined by `+`."""
        return "+".join(self.members)

    @property
    def title(self) -> str:
        """The name and any defense, for messages and reports."""
        return self.name if self.defense in (None, NO_DEFENSE) else f"{self.name} behind {self.defense}"


@dataclass(frozen=True)
class EvaluationCase:
    """One attack on one source model under one threat model.

    Attributes:
        source: The model that the attack runs on.
        label: The attack's label in the tables, without credentials.
        attack: The attack.
        threat_model: The permitted perturbations.
        targets: The `targets` setting, or `None` for an untargeted attack.
        is_added: Whether the protocol added the case, rather than the user.
        skipped_samples: Dataset indices of images that are scored unperturbed, without being attacked.
        seed: The attack's seed from the `seeds` setting, or `None` for the run's `seed`.
        name: Unique in the run, and valid as a directory name. `assign_case_names` sets it.
    """

    source: ModelSpec
    label: str
    attack: Attack
    threat_model: ThreatModel
    targets: int | str | None
    is_added: bool = False
    skipped_samples: frozenset[int] = frozenset()
    seed: int | None = None
    name: str = ""

    @property
    def targeted(self) -> bool:
        """Whether the attack aims at target classes."""
        return self.targets is not None


def _derive_label(component: Any) -> str:
    if isinstance(component, str):
        return component.strip()
    return str(getattr(component, "name", "") or getattr(component, "__name__", type(component).__name__))


def _index_by_label(components: Iterable[tuple[str, Any]], setting_name: str) -> dict[str, Any]:
    components_by_label: dict[str, Any] = {}
    for explicit_label, component in components:
        label = explicit_label or _derive_label(component)
        if components_by_label.setdefault(label, component) != component:
            raise InputError(
                f"Two {setting_name} are called {label!r}. "
                f"Give them as a mapping from names to {setting_name}."
            )
    return components_by_label


def assign_labels(components: Iterable[tuple[str, Any]], setting_name: str) -> dict[str, Any]:
    """Give each component a unique label without credentials.

    Args:
        components: (label, component) pairs. An empty label is derived from the component.
        setting_name: The setting that lists them, such as `attacks`.

    Returns:
        The components by label.

    Raises:
        InputError: Two different components have the same label.
    """
    components_by_label = _index_by_label(components, setting_name)
    labels = redact_labels(components_by_label)
    return {labels[label]: component for label, component in components_by_label.items()}


def _list_sources(trial: AttackConfig, model_names: Sequence[str]) -> list[ModelSpec]:
    if trial.leave_one_out and trial.sources:
        raise InputError(f"Give either sources ({', '.join(trial.sources)}) or leave-one-out, not both.")
    if trial.leave_one_out and len(model_names) < 2:
        raise InputError(f"Leave-one-out needs at least two models, not {len(model_names)}.")
    if trial.leave_one_out:
        member_lists = [[name for name in model_names if name != held_out] for held_out in model_names]
    else:
        member_lists = [[name.strip() for name in text.split("+")] for text in trial.sources or model_names]
    if trial.weights and all(len(members) == 1 for members in member_lists):
        raise InputError(
            f"weights={trial.weights} was given, but no source is an ensemble. Add one, such as a+b."
        )
    return [_create_source(members, trial, model_names) for members in member_lists]


def _create_source(members: list[str], trial: AttackConfig, model_names: Sequence[str]) -> ModelSpec:
    for name in members:
        if name not in model_names:
            raise make_unknown_name_error("source model", name, model_names)
    if len(set(members)) < len(members):
        raise InputError(f"The source {'+'.join(members)} names a model twice. Use weights instead.")
    if len(members) == 1:
        return ModelSpec(tuple(members))
    weights = trial.weights or None
    if weights and len(weights) == len(model_names) != len(members):
        weights = [weights[model_names.index(name)] for name in members]
    return ModelSpec(tuple(members), trial.fusion, tuple(validate_ensemble_weights(weights, len(members))))


def expand_trials(
    trials: Iterable[AttackConfig], model_names: Sequence[str], default_attack: str, has_target_labels: bool
) -> list[EvaluationCase]:
    """List the distinct cases that trials specify.

    Args:
        trials: The trials.
        model_names: The names of the run's models.
        default_attack: The attack of a trial that names none.
        has_target_labels: Whether the data has target classes, which targeted trials then default to.

    Returns:
        The cases, without names.

    Raises:
        InputError: A source or attack is invalid, or an attack does not support its threat model.
    """
    cases: dict[Any, EvaluationCase] = {}
    for trial in trials:
        targets = trial.targets
        if trial.targeted and targets is None:
            targets = "table" if has_target_labels else "random"
        attack_specs = _index_by_label(trial.attacks or [("", default_attack)], "attacks")
        attacks = {label: attack(spec) for label, spec in attack_specs.items()}
        for baseline in [spec for item in attacks.values() for spec in item.list_baselines()]:
            attacks.setdefault(baseline, attack(attack_specs.setdefault(baseline, baseline)))
        budgets = [
            (label, *pair) for label in attacks for pair in trial.list_budgets(attacks[label].default_budgets)
        ]
        for (label, norm, eps), source in product(budgets, _list_sources(trial, model_names)):
            threat_model = create_threat_model(norm, eps)
            with prefix_errors(label):
                attacks[label].validate_threat_model(threat_model)
                attacks[label].validate_targeted(targets is not None)
            attack_identity = attacks[label].cache_key or id(attack_specs[label])
            cases.setdefault(
                (label, attack_identity, threat_model, source, targets),
                EvaluationCase(source, label, attacks[label], threat_model, targets),
            )
    labels = redact_labels(case.label for case in cases.values())  # over all trials
    return [replace(case, label=labels[case.label]) for case in cases.values()]


def _format_case_name(case: EvaluationCase) -> str:
    parts = [case.source.name]
    if case.source.defense != NO_DEFENSE:
        parts.append(case.source.defense or "undefended")
    parts.append(case.label)
    if case.threat_model.eps is not None:
        parts.append(f"eps{case.threat_model.eps:.4g}")
    if case.targeted:
        parts.append("targeted")
    if case.seed is not None:
        parts.append(f"seed{case.seed}")
    return "_".join(parts)


def assign_case_names(cases: Iterable[EvaluationCase]) -> list[EvaluationCase]:
    """Return copies of `cases` with unique names. A case's name does not depend on the cases after it."""
    allocator = UniqueNameAllocator()
    return [replace(case, name=allocator.allocate_name(_format_case_name(case))) for case in cases]
