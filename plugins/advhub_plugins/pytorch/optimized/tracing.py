"""Runs a module once, and reads from autograd's graph which layers can be fused."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from advhub_plugins.pytorch.optimized.activations import InplaceActivation

Node = Any  # of autograd's graph

# Operations whose backward pass allocates a new gradient. That of a sum or a view passes on its argument.
_ALLOCATING_OPERATIONS = (
    "Convolution",
    "NativeBatchNorm",
    "CudnnBatchNorm",
    "MaxPool2D",
    "Mul",
    "Addmm",
    "Mm",
)


class FusionPattern(NamedTuple):
    """A convolution and the operations after it, each the only consumer of the previous one's output."""

    conv_name: str
    norm_name: str | None
    has_residual: bool
    activation_name: str | None


@dataclass(frozen=True)
class GraphAnalysis:
    """What one traced pass shows. Modules are identified by their qualified names.

    Attributes:
        patterns: One for each convolution that ran exactly once.
        gradient_owners: Modules whose output's gradient reaches no other operation.
        squeeze_excite_blocks: Modules that multiply their input by a function of it.
        preserved_blocks: Modules that contain a convolution, and whose output is not inside a pattern.
    """

    patterns: list[FusionPattern]
    gradient_owners: set[str]
    squeeze_excite_blocks: list[str]
    preserved_blocks: set[str]

    def is_output_preserved(self, name: str) -> bool:
        """Return whether the output of the module `name` still exists after fusion."""
        is_wrapped = any(f"{name}.".startswith(f"{block}.") for block in self.squeeze_excite_blocks)
        return name in self.preserved_blocks and not is_wrapped


class _Call(NamedTuple):
    input_node: Node
    output_node: Node


def trace_module(module: nn.Module, run_forward: Callable[[], Tensor]) -> tuple[Tensor, GraphAnalysis]:
    """Analyze one forward pass.

    Args:
        module: The module to trace.
        run_forward: Calls `module` on an input that requires a gradient.

    Returns:
        The result of `run_forward`, and the analysis.
    """
    names = {submodule: name for name, submodule in module.named_modules()}
    input_nodes: list[Node] = []
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    def record_input(_module: nn.Module, inputs: Any) -> None:  # beforehand, as a layer may work in place
        input_nodes.append(getattr(inputs[0], "grad_fn", None) if len(inputs) == 1 else None)

    def record_output(submodule: nn.Module, _inputs: Any, output: Any) -> None:
        calls[submodule].append(_Call(input_nodes.pop(), getattr(output, "grad_fn", None)))

    with ExitStack() as stack:
        for submodule in names:
            stack.enter_context(submodule.register_forward_pre_hook(record_input))
            stack.enter_context(submodule.register_forward_hook(record_output))
        output = run_forward()
    return output, _GraphAnalyzer(names, calls, _find_consumers(output)).analyze_graph()


class _GraphAnalyzer:
    def __init__(
        self, names: dict[Any, str], calls: dict[nn.Module, list[_Call]], consumers: dict[Node, list[Node]]
    ) -> None:
        self._names = names
        self._calls = calls
        self._consumers = consumers
        self._single_calls = {
            module: module_calls[0]
            for module, module_calls in calls.items()
            if len(module_calls) == 1 and module_calls[0].output_node
        }
        self._modules_by_input: dict[Node, list[nn.Module]] = defaultdict(list)
        for module, module_calls in calls.items():
            for call in module_calls:
                self._modules_by_input[call.input_node].append(module)
        self._eliminated_nodes: set[Node] = set()
        self._fused_sums: set[Node] = set()

    def analyze_graph(self) -> GraphAnalysis:
        patterns = [
            self._find_pattern(module) for module in self._single_calls if isinstance(module, nn.Conv2d)
        ]
        gradient_owners = {
            self._names[module]
            for module, calls in self._calls.items()
            if all(self._owns_gradient(call.output_node) for call in calls)
        }
        squeeze_excite_blocks = [
            self._names[module] for module in self._single_calls if self._is_gate(module)
        ]
        preserved_blocks = {
            self._names[module]
            for module, call in self._single_calls.items()
            if call.output_node not in self._eliminated_nodes
            and any(pattern.conv_name.startswith(f"{self._names[module]}.") for pattern in patterns)
        }
        return GraphAnalysis(patterns, gradient_owners, squeeze_excite_blocks, preserved_blocks)

    def _owns_gradient(self, node: Node) -> bool:
        """Each consumer allocates its gradient, or its gradient is added to that of an earlier consumer."""
        consumers = self._consumers[node]
        return bool(consumers) and all(
            consumer.name().startswith(_ALLOCATING_OPERATIONS)
            or _depends_on_any(consumer, set(consumers) - {consumer}, node._sequence_nr())
            for consumer in consumers
        )

    def _is_gate(self, module: nn.Module) -> bool:
        input_node, output_node = self._single_calls[module]
        return (
            bool(self._names[module])
            and output_node.name().startswith("Mul")
            and output_node in self._consumers[input_node]
            and any(isinstance(submodule, nn.Conv2d | nn.Linear) for submodule in module.modules())
        )

    def _find_only_consumer(self, node: Node, predicate: Callable[[nn.Module], bool]) -> nn.Module | None:
        if len(self._consumers[node]) != 1:
            return None
        return next(filter(predicate, self._modules_by_input[node]), None)

    def _is_foldable_norm(self, module: nn.Module) -> bool:
        is_frozen_norm = isinstance(module, nn.BatchNorm2d) and module.running_var is not None
        return is_frozen_norm and module in self._single_calls

    def _find_pattern(self, conv: nn.Module) -> FusionPattern:
        nodes = [self._single_calls[conv].output_node]
        norm = self._find_only_consumer(nodes[-1], self._is_foldable_norm)
        if norm:
            nodes += self._consumers[nodes[-1]]
        consumers = self._consumers[nodes[-1]]
        # Of two convolutions that feed one sum, the first is fused with it.
        has_residual = len(consumers) == 1 and _is_sum(consumers[0]) and consumers[0] not in self._fused_sums
        if has_residual:
            nodes += consumers
            self._fused_sums.update(consumers)
        activation = self._find_only_consumer(nodes[-1], InplaceActivation.can_replace)
        self._eliminated_nodes.update(nodes if activation else nodes[:-1])
        return FusionPattern(
            self._names[conv], self._names.get(norm), has_residual, self._names.get(activation)
        )


def _is_sum(node: Node) -> bool:
    return node.name() == "AddBackward0" and all(parent for parent, _ in node.next_functions)


def _find_consumers(output: Tensor) -> dict[Node, list[Node]]:
    consumers: dict[Node, list[Node]] = defaultdict(list)
    pending = [output.grad_fn] if output.grad_fn else []
    while pending:
        node = pending.pop()
        for parent, _ in node.next_functions:
            if parent:
                consumers[parent].append(node)
                if len(consumers[parent]) == 1:
                    pending.append(parent)
    return consumers


def _depends_on_any(node: Node, candidates: set[Node], min_sequence_number: int) -> bool:
    """Return whether any of `candidates`, all newer than `min_sequence_number`, is an ancestor of `node`."""
    visited: set[Node] = set()
    pending = [node]
    while pending and not visited & candidates:
        parents = {
            parent
            for parent, _ in pending.pop().next_functions
            if parent and parent._sequence_nr() > min_sequence_number
        }
        pending += parents - visited
        visited |= parents
    return bool(visited & candidates)
