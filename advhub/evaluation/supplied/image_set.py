"""One tool's images, as an attack that returns them. The run validates them like any attack's."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advhub import keys
from advhub.attacks import Attack, AttackProblem, AttackResult
from advhub.attacks.result import OK
from advhub.data import Dataset
from advhub.errors import InputError, prefix_errors
from advhub.evaluation.prepare.image_cache import as_float
from advhub.evaluation.supplied.matching import Matches, match_by_index, match_by_name
from advhub.evaluation.validator import LEVEL_TOLERANCE
from advhub.registry import get_registry
from advhub.runtime import ExecutionContext

MISSING = "missing"
AMBIGUOUS = "ambiguous"
UNREADABLE = "unreadable"
RESIZED = "resized"

_DEFAULT_LABEL = "adversarial"


def _snap_to_8_bit(image: Tensor) -> Tensor:
    """Return floats that are all multiples of 1/255 as uint8, and any other image unchanged."""
    if not image.is_floating_point():
        return image
    levels = (image * 255).round().clamp(0, 255)
    return levels.byte() if (image * 255 - levels).abs().max() < LEVEL_TOLERANCE else image


def conform_image(image: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Return the CHW `image` as floats of `shape`, or `None` if its size or its colors do not allow that."""
    if image.shape[1:] != shape[1:] or (len(image) > shape[0] and (image != image[:1]).any()):
        return None
    return as_float(image)[: shape[0]].expand(shape)  # some tools save gray images as RGB, or the reverse


class SuppliedImageSet(Attack):
    """Reads each matched image once, so that its content is part of the cache key.

    Args:
        supplied: The supplied images.
        clean: The clean images.
        limit: The `limit` setting.

    Attributes:
        supplied: The supplied images.
        supplied_indices: For each evaluated clean image that has a readable counterpart, its index.
        rejections: For each of the others, its status and any details.
        is_8_bit: Whether all counterparts are 8-bit images.

    Raises:
        InputError: No clean image has a counterpart, or there are more unnamed rows than clean images.
    """

    name = "supplied"

    def __init__(self, supplied: Dataset, clean: Dataset, limit: int | None) -> None:
        self.supplied = supplied
        self.supplied_indices: dict[int, int] = {}
        self.rejections: dict[int, tuple[str, str]] = {}
        self.is_8_bit = True
        self._digests: dict[int, str] = {}
        matches = self._match_images(clean, limit)
        use_counts = Counter(indices[0] for indices in matches.values())
        for index in range(min(len(clean.names), limit or len(clean.names))):
            candidates = matches.get(index)
            if not candidates:
                self.rejections[index] = (MISSING, "")
            elif len(candidates) > 1:
                self.rejections[index] = (
                    AMBIGUOUS,
                    " or ".join(supplied.names[item] for item in candidates[:3]),
                )
            elif use_counts[candidates[0]] > 1:
                self.rejections[index] = (
                    AMBIGUOUS,
                    f"{supplied.names[candidates[0]]} fits several clean images",
                )
            else:
                self._add_image(index, candidates[0])
        self.cache_key = keys.compute_digest(
            list(self._digests.items()), [(index, status) for index, (status, _) in self.rejections.items()]
        )

    def _match_images(self, clean: Dataset, limit: int | None) -> Matches:
        names = self.supplied.names
        if not any(names):
            if len(names) > len(clean.names) and not limit:
                raise InputError(
                    f"It holds {len(names)} images without names, but data has only {len(clean.names)}, so "
                    "they cannot be matched by index."
                )
            return match_by_index(clean, self.supplied)
        matches = match_by_name(clean.names, names)
        if not matches:
            raise InputError(
                f"None of its {len(names)} images is named like a clean image: they have names such as "
                f"{names[0]!r}, and those of data are missing, such as {clean.names[0]!r}."
            )
        candidate_lists = {indices[0]: indices for indices in matches.values()}.values()
        unused_indices = set(range(len(names))).difference(*candidate_lists)
        if unused_indices and not (limit and len(clean.names) <= limit):  # a stream ends at the limit
            warnings.warn(
                f"{len(unused_indices)} adversarial images have no clean image and are left out, such as "
                f"{names[min(unused_indices)]}.",
                stacklevel=1,
            )
        return matches

    def _add_image(self, sample_index: int, supplied_index: int) -> None:
        try:
            image = _snap_to_8_bit(self.supplied.read(supplied_index))
        except InputError as error:
            self.rejections[sample_index] = (UNREADABLE, str(error))
            return
        self.supplied_indices[sample_index] = supplied_index
        self._digests[sample_index] = keys.compute_array_digest(image.numpy())
        self.is_8_bit &= image.dtype == torch.uint8

    def read_image(self, sample_index: int) -> Tensor:
        """Read the counterpart of a clean image.

        Args:
            sample_index: A key of `supplied_indices`.

        Returns:
            A CHW image, uint8 or float32.

        Raises:
            InputError: It has changed since it was first read.
        """
        supplied_index = self.supplied_indices[sample_index]
        image = _snap_to_8_bit(self.supplied.read(supplied_index))
        if keys.compute_array_digest(image.numpy()) != self._digests[sample_index]:
            name = self.supplied.names[supplied_index] or f"Row {supplied_index}"
            raise InputError(f"{name} changed during the run. Run it again.")
        return image

    def generate(self, problem: AttackProblem, context: ExecutionContext) -> AttackResult:
        """Return the counterparts of `problem.sample_ids`. Without one, the clean image gets a status."""
        x_adv = problem.inputs.to("cpu", copy=True)
        statuses = []
        for row, sample_index in enumerate(problem.sample_ids.tolist()):
            if sample_index in self.rejections:
                statuses.append(self.rejections[sample_index][0])
                continue
            image = conform_image(self.read_image(sample_index), x_adv.shape[1:])
            statuses.append(RESIZED if image is None else OK)
            if image is not None:
                x_adv[row] = image
        return replace(AttackResult.from_images(x_adv.to(problem.inputs.device)), status=statuses)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_image_set(value: Any) -> bool:
    """Tell the values of a mapping of labeled sets from images by name, and from a saved file's entries."""
    return (
        _is_path(value) or isinstance(value, Mapping) or (getattr(value, "ndim", 0) == 4 and len(value) > 1)
    )


