from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import advhub
from advhub import InputError
from advhub.recipes import Recipe
from advhub.training import loop
from advhub.training.runner import TrainingWarning
from advhub.training.validation import has_overfitted_catastrophically, resists_one_step_only
from training_helpers import (
    QUIET,
    compute_exact_robust_accuracy,
    flatten_weights,
    make_convolutional_network,
    make_linear_network,
    make_task,
)

DATA = make_task()
SHORT = QUIET | {"epochs": 3, "batch_size": 64, "audit_count": 0}


@pytest.mark.parametrize(
    ("method", "is_robust"),
    [
        ("standard", False),
        ("pgd-at", True),
        ("fast-at", True),
        ("trades(steps=2)", True),
        ("pgd-at(attack='mi-fgsm(steps=2)')", True),
    ],
)
def test_adversarial_methods_learn_the_robust_feature(method, is_robust):
    settings = QUIET | {"epochs": 8, "batch_size": 32, "learning_rate": 0.2, "validation_count": 0}
    trained = advhub.train_model(make_linear_network(), DATA, method=method, **settings)
    accuracy = compute_exact_robust_accuracy(trained, *make_task(1000, seed=1))
    assert accuracy > 0.85 if is_robust else accuracy < 0.1


def test_the_original_is_unchanged_and_frozen_layers_stay_frozen():
    network = make_convolutional_network(nn.BatchNorm2d(4))
    network[:2].requires_grad_(False)
    before = flatten_weights(network)
    with torch.no_grad():
        trained = advhub.train_model(network, DATA, **SHORT)
    assert torch.equal(flatten_weights(network), before)
    assert network.training
    assert network[-1].weight.grad is None
    assert not trained.training
    assert trained[0].weight.is_contiguous()
    assert torch.equal(flatten_weights(trained[:2]), flatten_weights(network[:2]))
    assert not torch.equal(trained[-1].weight, network[-1].weight)


def test_batch_norm_sees_only_the_updates():
    network = make_convolutional_network(nn.BatchNorm2d(4)).eval().requires_grad_(False)
    trained = advhub.train_model(network, DATA, validation_count=0, **SHORT)
    assert trained[1].num_batches_tracked == 3 * 4


class _EvaluationSoftmax(nn.Sequential):
    def forward(self, x):
        logits = self[1](self[0](x).view(len(x), -1))  # `view` fails on channels-last tensors
        return logits if self.training else logits.softmax(1)


