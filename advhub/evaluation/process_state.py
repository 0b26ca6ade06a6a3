"""Sets up torch for the duration of a run, whatever state the caller left it in."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from advhub.runtime import limit_batch_size, use_original_model

_PF_FORKNOEXEC = 0x40  # Linux's flag of a process that was forked and has not called exec


def _may_have_inherited_thread_pool() -> bool:
    # A fork server has computed nothing, and the OpenMP runtimes of other systems handle a fork themselves.
    if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "forkserver":
        with suppress(OSError):
            fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
            return bool(int(fields[6]) & _PF_FORKNOEXEC)
    return False


@contextmanager
def configure_torch_for_run(batch_size: int | None) -> Iterator[None]:
    """Run the unmodified models, without gradients and outside inference mode, in a `with` block.

    In a forked child, torch also uses one thread. GNU OpenMP would otherwise wait forever for the threads
    of the parent's pool, which a fork does not copy.

    Args:
        batch_size: The `batch_size` setting.
    """
    thread_count = torch.get_num_threads()
    limits_threads = thread_count > 1 and _may_have_inherited_thread_pool()
    if limits_threads:
        torch.set_num_threads(1)
    try:
        with limit_batch_size(batch_size), use_original_model(), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        if limits_threads:
            torch.set_num_threads(thread_count)
