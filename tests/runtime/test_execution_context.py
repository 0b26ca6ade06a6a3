"""The execution context, and the parts of the GPU code that need no GPU."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import advhub
from advhub.runtime import (
    count_passes,
    exclude_from_counts,
    expecting,
    get_bucket_size,
    get_compute_dtype,
    pad_to_bucket,
    use_original_model,
    use_precision,
)
from advhub.runtime.cuda_backend_flags import CudaBackendFlags
from toy_models import compute_gradient, compute_relative_error


def test_nested_counters_add_to_their_parent(model, x):
    with count_passes() as outer:
        model(x[:3])
        with count_passes() as inner:
            compute_gradient(model, x[:2])
            with exclude_from_counts():
                compute_gradient(model, x)
    assert (inner.forward_count, inner.backward_count) == (2, 2)
    assert (outer.forward_count, outer.backward_count) == (5, 2)


@pytest.mark.parametrize(
    ("precision", "cpu_dtype", "gpu_dtype"),
    [
        ("fp16", "float32", "fp16"),
        ("float32", "float32", "tf32"),
        ("exact", "float32", "float32"),
        ("bf16", "bf16", "bf16"),
    ],
)
def test_reduced_precision_applies_to_proposals_only(precision, cpu_dtype, gpu_dtype):
    with use_precision(precision):
        assert get_compute_dtype(True) == "float32"
        with expecting(allows_reduced_precision=True):
            assert (get_compute_dtype(False), get_compute_dtype(True)) == (cpu_dtype, gpu_dtype)
            with use_original_model():
                assert get_compute_dtype(True) == "float32"


def test_bf16_proposes_and_float32_scores(net, x, y):
    model = advhub.load_model(net, device="cpu")
    with use_precision("bf16"), expecting():
        assert 1e-4 < compute_relative_error(model(x), net(x)) < 0.2
    for evaluate in (advhub.transfer, advhub.audit):
        float32_run, bf16_run = (
            evaluate(
                {"a": net}, (x, y), attacks="apgd(steps=10)", eps=0.03, precision=precision, progress=False
            )
            for precision in ("float32", "bf16")
        )
        assert set(bf16_run.results.clean_accuracy) == {1}
        assert abs(float32_run.results.successes[0] - bf16_run.results.successes[0]) <= 2


USER_FLAG_SETTERS = {
    "none": lambda: None,
    "legacy matmul": lambda: torch.set_float32_matmul_precision("medium"),
    "legacy cuDNN": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "per-operator matmul": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "per-operator cuDNN": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.mark.parametrize("allow_tf32", [False, True])
@pytest.mark.parametrize("setter", USER_FLAG_SETTERS)
def test_tf32_flags_are_consistent_and_restored(request, setter, allow_tf32):
    request.addfinalizer(CudaBackendFlags.get_current().apply_globally)
    USER_FLAG_SETTERS[setter]()
    previous_flags = CudaBackendFlags.get_current()
    backends = torch.backends
    with patch("torch.cuda.is_initialized", lambda: True), expecting(allows_reduced_precision=allow_tf32):
        assert backends.cudnn.allow_tf32 == backends.cuda.matmul.allow_tf32 == allow_tf32
        assert backends.cudnn.conv.fp32_precision == ("tf32" if allow_tf32 else "ieee")
        assert torch.get_float32_matmul_precision() == ("high" if allow_tf32 else "highest")
        assert backends.cudnn.deterministic
    assert CudaBackendFlags.get_current() == previous_flags


@given(st.integers(1, 5000))
def test_bucket_padding_is_bounded_and_has_no_gradient(batch_size):
    bucket_size = get_bucket_size(batch_size)
    assert batch_size <= bucket_size <= max(64, 1.5 * batch_size)
    assert get_bucket_size(bucket_size) == bucket_size
    x = torch.ones(batch_size, 1)
    assert len(pad_to_bucket(x)) == bucket_size
    assert torch.equal(compute_gradient(pad_to_bucket, x), x)
