"""The learning curve: as a line of text, a table and a figure."""

import io
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from advhub.results.csv_tables import encode_csv
from advhub.results.paths import write_atomic
from advhub.training.checkpoint import TrainingState
from advhub.training.validation import EpochRecord

CURVE_FILE = "learning_curve.csv"
FIGURE_FILE = "learning_curve.png"

_ACCURACY_LABELS = {
    "clean_accuracy": "clean",
    "fgsm_accuracy": "under FGSM",
    "pgd_accuracy": "under PGD",
    "selection_accuracy": "on the method's inputs",
}


def _list_distinct_columns(records: Sequence[EpochRecord]) -> list[str]:
    """Omit `selection_accuracy` where it repeats another column."""
    table = pd.DataFrame(records)
    columns = [column for column in _ACCURACY_LABELS if column in table]
    is_repeated = any(table[column].equals(table[columns[-1]]) for column in columns[:-1])
    return columns[:-1] if is_repeated else columns


def describe_epoch(record: EpochRecord) -> str:
    """Return the loss and the validation accuracies in `record` as one line."""
    text = f"Epoch {record['epoch']}: loss {record['loss']:.3f}"
    columns = _list_distinct_columns([record])
    accuracies = ", ".join(f"{record[column]:.1%} {_ACCURACY_LABELS[column]}" for column in columns)
    return f"{text}; validation accuracy {accuracies}" if accuracies else text


def render_figure(state: TrainingState) -> bytes:
    """Return a PNG plot of the loss and the validation accuracies in `state`, with its best epoch."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from advhub.figures import create_subplots

    table = pd.DataFrame(state.records)
    figure, (loss_axes, accuracy_axes) = create_subplots(2, size=(4.2, 3.2))
    loss_axes.plot(table.epoch, table.loss, ".-")
    loss_axes.set_ylabel("training loss")
    for column in _list_distinct_columns(state.records):
        accuracy_axes.plot(table.epoch, table[column], ".-", label=_ACCURACY_LABELS[column])
    accuracy_axes.axvline(state.best_epoch, color="grey", linestyle=":", label="kept weights")
    accuracy_axes.set(ylabel="validation accuracy", ylim=(-0.02, 1.02))
    accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    accuracy_axes.legend(frameon=False, fontsize=8)
    for axes in (loss_axes, accuracy_axes):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def write_table(directory: Path, state: TrainingState) -> None:
    """Write the finished epochs of `state` to `CURVE_FILE` in `directory`, with the column `is_best`."""
    table = pd.DataFrame(state.records)
    write_atomic(directory / CURVE_FILE, encode_csv(table.assign(is_best=table.epoch == state.best_epoch)))
