"""The output of an attack."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

OK = "ok"


class AttackWarning(UserWarning):
    """An attack could not be applied to some images."""


@dataclass(frozen=True, eq=False)
class AttackResult:
    """What an attack returns. It is a proposal: a run validates and scores the images itself.

    Attributes:
        x_adv: The adversarial images, with the shape of the problem's inputs.
        status: For each sample, `ok`, or why the attack could not be applied, such as `zero-gradient`.
        stage: For each sample, the name of the stage that made it adversarial, or an empty string.
        query_count: Forward passes for each sample, as float64 on the CPU. Passes that the attack does not
            attribute to a sample are divided evenly.
        gradient_count: Backward passes for each sample, likewise.
        log: The methods that were applied, as phrases for the report.
        evidence: Further per-sample values by name, which a run stores with its results.
    """

    x_adv: Tensor
    status: list[str]
    stage: list[str]
    query_count: Tensor
    gradient_count: Tensor
    log: list[str] = field(default_factory=list)
    evidence: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_images(cls, x_adv: Tensor, log: Iterable[str] = ()) -> Self:
        """Create a result in which every sample is `ok`.

        Args:
            x_adv: The adversarial images.
            log: The methods that were applied.

        Returns:
            The result. `Attack.generate` fills in its pass counts.
        """
        sample_count = len(x_adv)
        counts = torch.zeros(sample_count, dtype=torch.float64, device="cpu")
        return cls(x_adv.detach(), [OK] * sample_count, [""] * sample_count, counts, counts, list(log))

    def with_status(self, mask: Tensor, status: str) -> Self:
        """Return a copy in which the samples selected by the boolean `mask` have `status`."""
        pairs = zip(mask.flatten().tolist(), self.status, strict=True)
        return replace(self, status=[status if is_selected else previous for is_selected, previous in pairs])

    def warn_about_failures(self) -> None:
        """Issue an `AttackWarning` for each status other than `ok`."""
        for status in sorted(set(self.status) - {OK}):
            indices = [index for index, sample_status in enumerate(self.status) if sample_status == status]
            message = f"{status} on images {indices}; their results are no evidence of robustness."
            warnings.warn(message, AttackWarning, stacklevel=3)