def _label_sources(adversarial: Any) -> dict[str, Any]:
    if isinstance(adversarial, Mapping) and adversarial and all(map(_is_image_set, adversarial.values())):
        return {str(label): source for label, source in adversarial.items()}
    paths = adversarial if isinstance(adversarial, list | tuple) else [adversarial]
    if not (paths and all(map(_is_path, paths))):
        return {_DEFAULT_LABEL: adversarial}
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their names)
    sources = {
        path.stem if path.is_file() else path.name: source
        for path, source in zip(absolute_paths, paths, strict=True)
    }
    if len(sources) < len(paths):
        raise InputError(
            f"Two of adversarial={list(map(str, paths))} have the same name. Give a label for each."
        )
    return sources


def open_image_sets(adversarial: Any, clean: Dataset, limit: int | None) -> dict[str, SuppliedImageSet]:
    """Open the `adversarial` setting.

    Args:
        adversarial: A path or arrays, a list of paths, or a mapping from labels to paths or batches.
        clean: The clean images.
        limit: The `limit` setting.

    Returns:
        The sets by label. The default label is the last component of the path.

    Raises:
        InputError: A set cannot be read or matched, or two have the same label.
    """
    reader = get_registry().find("datasets", "unlabeled")
    image_sets = {}
    for label, source in _label_sources(adversarial).items():
        with prefix_errors(f"adversarial={os.fspath(source)!r}" if _is_path(source) else label):
            image_sets[label] = SuppliedImageSet(reader.build(source, None), clean, limit)
    return image_sets
