"""An audit's figures, also where gradients are masked."""

import numpy as np
import pytest
import torch
from torch import nn

import advhub
import toy_models
from advhub.attacks import AttackWarning
from audit_helpers import EPS, get_failed_checks, run_audit


@pytest.fixture(scope="module")
def unmasked_run(net, x, y):
    return run_audit(net, (x, y))


def test_unmasked_model_passes_every_check_and_converges(unmasked_run):
    assert unmasked_run.results.attack.tolist() == ["auto-whitebox", "worst-case"]
    assert 0.1 < unmasked_run.headline.robust_accuracy.item() < 0.9
    assert unmasked_run.checks.status.tolist() == ["passed"] * 10
    assert unmasked_run.headline.verdict.item() == "converged"
    assert unmasked_run.stages.broken.sum() == unmasked_run.headline.successes.item()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_curve_and_median_distance_match_a_linear_model(norm):
    network, x, y = toy_models.make_linear_problem(count=41)
    distances = toy_models.compute_linear_distances(network, x, norm)
    eps_values = (distances.quantile(torch.tensor([0.81, 0.21, 0.51])) * 1.001).tolist()
    headline = run_audit(network, (x, y), eps=eps_values, norm=norm).headline
    assert headline.eps.tolist() == sorted(eps_values)
    assert headline.robust_accuracy.tolist() == pytest.approx(
        [float((distances > eps).float().mean()) for eps in sorted(eps_values)]
    )
    assert headline.median_distance.tolist() == pytest.approx([float(distances.median())] * 3, rel=0.03)
    assert headline.verdict.tolist() == ["converged"] * 3


def test_eps_sweep_skips_broken_images(model, x, y):
    batch_sizes = []

    def attack_small_eps(model, x, y, *, eps, **settings):
        batch_sizes.append(len(x))
        return advhub.attack("bim")(model, x, y, eps=eps) if eps < 0.04 else x

    run = run_audit(model, (x[:16], y[:16]), eps=[0.03, 0.05], attacks=attack_small_eps)
    small, large = run.results.query("attack == 'attack_small_eps'").itertuples()
    assert batch_sizes == [16, 16 - small.successes]
    assert large.robust_accuracy == small.robust_accuracy < 1


def test_worst_case_is_selected_for_each_image(net, x, y, tmp_path):
    def make_partial_attack(parity):
        return lambda model, x, y, *, eps, **_: advhub.attack("bim")(model, x, y, eps=eps).where(
            (torch.arange(len(x), device=x.device) % 2 == parity).view(-1, 1, 1, 1), x
        )

    attacks = {"even": make_partial_attack(0), "odd": make_partial_attack(1)}
    run = run_audit(net, (x, y), attacks=attacks, out=tmp_path, save_images=True)
    even_count, odd_count, worst_count = run.results.successes
    assert worst_count == even_count + odd_count > max(even_count, odd_count)
    records = run.records.query("attack == 'worst-case'")
    saved = torch.stack([torch.from_numpy(np.load(tmp_path / file)) for file in records.file])
    assert toy_models.predict_labels(net, saved).tolist() == records.prediction.tolist()
    assert (saved - x).abs().max() == pytest.approx(EPS, abs=1e-6)  # floats, not on the 8-bit grid


# A failed check adds auto-whitebox to `pgd`, so each masking needs only one of the two `attacks` values.
@pytest.mark.parametrize(
    ("masking", "check", "attacks"),
    [
        ({"after": lambda z: z * 1000}, "logits do not saturate", ["pgd"]),
        ({"before": lambda x: (x * 255).round() / 255}, "gradients are not zero", ["pgd"]),
        ({"before": lambda x: x.detach()}, "gradients exist", ["pgd"]),
        ({"after": torch.no_grad()(lambda z: z * 2)}, "gradients exist", []),
        ({"after": lambda z: z.data}, "gradients exist", []),
        ({"before": lambda x: (x * 255).round().byte() / 255}, "gradients exist", []),
        (
            {"before": lambda x: torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device)},
            "gradients exist",
            [],
        ),
    ],
)
def test_masked_gradients_do_not_raise_robust_accuracy(net, x, y, unmasked_run, masking, check, attacks):
    run = run_audit(toy_models.PrePostProcessed(net, **masking), (x, y), attacks=attacks)
    assert run.headline.robust_accuracy.item() <= unmasked_run.headline.robust_accuracy.item() + 0.03
    assert check in get_failed_checks(run)
    assert run.headline.verdict.item() == "converged"
    assert not run.errors


