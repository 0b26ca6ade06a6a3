"""Finds a module's weights in a checkpoint, and loads them."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from advhub import InputError
from advhub.models import Network, require_existing_path, summarize_error
from advhub_plugins.pytorch.checkpoints import read_checkpoint

_KeyPath = tuple[str, ...]

# DataParallel, AveragedModel and torch.compile add these to the names of parameters.
_WRAPPER_NAMES = frozenset({"module", "_orig_mod"})
# Lightning and MMEngine put the weights that they evaluate into `state_dict`, averaged or not.
_TRAINER_MARKERS = {"pytorch-lightning_version": "Lightning", "message_hub": "MMEngine"}
_TIMM_EMA_KEYS = ("state_dict_ema", "model_ema")
_CONVENTIONAL_KEYS = ("state_dict", "model", "model_state_dict", "net", "network", "weights")
_EMA_PATTERN = re.compile(r"(^|[_\W])ema($|[_\W])", re.IGNORECASE)
# Entries of losses, metrics, profilers and training loops, which no prediction depends on.
_TRAINING_STATE_PATTERN = re.compile(
    r"^(\w*_)?(criterion|loss|losses|class_weights?|pos_weight|acc[15]?|accuracy|metrics?|epochs?|steps?"
    r"|best|optimizer|scheduler|scaler|rng|lr)(_\w*)?(\.|$)"
    r"|(^|\.)(n_averaged|initted|num_batches_tracked|total_ops|total_params)$"
)
_MAX_NESTING_DEPTH = 6


class WeightsChoice(NamedTuple):
    """The part of a checkpoint that was loaded.

    Attributes:
        key: Its dotted path, which `weights_key=` accepts. Empty for the whole file.
        reason: Why it was chosen.
    """

    key: str
    reason: str


def _flatten_checkpoint(
    value: Any, path: _KeyPath = (), depth: int = 0
) -> Iterator[tuple[_KeyPath, Any, _KeyPath]]:
    """Yield (path, tensor, its mapping's path). In a path, nesting and dots are equivalent."""
    if isinstance(value, nn.Module):
        value = value.state_dict()
    elif isinstance(value, list | tuple):
        value = {
            str(index): item for index, item in enumerate(value) if isinstance(item, Mapping | nn.Module)
        }
    if not isinstance(value, Mapping) or depth > _MAX_NESTING_DEPTH:
        return
    for key, item in value.items():
        if isinstance(key, str):
            item_path = (*path, *key.split("."))
            if isinstance(item, Tensor) or item_path[-1] == "_extra_state":
                yield item_path, item, path
            else:
                yield from _flatten_checkpoint(item, item_path, depth + 1)


def _strip_wrappers(path: Sequence[str]) -> _KeyPath:
    return tuple(name for name in path if name not in _WRAPPER_NAMES)


def _format_key(prefix: _KeyPath) -> str:
    while prefix and prefix[-1] in _WRAPPER_NAMES:
        prefix = prefix[:-1]
    return ".".join(prefix)


def _select_entries(entries: Mapping[_KeyPath, Any], prefix: _KeyPath) -> dict[_KeyPath, Any]:
    return {path[len(prefix) :]: value for path, value in entries.items() if path[: len(prefix)] == prefix}


def _find_best_prefixes(entries: Mapping[_KeyPath, Any], module: nn.Module) -> list[_KeyPath]:
    """Return the prefixes under which most of the module's parameters appear, with their shapes."""
    parameters: list[tuple[str, Any]] = list(module.named_parameters(remove_duplicate=False))
    tensors = parameters or list(module.named_buffers())
    expected = {_strip_wrappers(name.split(".")): tensor for name, tensor in tensors}
    scores: Counter[_KeyPath] = Counter()
    for path, value in entries.items():
        for length in range(len(path)):
            tensor = expected.get(_strip_wrappers(path[length:]))
            if tensor is not None and isinstance(value, Tensor):
                is_same_shape = nn.parameter.is_lazy(tensor) or tensor.shape == value.shape
                scores[path[:length]] += 2 if is_same_shape else 1
    best_score = max(scores.values(), default=0)
    best = sorted((prefix for prefix, score in scores.items() if score == best_score), key=len)
    # `model` and `model.module` hold the same entries.
    return [
        prefix for prefix in best if not (_WRAPPER_NAMES.intersection(prefix[-1:]) and prefix[:-1] in best)
    ]


def _have_equal_weights(entries: Mapping[_KeyPath, Any], prefixes: Sequence[_KeyPath]) -> bool:
    first, *others = (
        [value for value in _select_entries(entries, prefix).values() if isinstance(value, Tensor)]
        for prefix in prefixes
    )
    return all(len(other) == len(first) and all(map(torch.equal, first, other)) for other in others)


def _apply_conventions(checkpoint: Any, prefixes: Sequence[_KeyPath]) -> tuple[list[_KeyPath], str]:
    """Narrow several fitting entries down to those that the writing library evaluates."""

    def filter_by_key(key: str) -> list[_KeyPath]:
        return [prefix for prefix in prefixes if prefix[:1] == (key,)]

    for marker, library in _TRAINER_MARKERS.items():
        if isinstance(checkpoint, Mapping) and marker in checkpoint and filter_by_key("state_dict"):
            return filter_by_key("state_dict"), f"{library} evaluates the weights in state_dict"
    for key in _TIMM_EMA_KEYS:
        if filter_by_key(key):
            return filter_by_key(key), "timm evaluates the moving average of the weights where there is one"
    averaged = [prefix for prefix in prefixes if _EMA_PATTERN.search(".".join(prefix))]
    if averaged:
        return averaged, "a moving average of the weights is saved for evaluation"
    for key in _CONVENTIONAL_KEYS:
        if filter_by_key(key):
            return filter_by_key(key), "that is the conventional name"
    return list(prefixes), "the fitting entries are equal"


def _choose_prefix(
    checkpoint: Any, entries: Mapping[_KeyPath, Any], prefixes: Sequence[_KeyPath], filename: str
) -> tuple[_KeyPath, str]:
    if len(prefixes) == 1:
        return prefixes[0], "it is the only entry that fits"
    chosen, reason = _apply_conventions(checkpoint, prefixes)
    if len(chosen) > 1 and not _have_equal_weights(entries, chosen):
        raise InputError(
            f"{filename} holds several sets of weights that fit: {_list_keys(chosen)}. "
            "Choose one with weights_key=."
        )
    others = [prefix for prefix in prefixes if prefix != chosen[0]]
    return chosen[0], f"{reason}; weights_key= can choose {_list_keys(others)} instead"


def _list_keys(prefixes: Sequence[_KeyPath]) -> str:
    return _list_names(list(dict.fromkeys(map(_format_key, prefixes))), 8)


def _list_names(names: Sequence[str], max_count: int = 3) -> str:
    listing = ", ".join(f"{name!r:.80}" for name in names[:max_count])
    return listing if len(names) <= max_count else f"{listing} and {len(names) - max_count} more"


def _restrict_to_key(entries: dict[_KeyPath, Any], weights_key: str, filename: str) -> dict[_KeyPath, Any]:
    prefix = tuple(weights_key.split("."))
    selected = {path: value for path, value in entries.items() if path[: len(prefix)] == prefix}
    if not selected:
        raise InputError(
            f"{filename} has no weights under weights_key={weights_key!r}. "
            f"It has tensors under {_list_keys([path[:1] for path in entries]) or 'no key'}."
        )
    return selected


def _load_entries(module: nn.Module, entries: Mapping[_KeyPath, Any], ignored: tuple[str, ...]) -> str:
    """Load `entries` into `module`, and describe any mismatch that could change a prediction."""
    module_state = module.state_dict()
    name_by_path = {_strip_wrappers(name.split(".")): name for name in module_state}
    state: Any = OrderedDict()
    for path, value in entries.items():
        name = ".".join(path)
        state[name if name in module_state else name_by_path.get(_strip_wrappers(path), name)] = value
    state._metadata = getattr(module_state, "_metadata", None)  # some layers refuse a state without a version
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        return summarize_error(error)
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    loaded_addresses = {tensor.data_ptr() for name, tensor in tensors.items() if name in state}
    # safetensors stores tied weights under one of their names.
    tied = {name for name, tensor in tensors.items() if tensor.data_ptr() in loaded_addresses}
    missing = [name for name in missing if name not in tied and not name.endswith("num_batches_tracked")]
    unexpected = [
        name for name in unexpected if not (_TRAINING_STATE_PATTERN.search(name) or name.startswith(ignored))
    ]
    problems = []
    if missing:
        problems.append(f"it lacks {_list_names(missing)}")
    if unexpected:
        problems.append(f"the module has no {_list_names(unexpected)}")
    return "; ".join(problems)


def _find_sibling_weights(
    flattened: Sequence[tuple[_KeyPath, Any, _KeyPath]], prefix: _KeyPath, fitting: Sequence[_KeyPath]
) -> list[str]:
    """List the other layers in the state dict that contains `prefix`, such as a head or a normalization."""
    state_dict_paths = {parent for path, _, parent in flattened if path[: len(prefix)] == prefix}
    names = [
        ".".join(_strip_wrappers(path[len(parent) :]))
        for path, _, parent in flattened
        if parent in state_dict_paths and not any(path[: len(other)] == other for other in fitting)
    ]
    return [name for name in names if not (_TRAINING_STATE_PATTERN.search(name) or _EMA_PATTERN.search(name))]


def _load_weights(
    module: nn.Module, checkpoint: Any, filename: str, weights_key: str | None, ignored: tuple[str, ...] = ()
) -> WeightsChoice:
    flattened = list(_flatten_checkpoint(checkpoint))
    entries = {path: value for path, value, _ in flattened}
    if weights_key:
        entries = _restrict_to_key(entries, weights_key, filename)
    prefixes = _find_best_prefixes(entries, module)
    if not prefixes:
        file_names = _list_names([".".join(path) for path in entries]) or "no tensors"
        raise InputError(
            f"{filename} does not fit the module: it has {file_names}, but the module needs "
            f"{_list_names(list(module.state_dict())) or 'none'}."
        )
    if weights_key and weights_key in map(_format_key, prefixes):
        prefixes = [prefix for prefix in prefixes if _format_key(prefix) == weights_key]
    prefix, reason = _choose_prefix(checkpoint, entries, prefixes, filename)
    key = _format_key(prefix)
    mismatch = _load_entries(module, _select_entries(entries, prefix), ignored)
    if mismatch:
        subject = f"The entry {key!r} of {filename}" if key else filename
        others = [other for other in prefixes if other != prefix]
        advice = f" weights_key= can choose {_list_keys(others)} instead." if others else ""
        raise InputError(f"{subject} does not fit the module: {mismatch.rstrip('.')}.{advice}")
    siblings = [] if weights_key == key else _find_sibling_weights(flattened, prefix, prefixes)
    if siblings:
        raise InputError(
            f"{filename} holds more than the module: beside {key!r} it has {_list_names(siblings)}. "
            f"Build the whole model or, if predictions do not use those, pass weights_key={key!r}."
        )
    return WeightsChoice(key, "the option weights_key= states it" if weights_key else reason)


def select_module(
    checkpoint: Any, filename: str, weights_key: str | None
) -> tuple[nn.Module, WeightsChoice | None]:
    """Find the model in a file that holds pickled modules, by the rules of `load_weights_file`.

    Args:
        checkpoint: A module, or a mapping with modules among its values.
        filename: The checkpoint's name in messages.
        weights_key: The key of the module. `None` chooses it.

    Returns:
        The module and, if it is one entry of the file, which one and why.

    Raises:
        InputError: The file holds no such module, or several and no convention chooses among them.
    """
    if isinstance(checkpoint, nn.Module) and not weights_key:
        return checkpoint, None
    items = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    modules: dict[_KeyPath, nn.Module] = {
        (str(key),): value
        for key, value in items
        if isinstance(value, nn.Module) and not _TRAINING_STATE_PATTERN.search(str(key))
    }
    if weights_key and (weights_key,) in modules:
        return modules[(weights_key,)], WeightsChoice(weights_key, "the option weights_key= states it")
    if weights_key and (modules or isinstance(checkpoint, nn.Module)):
        raise InputError(
            f"{filename} has no module under weights_key={weights_key!r}. "
            f"It has one under {_list_keys(list(modules)) or 'no key'}."
        )
    if not modules:
        raise InputError(
            f"{filename} holds weights but no architecture. Write 'pytorch:FILE.py:FUNCTION(weights="
            f'"{filename}", ...)\', where FUNCTION builds the module.'
        )
    # A pickled module may be saved beside the state dict of its moving average.
    module = modules[_apply_conventions(checkpoint, list(modules))[0][0]]
    if not module.state_dict():
        return module, None
    return module, _load_weights(module, checkpoint, filename, None)


def load_weights_file(
    module: nn.Module,
    filename: str | Path,
    weights_key: str | None,
    trusted: bool,
    ignored: tuple[str, ...] = (),
) -> WeightsChoice:
    """Load the entry of a checkpoint that the library that wrote it would evaluate.

    Args:
        module: Receives the weights.
        filename: A file of `torch.save` or safetensors, with a state dict under any keys and prefixes.
        weights_key: The dotted path of the entry, such as `state_dict_ema`. `None` chooses it.
        trusted: Whether the file may run code.
        ignored: Prefixes of weights that the file may have in excess, because evaluation does not use them.

    Returns:
        The entry that was loaded, and why.

    Raises:
        InputError: The file cannot be read, no entry fits, or no convention chooses among several.
    """
    checkpoint = read_checkpoint(require_existing_path(filename), trusted)
    return _load_weights(module, checkpoint, str(filename), weights_key, ignored)


def record_weights_choice(network: Network, choice: WeightsChoice | None) -> None:
    """Record `choice` on `network` for the report and `advhub doctor`, unless it is the whole file."""
    if choice and choice.key:
        network.record_decision("weights_key", choice.key, choice.reason)
