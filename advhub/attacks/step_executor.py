"""Runs the engine's steps, from a CUDA graph where enough of them remain to repay the capture."""

from collections.abc import Callable

from torch import Tensor

from advhub.attacks.state import AttackState
from advhub.runtime import CapturedGraph, capture_graph, get_current_context, run_and_detect_synchronization

# Eager steps on each shape before a capture. They create the buffers, and let the model build its own graph.
_WARM_UP_STEPS = 4
_MIN_REMAINING_STEPS = 32


def _collect_tensors(state: AttackState) -> dict[str, Tensor]:
    return {"": state.x_adv, **state.buffers}


def _assign_tensors(state: AttackState, tensors: dict[str, Tensor]) -> None:
    state.x_adv = tensors[""]
    state.buffers.update({name: tensor for name, tensor in tensors.items() if name})


class StepExecutor:
    """Executes the steps of one run. A replayed step gives the same bits as an eager one.

    Args:
        is_capturable: Whether the parts of the step permit a capture. The model is asked later.
    """

    def __init__(self, is_capturable: bool) -> None:
        self._is_capturable = is_capturable
        self._state: AttackState | None = None
        self._eager_step_count = 0
        self._graph: CapturedGraph[None] | None = None
        self._static_tensors: dict[str, Tensor] = {}
        self._passes_per_step = (0, 0)

    def execute_step(self, state: AttackState, run_step: Callable[[], None]) -> None:
        """Advance the state by one step.

        Args:
            state: The engine's state. A new object, as after a compaction, invalidates the graph.
            run_step: Runs the step eagerly.
        """
        if state is not self._state:
            self._state = state
            self._graph = None
            self._eager_step_count = 0
        if self._graph:
            self._copy_to_static_tensors(state)  # `prepare_step` may have replaced some
            self._graph.replay_graph()
            get_current_context().counter.add_passes(*self._passes_per_step)
        elif self._should_capture(state):
            self._is_capturable = not run_and_detect_synchronization(run_step)
            if self._is_capturable:
                self._capture_step(state, run_step)
        else:
            run_step()
            self._eager_step_count += 1

    def _should_capture(self, state: AttackState) -> bool:
        return (
            self._is_capturable
            and self._eager_step_count >= _WARM_UP_STEPS
            and state.steps - state.step > _MIN_REMAINING_STEPS
            and state.model.is_capturable
        )

    def _copy_to_static_tensors(self, state: AttackState) -> None:
        static_ids = set(map(id, self._static_tensors.values()))
        # A step may move one static tensor to another name, so those are read before any is overwritten.
        replaced = {
            name: tensor.clone() if id(tensor) in static_ids else tensor
            for name, tensor in _collect_tensors(state).items()
            if tensor is not self._static_tensors[name]
        }
        for name, tensor in replaced.items():
            self._static_tensors[name].copy_(tensor)
        _assign_tensors(state, self._static_tensors)

    def _capture_step(self, state: AttackState, run_step: Callable[[], None]) -> None:
        def run_step_in_place() -> None:
            run_step()
            self._copy_to_static_tensors(state)

        self._static_tensors = {name: tensor.clone() for name, tensor in _collect_tensors(state).items()}
        _assign_tensors(state, self._static_tensors)
        counter = get_current_context().counter
        forward_count = counter.forward_count
        backward_count = counter.backward_count
        self._graph = capture_graph(run_step_in_place, state.x.device)
        self._is_capturable = self._graph is not None
        self._passes_per_step = (
            counter.forward_count - forward_count,
            counter.backward_count - backward_count,
        )
        counter.add_passes(-self._passes_per_step[0], -self._passes_per_step[1])  # a capture runs no kernel
        _assign_tensors(state, self._static_tensors)
