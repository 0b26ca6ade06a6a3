"""What a run offers to a protocol: per-sample costs, evidence, follow-up cases and any norm."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import advhub
import toy_models
from advhub.attacks import Attack, AttackResult
from advhub.evaluation.protocols.transfer import TransferProtocol
from advhub.results.status import read_run_status
from evaluation_helpers import record_attack_calls, run_transfer, skip_report

NORM_PLUGIN = """
    from advhub.threats import ThreatModel

    class L4ThreatModel(ThreatModel):
        norm = "fourth"
        order = 4

        def project_perturbation(self, delta, radius):
            return delta * (radius / self.compute_distance(delta).clamp_min(1e-30)).clamp(max=1)

        def sample_perturbation(self, x, generator):
            return self.normalize_direction(x.new_empty(x.shape).normal_(generator=generator)) * self.eps

        def get_ascent_direction(self, gradient, x_adv=None):
            return self.normalize_direction(gradient.sign() * gradient.abs() ** (1 / 3))

    advhub_norms = hookimpl(lambda: [Entry("fourth", "fourth_norm:L4ThreatModel")])
"""


class EscalatingProtocol(TransferProtocol):
    """Attacks the survivors of the first case again, with a larger eps."""

    def list_followup_cases(self, results, plan, resources):
        self.results = results
        if len(results) > 1:
            return []
        broken_samples = frozenset(np.array(plan.sample_indices)[results[0].success_rates > 0].tolist())
        case = results[0].case
        threat_model = case.threat_model.with_eps(0.25)
        return [replace(case, threat_model=threat_model, is_added=True, skipped_samples=broken_samples)]


class EvidenceAttack(Attack):
    def perturb_inputs(self, problem, context):
        evidence = {"brightness/mean": problem.inputs.mean((1, 2, 3)).double().cpu()}
        if len(problem) < 16:
            evidence["last chunk"] = torch.ones(len(problem))
        query_count = problem.criterion.labels.double().cpu()
        for _ in range(int(query_count.sum())):
            problem.model(problem.inputs[:1])
        return replace(AttackResult.from_images(problem.inputs), evidence=evidence, query_count=query_count)


@pytest.fixture
def protocol(monkeypatch):
    instance = EscalatingProtocol()
    skip_report(monkeypatch)
    monkeypatch.setattr("advhub.evaluation.runner.create_protocol", lambda name: instance)
    return instance


def test_protocol_reads_per_sample_costs_and_evidence(protocol, model, x, y):
    run_transfer({"a": model}, (x, y), attacks=EvidenceAttack())
    result = protocol.results[0]
    assert result.arrays["queries"].tolist() == y.tolist()
    assert not result.arrays["gradients"].any()
    np.testing.assert_allclose(result.evidence["brightness/mean"], x.mean((1, 2, 3)), rtol=1e-6)
    np.testing.assert_array_equal(result.evidence["last chunk"], [np.nan] * 32 + [1] * 8)


def test_followup_case_attacks_the_survivors_across_shards_and_is_cached(
    protocol, model, x, y, tmp_path, monkeypatch
):
    for shard in ("0/2", "1/2"):
        run = run_transfer({"a": model}, (x, y), eps=2 / 255, out=tmp_path, shard=shard)
    first, followup = protocol.results
    is_broken = first.success_rates > 0
    assert 0 < is_broken.sum() < len(x)
    assert ((followup.arrays["distance"] == 0) == is_broken).all()
    assert ((followup.arrays["gradients"] == 0) == is_broken).all()
    assert run.results.eps.tolist() == [2 / 255, 0.25]
    attack_calls = record_attack_calls(monkeypatch)
    run_transfer({"a": model}, (x, y), eps=2 / 255, out=tmp_path)
    assert not attack_calls
    assert read_run_status(tmp_path).is_complete
    assert len(read_run_status(tmp_path).cases) == 2


@pytest.mark.parametrize("kind", ["transfer", "audit"])
def test_plugin_norm_works_in_a_whole_run(install, tmp_path, kind):
    install("fourth_norm", NORM_PLUGIN)
    module, x, _ = toy_models.make_linear_problem()
    x = (x * 255).round() / 255
    data = (x, toy_models.predict_labels(module, x))
    settings = {
        "norm": "fourth",
        "eps": [0.02, 0.04],
        "attacks": "pgd",
        "out": tmp_path / "run",
        "progress": False,
    }
    run = getattr(advhub, kind)({"a": module}, data, **settings)
    dual_norm = module[1].weight.detach().diff(dim=0).norm(4 / 3)
    exact_distances = module(x).detach().diff().abs().flatten() / dual_norm
    for row in run.headline.itertuples():
        expected_accuracy = float((exact_distances > row.eps).float().mean())
        assert row.robust_accuracy == pytest.approx(expected_accuracy, abs=0.05)
        assert run.records[run.records.case == row.case].distance.max() <= row.eps + 1e-5
    if kind == "audit":  # an attack gives an upper bound
        assert 0.999 <= run.headline.median_distance.iloc[0] / np.median(exact_distances) < 1.3
    assert (tmp_path / "run/report.html").exists()
