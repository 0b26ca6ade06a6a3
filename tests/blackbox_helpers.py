"""Helpers for the tests of black-box audits."""

import numpy as np
import torch

import advhub
import toy_models
from advhub.models import ModelConfig, Network


class RecordingVictim(Network):
    """A network that keeps every batch that it receives, and can fail after `interrupt_count` images."""

    framework = "recording"

    def __init__(self, net, interrupt_count=None):
        super().__init__()
        self.config = ModelConfig(input_range=(0, 1))
        self.net = net
        self.batches = []
        self.interrupt_count = interrupt_count

    @property
    def image_count(self):
        return sum(map(len, self.batches))

    def forward(self, x):
        assert not x.requires_grad
        if self.interrupt_count is not None and self.image_count + len(x) > self.interrupt_count:
            raise KeyboardInterrupt
        self.batches.append(x.clone())
        return self.net(x)

    def compute_fingerprint(self):
        return "constant"

    def to_model(self):
        from advhub.models.classifier import Classifier

        return Classifier(self, self.config, "recording")


def make_surrogates(drift=0.15):
    return {"s": toy_models.make_cnn(drift=drift)}


def run_blackbox(victim, data, **settings):
    """Run a quick black-box audit of one victim; `settings` override the defaults."""
    defaults = {"eps": "8/255", "max_queries": 20, "progress": False, "report_images": False}
    return advhub.audit_blackbox({"victim": victim}, data, **defaults | settings)


def is_8_bit(images):
    levels = torch.as_tensor(np.asarray(images)) * 255
    return bool(((levels - levels.round()).abs() < 1e-3).all() and 0 <= levels.min() <= levels.max() <= 255)