@pytest.mark.parametrize("operation", ["round", "stop_gradient"])
def test_masked_keras_model_does_not_raise_robust_accuracy(net, x, y, unmasked_run, operation):
    pytest.importorskip("tensorflow")
    from advhub_plugins.tensorflow.runtime import keras, tf

    masking = keras.layers.Lambda(getattr(tf, operation))
    network = keras.Sequential([keras.Input((None, None, 3)), masking, toy_models.make_keras_equivalent(net)])
    run = run_audit(advhub.load_model(network, input_range=(0, 255)), (x, y))
    assert run.headline.robust_accuracy.item() <= unmasked_run.headline.robust_accuracy.item() + 0.03
    assert "gradients are not zero" in get_failed_checks(run)


def test_crashed_attack_never_counts_as_robustness(model, x, y, unmasked_run):
    with pytest.warns(AttackWarning):
        run = run_audit(model, (x, y), attacks={"bad": lambda *_, **__: 1 / 0, "good": "auto-whitebox"})
    assert run.headline.errors.item() == len(x) - unmasked_run.headline.successes.item()
    assert run.headline.robust_accuracy.item() == 0
    assert run.headline.verdict.item() == "not-converged"


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_defense_is_attacked_adaptively_and_ignored(net, x, y, is_wrapped):
    defense = "flip+gaussian-blur(sigma=2)+bit-depth"
    if is_wrapped:
        run = run_audit(advhub.defend(net, defense), (x, y))
    else:
        run = run_audit(net, (x, y), defenses=defense)
    accuracy = run.results.query("defense != 'none' or @is_wrapped").set_index("attack").robust_accuracy
    assert (
        accuracy["worst-case"] <= accuracy["auto-whitebox"] < accuracy["auto-whitebox (ignoring the defense)"]
    )
    assert any("BPDA" in note for notes in run.manifest["tried"].values() for note in notes)


class RandomMisclassification(nn.Module):
    """Changes the prediction with probability 0.4, whatever the input."""

    def forward(self, logits):
        return logits.where(torch.rand_like(logits[:, :1]) > 0.4, logits.roll(1, 1))


def test_random_model_is_scored_over_draws(net):
    x = toy_models.make_images(200)
    y = toy_models.predict_labels(net, x)
    network = nn.Sequential(net, RandomMisclassification())
    run = advhub.transfer({"a": network}, (x, y), eps=0, attacks="fgsm", progress=False)
    assert run.results.draws.item() == 5
    assert run.results.clean_accuracy.item() == pytest.approx(0.6, abs=0.04)
    assert run.records.correct.mean() == pytest.approx(run.results.clean_accuracy.item())


def test_eot_breaks_a_random_defense(net, x, y):
    run = run_audit(net, (x, y), eps=0.2, defenses="resize-pad+noise")
    assert run.headline.robust_accuracy.max() < 0.05
    assert run.checks.query("check == 'outputs are not random'").status.tolist() == ["passed", "failed"]
    assert run.headline.verdict.tolist() == ["converged"] * 2


def test_audit_cli_reports_ensemble_results(cli, photos):
    models = ("--model", "a=toy:a", "--model", "b=toy:b", "--source", "a+b")
    result = cli("audit", *models, "--data", "photos", "--eps", "2/255", "--eps", "0.001")
    assert result.exit_code == 0, result.stderr
    run = advhub.open_run("runs/audit")
    assert run.headline.target.tolist() == ["a+b"] * 2
    assert f"a+b keeps {run.headline.robust_accuracy.iloc[1]:.0%}"[:-2] in result.stdout
    assert run.headline.verdict.iloc[1] in result.stdout
    assert len(run.checks) == 10
