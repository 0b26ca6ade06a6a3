"""Checks that PyTorch and TensorFlow can use one GPU in one process."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import Distribution
from pathlib import Path

from advhub.doctor import FAILED, NOTE, OK, Finding

_INSTALL_ADVICE = (
    "In a new environment, run: pip install 'torch==2.10.*' 'tensorflow[and-cuda]' '.[tensorflow]'"
)
# The packages of these libraries for different CUDA versions install the same files.
_SHARED_LIBRARY_PATTERN = re.compile(r"nvidia-(cudnn|nccl|nvshmem)-cu(\d+)")
_PROBE_TIMEOUT_SECONDS = 180
# Both frameworks run a cuDNN convolution and its gradient, in the order in which advhub imports them.
_PROBE_PROGRAM = """
import importlib.util, json
import torch
if importlib.util.find_spec("triton"):
    import triton
import tensorflow as tf

gpus = tf.config.list_physical_devices("GPU")
for gpu in gpus:
    tf.config.experimental.set_memory_growth(gpu, True)
tf.config.set_soft_device_placement(False)
x = torch.ones(1, 3, 8, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
torch.nn.functional.conv2d(x, x.new_ones(4, 3, 3, 3)).sum().backward()
with tf.device("/GPU:0" if gpus else "/CPU:0"):
    image = tf.ones((1, 8, 8, 3))
    with tf.GradientTape() as tape:
        tape.watch(image)
        output = tf.nn.conv2d(image, tf.ones((3, 3, 3, 4)), 1, "VALID")
    gradient_sum = float(tf.reduce_sum(tape.gradient(output, image)))
assert gradient_sum == float(x.grad.sum()), "the gradients of the frameworks differ"
print(json.dumps([torch.cuda.device_count(), len(gpus)]))
"""


def _check_shared_libraries(installed: Mapping[str, Distribution]) -> Iterator[str]:
    """Yield a description of each NVIDIA library whose files were overwritten or removed."""
    majors_by_library: dict[str, list[str]] = {}
    for name, distribution in sorted(installed.items()):
        match = _SHARED_LIBRARY_PATTERN.fullmatch(name)
        if not match:
            continue
        majors_by_library.setdefault(match[1], []).append(match[2])
        # `files` omits what is missing since Python 3.12, so this reads the record itself.
        paths = [line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines()]
        if not all(Path(str(distribution.locate_file(path))).exists() for path in paths if ".so" in path):
            yield f"{name} lacks files, as after uninstalling the package for another CUDA version."
    for library, majors in majors_by_library.items():
        if len(majors) > 1:
            versions = " and ".join(majors)
            yield f"nvidia-{library} is installed for CUDA {versions}, and one has overwritten the other."


def _get_tensorflow_cuda_major(tensorflow: Distribution) -> str | None:
    match = re.search(r"nvidia-cudnn-cu(\d+)", " ".join(tensorflow.requires or ()))
    return match[1] if match else None


def _run_gpu_probe(has_tensorflow_cuda: bool) -> Finding:
    """Run both frameworks in a child process, since a conflict of libraries can abort it."""
    command = [sys.executable, "-P", "-c", _PROBE_PROGRAM]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(FAILED, f"PyTorch and TensorFlow did not start in {_PROBE_TIMEOUT_SECONDS} seconds.")
    if process.returncode:
        cause = (process.stderr.strip().splitlines() or [""])[-1]
        return Finding(
            FAILED,
            f"PyTorch and TensorFlow fail in one process (exit status {process.returncode}): {cause:.300} "
            f"{_INSTALL_ADVICE}",
        )
    torch_count, tensorflow_count = json.loads(process.stdout.strip().splitlines()[-1])
    if torch_count == tensorflow_count > 0:
        return Finding(OK, "PyTorch and TensorFlow each ran a convolution on the GPU, in one process.")
    return Finding(
        FAILED if has_tensorflow_cuda else NOTE,
        f"PyTorch sees {torch_count} GPUs and TensorFlow sees {tensorflow_count}, so TensorFlow models run "
        f"on the CPU. {_INSTALL_ADVICE}",
    )


def check_gpu_sharing(
    installed: Mapping[str, Distribution], torch_cuda_version: str | None, gpu_count: int
) -> Iterator[Finding]:
    """Check the CUDA versions and libraries of both frameworks and, with a GPU, run both on it.

    Args:
        installed: The installed distributions, by their normalized name.
        torch_cuda_version: The CUDA version of PyTorch's build, or `None` for a CPU build.
        gpu_count: The number of GPUs that PyTorch sees.

    Yields:
        The findings. Without a GPU, a conflict is only a note.
    """
    conflict_status = FAILED if gpu_count else NOTE
    for problem in _check_shared_libraries(installed):
        yield Finding(conflict_status, f"{problem} {_INSTALL_ADVICE}")
    if not gpu_count and shutil.which("nvidia-smi"):
        cause = "it is a CPU build"
        if torch_cuda_version:
            cause = f"check CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch_cuda_version}"
        yield Finding(NOTE, f"An NVIDIA driver is installed, but PyTorch sees no GPU: {cause}.")
    if "tensorflow" not in installed or not torch_cuda_version:
        return
    torch_major = torch_cuda_version.partition(".")[0]
    tensorflow_major = _get_tensorflow_cuda_major(installed["tensorflow"])
    has_tensorflow_cuda = f"nvidia-cudnn-cu{tensorflow_major}" in installed
    if tensorflow_major == torch_major:
        yield Finding(OK, f"PyTorch and TensorFlow are both built for CUDA {torch_major}.")
    elif tensorflow_major:
        yield Finding(
            conflict_status if has_tensorflow_cuda else NOTE,
            f"PyTorch is built for CUDA {torch_major} and TensorFlow for CUDA {tensorflow_major}, so they "
            f"cannot share a GPU. {_INSTALL_ADVICE}",
        )
        return
    if gpu_count:
        yield _run_gpu_probe(has_tensorflow_cuda)
