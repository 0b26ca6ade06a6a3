"""Stochastic gradient ascent on one image that all samples share.

The step engine keeps one iterate for each sample, so it does not serve here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from advhub.attacks import AttackProblem, FitCheckpoint, losses, updates
from advhub.criteria import Criterion
from advhub.errors import NoGradientError
from advhub.runtime import (
    ExecutionContext,
    compute_input_gradient,
    expecting,
    get_max_batch_size,
    predict_in_batches,
)
from advhub.threats import ThreatModel

# (shared image, clean images, generator on the CPU) -> the images that the model sees; differentiable
Renderer = Callable[[Tensor, Tensor, torch.Generator], Tensor]

_MOMENTUM = 0.8
_FIRST_STEP_SIZE = 0.5  # in units of eps; it falls to 0 on a cosine
_TRIAL_FRACTION = 0.1  # of the steps, for each class
_TRIAL_CLASS_COUNT = 10
_TRIAL_IMAGE_COUNT = 128  # on which the trials are compared
_FINALIST_FRACTION = 0.2  # of the steps, for each finalist
_FINALIST_RENDERING_COUNT = 4  # of each image, on which the finalists are compared
_FINALIST_MARGIN_SCALE = 4.0
# The loss of a sample flattens beyond the boundary, and also far before it, where little is to be won.
_LOSS_WIDTH = 1.0  # in log-odds


@dataclass(frozen=True)
class SharedImageOptimizer:
    """Momentum steps on random batches.

    Attributes:
        steps: The number of steps.
        batch_size: The images in each step, drawn with replacement.
        threat_model: The set around `center` in which the shared image stays.
        center: The first shared image, of the shape (1, C, H, W).
        render: Combines the shared image with clean images.
        finalist_count: How many of the best trials continue untargeted, beside a run from `center`, before
            one is selected. With 0, the best trial is selected at once.
    """

    steps: int
    batch_size: int
    threat_model: ThreatModel
    center: Tensor
    render: Renderer
    finalist_count: int = 0

    def optimize_image(
        self, problem: AttackProblem, context: ExecutionContext, checkpoint: FitCheckpoint
    ) -> Tensor:
        """Run the steps that `checkpoint` has not stored. The result does not depend on interruptions.

        Args:
            problem: The model, the images to fit on and the criterion.
            context: The seed.
            checkpoint: Stores the progress.

        Returns:
            The shared image, of the shape (1, C, H, W).

        Raises:
            NoGradientError: No step had a nonzero, finite gradient.
        """
        seed_generator = context.create_generator(torch.device("cpu"))
        step_seeds = torch.randint(2**62, (self.steps,), generator=seed_generator).tolist()
        with expecting(allows_reduced_precision=True):
            state = checkpoint.load_state() or self._choose_start(problem, step_seeds)
            state = self._run_steps(state, problem, step_seeds, checkpoint)
        if not state["momentum"].any():
            raise NoGradientError
        return state["image"]

    def _choose_start(self, problem: AttackProblem, step_seeds: list[int]) -> dict[str, Tensor]:
        """Make a short run towards each of a few classes, and return the state of the most successful.

        An untargeted artifact ends up sending most images to one class, and its first steps decide which.
        """
        start = {"image": self.center, "momentum": torch.zeros_like(self.center), "step": torch.tensor(0)}
        trial_steps = int(_TRIAL_FRACTION * self.steps)
        if problem.criterion.targeted or not trial_steps:
            return start
        sample = problem.select_samples(slice(_TRIAL_IMAGE_COUNT))
        labels = sample.criterion.labels
        other_logits = predict_in_batches(sample.model, sample.inputs).scatter(1, labels[:, None], -torch.inf)
        class_scores = other_logits.softmax(1).nansum(0)

        def run_trial(image: Tensor, criterion: Criterion, step_count: int) -> Tensor:
            trial_problem = replace(problem, criterion=criterion)
            state = start | {"image": image}
            return self._run_steps(state, trial_problem, step_seeds[:step_count], FitCheckpoint())["image"]

        def rate_image(image: Tensor, rendering_count: int = 1, margin_scale: float = 1) -> float:
            generator = torch.Generator().manual_seed(step_seeds[0])
            renderings = (self.render(image, sample.inputs, generator) for _ in range(rendering_count))
            logits = (predict_in_batches(sample.model, x_adv) for x_adv in renderings)
            margins = torch.cat(list(map(sample.criterion.compute_margin, logits)))
            return float((margin_scale * margins).sigmoid().nansum())

        trials = [
            run_trial(self.center, Criterion(class_index.expand(len(problem)), targeted=True), trial_steps)
            for class_index in class_scores.topk(min(_TRIAL_CLASS_COUNT, len(class_scores))).indices
        ]
        trials.sort(key=rate_image, reverse=True)
        if not self.finalist_count:
            return start | {"image": trials[0]}
        finalists = [
            run_trial(image, problem.criterion, int(_FINALIST_FRACTION * self.steps))
            for image in [self.center, *trials[: self.finalist_count]]
        ]
        ratings = [
            rate_image(image, _FINALIST_RENDERING_COUNT, _FINALIST_MARGIN_SCALE) for image in finalists
        ]
        return start | {"image": finalists[ratings.index(max(ratings))]}

    def _run_steps(
        self,
        state: dict[str, Tensor],
        problem: AttackProblem,
        step_seeds: list[int],
        checkpoint: FitCheckpoint,
    ) -> dict[str, Tensor]:
        project = self.threat_model.make_projector(self.center)
        image = state["image"].to(self.center)
        momentum = state["momentum"].to(self.center)
        for step in range(int(state["step"]), len(step_seeds)):
            gradient = self._compute_gradient(image, problem, torch.Generator().manual_seed(step_seeds[step]))
            momentum = _MOMENTUM * momentum + updates.l1_normalise(gradient)
            step_size = _FIRST_STEP_SIZE * (1 + math.cos(math.pi * step / len(step_seeds))) / 2
            direction = self.threat_model.get_ascent_direction(momentum, image)
            image = project(image + step_size * self.threat_model.require_eps() * direction)
            checkpoint.save_state({"image": image, "momentum": momentum, "step": torch.tensor(step + 1)})
        return {"image": image, "momentum": momentum}

    def _compute_gradient(self, image: Tensor, problem: AttackProblem, generator: torch.Generator) -> Tensor:
        indices = torch.randint(len(problem), (self.batch_size,), generator=generator).to(image.device)
        gradient = torch.zeros_like(image)
        for batch in indices.split(get_max_batch_size(problem.inputs)):
            compute_loss = partial(self._compute_loss, problem.select_samples(batch), generator)
            gradient += compute_input_gradient(image, compute_loss).nan_to_num(0, 0, 0)
        return gradient

    def _compute_loss(self, batch: AttackProblem, generator: torch.Generator, image: Tensor) -> Tensor:
        x_adv = self.render(image, batch.inputs, generator)
        criterion = batch.criterion
        terms = [
            weight * _flatten_odds(losses.log_odds(model(x_adv), criterion.labels, criterion.targeted))
            for weight, model in batch.model.get_loss_terms()
        ]
        return torch.stack(terms).sum(0)


def _flatten_odds(log_odds: Tensor) -> Tensor:
    shortfall = torch.nn.functional.softplus(-log_odds)
    return -torch.log1p(shortfall / _LOSS_WIDTH)
