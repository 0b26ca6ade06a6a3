"""Datasets whose labels are indices into a class list of their own."""

from collections.abc import Sequence

from advhub.data import Dataset, Label, Labeling


class IndexedDataset(Dataset):
    """A dataset that may name its classes in an order that differs from the models'.

    Attributes:
        class_names: The name of each label index. Empty if the dataset states none.
    """

    class_names: Sequence[str] = ()

    def list_labelings(self, class_count: int) -> list[Labeling]:
        """List the labels as indices and, if the dataset names its classes, as names."""
        all_labels = [*self.labels, *(self.targets or ())]
        if not all(isinstance(label, int) and 0 <= label < len(self.class_names) for label in all_labels):
            return super().list_labelings(class_count)
        named_targets = None if self.targets is None else self._convert_to_names(self.targets)
        return [
            Labeling("the dataset's label indices", self.labels, self.targets),
            Labeling("the dataset's class names", self._convert_to_names(self.labels), named_targets),
        ]

    def _convert_to_names(self, labels: Sequence[Label]) -> list[str]:
        return [self.class_names[int(label)] for label in labels]
