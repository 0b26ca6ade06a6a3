"""`TempFileImageStore` against indexing a tensor."""

import pytest
import torch

from advhub.data import TempFileImageStore


@pytest.mark.parametrize("indices", [range(6), [2, 3, 4], [5], [4, 3], [1, 1], [0, 2, 2, 3]])
def test_read_batch_equals_indexing(indices):
    images = torch.rand(6, 3, 4, 5)
    store = TempFileImageStore()
    store.extend(images)
    assert torch.equal(store.read_batch(indices), images[list(indices)])


def test_read_batch_rejects_different_shapes_and_missing_images():
    store = TempFileImageStore()
    store.extend([torch.rand(1, 4, 5), torch.rand(1, 5, 4)])
    with pytest.raises(RuntimeError, match="equal size"):
        store.read_batch([0, 1])
    with pytest.raises(IndexError):
        store.read_batch([1, 2])
