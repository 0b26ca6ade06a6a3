"""The result of one case on one chunk, and its stored form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from advhub.metrics import Array
from advhub.results.chunk_cache import Arrays

FAILED = "failed"  # the status of the images of a chunk on which the attack raised an exception
EVIDENCE_PREFIX = "evidence "
MEASURED_PREFIX = "measured "


@dataclass
class ChunkResult:
    """The result of one case on one chunk. Unless stated, arrays have one row for each image.

    Attributes:
        case_name: The case's name.
        chunk_index: The chunk's index in the plan.
        samples: `status`, `goal`, `found_by` (the attack's successful stage), the validator's distances,
            the costs `queries`, `gradients` and `seconds`, and the attack's evidence under `EVIDENCE_PREFIX`.
        scores: By target index: `top`, `alarm`, and measured metrics under `MEASURED_PREFIX`.
        log: The methods that the attack applied.
        examples: For the gallery, from the first chunk only: a few `indices` and their `perturbation`.
        perturbation: The perturbations of all images, only until they have been saved.
        errors: Messages of the attack, targets and metrics that failed.
        is_reused: Whether everything came from the cache.
    """

    case_name: str
    chunk_index: int
    samples: Arrays
    scores: dict[int, Arrays]
    log: list[str] = field(default_factory=list)
    examples: Arrays = field(default_factory=dict)
    perturbation: Array | None = None
    errors: list[str] = field(default_factory=list)
    is_reused: bool = True

    def __len__(self) -> int:
        return len(self.samples["status"])

    def to_arrays(self) -> Arrays:
        """Return the stored form. Targets are numbered by their order, as their indices may change."""
        sections = {"samples": self.samples, "examples": self.examples}
        sections |= {str(number): scores for number, scores in enumerate(self.scores.values())}
        arrays = {
            f"{section}.{name}": array
            for section, section_arrays in sections.items()
            for name, array in section_arrays.items()
        }
        return arrays | {"log": np.array(self.log, str)}

    @classmethod
    def from_arrays(
        cls, case_name: str, chunk_index: int, arrays: Arrays, target_indices: Sequence[int]
    ) -> Self:
        """Restore a result.

        Args:
            case_name: The case's name.
            chunk_index: The chunk's index in the plan.
            arrays: The result of `to_arrays`.
            target_indices: The indices of the case's targets in the plan.

        Returns:
            The result.
        """
        sections: dict[str, Arrays] = {}
        for full_name, array in arrays.items():
            section, _, name = full_name.partition(".")
            sections.setdefault(section, {})[name] = array
        scores = {index: sections[str(number)] for number, index in enumerate(target_indices)}
        examples = sections.get("examples", {})
        return cls(case_name, chunk_index, sections["samples"], scores, arrays["log"].tolist(), examples)
