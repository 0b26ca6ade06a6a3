"""3×3 convolution by Winograd's F(4×4, 3×3), which needs a quarter of the multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016. With pixels as rows and
channels as columns, the tile transforms are sparse matrices that also pad and crop. A convolution is then a
sparse product, a grouped dense product and a sparse product; its input gradient is the same, transposed.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from advhub_plugins.pytorch.optimized.onednn import ConvParams, PackedWeights

_OUTPUT_TILE_SIDE = 4
_INPUT_TILE_SIDE = 6
_TILE_AREA = _INPUT_TILE_SIDE**2
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])  # and infinity; less rounding error than ±1, ±2
_MIN_TILE_COUNT = 16  # one image of 14×14


def _make_evaluation_matrix(coefficient_count: int) -> Any:
    """Return the matrix that maps a polynomial's coefficients to its values at `_POINTS`."""
    return np.vstack([np.vander(_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


_INPUT_TRANSFORM = np.linalg.inv(_make_evaluation_matrix(_INPUT_TILE_SIDE)).T.round(12)
_FILTER_TRANSFORM = _make_evaluation_matrix(3)
_OUTPUT_TRANSFORM = _make_evaluation_matrix(_OUTPUT_TILE_SIDE)


class _CsrMatrix(NamedTuple):
    """A sparse matrix. `embedding_bag` is torch's fastest product of one with a dense matrix."""

    column_indices: Tensor
    row_offsets: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: Any) -> "_CsrMatrix":
        csr = sparse.csr_array(matrix)
        return cls(
            torch.tensor(csr.indices).int(), torch.tensor(csr.indptr).int(), torch.tensor(csr.data).float()
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        return F.embedding_bag(
            self.column_indices,
            dense,
            self.row_offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


def _count_tiles(length: int) -> int:
    return -(-length // _OUTPUT_TILE_SIDE)


def _make_axis_transform(length: int, transform: Any, padding: int) -> Any:
    """Return the transform of every tile along one axis, without the columns outside the image."""
    tile_count = _count_tiles(length)
    matrix = np.zeros((tile_count, _INPUT_TILE_SIDE, tile_count * _OUTPUT_TILE_SIDE + 2))
    for tile_index in range(tile_count):
        start = tile_index * _OUTPUT_TILE_SIDE
        matrix[tile_index, :, start : start + transform.shape[1]] = transform
    return sparse.csr_array(matrix.reshape(tile_count * _INPUT_TILE_SIDE, -1)[:, padding : padding + length])


class _TileTransform(NamedTuple):
    to_tiles: _CsrMatrix
    to_pixels: _CsrMatrix


@lru_cache(maxsize=48)
def _make_tile_transforms(image_count: int, height: int, width: int) -> tuple[_TileTransform, ...]:
    """Return the transforms of the convolution's input and of its output."""
    transforms = []
    for transform, padding in ((_INPUT_TRANSFORM, 1), (_OUTPUT_TRANSFORM, 0)):
        y_transform = _make_axis_transform(height, transform, padding)
        x_transform = _make_axis_transform(width, transform, padding)
        matrix = sparse.kron(
            sparse.eye_array(image_count), sparse.kron(y_transform, x_transform, "csr"), "csr"
        )
        row_indices = np.arange(matrix.shape[0]).reshape(
            image_count, -1, _INPUT_TILE_SIDE, _count_tiles(width), _INPUT_TILE_SIDE
        )
        tile_major = matrix[row_indices.transpose(0, 1, 3, 2, 4).ravel()]
        transforms.append(
            _TileTransform(_CsrMatrix.from_scipy(tile_major), _CsrMatrix.from_scipy(tile_major.T))
        )
    return tuple(transforms)


def is_profitable(x: Tensor) -> bool:
    """Return whether `x` has enough tiles to repay reading filters of four times the size."""
    return len(x) * _count_tiles(x.shape[2]) * _count_tiles(x.shape[3]) >= _MIN_TILE_COUNT


class WinogradKernel:
    """A 3×3 convolution with stride 1 and padding 1.

    The products are a 1×1 convolution with a group for each element of a tile. That runs in oneDNN, which
    uses any CPU's widest vectors; the library behind `torch.bmm` does so only on Intel's.

    Args:
        weight: The convolution's weights.
        is_transposed: Whether to compute the input's gradient instead.
    """

    def __init__(self, weight: Tensor, is_transposed: bool) -> None:
        self._weight = weight.transpose(0, 1) if is_transposed else weight
        self._is_transposed = is_transposed
        out_channels, in_channels = self._weight.shape[:2]
        self._packed_weights = PackedWeights(
            (_TILE_AREA * out_channels, in_channels, 1, 1), self._transform_weight
        )

    def _transform_weight(self) -> Tensor:
        transform = torch.from_numpy(np.kron(_FILTER_TRANSFORM, _FILTER_TRANSFORM)).float()
        return (transform @ self._weight.permute(2, 3, 0, 1).reshape(9, -1)).view(
            -1, self._weight.shape[1], 1, 1
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Return the convolution of `x`, or its transpose, in the channels-last layout."""
        image_count, channel_count, height, width = x.shape
        transforms = _make_tile_transforms(image_count, height, width)
        source, destination = reversed(transforms) if self._is_transposed else transforms
        tiles = source.to_tiles @ x.permute(0, 2, 3, 1).reshape(-1, channel_count).contiguous()
        grouped = tiles.view(1, 1, -1, _TILE_AREA * channel_count).permute(0, 3, 1, 2)
        products = self._packed_weights(grouped, ConvParams(groups=_TILE_AREA))
        pixels: Tensor = destination.to_pixels @ products.permute(0, 2, 3, 1).reshape(len(tiles), -1)
        # Detached, so that it is not a view and the next layer may work in place.
        return pixels.view(image_count, height, width, -1).permute(0, 3, 1, 2).detach()
