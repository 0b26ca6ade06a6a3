"""Runs attacks that call `model(x)`, such as ART's, Foolbox's and users' functions, against an oracle."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from advhub import keys
from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.errors import NoGradientError
from advhub.models import Model, ModelOutput, Size
from advhub.queries.oracle import QueryOracle
from advhub.runtime import ExecutionContext

NO_GRADIENT_MESSAGE = (
    "This attack needs the victim's gradient, which a black-box audit hides. Use auto-blackbox, which takes "
    "gradients from the surrogates, or run this attack with advhub transfer."
)


class _SampleFinished(BaseException):
    """The sample has succeeded or spent its budget. An attack's `except Exception` does not catch it."""


class _OracleModel(Model):
    """A model without gradients, all of whose calls are charged to one sample."""

    framework = "oracle"

    def __init__(self, oracle: QueryOracle, sample_index: int, victim: Model, class_count: int) -> None:
        super().__init__()
        self.device = victim.device
        self.classes = victim.classes
        self.has_detector = victim.has_detector
        self._oracle = oracle
        self._sample_index = sample_index
        self._class_count = class_count
        self._sent_digests: set[str] = set()

    def forward(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        return self.screen(x, original_size).logits

    def screen(self, x: Tensor, original_size: Size | None = None) -> ModelOutput:
        if not len(x):
            return ModelOutput(x.new_empty(0, self._class_count), x.new_empty(0))
        count = min(len(x), self._oracle.count_remaining_queries(self._sample_index))
        if count:
            answers = self._oracle.submit_queries([self._sample_index] * count, x[:count], ["query"] * count)
            self._sent_digests.update(map(keys.compute_array_digest, answers.images.cpu().numpy()))
        if count < len(x) or self._oracle.has_succeeded(self._sample_index):
            raise _SampleFinished
        return ModelOutput(answers.logits.to(x.device), answers.is_rejected.to(x.device) * 2.0 - 1)

    def submit_result(self, x: Tensor, x_adv: Tensor) -> None:
        """Query the attack's result, unless it is the clean image `x` or has been queried."""
        image, _ = self._oracle.prepare_images([self._sample_index], x_adv)
        digest = keys.compute_array_digest(image[0].cpu().numpy())
        if digest not in self._sent_digests and not torch.equal(image, x):
            self.screen(image)

    def get_num_classes(self, x: Tensor) -> int:
        return self._class_count

    def is_random(self, x: Tensor) -> bool:
        return False

    def has_gradient(self, x: Tensor) -> bool:
        return False


def run_attack_on_oracle(
    attack: Attack, problem: AttackProblem, oracle: QueryOracle, context: ExecutionContext
) -> AttackResult:
    """Run any attack on one sample after another, so that each of its calls belongs to a known sample.

    The attack is interrupted at the sample's first success, or when it exceeds the budget. If it returns an
    image that it has not queried, that costs one more query.

    Args:
        attack: The attack.
        problem: The samples. The attack receives a stand-in for its model.
        oracle: The oracle for those samples.
        context: The seed and execution settings.

    Returns:
        The oracle's result.

    Raises:
        NoGradientError: The attack needs a gradient.
    """
    class_count = problem.model.get_num_classes(problem.inputs)
    statuses = {}
    log: list[str] = []
    for index in range(len(problem)):
        row = problem.select_samples(slice(index, index + 1))
        model = _OracleModel(oracle, index, problem.model, class_count)
        with suppress(_SampleFinished):
            try:
                result = attack.generate(
                    replace(row, model=model, inputs=row.inputs.clone()),
                    replace(context, seed=context.seed + index),
                )
            except NoGradientError:
                raise NoGradientError(NO_GRADIENT_MESSAGE) from None
            log += result.log
            statuses[index] = result.status[0]
            x_adv = result.x_adv.to(row.inputs)
            if not x_adv.isfinite().all():
                statuses[index] = "non-finite"
            elif not oracle.prepare_images([index], x_adv)[1].item():
                statuses[index] = "over-budget"
            else:
                model.submit_result(row.inputs, x_adv)
    return oracle.create_result(statuses, list(dict.fromkeys(log)))
