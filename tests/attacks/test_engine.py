"""The step engine: its parts combine freely, and a step never reads a tensor on the host."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import advhub
import toy_models
from advhub.attacks import AdversarialTracker, AttackProblem, Iterative, StepEngine, losses, updates, views
from advhub.criteria import Criterion
from advhub.models import Model
from advhub.runtime import ExecutionContext
from advhub.threats import create_threat_model
from advhub_plugins.whitebox.apgd import run_apgd
from attack_helpers import is_misclassified, make_fast_attack


class MetaModel(Model):
    """On the meta device, mixing in a CPU tensor fails, and so does reading a value on the host."""

    def __init__(self):
        super().__init__()
        self.network = toy_models.make_cnn().to("meta")

    def forward(self, x, original_size=None):
        return self.network(x)


@pytest.mark.parametrize(
    "name",
    [
        "pgd",
        "ni-fgsm",
        "di-fgsm",
        "ti-fgsm",
        "si-fgsm",
        "admix",
        "dem",
        "vmi-fgsm",
        "pgn",
        "sia",
        "bsr",
        "logit",
        "ops",
        "everywhere(probability=0)",
        "optimization",
    ],
)
def test_iterative_steps_stay_on_the_device(monkeypatch, x, y, name):
    monkeypatch.setattr(ExecutionContext, "create_generator", lambda *_: torch.Generator())
    y = y[:2].to("meta")
    problem = AttackProblem(MetaModel(), x[:2].to("meta"), y, Criterion(y), create_threat_model("linf", 0.1))
    x_adv = make_fast_attack(name).run_all_steps(problem, ExecutionContext()).x_adv
    assert (x_adv.device.type, x_adv.shape) == ("meta", x[:2].shape)


class HostReadRecorder(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_masked_index = function is torch.ops.aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if is_masked_index or function in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
        ):
            self.operations.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "name", ["apgd(steps=8)", "apgd(steps=8, rivals=1)", "fmn(steps=8)", "orthogonal-pgd(steps=8)"]
)
def test_tracked_steps_do_not_read_tensors_on_the_host(monkeypatch, net, x, y, name, norm):
    recorder = HostReadRecorder()
    run_step = StepEngine._run_step
    steps = []

    def run_recorded_step(engine, state, *arguments):
        steps.append(state.step)
        with recorder:
            run_step(engine, state, *arguments)

    model = Model()
    model.forward = lambda x, original_size=None: net(x)
    monkeypatch.setattr(StepEngine, "_run_step", run_recorded_step)
    # Its one check on the host is made on a CPU only.
    monkeypatch.setattr("advhub.attacks.engine._zero_non_finite_rows", lambda gradient, buffers: gradient)
    monkeypatch.setattr("advhub.attacks.result.AttackResult.warn_about_failures", lambda _: None)
    advhub.attack(name)(model, x, y, eps=0.01, norm=norm)
    assert max(steps) >= 7
    assert not recorder.operations


def test_early_stop_combines_with_transforms_and_momentum(model, net, x, y):
    attack = Iterative(
        steps=20,
        reach=2,
        views=[views.diverse()],
        updates=[updates.l1_normalise, updates.momentum(), updates.steepest],
    )
    problem = AttackProblem.from_inputs(model, x, y, create_threat_model("linf", 0.05))
    full = attack.generate(problem, ExecutionContext())
    stopped = replace(attack, early_stop=True).generate(problem, ExecutionContext())
    is_success = is_misclassified(net, stopped.x_adv, y)
    assert is_success.sum() >= is_misclassified(net, full.x_adv, y).sum() - 1
    assert is_success.tolist() == [stage == "iterative" for stage in stopped.stage]
    assert stopped.gradient_count[is_success].mean() < 15
    assert stopped.gradient_count[~is_success].tolist() == pytest.approx([21] * int((~is_success).sum()))


def test_apgd_accepts_input_transforms(model, net, x, y):
    problem = AttackProblem.from_inputs(model, x, y, create_threat_model("linf", 0.05))
    tracker = AdversarialTracker(problem, ExecutionContext())
    sample_indices = tracker.active_indices
    objective = tracker.make_objective(losses.margin, sample_indices)
    run_apgd(tracker, sample_indices, objective, 20, views=[views.diverse(probability=1)])
    reference = advhub.attack("bim")(model, x, y, eps=0.05)
    assert torch.equal(is_misclassified(net, tracker.x_best, y), ~tracker.is_active)
    assert (~tracker.is_active).sum() >= is_misclassified(net, reference, y).sum() - 2


@pytest.mark.parametrize(
    "name",
    [
        "rotate",
        "swirl",
        "distort",
        "shift",
        "median",
        "gaussian-blur",
        "edges",
        "noise",
        "standardise",
        "bit-depth",
        "resize-pad",
    ],
)
def test_defenses_stay_on_the_device(x, name):
    assert advhub.defend(MetaModel(), name).defense(x.to("meta")).device.type == "meta"
