"""Updates the cache keys of attacks that were built before the run."""

import copy
from typing import Any, TypeVar

from advhub import component_spec, keys
from advhub.attacks import Attack
from advhub.evaluation.config.experiment_config import AttackConfig, ExperimentConfig
from advhub.registry import get_registry

ConfigT = TypeVar("ConfigT", bound=AttackConfig)


def _refresh_key(attack: Any) -> Any:
    if not (isinstance(attack, Attack) and attack.cache_key):
        return attack
    registry = get_registry()
    name = attack.name.partition("(")[0]
    if not (component_spec.is_file_spec(attack.name) or registry.is_registered("attacks", name)):
        return attack
    refreshed = copy.copy(attack)
    vars(refreshed)["cache_key"] = keys.combine_cache_keys(
        attack.cache_key, registry.compute_state_key(attack)
    )
    return refreshed


def _refresh_config(config: ConfigT) -> ConfigT:
    if not config.attacks:
        return config
    return config.model_copy(
        update={"attacks": [(label, _refresh_key(item)) for label, item in config.attacks]}
    )


def refresh_attack_keys(experiment: ExperimentConfig) -> ExperimentConfig:
    """Return `experiment` with current keys, as a notebook's globals may change after `advhub.attack`."""
    trials = list(map(_refresh_config, experiment.trials))
    return _refresh_config(experiment).model_copy(update={"trials": trials})
