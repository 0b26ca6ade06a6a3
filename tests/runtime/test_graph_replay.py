"""The logic around CUDA graphs, on the CPU, with a graph emulated by replaying recorded operations."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import advhub
from advhub.attacks import AttackProblem
from advhub.models import Model
from advhub.runtime import CapturedGraph, ExecutionContext, record_passes
from advhub.threats import create_threat_model
from advhub_plugins.pytorch.optimized.cuda_graphs import GraphedFunction
from attack_helpers import is_misclassified
from toy_models import compute_gradient


class EmulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it freezes Python values and tensor addresses, and its capture has no effect."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []
        self.replay_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function._schema.is_mutable:
            destination = kwargs.get("out", args[0])
            self.overwritten.append((destination, destination.clone()))
        output = function(*args, **kwargs)
        if not function.is_view:
            self.operations.append((function, args, kwargs, output))
        return output

    def undo_writes(self):
        for tensor, previous_value in reversed(self.overwritten):
            tensor.data.copy_(previous_value)

    def replay(self):
        self.replay_count += 1
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for function, args, kwargs, output in self.operations:
                result = function(*args, **kwargs)
                for destination, value in zip(tree_leaves(output), tree_leaves(result), strict=True):
                    if isinstance(destination, torch.Tensor):
                        destination.copy_(value)


@pytest.fixture
def graphs(monkeypatch):
    """Make the CPU take the GPU's code paths, and collect the captured graphs."""
    graphs = []

    def capture_graph(function, device, pool=None):
        with EmulatedGraph() as graph:
            output = function()
        graph.undo_writes()
        graphs.append(graph)
        return CapturedGraph(graph, output)

    def run_without_synchronization(function):
        function()
        return False

    for module in ("advhub.attacks.step_executor", "advhub_plugins.pytorch.optimized.cuda_graphs"):
        monkeypatch.setattr(f"{module}.capture_graph", capture_graph)
        monkeypatch.setattr(f"{module}.run_and_detect_synchronization", run_without_synchronization)
    monkeypatch.setattr("advhub.attacks.engine._is_on_accelerator", lambda _: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return graphs


class CountedModel(Model):
    is_capturable = False

    def __init__(self, network, is_capturable):
        super().__init__()
        self.network = network
        self.is_capturable = is_capturable

    def forward(self, x, original_size=None):
        logits = self.network(x)
        record_passes([logits])
        return logits


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 1.0)])
@pytest.mark.parametrize("name", ["pgd", "mi-fgsm", "apgd", "fmn"])
def test_replayed_steps_equal_eager_steps(graphs, net, x, y, name, norm, eps):
    attack = advhub.attack(name, steps=45)
    replayed, eager = (
        attack.generate(
            AttackProblem.from_inputs(
                CountedModel(net, is_capturable), x[:20], y[:20], create_threat_model(norm, eps)
            ),
            ExecutionContext(),
        )
        for is_capturable in (True, False)
    )
    assert sum(graph.replay_count for graph in graphs) >= 5
    assert torch.equal(replayed.x_adv, eager.x_adv)
    assert torch.equal(replayed.gradient_count, eager.gradient_count)


@pytest.mark.parametrize("name", ["apgd(steps=20)", "fmn(steps=20)"])
def test_delayed_compaction_finds_the_same_successes(request, model, net, x, y, name):
    expected = is_misclassified(net, advhub.attack(name)(model, x, y, eps=0.03), y)
    request.getfixturevalue("graphs")
    assert 0 < expected.sum() < len(x)
    assert torch.equal(is_misclassified(net, advhub.attack(name)(model, x, y, eps=0.03), y), expected)


def test_graphed_function_supports_interleaved_and_repeated_backward_passes(graphs, net, x):
    function = GraphedFunction(net)
    for start in range(4):
        leaves = [batch.clone().requires_grad_() for batch in x[start : start + 17].split([3, 4, 10])]
        totals = [function(leaf).sin().sum() for leaf in leaves]
        for total, leaf in 2 * list(zip(totals, leaves, strict=True)):
            (gradient,) = torch.autograd.grad(total, leaf, retain_graph=True)
            torch.testing.assert_close(gradient, compute_gradient(lambda images: net(images).sin(), leaf))
        with torch.no_grad():
            torch.testing.assert_close(function(leaves[0]), net(leaves[0]))
    assert function.graph_count == 3
    assert all(graph.replay_count for graph in graphs)
