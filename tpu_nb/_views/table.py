"""A titled table, as text and as script-free HTML. Every string in it is escaped."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

from tpu_nb._views import theme

MISSING = "–"
# Each tone has a sign too, so nothing depends on colour alone.
_TONES = {"good": ("✓", theme.GREEN), "warn": ("▲", theme.AMBER), "bad": ("✕", theme.RED), "quiet": ("○", theme.INK)}
_RULE = "1px solid rgba(128,128,128,0.3)"
_QUANTITY = re.compile(r"[\d.,]+ [a-zA-Z]+")
_CELL = f"text-align:left;vertical-align:top;padding:3px 16px 3px 0;border:0;border-bottom:{_RULE}"


@dataclass(frozen=True)
class Marked:
    """Text with a tone: "good", "warn", "bad" or "quiet"."""

    tone: str
    text: str

    def __str__(self) -> str:
        return f"{_TONES[self.tone][0]} {self.text}".rstrip()


@dataclass(frozen=True)
class Gauge:
    """A figure with a bar that is `share` full, from 0 to 1."""

    share: float
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Keyed:
    """Text after a sample of its curve's `colour`."""

    colour: str
    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | Marked | Gauge | Keyed


@dataclass(frozen=True)
class Table:
    """`listings` are texts to copy, by their headings. HTML folds them away unless they are `unfolded`.

    `remarks` go under the row of that index, for words that would squeeze the columns. A column that has
    nothing but `MISSING` is left out.
    """

    title: Cell
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()
    listings: Mapping[str, str] = field(default_factory=dict)
    unfolded: bool = False
    remarks: Mapping[int, Sequence[Cell]] = field(default_factory=dict)

    def text(self) -> str:
        rows = [[str(cell) for cell in row] for row in self._grid()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(itertools.starmap(str.ljust, zip(row, widths, strict=True))).rstrip() for row in rows]
        for index, remarks in self.remarks.items():
            lines[index + 1] += "".join(f"\n{'':{widths[0] + 4}}{remark}" for remark in remarks)
        listings = (f"\n{heading}:\n{text.rstrip()}" for heading, text in self.listings.items() if text)
        return "\n".join([str(self.title), *lines, *self.notes, *listings])

    def html(self, *, above: str = "", below: str = "") -> str:
        """`above` and `below` are markup to put either side of the rows."""
        parts = [f'<div style="font-weight:600;font-size:14px;margin-bottom:4px">{cell_html(self.title)}</div>']
        if above:
            parts.append(scrolling(f'<div style="width:max-content">{above}</div>'))
        if self.rows:
            names, *rows = self._grid()
            head = "".join(f'<th style="{_CELL};font-weight:600">{cell_html(name)}</th>' for name in names)
            body = "".join(self._row_html(row, self.remarks.get(index, ())) for index, row in enumerate(rows))
            style = "border-collapse:collapse;table-layout:auto;margin:0 0 6px;font-size:13px;color:inherit"
            parts.append(f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>')
        parts.append(below)
        parts += [f'<div style="opacity:{theme.MUTED}">{escape(note)}</div>' for note in self.notes]
        parts += [
            f'<details{" open" if self.unfolded else ""} style="margin-top:6px"><summary style="cursor:pointer">'
            f'{escape(heading)}</summary><pre style="margin:4px 16px;font-size:12px">{escape(text)}</pre></details>'
            for heading, text in self.listings.items()
            if text
        ]
        return frame("".join(parts))

    def _grid(self) -> list[list[Cell]]:
        """The head and the rows, if there are any."""
        kept = [at for at in range(len(self.head)) if not at or any(row[at] != MISSING for row in self.rows)]
        return [[row[at] for at in kept] for row in (self.head, *self.rows)] if self.rows else []

    @staticmethod
    def _row_html(row: Sequence[Cell], remarks: Sequence[Cell]) -> str:
        style = _CELL + (";border-bottom:0" if remarks else "")
        lines = ["".join(f'<td style="{style}">{cell_html(cell)}</td>' for cell in row)]
        if remarks:
            words = "<br>".join(map(cell_html, remarks))
            style = f"{_CELL};padding-top:0;font-size:12px"
            lines.append(f'<td style="{style}"></td><td colspan="{len(row) - 1}" style="{style}">{words}</td>')
        return "".join(f'<tr style="background:none">{line}</tr>' for line in lines)


def frame(html: str) -> str:
    # The two classes keep MathJax from reading dollar signs as formulas.
    style = f"font-family:{theme.FONT};font-size:13px;line-height:1.45"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{html}</div>'


def scrolling(html: str) -> str:
    """For a picture that a narrow window must not shrink, since its text would shrink too."""
    return f'<div class="tpu-nb-wide" style="overflow-x:auto">{html}</div>'


def cut(text: str, most: int) -> str:
    """On one line, and at most `most` characters long."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 1]}…"


def printable(text: str) -> str:
    """Another user may have chosen it, and a terminal obeys control characters."""
    return cut("".join(char if char.isprintable() else "?" for char in text), 80)


def cell_html(cell: Cell) -> str:
    if isinstance(cell, str):
        return f'<span style="white-space:nowrap">{cell}</span>' if _QUANTITY.fullmatch(cell) else escape(cell)
    if isinstance(cell, Keyed):
        return f'<span style="white-space:nowrap"><span style="color:{cell.colour}">●</span> {escape(cell.text)}</span>'
    if isinstance(cell, Gauge):
        bar = f'<div style="height:3px;width:{min(1, max(0, cell.share)):.0%};background:{theme.BLUE}"></div>'
        track = f'<div style="min-width:40px;background:rgba(128,128,128,0.25)">{bar}</div>'
        return f'<span style="white-space:nowrap">{escape(cell.text)}</span>{track}'
    sign, colour = _TONES[cell.tone]
    return f'<span style="color:{colour};font-weight:700">{sign}</span>&nbsp;{escape(cell.text)}'


class Shown:
    """For a class that displays as a table, and has it as its repr."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
