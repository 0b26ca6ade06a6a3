"""Renders tables as booktabs LaTeX, for pdflatex."""

import re
import unicodedata
from collections.abc import Iterable

from advhub.report.table import Table, TableCell

_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "±": r"$\pm$",
    "–": "--",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "ε": r"$\epsilon$",
    "λ": r"$\lambda$",
    "μ": r"$\mu$",
    "σ": r"$\sigma$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
}
# By combining character, the accent commands that the default font encoding has.
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
_MINUS_SIGN = re.compile(r"(?<![^ (])-(?=\d)")

# LaTeX sets \@nodocument to \relax at \begin{document}, so one file compiles alone and under \input.
_HEADER = r"""% Compile this file alone, or \input it in a document that loads booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\advhubend{}
\else
  \documentclass{article}\usepackage{booktabs,graphicx}
  \def\advhubend{\end{document}}\begin{document}
\fi"""
_FOOTER = r"\advhubend"


def _escape_character(character: str) -> str:
    if character in _ESCAPES or (character.isascii() and character.isprintable()):
        return _ESCAPES.get(character, character)
    base, *marks = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"(U+{ord(character):04X})"  # pdflatex stops at a character that its fonts lack


def _escape_text(text: str) -> str:
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", " ".join(text.split()))))
    return _MINUS_SIGN.sub("$-$", escaped)


def _render_cell(cell: TableCell) -> str:
    text = _escape_text(cell.text)
    if cell.style == "strong":
        text = rf"\textbf{{{text}}}"
    if cell.deviation:
        text += rf"\,{{\scriptsize$\pm${cell.deviation}}}"
    return rf"{text} {{\scriptsize({_escape_text(cell.detail)})}}" if cell.detail else text


def _render_row(cells: Iterable[TableCell]) -> str:
    return " & ".join(map(_render_cell, cells)) + r" \\"


def _render_table(table: Table) -> str:
    alignment = "l" * table.text_column_count + "r" * (len(table.columns) - table.text_column_count)
    lines = [
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{_escape_text(table.title)}}}",
        r"\providecommand{\resizebox}[3]{#3}% without graphicx, a wide table is not scaled down",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _render_row(map(TableCell, table.columns)),
        r"\midrule",
        *map(_render_row, table.rows),
        *([r"\midrule", _render_row(table.footer)] if table.footer else []),
        r"\bottomrule",
        r"\end{tabular}}",
        *(rf"\par\smallskip{{\footnotesize {_escape_text(note)}\par}}" for note in table.notes),
        r"\end{table}",
    ]
    return "\n".join(lines)


def render_latex(tables: Iterable[Table]) -> str:
    """Return `tables` as ASCII LaTeX, without the cells' `interval`. It compiles alone, and in a document."""
    return "\n\n".join([_HEADER, *map(_render_table, tables), _FOOTER]) + "\n"
