"""Runs storage operations on a second thread, so that the attack need not wait for them."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

_MAX_PENDING_BYTES = 2**29


class BackgroundWriter:
    """Executes write operations in the order of their submission.

    Operations are held back until `run_in_background` is entered, so a run with invalid input writes
    nothing. A copy in another process executes each operation at once, as no `with` block awaits it there.
    """

    def __init__(self, is_synchronous: bool = False) -> None:
        self._is_synchronous = is_synchronous
        self._deferred: list[Callable[[], None]] = []
        self._pool: ThreadPoolExecutor | None = None
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._pending_bytes = 0
        self._has_failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return BackgroundWriter, (True,)

    def submit_write(self, write: Callable[[], None], byte_count: int = 0) -> None:
        """Schedule an operation. The error of an earlier operation is raised here, or by `wait_for_writes`.

        Args:
            write: The operation. It must not use an accelerator.
            byte_count: The memory that it holds. Above 512 MiB in all, this call blocks.
        """
        if self._is_synchronous:
            write()
        elif self._pool is None:
            self._deferred.append(write)
        else:
            self._pending.append((self._pool.submit(self._execute_write, write), byte_count))
            self._pending_bytes += byte_count
            while self._pending and (self._pending[0][0].done() or self._pending_bytes > _MAX_PENDING_BYTES):
                self._wait_for_oldest_write()

    def _execute_write(self, write: Callable[[], None]) -> None:
        if self._has_failed:  # a later entry may presuppose the one that is missing
            return
        try:
            write()
        except BaseException:
            self._has_failed = True
            raise

    def _wait_for_oldest_write(self) -> None:
        future, byte_count = self._pending.popleft()
        self._pending_bytes -= byte_count
        future.result()

    def wait_for_writes(self) -> None:
        """Block until all operations have finished, and raise the first one's error, if any."""
        while self._pending:
            self._wait_for_oldest_write()

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Execute operations during a `with` block. All have finished when it ends, even by an error."""
        with ThreadPoolExecutor(1) as self._pool:
            for write in self._deferred:
                self.submit_write(write)
            self._deferred.clear()
            yield
            self.wait_for_writes()
