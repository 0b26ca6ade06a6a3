"""Models with a known robust accuracy, and shortcuts for audits."""

import torch
from torch import nn

import advhub

EPS = 0.03


def run_audit(model, data, **settings):
    return advhub.audit({"a": model}, data, **{"eps": EPS, "progress": False} | settings)


def get_failed_checks(run):
    return set(run.checks.query("status == 'failed'").check)


class _PartialGradient(torch.autograd.Function):
    """The identity, with a zero gradient in the first three columns of pixels."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (torch.arange(gradient.shape[3], device=gradient.device) >= 3)


class PartlyMaskedLinear(nn.Module):
    """A linear classifier of 8×8 images, of whose weights gradient attacks see five eighths."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(64, generator=torch.Generator().manual_seed(0)).sign())

    def forward(self, x):
        score = (_PartialGradient.apply(x) - 0.5).flatten(1) @ self.weight
        return torch.stack([score, -score], 1)


def make_partly_masked_problem(distances):
    """Return the model, and images of class 0 at exactly these L∞ `distances` from its boundary."""
    network = PartlyMaskedLinear()
    noise = 0.05 * torch.randn(len(distances), 64, generator=torch.Generator().manual_seed(1))
    offsets = distances - noise @ network.weight / 64
    x = 0.5 + noise + offsets[:, None] * network.weight
    return network, x.view(-1, 1, 8, 8), torch.zeros(len(x), dtype=torch.int64)
