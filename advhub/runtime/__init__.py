"""The execution context, and the only code with process-wide effects."""

from advhub.runtime.batching import call_with_fixed_batch_size, get_max_batch_size, predict_in_batches
from advhub.runtime.context import (
    ComputeDtype,
    ExecutionContext,
    Precision,
    apply_cuda_backend_flags,
    count_passes,
    exclude_from_counts,
    expecting,
    get_compute_dtype,
    get_current_context,
    limit_batch_size,
    record_passes,
    should_optimize,
    use_original_model,
    use_precision,
)
from advhub.runtime.counters import PassCounter
from advhub.runtime.cuda_graphs import (
    CapturedGraph,
    capture_graph,
    get_bucket_size,
    pad_to_bucket,
    run_and_detect_synchronization,
)
from advhub.runtime.gradients import backpropagate_to_input, compute_input_gradient

__all__ = [
    "CapturedGraph",
    "ComputeDtype",
    "ExecutionContext",
    "PassCounter",
    "Precision",
    "apply_cuda_backend_flags",
    "backpropagate_to_input",
    "call_with_fixed_batch_size",
    "capture_graph",
    "compute_input_gradient",
    "count_passes",
    "exclude_from_counts",
    "expecting",
    "get_bucket_size",
    "get_compute_dtype",
    "get_current_context",
    "get_max_batch_size",
    "limit_batch_size",
    "pad_to_bucket",
    "predict_in_batches",
    "record_passes",
    "run_and_detect_synchronization",
    "should_optimize",
    "use_original_model",
    "use_precision",
]
