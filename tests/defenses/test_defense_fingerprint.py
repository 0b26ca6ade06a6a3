"""A defense's fingerprint changes with its state, and only then."""

import sys

import pytest
import torch

import advhub
import toy_models

PLUGIN = """
advhub_defenses = hookimpl(lambda: [Entry(name, f"purifiers:{name}") for name in ("trained", "delegated")])

def trained(weights: str):
    import torch
    module = torch.nn.Conv2d(3, 3, 1, bias=False)
    module.load_state_dict(torch.load(weights))
    return module

def delegated():
    import purifier_helper
    return purifier_helper.purify
"""


def compute_fingerprint(model, x):
    return model.compute_fingerprint(x.shape[1:])


@pytest.mark.parametrize("defense", ["jpeg+median", "gaussian-blur", "resize-pad", "vote-detector"])
def test_fingerprint_is_stable_across_instances_and_attacks(model, x, y, defense):
    expected = compute_fingerprint(advhub.defend(model, defense), x)
    defended_model = advhub.defend(model, defense)
    advhub.attack("fgsm")(defended_model, x[:2], y[:2], eps=0.1)
    assert expected is not None
    assert compute_fingerprint(defended_model, x) == expected
    assert compute_fingerprint(advhub.defend(toy_models.make_cnn(1), defense), x) != expected


def test_fingerprint_covers_weights_attributes_and_helper_modules(install, model, x, tmp_path, monkeypatch):
    install("purifiers", PLUGIN)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fingerprints = []
    for scale in (1, 0):
        torch.save({"weight": torch.full((3, 3, 1, 1), scale / 3)}, tmp_path / "weights.pt")
        (tmp_path / "site/purifier_helper.py").write_text(f"def purify(x):\n    return x * {scale}\n")
        trained = advhub.defend(model, "trained", weights=str(tmp_path / "weights.pt"))
        fingerprints += [
            compute_fingerprint(trained, x),
            compute_fingerprint(advhub.defend(model, "delegated"), x),
        ]
        del sys.modules["purifier_helper"]
    trained.defense.weight.data += 1
    fingerprints.append(compute_fingerprint(trained, x))
    assert None not in fingerprints
    assert len(set(fingerprints)) == 5


def test_fingerprint_covers_fitted_state_and_is_none_for_an_unnamed_stage(model, x):
    detector = advhub.defend(model, "distance-detector", transforms="flip")
    fingerprints = {compute_fingerprint(detector.fit(images), x) for images in (x[:20], x[20:])}
    assert len(fingerprints - {None}) == 2
    assert compute_fingerprint(advhub.defend(model, ["jpeg", torch.sqrt]), x) is None
