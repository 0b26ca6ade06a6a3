"""A JAX function as a `Network`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from advhub import InputError
from advhub.models import (
    Activation,
    ModelConfig,
    Network,
    NetworkOutput,
    SurrogateKind,
    cache_during_attack,
    call_foreign,
    import_object,
    isolate_inspection,
    reshape_to_rows,
)
from advhub.runtime import get_current_context
from advhub.seeding import get_generator_states
from advhub.state_digest import compute_state_digest
from advhub_plugins.jax import rewriting
from advhub_plugins.jax.runtime import JaxFunction, JaxVjp, jax

_VERIFICATION_INTERVAL = 64  # calls
_SCORE_TOLERANCE = 3e-2  # relative; covers TF32 and bfloat16
_MIN_LOG_PROBABILITY = -100.0
_TRACING_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # control flow depends on the data


@dataclass
class _Usage:
    """How the compiled function has fared in the current attack."""

    call_count: int = 0
    has_failed: bool = False


def _call_padded(backend: JaxVjp, batch_size: int, x: Tensor) -> Tensor:
    """Pad `x` to `batch_size` with its own images. JAX compiles each shape anew, so few may occur."""
    padded = x if batch_size == len(x) else torch.cat([x, x[: batch_size - len(x)].detach()])
    return call_foreign(backend, padded)[0][: len(x)]


def _describe_by_identity(value: object) -> object:
    return id(value) if isinstance(value, jax.Array | np.ndarray) else NotImplemented


class JaxAdapter(Network):
    """Runs a JAX function as it is for predictions, and compiled for proposals while both agree.

    Args:
        function: A function from a batch of images to class scores.
        device: The requested device. Without a GPU backend, JAX runs on the CPU.
    """

    framework = "jax"

    def __init__(self, function: JaxFunction, device: torch.device) -> None:
        super().__init__()
        is_on_gpu = device.type == "cuda" and jax.default_backend() == "gpu"
        self.config = ModelConfig(layout="nhwc")
        self.device = device if is_on_gpu else torch.device("cpu")
        self._function = function
        self._output_key: str | None = None
        self._activation: Activation | None = None
        self._eager = JaxVjp(self._compute_scores, self.device, is_compiled=False)
        self._compiled: JaxVjp | None = None
        self._compiled_state: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": None}

    def select_output(self, key: str) -> None:
        """Take the class scores from the entry of the function's output that has the index or name `key`."""
        self._output_key = key

    def _compute_scores(self, x: Any) -> Any:
        output = self._function(x)
        if isinstance(output, tuple | list):
            output = dict(enumerate(output))
        if not isinstance(output, Mapping):
            return output
        entries = {str(key): value for key, value in output.items()}
        arrays = [key for key, value in entries.items() if getattr(value, "shape", ())[:1] == x.shape[:1]]
        key = self._output_key or (arrays[0] if len(arrays) == 1 else "logits")
        if key not in entries:
            raise InputError(
                f"The function returns the outputs {', '.join(entries)}. Choose the class scores with "
                f"output_key=, which is {self._output_key!r}."
            )
        return entries[key]

    def _compute_stacked_output(self, x: Any) -> Any:
        """Return one row of scores for each image or, if logits are recovered, a row of each."""
        scores, logits, activation = rewriting.recover_logits(self._compute_scores, x)
        scores = scores.reshape(len(x), -1)
        if logits is None:
            return scores
        self._activation = activation
        if activation == "log_softmax":  # the logarithm of zero has no finite value or gradient
            scores = jax.numpy.maximum(jax.lax.stop_gradient(scores), _MIN_LOG_PROBABILITY)
        return jax.numpy.stack([scores, logits.reshape(scores.shape)], 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the function's real class scores for `x`; see `Network`."""
        return self.recover_logits(x).scores if get_current_context().is_proposal else self._call_eagerly(x)

    def _call_eagerly(self, x: Tensor) -> Tensor:
        if len(x) == 1:  # the output may be a squeezed row, which must not be sliced
            return call_foreign(self._eager, x)[0]
        return _call_padded(self._eager, 2 ** (len(x) - 1).bit_length(), x)

    def recover_logits(self, x: Tensor) -> NetworkOutput:
        """Run the compiled function, and compare it with the original at intervals; see `Network`."""
        usage = cache_during_attack((self, "usage"), self._start_usage)
        if not usage.has_failed:
            output = self._call_compiled(x)
            is_due = usage.call_count % _VERIFICATION_INTERVAL == 0
            usage.call_count += 1
            if output is not None and (not is_due or self._matches_original(x, output)):
                return output
            usage.has_failed = True
            self._compiled = None
        return NetworkOutput(self._call_eagerly(x))

    def _start_usage(self) -> _Usage:
        """Discard the traces if the function's state has changed. Hashing its arrays would be too slow."""
        state = compute_state_digest(self._function, self._output_key, describe=_describe_by_identity)
        if state != self._compiled_state:
            self._compiled = None
            self._compiled_state = state
        return _Usage()

    def _call_compiled(self, x: Tensor) -> NetworkOutput | None:
        if self._compiled is None:
            self._compiled = JaxVjp(self._compute_stacked_output, self.device, is_compiled=True)
        step = max(1, 2 ** (len(x).bit_length() - 2))
        try:
            stacked = _call_padded(self._compiled, -(-len(x) // step) * step, x)
        except _TRACING_ERRORS:
            return None
        if stacked.ndim == 2:
            return NetworkOutput(stacked)
        return NetworkOutput(stacked[:, 0], stacked[:, 1], self._activation)

    def _matches_original(self, x: Tensor, output: NetworkOutput) -> bool:
        with isolate_inspection("verify"), torch.no_grad():
            generator_states = get_generator_states()
            expected = reshape_to_rows(self._call_eagerly(x), len(x))
            if get_generator_states() != generator_states:  # a trace would freeze the random numbers
                return False
        actual = output.scores.detach()
        if output.activation == "log_softmax":
            actual = actual.exp()
            expected = expected.exp()
        return bool((actual - expected).norm() <= _SCORE_TOLERANCE * expected.norm())

    def make_surrogates(self, x: Tensor) -> dict[str, Network]:
        """Build tempered and straight-through variants; see `Network.make_surrogates`."""
        functions: dict[str, JaxFunction] = {}
        images = jax.numpy.asarray(x.cpu().numpy())
        with suppress(*_TRACING_ERRORS):
            output_count = jax.eval_shape(partial(self._compute_scores), images).size // len(x)
            if rewriting.masks_gradient(self._compute_scores, images):
                functions[SurrogateKind.UNMASKED.value] = partial(
                    rewriting.call_straight_through, self._compute_scores
                )
            if rewriting.is_saturated(self._compute_scores, output_count, images):
                functions = {
                    name: partial(rewriting.call_tempered, function, output_count)
                    for name, function in {
                        SurrogateKind.TEMPERED.value: self._compute_scores,
                        **functions,
                    }.items()
                }
        return {name: JaxAdapter(function, self.device) for name, function in functions.items()}

    def compute_fingerprint(self) -> str | None:
        """Digest the function's current code, parameters and other state; see `Network`."""
        return compute_state_digest(self._function)


def from_function(source: Any, device: torch.device) -> JaxAdapter:
    """Load a JAX function from a batch of channels-last images to class scores. Bind its parameters first.

    Args:
        source: The function, or its name as `FILE.py:FUNCTION` or `MODULE:FUNCTION`.
        device: The requested device.

    Returns:
        The network.

    Raises:
        InputError: `source` names no function.
    """
    return JaxAdapter(import_object(source) if isinstance(source, str) else source, device)
