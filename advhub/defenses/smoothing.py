"""Randomized smoothing: the class that a model predicts most often under Gaussian noise."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from advhub.defenses.defended_model import DefendedModel
from advhub.models import Model, ModelOutput, Size, cache_during_attack, isolate_inspection
from advhub.runtime import get_current_context, get_max_batch_size, use_original_model

_NOISE_BLOCK_VALUES = (
    2**19
)  # drawn at once. It is fixed, so that the noise does not depend on the batch size.
_INDEPENDENCE_TOLERANCE = 1e-3  # relative to the largest logit
_FIRST_ROUND_VOTES = 32
_ROUND_GROWTH = 4
_MAX_LOG_P_VALUE_RATIO = 30.0


def _concatenate_blocks(blocks: Iterable[tuple[Tensor, Tensor]], min_size: int) -> Iterator[list[Tensor]]:
    """Join consecutive (images, indices) pairs until each has `min_size` rows."""
    pending: list[tuple[Tensor, Tensor]] = []
    row_count = 0
    for block in blocks:
        pending.append(block)
        row_count += len(block[0])
        if row_count >= min_size:
            yield [torch.cat(tensors) for tensors in zip(*pending, strict=True)]
            pending = []
            row_count = 0
    if pending:
        yield [torch.cat(tensors) for tensors in zip(*pending, strict=True)]


def has_independent_rows(model: Model, x: Tensor, sigma: float) -> bool:
    """Determine whether the votes in one forward pass are independent.

    Args:
        model: The base classifier.
        x: Real images. Up to eight are used.
        sigma: The noise's standard deviation.

    Returns:
        False if the model is random, since it may share a draw within a batch, or if an image's output
        depends on the other images in its batch.
    """
    with isolate_inspection("independent rows"), torch.no_grad():
        images = x[torch.arange(8) % len(x)]
        images = images + sigma * torch.randn_like(images)
        if model.is_random(images):
            return False
        images = images[: get_max_batch_size(x)]
        batched = torch.column_stack(model.screen(images.clone()))
        single = torch.cat([torch.column_stack(model.screen(image[None].clone())) for image in images])
    tolerance = _INDEPENDENCE_TOLERANCE * float(single.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(batched, single, 0, tolerance, equal_nan=True)


class VoteSampler:
    """Draws independent predictions of the unmodified model on noisy copies of images.

    Args:
        model: The base classifier. It needs no gradient, and receives values outside [0, 1].
        x: NCHW images in [0, 1].
        sigma: The noise's standard deviation.
        seeds: The seed of each image's noise. Default: torch's global generator.
        original_size: See `Model.forward`.

    Attributes:
        class_count: The number of the model's classes.
        is_batched: Whether several votes share a forward pass; see `has_independent_rows`.
    """

    def __init__(
        self,
        model: Model,
        x: Tensor,
        sigma: float,
        seeds: Sequence[int] | None = None,
        original_size: Size | None = None,
    ) -> None:
        self._model = model
        self._x = x.detach().to(model.device)
        self._sigma = sigma
        self._original_size = original_size
        self._generators = [torch.Generator(model.device).manual_seed(seed) for seed in seeds or ()]
        self.class_count = model.get_num_classes(self._x)
        self.is_batched = cache_during_attack(
            (model, "independent rows"), lambda: has_independent_rows(model, self._x, sigma)
        )

    def _generate_blocks(
        self, sample_indices: Iterable[int], vote_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        block_size = max(1, _NOISE_BLOCK_VALUES // self._x[0].numel())
        for row_index, sample_index in enumerate(sample_indices):
            image = self._x[sample_index]
            generator = self._generators[sample_index] if self._generators else None
            for start in range(0, vote_count, block_size):
                noise = image.new_empty(min(block_size, vote_count - start), *image.shape)
                noise.normal_(0, self._sigma, generator=generator)
                yield noise.add_(image), torch.full((len(noise),), row_index, device=image.device)

    @torch.no_grad()
    @use_original_model()
    def count_votes(self, sample_indices: Sequence[int], vote_count: int) -> Tensor:
        """Draw new votes.

        Args:
            sample_indices: The images to classify.
            vote_count: The number of votes for each.

        Returns:
            On the CPU, one row for each of `sample_indices` with the votes for each class. A further, last
            column counts the votes that a detector rejected or whose output was not finite.
        """
        counts = self._x.new_zeros(len(sample_indices), self.class_count + 1, dtype=torch.int64)
        batch_size = get_max_batch_size(self._x) if self.is_batched else 1
        for images, rows in _concatenate_blocks(
            self._generate_blocks(sample_indices, vote_count), batch_size
        ):
            outputs = [self._model.screen(batch, self._original_size) for batch in images.split(batch_size)]
            logits, alarm = map(torch.cat, zip(*outputs, strict=True))
            is_valid = logits.amax(1).isfinite() & (alarm <= 0)
            votes = logits.argmax(1).where(is_valid, self.class_count)
            counts.index_put_((rows, votes), torch.ones_like(votes), accumulate=True)
        return counts.cpu()


class SmoothedModel(DefendedModel):
    """Answers by majority vote, and abstains unless the lead is significant. Its alarm marks abstentions.

    An accepted answer differs from that of the exact smoothed classifier with a probability of at most
    `alpha`. Gradients, and an attack's proposals, come from the mean probabilities of a few noisy copies.

    Args:
        model: The base classifier.
        sigma: The noise's standard deviation, for pixels in [0, 1].
        max_votes: The votes after which an undecided image is an abstention.
        alpha: The error probability of each answer.
        gradient_votes: The number of noisy copies behind a gradient.
    """

    def __init__(self, model: Model, sigma: float, max_votes: int, alpha: float, gradient_votes: int) -> None:
        super().__init__(model)
        self.has_detector = True
        self.sigma = sigma
        self.alpha = alpha
        self._gradient_votes = gradient_votes
        self._vote_totals = [min(_FIRST_ROUND_VOTES, max_votes)]
        while self._vote_totals[-1] < max_votes:
            self._vote_totals.append(min(_ROUND_GROWTH * self._vote_totals[-1], max_votes))

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        """Return the logarithm of each class's share of the votes, and the alarm; see `Model.screen`."""
        if get_current_context().is_proposal:
            return self._average_probabilities(x, original_size)
        logits, alarm = self._vote_until_significant(x, original_size)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return ModelOutput(logits, alarm)
        soft_logits, soft_alarm = self._average_probabilities(x, original_size)
        return ModelOutput(
            logits + (soft_logits - soft_logits.detach()), alarm + (soft_alarm - soft_alarm.detach())
        )

    def _average_probabilities(self, x: Tensor, original_size: Size | None) -> ModelOutput:
        copies = x.repeat(self._gradient_votes, 1, 1, 1)
        logits = self.model(copies + self.sigma * torch.randn_like(copies), original_size)
        log_probabilities = logits.log_softmax(1).view(self._gradient_votes, len(x), -1)
        log_means = log_probabilities.logsumexp(0) - math.log(self._gradient_votes)
        # By Hoeffding's inequality, the last round accepts about this lead.
        min_lead = math.sqrt(2 * math.log(len(self._vote_totals) / self.alpha) / self._vote_totals[-1])
        return ModelOutput(log_means, min_lead + log_means.exp().topk(2).values.diff()[:, 0])

    def _vote_until_significant(self, x: Tensor, original_size: Size | None) -> ModelOutput:
        from scipy.stats import binom

        sampler = VoteSampler(self.model, x, self.sigma, original_size=original_size)
        counts = torch.zeros(len(x), sampler.class_count + 1, dtype=torch.int64, device="cpu")
        alarm = torch.ones(len(x), device="cpu")
        log_round_alpha = math.log(self.alpha / len(self._vote_totals))  # a union bound over the rounds
        for previous_total, total in zip([0, *self._vote_totals], self._vote_totals, strict=False):
            indices = (alarm > 0).nonzero()[:, 0]
            if not len(indices):
                break
            counts[indices] += sampler.count_votes(indices.tolist(), total - previous_total)
            first, second = counts[indices].topk(2).values.T.numpy()
            # The two-sided binomial test of the top two counts, as in Cohen et al.'s PREDICT.
            log_p_values = math.log(2) + torch.from_numpy(binom.logsf(first - 1, first + second, 0.5))
            alarm[indices] = (log_p_values - log_round_alpha).clamp_min(-_MAX_LOG_P_VALUE_RATIO).float()
        alarm = alarm.masked_fill(counts.argmax(1) == sampler.class_count, 1)
        logits = F.normalize(counts[:, :-1] + 0.5, 1).log()
        return ModelOutput(logits.to(x.device), alarm.to(x.device))
