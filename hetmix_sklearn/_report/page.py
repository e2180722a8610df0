"""A page of facts, a table and notes, as aligned text or as HTML."""

import textwrap
from html import escape
from typing import NamedTuple

# Prose is wrapped to this many characters.
_WIDTH = 88
LABELS = ["component", "parameter"]
"""The first columns of the table. They are aligned to the left, and numbers to the right."""
# Text inherits the notebook's colour, and this grey shows on a light or a dark background.
_RULE = "1px solid #8888"


class Page(NamedTuple):
    """Cells are text. A row of the table that has a first cell starts a group."""

    title: str
    facts: dict[str, str]
    header: list[str]
    rows: list[list[str]]
    legend: str
    concerns: list[str]

    def text(self) -> str:
        columns = []
        for column in zip(self.header, *self.rows, strict=True):
            align = str.ljust if column[0] in LABELS else str.rjust
            width = max(map(len, column))
            columns.append([align(cell, width) for cell in column])
        header, *rows = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
        rule = "-" * len(header)
        indent = max(map(len, self.facts))
        lines = [self.title, "", *(f"{name:{indent}}  {fact}" for name, fact in self.facts.items())]
        lines += ["", header, rule, *rows, rule, textwrap.fill(self.legend, _WIDTH)]
        if self.concerns:
            lines.append("\nTake care")
        for concern in self.concerns:
            lines += textwrap.wrap(concern, _WIDTH, initial_indent="* ", subsequent_indent="  ")
        return "\n".join(lines)

    def html(self) -> str:
        facts = "".join(
            _row(_cell("th", name) + _cell("td", fact)) for name, fact in self.facts.items()
        )
        rows = self._html_row("th", self.header) + "".join(
            self._html_row("td", row) for row in self.rows
        )
        table = "border-collapse:collapse;margin:.6em 0;white-space:nowrap"
        prose = "max-width:48em;margin:.5em 0"
        concerns = "".join(f"<li>{escape(concern)}</li>" for concern in self.concerns)
        if concerns:
            concerns = (
                f'<div style="{prose};padding:.1em .8em;border-left:4px solid #e69f00">'
                f'<strong>Take care</strong><ul style="margin:.3em 0">{concerns}</ul></div>'
            )
        # The classes keep MathJax 2 and 3 away from dollar signs in feature names.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
            f"<strong>{escape(self.title)}</strong>"
            f'<table style="{table}">{facts}</table>'
            f'<table style="{table};border-bottom:{_RULE}">{rows}</table>'
            f'<p style="{prose};font-size:90%">{escape(self.legend)}</p>{concerns}</div>'
        )

    def _html_row(self, tag: str, texts: list[str]) -> str:
        cells = "".join(
            _cell(tag, text, "left" if heading in LABELS else "right")
            for heading, text in zip(self.header, texts, strict=True)
        )
        return _row(cells, f"border-top:{_RULE}" if texts[0] else "")


def _cell(tag: str, text: str, align: str = "left") -> str:
    return f'<{tag} style="text-align:{align};padding:.15em .7em">{escape(text)}</{tag}>'


def _row(cells: str, style: str = "") -> str:
    return f'<tr style="background:none;{style}">{cells}</tr>'
