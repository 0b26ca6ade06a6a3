"""One bar for each stage, on standard error. In a log file, one line for each tenth of the work."""

import time
from datetime import timedelta

from rich import progress
from rich.console import Console

from advhub import Progress

_MIN_SECONDS_BEFORE_LOGGING = 5


class _ProgressBar:
    def __init__(self, event: Progress) -> None:
        self._console = Console(stderr=True)
        self._start_time = time.monotonic()
        self._logged_tenths = 0
        columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), "{task.fields[text]}")
        self._display = progress.Progress(*columns, console=self._console, refresh_per_second=1)
        self._task_id = self._display.add_task(event.stage, total=event.total, text="")
        self._is_interactive = self._console.is_terminal or self._console.is_jupyter
        if self._is_interactive:
            self._display.start()

    def handle_event(self, event: Progress) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        text = _format_progress(event, elapsed_seconds)
        if self._is_interactive:
            self._display.update(self._task_id, completed=event.done, text=text, refresh=True)
            if event.finished:
                self._display.stop()
            return
        tenths = 10 * event.done // max(event.total, 1)
        is_due = self._logged_tenths < tenths < 10 and elapsed_seconds > _MIN_SECONDS_BEFORE_LOGGING
        if event.finished or is_due:
            self._logged_tenths = tenths
            self._console.print(f"{event.stage}: {text}", highlight=False)


def _format_progress(event: Progress, elapsed_seconds: float) -> str:
    parts = [f"{event.done}/{event.total} images"]
    if event.reused:
        parts.append(f"{event.reused} reused")
    computed_count = event.done - event.reused  # reused images take no time, so they do not predict the rest
    if event.finished:
        parts.append(f"in {timedelta(seconds=round(elapsed_seconds))}")
    elif computed_count:
        remaining_seconds = elapsed_seconds / computed_count * (event.total - event.done)
        parts.append(f"{timedelta(seconds=round(remaining_seconds))} left")
    return ", ".join(parts)


_active_bars: dict[str, _ProgressBar] = {}


def show_progress(event: Progress) -> None:
    """Start, update or finish the bar of the stage in `event`."""
    if event.stage not in _active_bars:
        _active_bars[event.stage] = _ProgressBar(event)
    bar = _active_bars.pop(event.stage) if event.finished else _active_bars[event.stage]
    bar.handle_event(event)
