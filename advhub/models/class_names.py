"""Compares the class names of models, and resolves labels to class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches

from advhub.errors import InputError, make_aggregate_error

# An index as spreadsheets and NumPy write it. It excludes 1.000, which may be one or a thousand.
_INDEX_PATTERN = re.compile(r"-?[0-9]{1,18}([.,]0{1,2}|[.,]0{4,}|([.,][0-9]+)?e\+?0?[0-9])?")
_MAX_SUGGESTION_COUNT = 5  # each suggestion scans all class names
_MAX_QUALIFIED_FRACTION = 0.01


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def _split_synonyms(name: str) -> set[str]:
    return {_normalize_name(part) for part in name.split(",")} - {""} or {""}


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"\w+", _normalize_name(name)))


class ClassIndex:
    """The classes that a set of models shares.

    Args:
        count: The number of classes.
        names: Each model's class names, in the order of its outputs. A name may list synonyms,
            separated by commas.
    """

    def __init__(self, count: int, names: Iterable[Sequence[str]] = ()) -> None:
        self.count = count
        self._indices_by_name: dict[str, set[int]] = defaultdict(set)
        self._indices_by_synonym: dict[str, set[int]] = defaultdict(set)
        for class_names in names:
            for index, name in enumerate(class_names):
                self._indices_by_name[_normalize_name(name)].add(index)
                for synonym in _split_synonyms(name):
                    self._indices_by_synonym[synonym].add(index)
        self._has_numeric_names = any(map(str.isdecimal, self._indices_by_name))

    def indices(self, labels: Sequence[int | str], description: str = "labels") -> list[int]:
        """Resolve labels to class indices, in time linear in the numbers of labels and classes.

        Args:
            labels: An integer is an index. Text is a class name if a class has it, and otherwise an index.
            description: What the error message calls `labels`.

        Returns:
            One class index for each label.

        Raises:
            InputError: A label matches no class, or several.
        """
        index_by_label = {}
        problems: list[str] = []
        for label in dict.fromkeys(labels):
            try:
                index_by_label[label] = self._resolve_label(label, len(problems) < _MAX_SUGGESTION_COUNT)
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise make_aggregate_error(
                f"Some {description} match none of the models' {self.count} classes:", problems
            )
        return [index_by_label[label] for label in labels]

    def matches(self, name: str) -> set[int]:
        """Return the indices of the classes called `name` or, if there are none, with it as a synonym."""
        normalized = _normalize_name(name)
        return self._indices_by_name.get(normalized) or self._indices_by_synonym.get(normalized) or set()

    def _resolve_label(self, label: int | str, suggest: bool) -> int:
        if isinstance(label, str):
            matches = self.matches(label)
            if len(matches) > 1:
                raise InputError(f"{label!r} could be any of classes {sorted(matches)!s:.80}; use the index")
            if matches:
                return min(matches)
            name = _normalize_name(label)
            is_number = not self._has_numeric_names and _INDEX_PATTERN.fullmatch(name)
            if not is_number or float(name.replace(",", ".")) % 1:
                suggestion = f"; {self._suggest_fix(name)}" if suggest else ""
                raise InputError(f"{label!r:.80} is not a class name{suggestion}")
            label = int(float(name.replace(",", ".")))
        if not 0 <= label < self.count:
            raise InputError(f"{label} is outside 0 to {self.count - 1}; indices count from 0")
        return label

    def _suggest_fix(self, name: str) -> str:
        if not self._indices_by_synonym:
            return "no model names its classes, so use indices or load one with classes=[...]"
        nearest = get_close_matches(name, self._indices_by_synonym, n=1)
        return f"did you mean {nearest[0]!r}?" if nearest else "use a model's class name or its index"


def validate_class_counts(counts: Mapping[str, int]) -> int:
    """Check that all models have the same number of classes.

    Args:
        counts: The class count of each model, by its name.

    Returns:
        The common count.

    Raises:
        InputError: The counts differ.
    """
    min_count = min(counts.values())
    max_count = max(counts.values())
    if min_count != max_count:
        listing = ", ".join(f"{name} has {count}" for name, count in counts.items())
        surplus = max_count - min_count
        raise InputError(
            f"The models have different classes: {listing}. Give the larger one a class_map that lists "
            f"which of its outputs are the shared classes, such as class_map='{surplus}:{max_count}' "
            f"for all from {surplus} on."
        )
    return min_count


def find_class_permutation(reference: Sequence[str], classes: Sequence[str]) -> list[int] | None:
    """Find the permutation between two lists that name the same classes.

    Args:
        reference: The class names in the required order.
        classes: Another model's class names.

    Returns:
        The index in `classes` of each class of `reference`. `None` if the order is already the same, or
        if the lists differ in more than their order.
    """
    if len(reference) != len(classes):
        return None
    class_index = ClassIndex(len(classes), [classes])
    order = []
    for name in reference:
        matches = class_index.matches(name)
        if len(matches) != 1:  # a synonym that several classes share identifies none of them
            synonym_matches = map(class_index.matches, _split_synonyms(name))
            matches = {min(indices) for indices in synonym_matches if len(indices) == 1}
        if len(matches) != 1:
            return None
        order.append(min(matches))
    return order if len(set(order)) == len(classes) and order != sorted(order) else None


def _find_name_conflicts(reference: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return the indices at which two lists of the same length name different classes."""
    conflicts = [
        index
        for index, (first, second) in enumerate(zip(reference, classes, strict=True))
        if not _split_synonyms(first) & _split_synonyms(second)
    ]
    if len(conflicts) > _MAX_QUALIFIED_FRACTION * len(reference):
        return conflicts
    # Publishers qualify the few homonyms of a large list: ImageNet's "crane" is torchvision's "crane bird".
    return [index for index in conflicts if not _is_qualified_name(reference[index], classes[index])]


def _is_qualified_name(first: str, second: str) -> bool:
    """Return whether one name contains all the words of a synonym of the other."""
    return any(
        _split_words(synonym) <= _split_words(long_name)
        for short_name, long_name in ((first, second), (second, first))
        for synonym in _split_synonyms(short_name)
    )


def validate_class_names(names: Mapping[str, Sequence[str] | None]) -> list[Sequence[str]]:
    """Check that the models that name their classes name the same ones, in the same order.

    Args:
        names: The class names of each model, or `None`, by the model's name.

    Returns:
        The lists that are stated.

    Raises:
        InputError: Two lists differ in length or in meaning.
    """
    stated = [(model_name, classes) for model_name, classes in names.items() if classes]
    for model_name, classes in stated[1:]:
        reference_name, reference = stated[0]
        validate_class_counts({reference_name: len(reference), model_name: len(classes)})
        conflicts = _find_name_conflicts(reference, classes)
        if conflicts:
            index = conflicts[0]
            raise InputError(
                f"The models have different classes: class {index} is {reference[index]!r} in "
                f"{reference_name} but {classes[index]!r} in {model_name}. If they mean the same, load both "
                "with the same classes=[...]."
            )
    return [classes for _, classes in stated]


def find_shared_classes(counts: Mapping[str, int], names: Mapping[str, Sequence[str] | None]) -> ClassIndex:
    """Find the classes that all models have.

    Args:
        counts: The class count of each model, by its name.
        names: The class names of each model, or `None`, by its name.

    Returns:
        The common classes.

    Raises:
        InputError: The models' classes differ. The message shows where.
    """
    return ClassIndex(validate_class_counts(counts), validate_class_names(names))
