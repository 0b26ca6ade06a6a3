"""Helpers for the tests of whole runs."""

import numpy as np
import torch
from PIL import Image

import advhub
from advhub.evaluation.worker.task import GroupTask


def run_transfer(models, data, **settings):
    """Run a quick transfer test; `settings` override the defaults."""
    defaults = {"attacks": "bim", "eps": "8/255", "progress": False, "report_images": False}
    return advhub.transfer(models, data, **defaults | settings)


def read_image(path):
    """Return an RGB image file as a CHW float tensor."""
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) / 255


def record_attack_calls(monkeypatch):
    """Return a list that receives the index of the first image of each attack call of a run."""
    first_indices = []
    run_attack = GroupTask.run_attack

    def record_and_run_attack(task):
        first_indices.append(task.group.sample_indices[0])
        return run_attack(task)

    monkeypatch.setattr(GroupTask, "run_attack", record_and_run_attack)
    return first_indices


def interrupt_attack_at(monkeypatch, first_index, error_type=KeyboardInterrupt):
    """Raise `error_type` in the attack call whose first image has the index `first_index`."""
    run_attack = GroupTask.run_attack

    def interrupt_or_run_attack(task):
        if task.group.sample_indices[0] == first_index:
            raise error_type
        return run_attack(task)

    monkeypatch.setattr(GroupTask, "run_attack", interrupt_or_run_attack)


def skip_report(monkeypatch):
    """Write no report.html, which takes most of the time of a small run."""
    monkeypatch.setattr("advhub.report.html.write_report", lambda run: None)
