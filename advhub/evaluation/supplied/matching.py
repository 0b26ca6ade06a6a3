"""Finds the supplied image that belongs to each clean image."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from torch import Tensor

from advhub.data import Dataset
from advhub.errors import InputError
from advhub.evaluation.prepare.cropping import stretch_image
from advhub.evaluation.prepare.image_cache import as_float

# For a clean image's index, the indices of its candidates. Several are ambiguous.
Matches = dict[int, Sequence[int]]

_SUFFIXES = re.compile(
    r"(\.(png|jpe?g|jfif|bmp|gif|tiff?|webp|p[pgn]m|avif|hei[cf]|jp2|qoi|np[yz]|pth?|safetensors))+$",
    re.IGNORECASE,
)
_ADVERSARIAL_AFFIX = re.compile(r"^adv(ersarial)?[_-]|[_.-]adv(ersarial)?$")
_ORDER_SAMPLE_COUNT = 32
_THUMBNAIL_SIZE = (8, 8)


def _remove_suffix(name: str) -> str:
    return _SUFFIXES.sub("", name)


def _normalize_path(name: str) -> str:
    return unicodedata.normalize("NFC", _remove_suffix(name)).casefold().replace("\\", "/")


def _get_parent_and_stem(name: str) -> str:
    return "/".join(_normalize_path(name).split("/")[-2:])


def _get_stem(name: str) -> str:
    return _normalize_path(name).rpartition("/")[2]


def _simplify_stem(name: str) -> str:
    stem = _ADVERSARIAL_AFFIX.sub("", _get_stem(name))
    return stem.lstrip("0") if stem.isdecimal() else stem


def _group_indices(
    names: Sequence[str], indices: Iterable[int], get_key: Callable[[str], str]
) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[get_key(names[index])].append(index)
    return groups


def _resolve_group(clean_names: dict[int, str], supplied_names: dict[int, str]) -> Matches:
    """Names with one key are told apart only if each supplied one equals another clean one."""
    for get_key in (str, _remove_suffix):
        clean_indices = {get_key(name): index for index, name in clean_names.items()}
        supplied_indices = {get_key(name): index for index, name in supplied_names.items()}
        is_unique = len(clean_indices) == len(clean_names) and len(supplied_indices) == len(supplied_names)
        if is_unique and supplied_indices.keys() <= clean_indices.keys():
            return {clean_indices[key]: [index] for key, index in supplied_indices.items()}
    return dict.fromkeys(clean_names, tuple(supplied_names))


def match_by_name(clean_names: Sequence[str], supplied_names: Sequence[str]) -> Matches:
    """Match names regardless of suffix and letter case: by path, then by the end of the path.

    Args:
        clean_names: The relative paths of the clean images.
        supplied_names: The relative paths of the supplied images.

    Returns:
        The candidates of each clean image that has any. A supplied image that is the candidate of several
        clean images is ambiguous too.
    """
    matches: Matches = {}
    unmatched_indices = set(range(len(supplied_names)))
    for get_key in (_normalize_path, _get_parent_and_stem, _get_stem, _simplify_stem):
        remaining_indices = [index for index in range(len(clean_names)) if index not in matches]
        clean_groups = _group_indices(clean_names, remaining_indices, get_key)
        for key, indices in _group_indices(supplied_names, sorted(unmatched_indices), get_key).items():
            if key in clean_groups:
                matches |= _resolve_group(
                    {index: clean_names[index] for index in clean_groups[key]},
                    {index: supplied_names[index] for index in indices},
                )
                unmatched_indices.difference_update(indices)
    return matches


def _create_thumbnail(image: Tensor) -> Tensor:
    return stretch_image(as_float(image).nan_to_num(0, 0, 0), _THUMBNAIL_SIZE)


def _measure_mismatch(clean: Dataset, supplied: Dataset, order: Sequence[int]) -> float:
    count = min(len(order), len(supplied.names))
    mismatch = 0.0
    for index in range(0, count, max(count // _ORDER_SAMPLE_COUNT, 1)):
        with suppress(InputError):  # it is reported when all images are read
            difference = _create_thumbnail(clean.read(order[index])) - _create_thumbnail(supplied.read(index))
            mismatch += float(difference.abs().mean())
    return mismatch


def match_by_index(clean: Dataset, supplied: Dataset) -> Matches:
    """Match rows that have no names, in the order of `clean` or of its sorted names, whichever is closer.

    A run alternates between class directories, whereas `ImageFolder` and most scripts sort the paths.

    Args:
        clean: The clean images.
        supplied: The supplied images.

    Returns:
        One candidate for each clean image that has a row.
    """
    dataset_order = list(range(len(clean.names)))
    sorted_order = sorted(dataset_order, key=lambda index: clean.names[index].split("/"))
    order = dataset_order
    if sorted_order != dataset_order:
        order = min(dataset_order, sorted_order, key=lambda order: _measure_mismatch(clean, supplied, order))
    return {clean_index: [index] for index, clean_index in enumerate(order[: len(supplied.names)])}
