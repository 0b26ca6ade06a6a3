"""Reports the progress of a run's stages to the plugins."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from advhub.hookspecs import Progress
from advhub.registry import get_registry


class ProgressReporter:
    """Emits the `Progress` events of one stage.

    Args:
        event: The initial state.
    """

    def __init__(self, event: Progress) -> None:
        self.event = event

    def advance(self, count: int, reused: bool = False) -> None:
        """Emit an event with more finished images.

        Args:
            count: The number of images finished since the last event.
            reused: Whether their results came from the cache.
        """
        reused_count = self.event.reused + count if reused else self.event.reused
        self.event = replace(self.event, done=self.event.done + count, reused=reused_count)
        get_registry().emit_progress(self.event)


@contextmanager
def report_progress(stage_name: str, total: int, show_progress: bool) -> Iterator[ProgressReporter]:
    """Emit the first and the last event of a stage around a `with` block.

    Args:
        stage_name: The stage's name.
        total: The number of images in the stage.
        show_progress: Whether plugins should display the progress.

    Yields:
        The reporter for the events in between.
    """
    reporter = ProgressReporter(Progress(stage_name, 0, total, 0, False, show_progress))
    reporter.advance(0)
    try:
        yield reporter
    finally:
        get_registry().emit_progress(replace(reporter.event, finished=True))
