"""Evaluates a JAX function primitive by primitive, to recover logits or to build surrogates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from advhub.models import Activation
from advhub_plugins.jax.runtime import JaxFunction, jax, jax_core

# Receives a primitive's name, a function that applies it, and its operands. It returns the result.
_PrimitiveHandler = Callable[[str, Callable[..., Any], Sequence[Any]], Any]

_LAYOUT_PRIMITIVES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")
_SATURATING_PRIMITIVES = ("exp", "logistic", "tanh")
_STEP_PRIMITIVES = ("ceil", "floor", "round", "sign", "stop_gradient")
# In float32, one minus a probability is zero beyond a logit difference of about 17.
_SATURATED_LOGIT_RANGE = 12.0
_TEMPERED_LOGIT_RANGE = 5.0


def _apply_primitive(equation: Any, *operands: Any) -> Any:
    parameters = equation.primitive.get_bind_params(equation.params)
    subfunctions, parameters = parameters if isinstance(parameters, tuple) else ((), parameters)  # older JAX
    with equation.ctx.manager:
        return equation.primitive.bind(*subfunctions, *operands, **parameters)


def _evaluate_jaxpr(closed_jaxpr: Any, arguments: Sequence[Any], handler: _PrimitiveHandler) -> list[Any]:
    jaxpr = closed_jaxpr.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed_jaxpr.consts, *arguments], strict=True))

    def read_value(variable: Any) -> Any:
        return variable.val if isinstance(variable, jax_core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read_value, equation.invars))
        if equation.primitive.name in ("jit", "pjit"):
            results = _evaluate_jaxpr(equation.params["jaxpr"], operands, handler)
        elif equation.primitive.multiple_results:
            results = _apply_primitive(equation, *operands)
        else:
            results = [handler(equation.primitive.name, partial(_apply_primitive, equation), operands)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _call_with_handler(function: JaxFunction, handler: _PrimitiveHandler, x: Any) -> Any:
    # A new callable defeats JAX's cache of traces, which ignores changes to the function's state.
    return _evaluate_jaxpr(jax.make_jaxpr(partial(function))(x), [x], handler)[0]


class _Derivation(NamedTuple):
    """Records that `value` is the `stage` of an activation of `logits`."""

    value: Any
    stage: str
    logits: Any


def recover_logits(function: JaxFunction, x: Any) -> tuple[Any, Any, Activation | None]:
    """Call a function, and find the input of its final softmax, logarithm of a softmax, or sigmoid.

    Args:
        function: A traceable function from images to class scores.
        x: The images.

    Returns:
        The scores, the logits in the same shape and the activation's name. The last two may be `None`.
    """
    derivations: dict[int, _Derivation] = {}

    def track_primitive(name: str, apply: Callable[..., Any], operands: Sequence[Any]) -> Any:
        result = apply(*operands)
        parents = [derivations.get(id(operand)) for operand in operands]
        stages = [parent and parent.stage for parent in parents]
        logits = [parent and parent.logits for parent in parents]
        if name in ("exp", "logistic"):
            derivations[id(result)] = _Derivation(result, "exp" if name == "exp" else "sigmoid", operands[0])
        elif name == "reduce_sum" and stages == ["exp"]:
            derivations[id(result)] = _Derivation(result, "sum", logits[0])
        elif name == "div" and stages == ["exp", "sum"] and logits[0] is logits[1]:
            derivations[id(result)] = _Derivation(result, "softmax", logits[0])
        elif name == "log" and stages == ["softmax"]:
            derivations[id(result)] = _Derivation(result, "log_softmax", logits[0])
        elif name in _LAYOUT_PRIMITIVES and parents[0]:
            derivations[id(result)] = parents[0]._replace(value=result)
        return result

    scores = _call_with_handler(function, track_primitive, x)
    derivation: Any = derivations.get(id(scores))
    if derivation is None or derivation.stage in ("exp", "sum") or derivation.logits.size != scores.size:
        return scores, None, None
    return scores, derivation.logits.reshape(scores.shape), derivation.stage


def _compute_logit_range(name: str, operands: Sequence[Any], output_count: int) -> Any:
    """Return the range of each row of class scores that enters an activation, or `None` for other values."""
    if name not in _SATURATING_PRIMITIVES or not 1 <= jax.numpy.ndim(operands[0]) <= 3:
        return None
    magnitudes = jax.numpy.nan_to_num(abs(jax.lax.stop_gradient(operands[0])), posinf=0)
    if magnitudes.ndim == 1:
        return magnitudes if output_count == 1 else None
    return magnitudes.max(-1, keepdims=True) if magnitudes.shape[-1] in (1, output_count) else None


def is_saturated(function: JaxFunction, output_count: int, x: Any) -> bool:
    """Determine whether an activation of class scores saturates, other than one whose input is recovered.

    Args:
        function: A traceable function from images to class scores.
        output_count: The number of its outputs.
        x: Real images.

    Returns:
        Whether a tempered surrogate is needed.
    """
    logit_ranges = []

    def record_range(name: str, apply: Callable[..., Any], operands: Sequence[Any]) -> Any:
        logit_range = _compute_logit_range(name, operands, output_count)
        if logit_range is not None:
            logit_ranges.append(float(logit_range.max()))
        return apply(*operands)

    _call_with_handler(function, record_range, x)
    if jax.eval_shape(lambda x: recover_logits(function, x)[1], x) is not None:
        del logit_ranges[-1:]
    return max(logit_ranges, default=0) > _SATURATED_LOGIT_RANGE


def call_tempered(function: JaxFunction, output_count: int, x: Any) -> Any:
    """Return `function(x)`, with each row of `output_count` scores scaled down before an activation."""

    def temper_primitive(name: str, apply: Callable[..., Any], operands: Sequence[Any]) -> Any:
        logit_range = _compute_logit_range(name, operands, output_count)
        if logit_range is None:
            return apply(*operands)
        return apply(operands[0] / jax.numpy.maximum(logit_range / _TEMPERED_LOGIT_RANGE, 1))

    return _call_with_handler(function, temper_primitive, x)


def _is_masking_primitive(name: str, operands: Sequence[Any]) -> bool:
    if name not in _STEP_PRIMITIVES or jax.numpy.ndim(operands[0]) < 2:
        return False
    is_row_statistic = operands[0].size == len(operands[0])  # such as the maximum that a softmax subtracts
    return not is_row_statistic and bool(jax.numpy.issubdtype(operands[0].dtype, jax.numpy.floating))


def masks_gradient(function: JaxFunction, x: Any) -> bool:
    """Return whether `function` applies rounding or `stop_gradient` to images or features, given `x`."""
    is_masking = []

    def record_masking(name: str, apply: Callable[..., Any], operands: Sequence[Any]) -> Any:
        is_masking.append(_is_masking_primitive(name, operands))
        return apply(*operands)

    jax.eval_shape(partial(_call_with_handler, function, record_masking), x)
    return any(is_masking)


def call_straight_through(function: JaxFunction, x: Any) -> Any:
    """Return `function(x)`, with rounding and `stop_gradient` as the identity in the backward pass."""

    def unmask_primitive(name: str, apply: Callable[..., Any], operands: Sequence[Any]) -> Any:
        result = apply(*operands)
        if not _is_masking_primitive(name, operands):
            return result
        return jax.lax.stop_gradient(result) + (operands[0] - jax.lax.stop_gradient(operands[0]))

    return _call_with_handler(function, unmask_primitive, x)
