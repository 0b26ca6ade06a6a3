"""Certifies a batch. It has an attack's interface, so that a run caches, shards and distributes it."""

from dataclasses import astuple, replace
from typing import cast

import numpy as np
import torch

from advhub import keys
from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.criteria import NO_ANSWER
from advhub.defenses.smoothing import SmoothedModel, VoteSampler
from advhub.evaluation.aggregate.case_results import CaseTargetResult
from advhub.evaluation.certification.sequential_test import SequentialTest
from advhub.evaluation.validator import OK
from advhub.metrics import Array
from advhub.runtime import ExecutionContext

SELECTION_VOTES = 100  # choose each image's class, and are then discarded


class Certifier(Attack):
    """Returns the images unchanged, with the evidence `smoothed_class`, `radius` and `vote_count`.

    The class is `NO_ANSWER` and the radius 0 for an abstention.

    Args:
        test: The noise, the radii and the error bound.
        is_smoothed: Whether the model is a `SmoothedModel`, whose inner model is then the base classifier.
    """

    def __init__(self, test: SequentialTest, is_smoothed: bool = False) -> None:
        self.test = test
        self.is_smoothed = is_smoothed
        self.name = f"certify(sigma={test.sigma:g}, alpha={test.alpha:g}, max_votes={test.max_votes})"
        self.cache_key = keys.combine_cache_keys(
            "certify", astuple(test), is_smoothed, keys.compute_source_digest("advhub")
        )

    def perturb_inputs(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Vote on each image of `problem` until all its radii are decided."""
        test = self.test
        seeds = [
            int(keys.compute_digest("votes", context.seed, index)[:15], 16)
            for index in problem.sample_ids.tolist()
        ]
        model = cast(SmoothedModel, problem.model).model if self.is_smoothed else problem.model
        sampler = VoteSampler(model, problem.inputs, test.sigma, seeds)
        indices = np.arange(len(problem))
        classes = sampler.count_votes(indices.tolist(), SELECTION_VOTES)[:, :-1].argmax(1).numpy()
        is_correct = classes == problem.criterion.labels.cpu().numpy()
        win_counts = np.zeros(len(problem), np.int64)
        vote_counts = np.zeros(len(problem), np.int64)
        radii = np.zeros(len(problem))
        for vote_count, round_size in test.round_sizes.items():
            counts = sampler.count_votes(indices.tolist(), round_size).numpy()
            win_counts[indices] += counts[np.arange(len(indices)), classes[indices]]
            vote_counts[indices] = vote_count
            radii[indices] = np.maximum(radii[indices], test.compute_radii(win_counts[indices], vote_count))
            indices = indices[
                test.find_undecided_images(
                    win_counts[indices], vote_count, radii[indices], is_correct[indices]
                )
            ]
            if not len(indices):
                break
        evidence = {
            "smoothed_class": np.where(radii > 0, classes, NO_ANSWER),
            "radius": radii,
            "vote_count": vote_counts + SELECTION_VOTES,
        }
        log = (
            [] if sampler.is_batched else ["one vote in each call, as the model is random or mixes its batch"]
        )
        return replace(
            AttackResult.from_images(problem.inputs, log),
            evidence={name: torch.from_numpy(values).double() for name, values in evidence.items()},
        )


def read_evidence(result: CaseTargetResult, name: str) -> Array:
    """Return the evidence `name` of a `Certifier`'s `result`, with NaN for the images on which it failed."""
    return np.where(result.arrays["status"] == OK, result.evidence.get(name, np.nan), np.nan)


def find_certified_images(result: CaseTargetResult, radius: float) -> Array:
    """Return which images of a `Certifier`'s `result` are correct, and certified at the L2 `radius`."""
    is_correct = read_evidence(result, "smoothed_class") == result.arrays["goal"]
    return np.asarray(is_correct & (read_evidence(result, "radius") > radius))
