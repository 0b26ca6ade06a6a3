"""`score_images` on other tools' images, against plain scripts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import advhub
import toy_models
from advhub.attacks import AttackWarning
from evaluation_helpers import read_image, run_transfer, skip_report

EPS = 8 / 255


def score(model, data, adversarial, **settings):
    defaults = {"eps": EPS, "progress": False, "report_images": False}
    return advhub.score_images({"a": model}, data, adversarial, **defaults | settings)


def score_incomplete(*arguments, **settings):
    with pytest.warns(AttackWarning, match="incomplete"):
        return score(*arguments, **settings)


def to_uint8_nhwc(images):
    return (images * 255).round().byte().permute(0, 2, 3, 1).numpy()


def save_images(directory, pixels, pattern="p{index:02}.png", labels=None):
    for index, image in enumerate(pixels):
        path = directory / pattern.format(index=index, label=None if labels is None else labels[index])
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return directory


def craft_fgsm(net, x, y):
    gradient = toy_models.compute_gradient(lambda x: F.cross_entropy(net(x), y), x)
    return (x + EPS * gradient.sign()).clamp(0, 1)


@pytest.fixture(scope="module")
def x_adv(net, x, y):
    return craft_fgsm(net, x, y)


@pytest.fixture(scope="module")
def expected_predictions(net, x_adv, y):
    predictions = toy_models.predict_labels(net, x_adv)
    assert 0 < (predictions != y).sum() < len(y)
    return predictions.tolist()


@pytest.fixture
def crafted(tmp_path, x_adv):
    return save_images(tmp_path / "crafted", to_uint8_nhwc(x_adv))


@pytest.mark.parametrize(("attack_name", "norm", "eps"), [("PGD", "linf", EPS), ("PGDL2", "l2", 0.7)])
def test_counts_equal_plain_script_on_torchattacks_file(
    attack_name, norm, eps, net, model, photos, x, y, tmp_path
):
    torchattacks = pytest.importorskip("torchattacks")
    attack = getattr(torchattacks, attack_name)(toy_models.make_cnn(), eps=eps, alpha=eps / 2, steps=3)
    path = tmp_path / "pgd.pt"
    attack.save([(x[:32], y[:32]), (x[32:], y[32:])], path, verbose=False, save_clean_inputs=True)
    saved = torch.load(path)["adv_inputs"]
    other = toy_models.make_cnn(drift=0.15)
    models = {"a": model, "b": advhub.load_model(other, device="cpu")}
    run = advhub.score_images(models, photos, path, eps=eps, norm=norm, sources="a", progress=False)
    for row, network in zip(run.results.itertuples(), (net, other), strict=True):
        is_correct = network(x).argmax(1) == y
        is_fooled = is_correct & (network(saved).argmax(1) != y)
        assert (row.successes, row.eligible) == (is_fooled.sum(), is_correct.sum())
        assert row.successes > 0
    assert run.results.white_box.tolist() == [True, False]
    assert not run.manifest["eight_bit"]


@pytest.mark.parametrize(
    "pattern",
    ["P{index:02}.PNG", "{label}/p{index:02}.bmp", "p{index:02}.JPEG.png", "out/adv_p{index:02}.tiff"],
)
def test_files_are_matched_by_name(pattern, model, photos, x_adv, y, expected_predictions, tmp_path):
    run = score(model, photos, save_images(tmp_path / "mi", to_uint8_nhwc(x_adv), pattern, y.tolist()))
    assert run.records.prediction.tolist() == expected_predictions
    (row,) = run.results.itertuples()
    assert (row.attack, row.source, row.white_box, row.adaptive) == ("mi", "external", False, False)
    assert np.isnan(row.gradients)


ARRAY_WRITERS = {
    "nchw.npy": lambda path, x: np.save(path, x.double().numpy()),
    "nhwc.npy": lambda path, x: np.save(path, to_uint8_nhwc(x)),
    "255.npy": lambda path, x: np.save(path, (x * 255).permute(0, 2, 3, 1).numpy()),
    "both.npz": lambda path, x: np.savez(path, x=x.numpy() * 0, x_adv=x.numpy(), y=np.arange(len(x))),
    "named.npz": lambda path, x: np.savez(path, **{f"p{i:02}.png": x[i].numpy() for i in range(39, -1, -1)}),
    "gradient.pt": lambda path, x: torch.save(x.clone().requires_grad_(), path),
    "tuple.PTH": lambda path, x: torch.save((x, torch.arange(len(x))), path),
    "batches.pt": lambda path, x: torch.save(list(x.split(16)), path),
    "names.pt": lambda path, x: torch.save(
        {"images": x.flip(0), "names": [f"p{index:02}" for index in range(39, -1, -1)]}, path
    ),
}


@pytest.mark.parametrize("name", ARRAY_WRITERS)
def test_array_files_give_the_same_result(name, model, photos, x_adv, expected_predictions, tmp_path):
    ARRAY_WRITERS[name](tmp_path / name, x_adv)
    assert score(model, photos, tmp_path / name).records.prediction.tolist() == expected_predictions


def test_array_data_matches_tensors_and_numbered_files(model, x, y, x_adv, expected_predictions, tmp_path):
    directory = save_images(tmp_path / "numbered", to_uint8_nhwc(x_adv), "{index}.png")
    run = score(model, (x, y), {"tensor": x_adv, "files": directory}, limit=20, baseline="files")
    assert run.records.prediction.tolist() == expected_predictions[:20] * 2


def test_rows_in_image_folder_order_match_class_directories(
    model, x, y, x_adv, expected_predictions, tmp_path
):
    data = save_images(tmp_path / "classes", to_uint8_nhwc(x), "{label}/p{index:02}.png", y.tolist())
    records = score(model, data, x_adv[y.argsort(stable=True)]).records
    records = records.sort_values("image", key=lambda names: names.str[2:])
    assert records.prediction.tolist() == expected_predictions


class _TouchOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_code_is_refused_and_not_run(model, photos, tmp_path):
    torch.save({"x_adv": _TouchOnLoad(tmp_path / "marker")}, tmp_path / "code.pt")
    with pytest.raises(advhub.InputError, match="pickled Python objects"):
        score(model, photos, tmp_path / "code.pt")
    assert not (tmp_path / "marker").exists()


def test_invalid_images_are_named_and_never_succeed(model, photos, crafted, x_adv, y, expected_predictions):
    fooled_indices = np.flatnonzero(np.array(expected_predictions) != y.numpy())
    missing, resized, ambiguous, over_budget, unreadable = (
        crafted / f"p{i:02}.png" for i in fooled_indices[:5]
    )
    missing.unlink()
    Image.open(resized).resize((14, 10)).save(resized)
    shutil.copy(ambiguous, ambiguous.with_suffix(".bmp"))
    Image.new("RGB", (28, 20)).save(over_budget)
    unreadable.write_bytes(b"")
    run = score_incomplete(model, photos, crafted, defenses="bit-depth")
    paths = {"missing": missing, "resized": resized, "ambiguous": ambiguous}
    paths |= {"over-budget": over_budget, "unreadable": unreadable}
    for status, path in paths.items():
        records = run.records[run.records.image == path.name]
        assert records.status.tolist() == [status] * 2
        assert not records.success.any()
        assert sum(path.name in error and status in error for error in run.errors) == 1
    assert len(run.errors) == 5
    assert run.results.successes[0] == len(fooled_indices) - 5


def test_flat_file_is_ambiguous_between_class_directories(model, x, y, x_adv, tmp_path):
    indices = [y.tolist().index(label) for label in (0, 1)]
    for index in indices:
        save_images(tmp_path / "data", to_uint8_nhwc(x[[index]]), f"{y[index]}/1.png")
    settings = {"check_accuracy": False}
    save_images(tmp_path / "flat", to_uint8_nhwc(x_adv[indices[:1]]), "1.png")
    run = score_incomplete(model, tmp_path / "data", tmp_path / "flat", **settings)
    assert run.records.status.tolist() == ["ambiguous"] * 2
    save_images(tmp_path / "nested", to_uint8_nhwc(x_adv[indices[:1]]), "0/1.png")
    run = score_incomplete(model, tmp_path / "data", tmp_path / "nested", **settings)
    assert run.records.status.tolist() == ["ok", "missing"]


def test_over_budget_message_names_the_cause(model, photos, x, x_adv, tmp_path):
    pixels = to_uint8_nhwc(x_adv)
    truncated = ((x_adv - 1e-6).clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).numpy()
    causes = {
        "Truncation": save_images(tmp_path / "truncated", truncated),
        "lossy": save_images(tmp_path / "jpeg", pixels, "p{index:02}.jpg"),
        "BGR": pixels[..., ::-1],
        "16-bit": x_adv.half(),
        "normalization": (x_adv - 0.45) / 0.22,
    }
    run = score_incomplete(model, photos, causes, limit=4)
    assert not run.results.successes.any()
    for cause, error in zip(causes, run.errors, strict=True):
        assert cause in error.partition(":")[2]
    assert "Rounding to 8 bits" in score_incomplete(model, photos, pixels, eps=0.03, limit=4).errors[0]


def test_8_bit_images_are_scored_unchanged_under_l2(model, photos, crafted, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    run = score(model, photos, crafted, eps=2, norm="l2", out=tmp_path / "run", save_images=True)
    for record in run.records.itertuples():
        assert torch.equal(read_image(tmp_path / "run" / record.file), read_image(crafted / record.image))


def test_budget_is_checked_at_the_stored_size(net, photos, crafted):
    run = score(advhub.load_model(net, size=16, device="cpu"), photos, crafted, check_accuracy=False)
    assert run.manifest["shape"] == [3, 20, 28]
    assert run.records.linf.max() == pytest.approx(EPS)


def test_images_that_were_all_resized_never_succeed(model, photos, x_adv, tmp_path):
    run = score_incomplete(model, photos, F.interpolate(x_adv, (10, 14), mode="area"))
    assert set(run.records.status) == {"resized"}
    assert "3x10x14" in run.errors[0]


@pytest.mark.parametrize("pipeline", ["stretch", "crop"])
def test_other_tools_resizing_is_inferred(pipeline, net, photos, y):
    transforms = pytest.importorskip("torchvision.transforms")
    resize = {
        "stretch": lambda image: image.resize((14, 14)),
        "crop": transforms.Compose([transforms.Resize(16), transforms.CenterCrop(14)]),
    }[pipeline]
    x = torch.stack(
        [transforms.ToTensor()(resize(Image.open(path))) for path in sorted(photos.glob("*.png"))]
    )
    x_adv = craft_fgsm(net, x, y)
    run = score(advhub.load_model(net, size=14, device="cpu"), photos, x_adv)
    assert run.records.clean_prediction.tolist() == net(x).argmax(1).tolist()
    assert run.records.prediction.tolist() == net(x_adv).argmax(1).tolist()
    assert pipeline in run.manifest["clean_resizing"]


def test_saved_targeted_run_scores_as_itself(model, photos, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    settings = {"targeted": True, "eps": "24/255", "defenses": "jpeg"}
    expected = run_transfer({"a": model}, photos, out=tmp_path / "run", save_images=True, **settings)
    actual = score(model, photos, tmp_path / "run" / "images", sources="a", **settings)
    columns = ["prediction", "goal", "success", "linf"]
    assert actual.records[columns].equals(expected.records[columns])
    assert actual.records.success.any()


def test_replaced_image_is_scored_again(model, photos, crafted, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    first = score(model, photos, crafted, out=tmp_path / "run")
    assert score(model, photos, crafted, out=tmp_path / "run").manifest == first.manifest
    shutil.copy(photos / first.records.image[first.records.success].iloc[0], crafted)
    second = score(model, photos, crafted, out=tmp_path / "run")
    assert second.results.successes[0] == first.results.successes[0] - 1


def test_repeated_clean_images_keep_their_own_counterparts(model, x, y, x_adv, tmp_path, monkeypatch):
    skip_report(monkeypatch)
    data = (x[:16].repeat(2, 1, 1, 1), y[:16].repeat(2))
    for _ in range(2):
        run = score(model, data, torch.cat([x_adv[:16], x[:16]]), out=tmp_path / "run")
        assert (run.records.linf > 0).tolist() == [True] * 16 + [False] * 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": None}, "needs eps"),
        ({"attacks": "bim"}, "attacks does not apply"),
        ({"targeted": True}, "target column"),
        ({"adversarial": torch.zeros(41, 3, 20, 28)}, "41 images without names"),
        ({"adversarial": {"cat": torch.zeros(3, 20, 28), "dog": torch.zeros(3, 20, 28)}}, "named like"),
        ({"adversarial": torch.zeros(40, 1680)}, r"shape \(40, 1680\)"),
    ],
)
def test_invalid_settings_are_refused(settings, message, model, x, y, x_adv):
    with pytest.raises(advhub.InputError, match=message):
        score(model, (x, y), **{"adversarial": x_adv} | settings)


def test_score_command_takes_flags_or_a_file(cli, photos, crafted, y, expected_predictions, tmp_path):
    flags = ["--model", "a=toy:a", "--data", photos, "--eps", "8/255", "--no-progress"]
    result = cli("score", *flags, "--adversarial", "mine=crafted", "--adversarial", "photos", "--json")
    assert result.exit_code == 0, result.output
    success_count = int((torch.tensor(expected_predictions) != y).sum())
    results = advhub.open_run("runs/score").results
    assert dict(zip(results.attack, results.successes, strict=True)) == {"mine": success_count, "photos": 0}
    assert [row["successes"] for row in json.loads(result.stdout)["results"]] == [success_count, 0]
    assert (tmp_path / "runs/score/report.html").exists()

    (tmp_path / "study").mkdir()
    settings = "models: {a: 'toy:a'}\ndata: ../photos\nadversarial: ../crafted\neps: 4/255\n"
    (tmp_path / "study/entry.yaml").write_text(settings)
    result = cli("score", "study/entry.yaml", "--no-progress")
    assert result.exit_code == 3
    assert "40 of 40 images are over-budget" in result.output
    assert "kind: score" in cli("run", "study/entry.yaml").output
