"""Logs each finished run to MLflow. MLflow is imported only then, so that other commands stay quick."""

from typing import TYPE_CHECKING

from advhub import hookimpl

if TYPE_CHECKING:
    from advhub import Run


@hookimpl
def advhub_run_finished(run: "Run") -> None:
    """Log `run` to the store and the experiment that MLflow's own settings select."""
    from advhub_mlflow.tracking import log_run

    log_run(run)
