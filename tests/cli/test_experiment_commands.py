"""`advhub transfer` and `advhub run`."""

import pandas as pd
import pytest

import advhub

COLUMNS = "attack eps source target defense images eligible successes rate rate_low rate_high clean_accuracy"
TRANSFER_COMMAND = ["transfer", "--model", "a=toy:a", "--model", "b=toy:b", "--data", "photos"]


def test_flags_yaml_and_python_give_equal_results(cli, photos, tmp_path):
    flags = ["--source", "a+b", "--fusion", "losses", "--weights", "1,2", "--attack", "pgd(steps=3)"]
    outcome = cli(*TRANSFER_COMMAND, *flags, "--source", "a", "--eps", "8/255", "--out", "flags")
    assert outcome.exit_code == 0
    (tmp_path / "study").mkdir()
    (tmp_path / "study/experiment.yaml").write_text(
        "Models: {a: 'toy:a', b: {source: 'toy:b', channels: 3}}\n"
        "data: ../photos\nsources: [a+b, a]\nfusion: Losses\nweights: [1, 2]\n"
        "attacks: pgd(steps=3)\neps: 8/255\nsave-images: true\nlimit:\n",
        "utf-16",
    )
    assert cli("run", "study/experiment.yaml").exit_code == 0
    settings = {"sources": ["a+b", "a"], "fusion": "losses", "weights": [1, 2], "attacks": ["pgd(steps=3)"]}
    run = advhub.transfer({"a": "toy:a", "b": "toy:b"}, photos, eps=8 / 255, **settings)
    columns = [*COLUMNS.split(), "robust_accuracy", "rmsd"]
    for directory in ("flags", "runs/experiment"):
        pd.testing.assert_frame_equal(
            pd.read_csv(f"{directory}/results.csv")[columns], run.results[columns], check_dtype=False
        )
    white_box_rate, held_out_rate = (f"{rate:.0%}" for rate in run.results.rate[2:])
    assert any(
        line.split()[:3] == ["a", f"[{white_box_rate}]", held_out_rate]
        for line in outcome.stdout.splitlines()
    )


def test_trials_override_the_shared_settings(cli, photos, tmp_path):
    (tmp_path / "experiment.yaml").write_text(
        "models: [a=toy:a, b=toy:b]\ndata: photos\nsources: a\nattacks: fgsm\neps: [4/255, 8/255]\n"
        "trials:\n- {}\n- {leave-one-out: true, targeted: true, eps: null, attacks: fg(rmsd=5)}\n"
    )
    cases = advhub.run("experiment.yaml").results.drop_duplicates("case")
    assert cases.case.tolist() == [
        "a_fgsm_eps0.01569",
        "a_fgsm_eps0.03137",
        "b_fg-rmsd-5-_targeted",
        "a_fg-rmsd-5-_targeted",
    ]


def test_transfer_has_default_attack_and_output_directory(cli, photos):
    assert cli(*TRANSFER_COMMAND, "--eps", "16/255", "--limit", "8").exit_code == 0
    assert set(advhub.open_run("runs/transfer").results.attack) == {"auto-transfer"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--eps 8", "Did you mean 8/255?"),
        ("--eps 0.001", "less than 1/255"),
        ("--eps eight", "not a number"),
        ("", "needs a budget"),
        ("--eps .1 --attack mifgsm", "Did you mean 'mi-fgsm'?"),
        ("--eps .1 --attack pgd(step=3)", "Did you mean 'steps'?"),
        ("--eps .1 --attack pgd(steps=0)", "Bad 'steps'"),
        ("--eps .1 --attack pgd(steps=print(1))", "Cannot read"),
        ("--eps .1 --defense bitdepth", "Did you mean 'bit-depth'?"),
        ("--eps .1 --metric nope", "Unknown metric"),
        ("--eps .1 --model c=tim:resnet18", "Did you mean 'timm'?"),
        ("--eps .1 --model a=toy:b", "Two models are called 'a'"),
        ("--eps .1 --model c=toy:seven", "b has 5, c has 7"),
        ("--eps .1 --source a+c", "Unknown source model 'c'"),
        ("--eps .1 --source a+b --weights 1,2,3", "each of the 2"),
        ("--eps .1 --source a --leave-one-out", "not both"),
        ("--eps .1 --fusion mean", "Bad 'fusion'"),
        ("--eps .1 --limit 0", "Bad 'limit'"),
        ("--eps .1 --targets 9", "outside 0 to 4"),
        ("--eps .1 --device cuda:99", "cuda:99"),
        ("--eps .1 --data nowhere", "does not exist"),
        ("--eps .1 --out photos", "data directory"),
        ("--eps .1 --out photos/p00.png/run", "not a writable directory"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(cli, photos, tmp_path, arguments, message):
    outcome = cli(*TRANSFER_COMMAND, *arguments.split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr
    assert not list(tmp_path.rglob("manifest.json"))


def test_error_names_every_unreadable_image(cli, photos):
    (photos / "p03.png").write_text("not an image")
    (photos / "p39.png").write_bytes((photos / "p39.png").read_bytes()[:200])
    outcome = cli(*TRANSFER_COMMAND, "--eps", "8/255")
    assert outcome.exit_code == 2
    assert "p03.png" in outcome.stderr
    assert "p39.png" in outcome.stderr


def test_transfer_rejects_one_based_labels(model, x, y):
    with pytest.raises(advhub.InputError, match="count from 1"):
        advhub.transfer({"a": model}, (x[y < 4], y[y < 4] + 1), eps=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold settings"),
        ("eps: 1\neps: 2", "given twice"),
        ("a: [", "Cannot read"),
        ("eps: 1\n\nattack: pgd", "line 3: Unknown setting 'attack'. Did you mean 'attacks'?"),
        ("trials:\n- {}\n- {nrom: l2}", "line 3: Unknown setting 'nrom'. Did you mean 'norm'?"),
        ("eps: " + "[" * 99 + "]" * 99, "nested more than"),
        ("a: &a [*a]", "values"),
        ("a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "values"),
        ("data: x", "needs 'models'"),
        ("data: !!python/name:os.system", "Cannot read"),
    ],
)
def test_run_rejects_invalid_experiment_file(cli, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    outcome = cli("run", "bad.yaml")
    assert outcome.exit_code == 2
    assert message in outcome.stderr