def test_output_activations_and_memory_formats_do_not_change_the_result():
    network = make_convolutional_network()
    expected = advhub.train_model(nn.Sequential(network[0], nn.Flatten(), network[-1]), DATA, **SHORT)
    for variant in (
        nn.Sequential(network[0], nn.Flatten(), network[-1], nn.Softmax(1)),
        _EvaluationSoftmax(network[0], network[-1]),
    ):
        actual = flatten_weights(advhub.train_model(variant, DATA, **SHORT))
        torch.testing.assert_close(actual, flatten_weights(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("interval_seconds", [0, 300])
def test_an_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch, interval_seconds):
    network = make_convolutional_network(nn.BatchNorm2d(4), nn.Dropout(0.2))
    expected = advhub.train_model(network, DATA, **SHORT)
    monkeypatch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", interval_seconds)
    update_weights = loop.TrainingLoop._update_weights
    steps = []

    def update_or_interrupt(self, *arguments):
        steps.append(self.state.step)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return update_weights(self, *arguments)

    monkeypatch.setattr(loop.TrainingLoop, "_update_weights", update_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        advhub.train_model(network, DATA, out=tmp_path, **SHORT)
    actual = advhub.train_model(network, DATA, out=tmp_path, **SHORT)
    assert steps[7:] == list(range(4 if interval_seconds else 6, 12))
    assert torch.equal(flatten_weights(actual), flatten_weights(expected))
    with pytest.raises(InputError, match=r"differs in eps \(0.1 against 0.2\), initial weights"):
        advhub.train_model(expected, DATA, out=tmp_path, **SHORT | {"eps": 0.2})


def test_the_output_directory_has_the_model_the_curve_and_an_audit(tmp_path):
    standard = make_linear_network()
    standard[1].weight.data = torch.outer(torch.tensor([-1.0, 1]), (-1.0) ** torch.arange(16))
    settings = QUIET | {"epochs": 4, "batch_size": 16, "learning_rate": 0.5}
    trained = advhub.train_model(standard, DATA, out=tmp_path, **settings)
    saved = make_linear_network()
    saved.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert torch.equal(flatten_weights(saved), flatten_weights(trained))
    curve = pd.read_csv(tmp_path / "learning_curve.csv")
    assert list(curve.epoch) == [1, 2, 3, 4]
    assert curve[curve.is_best].pgd_accuracy.item() == curve.pgd_accuracy.max()
    run = advhub.open_run(tmp_path)
    indices = [int(Path(name).stem) for name in run.records.image.unique()]
    for row, network in zip(run.headline.itertuples(), (standard, trained), strict=True):
        assert row.robust_accuracy == compute_exact_robust_accuracy(
            network, DATA[0][indices], DATA[1][indices]
        )
    assert run.headline.set_index("target").robust_accuracy.diff()["after"] > 0.5
    assert "Learning curve" in (tmp_path / "report.html").read_text()


def test_held_out_images_are_never_trained_on(tmp_path):
    seen = {"training": set(), "validation": set()}

    class RecordingRecipe(Recipe):
        def create_inputs(self, problem, context, progress):
            seen["training"].update(problem.inputs[:, 0, 1, 1].tolist())
            return problem.inputs

        def create_validation_inputs(self, problem, context):
            seen["validation"].update(problem.inputs[:, 0, 1, 1].tolist())
            return problem.inputs

    advhub.train_model(make_linear_network(), DATA, method=RecordingRecipe(), epochs=1, out=tmp_path, **QUIET)
    indices = [int(Path(name).stem) for name in advhub.open_run(tmp_path).records.image.unique()]
    parts = [*seen.values(), set(DATA[0][indices, 0, 1, 1].tolist())]
    assert list(map(len, parts)) == [224, 16, 16]
    assert len(set.union(*parts)) == 256


def test_a_collapse_stops_the_training_and_keeps_the_best_weights(monkeypatch):
    accuracies = iter([(0.5, 0.45), (0.6, 0.55), (0.95, 0.01)])
    weights = []

    def measure_accuracies(model, *_):
        weights.append(flatten_weights(model.network.original_module))
        fgsm, pgd = next(accuracies)
        return {"clean_accuracy": 0.9, "fgsm_accuracy": fgsm, "pgd_accuracy": pgd, "selection_accuracy": pgd}

    monkeypatch.setattr(loop, "measure_accuracies", measure_accuracies)
    with pytest.warns(TrainingWarning, match="Catastrophic overfitting in epoch 3.* 55.0% to 1.0%"):
        trained = advhub.train_model(
            make_linear_network(), DATA, validation_count=100, **SHORT | {"epochs": 9}
        )
    assert torch.equal(flatten_weights(trained), weights[1])


def test_overfitting_is_not_concluded_from_sampling_noise():
    records = [{"fgsm_accuracy": 0.6, "pgd_accuracy": 0.5}, {"fgsm_accuracy": 0.7, "pgd_accuracy": 0.1}]
    assert has_overfitted_catastrophically(records, 200)
    assert not has_overfitted_catastrophically(records, 10)
    assert not has_overfitted_catastrophically(records[1:], 200)
    assert [resists_one_step_only(record, 200) for record in records] == [False, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": None}, "needs a budget above 0"),
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": [0.1, 0.2]}, "one eps"),
        ({"method": "trade"}, "Did you mean 'trades'"),
        ({"epoch": 2}, "Did you mean 'epochs'"),
        ({"sigma": 0.5}, "Unknown setting 'sigma'"),
        ({"method": "ensemble-at"}, "needs 'sources'"),
        ({"steps": 2, "attack": "pgd"}, "not both"),
        ({"validation_count": 255}, "validation_count=255"),
        ({"learning_rate": 1e38, "optimizer": "sgd", "weight_decay": 1}, "Lower learning_rate"),
        ({"model": lambda x: x.flatten(1), "framework": "pytorch"}, "no parameters"),
        ({"model": lambda x: np.tanh(x.reshape(len(x), -1)), "framework": "numpy"}, "No plugin trains"),
        ({"model": advhub.defend(make_linear_network(), "median")}, "one undefended network"),
        ({"model": make_linear_network().half()}, "float32 weights"),
        ({"data": (DATA[0], DATA[1] * 0)}, "have the class 0"),
    ],
)
def test_invalid_input_is_named(settings, message):
    settings = {"model": make_linear_network(), "data": DATA} | SHORT | settings
    if "framework" in settings:
        settings["model"] = advhub.load_model(
            settings["model"], framework=settings.pop("framework"), input_range=(0, 1)
        )
    with pytest.raises(InputError, match=message):
        advhub.train_model(**settings)


def test_gaussian_training_ends_with_a_certification(tmp_path):
    settings = {"sigma": 0.1, "epochs": 2, "batch_size": 32, "learning_rate": 0.2, "progress": False}
    advhub.train_model(
        make_linear_network(), DATA, method="gaussian", audit_count=8, out=tmp_path, **settings
    )
    accuracies = advhub.open_run(tmp_path).results.set_index(["target", "radius"]).certified_accuracy
    assert accuracies["after", 0.1] > accuracies["before", 0.1]


def test_a_failed_audit_does_not_lose_the_model(tmp_path):
    settings = SHORT | {"audit_count": None, "test_data": (DATA[0], DATA[1] + 7), "out": tmp_path}
    with pytest.warns(TrainingWarning, match="The final evaluation failed"):
        trained = advhub.train_model(make_linear_network(), DATA, **settings)
    assert torch.equal(torch.load(tmp_path / "model.pt")["1.weight"], trained[1].weight)


def test_a_foreign_model_file_is_not_overwritten(tmp_path):
    (tmp_path / "model.pt").write_text("mine")
    with pytest.raises(InputError, match=r"contains model\.pt, but no checkpoint"):
        advhub.train_model(make_linear_network(), DATA, out=tmp_path, **SHORT)
    assert (tmp_path / "model.pt").read_text() == "mine"


def test_the_command_trains_from_a_file_with_sources_and_resumes(cli, photos, tmp_path):
    (tmp_path / "harden.yaml").write_text(
        "models: [toy:a, toy:b]\ndata: photos\nmethod: ensemble-at\neps: 4/255\nepochs: 1\naudit-count: 0"
    )
    for _ in range(2):
        result = cli("train", "harden.yaml", "--epochs", 2, "--attack", "bim(steps=2)")
        assert result.exit_code == 0, result.output
        assert "runs/harden/model.pt" in result.output
    assert "Epoch" not in result.output
    assert len(pd.read_csv("runs/harden/learning_curve.csv")) == 2
    result = cli("train", "harden.yaml", "--method", "trades")
    assert result.exit_code == 2
    assert "Training takes one model, not a, b" in result.output
