"""Shows a run's progress on the terminal."""

from advhub import Progress, hookimpl


@hookimpl
def advhub_progress(event: Progress) -> None:
    """Update the progress bar of the stage in `event`, unless the user turned the display off."""
    if event.show:
        from advhub_plugins.progress.bars import show_progress

        show_progress(event)
