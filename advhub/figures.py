"""Helpers that all figures share. They do not use pyplot, so they need no display."""

import math
from typing import Any

from matplotlib.figure import Figure

from advhub.errors import make_printable

_MAX_ANNOTATED_SIZE = 6  # rows of a heat map whose cells show their values


def escape_label(text: object, max_length: int = 40) -> str:
    """Make a user's text safe for Matplotlib, which parses `$` and hides labels that start with `_`.

    Args:
        text: The text.
        max_length: Longer text is shortened in the middle to this many characters.

    Returns:
        A string that Matplotlib shows literally.
    """
    label = make_printable(text)
    if len(label) > max_length:
        label = f"{label[: max_length // 2]}…{label[-max_length // 2 + 1 :]}"
    if label.startswith("_"):
        label = f" {label}"
    return label.replace("$", r"\$")


def create_subplots(
    count: int = 1, columns: int = 3, size: tuple[float, float] = (3.4, 2.8)
) -> tuple[Figure, list[Any]]:
    """Create a figure with a grid of axes.

    Args:
        count: The number of axes.
        columns: The maximum number of axes in a row.
        size: The width and height of each, in inches.

    Returns:
        The figure and its axes, row by row.
    """
    column_count = min(columns, count)
    row_count = math.ceil(count / column_count)
    figure = Figure((size[0] * column_count, size[1] * row_count), layout="constrained")
    subplots = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, subplots


def draw_heat_map(axes: Any, values: Any, names: list[str], **style: Any) -> Any:
    """Draw a square matrix and, if it is small, write its values into the cells.

    Args:
        axes: The Matplotlib axes.
        values: The matrix.
        names: The name of each row and column.
        **style: Arguments of `imshow`.

    Returns:
        The image, for a color bar.
    """
    image = axes.imshow(values, **style)
    labels = [escape_label(name, 22) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=40, ha="right", size=8)
    axes.set_yticks(range(len(names)), labels, size=8)
    if len(names) <= _MAX_ANNOTATED_SIZE:
        for row_index, row in enumerate(values):
            for column_index, value in enumerate(row):
                color = "white" if sum(image.to_rgba(value)[:3]) < 1.5 else "black"
                axes.text(
                    column_index, row_index, f"{value:.2f}", ha="center", va="center", color=color, size=9
                )
    return image
