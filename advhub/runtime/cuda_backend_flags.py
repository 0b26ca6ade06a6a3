"""torch's global flags for GPU arithmetic."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_backends: Any = torch.backends
_OPERATORS = (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn, _backends.mkldnn.matmul)


def _read_legacy_flag(getter: Callable[[], Any], default: Any) -> Any:
    try:
        return getter()
    except RuntimeError:  # the caller has set only the per-operator flags
        return default


class CudaBackendFlags(NamedTuple):
    """TF32 has legacy and per-operator flags. While they disagree, reading the legacy flags raises."""

    benchmark: bool
    deterministic: bool
    legacy_cudnn_tf32: bool
    legacy_matmul_precision: str
    operator_precisions: tuple[str, ...]

    @classmethod
    def get_current(cls) -> "CudaBackendFlags":
        """Return the flags that are set now."""
        return cls(
            _backends.cudnn.benchmark,
            _backends.cudnn.deterministic,
            _read_legacy_flag(lambda: _backends.cudnn.allow_tf32, True),
            _read_legacy_flag(torch.get_float32_matmul_precision, "highest"),
            tuple(operator.fp32_precision for operator in _OPERATORS),
        )

    @classmethod
    def create_deterministic(cls, allow_tf32: bool) -> "CudaBackendFlags":
        """Return flags that select deterministic cuDNN kernels, with TF32 if `allow_tf32`."""
        if allow_tf32:
            return cls(False, True, True, "high", ("tf32", "tf32", "tf32", "ieee"))
        return cls(False, True, False, "highest", ("ieee", "ieee", "ieee", "ieee"))

    def apply_globally(self) -> None:
        """Set these flags for the whole process."""
        _backends.cudnn.benchmark = self.benchmark
        _backends.cudnn.deterministic = self.deterministic
        # The legacy setters overwrite the per-operator flags, so they come first.
        _backends.cudnn.allow_tf32 = self.legacy_cudnn_tf32
        torch.set_float32_matmul_precision(self.legacy_matmul_precision)
        for operator, precision in zip(_OPERATORS, self.operator_precisions, strict=True):
            operator.fp32_precision = precision
