"""A table of formatted cells, which the terminal, the HTML report and the exporters each render."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, Self

CellStyle = Literal["", "muted", "strong", "error"]


@dataclass(frozen=True)
class TableCell:
    """One cell. Its text is not escaped.

    Attributes:
        text: The content.
        detail: Secondary content, which every format shows.
        count: Tertiary content, which only the HTML report shows.
        severity: From 0, harmless, to 1; it selects the color.
        style: The emphasis.
        deviation: The standard deviation, which follows `text` after a plus-minus sign.
        interval: A confidence interval, which LaTeX omits for width.
    """

    text: str
    detail: str = ""
    count: str = ""
    severity: float | None = None
    style: CellStyle = ""
    deviation: str = ""
    interval: str = ""

    @property
    def annotation(self) -> str:
        """The interval and the detail."""
        return ", ".join(filter(None, (self.interval, self.detail)))


@dataclass(frozen=True)
class Table:
    """A table.

    Attributes:
        title: Its caption.
        columns: The column headings.
        rows: The cells.
        text_column_count: How many leading columns are left-aligned. The others contain numbers.
        notes: Sentences that follow the table.
        footer: A last row that is set apart from the others, or no cells.
        summary_columns: The indices of the columns that summarize the others, such as a mean.
    """

    title: str
    columns: list[str]
    rows: list[list[TableCell]] = field(default_factory=list)
    text_column_count: int = 1
    notes: list[str] = field(default_factory=list)
    footer: list[TableCell] = field(default_factory=list)
    summary_columns: tuple[int, ...] = ()

    def move_summary_forward(self) -> Self:
        """Return a copy with `summary_columns` after the text columns, where a narrow screen shows them."""
        order = dict.fromkeys(
            [*range(self.text_column_count), *self.summary_columns, *range(len(self.columns))]
        )
        return replace(
            self,
            columns=[self.columns[index] for index in order],
            rows=[[row[index] for index in order] for row in self.rows],
            footer=[self.footer[index] for index in order if self.footer],
            summary_columns=(),
        )

    @property
    def all_rows(self) -> list[list[TableCell]]:
        """The rows, and the footer if there is one."""
        return [*self.rows, self.footer] if self.footer else self.rows


def make_number_cell(value: float, format_spec: str) -> TableCell:
    """Return a cell with `value` in the format `format_spec`. NaN gives an empty cell."""
    return TableCell("" if math.isnan(value) else format(value, format_spec))


def append_error_count(detail: str, error_count: int) -> str:
    """Return the cell detail `detail`, followed by `error_count` unless that is 0."""
    return f"{detail}, {error_count} errors" if error_count else detail
