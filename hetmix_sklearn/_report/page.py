"""A page of facts, a table and notes, as aligned text or as HTML."""

import textwrap
from html import escape
from typing import NamedTuple

_WIDTH = 88
_N_LABEL_COLUMNS = 2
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
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        header, *rows = (
            "  ".join(
                cell.ljust(width) if column < _N_LABEL_COLUMNS else cell.rjust(width)
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in [self.header, *self.rows]
        )
        rule = "-" * len(header)
        indent = max(map(len, self.facts))
        lines = [self.title, ""]
        lines += [f"{name:{indent}}  {fact}" for name, fact in self.facts.items()]
        lines += ["", header, rule, *rows, rule, textwrap.fill(self.legend, _WIDTH)]
        if self.concerns:
            lines += ["", "Take care"]
            lines += [
                textwrap.fill(concern, _WIDTH, initial_indent="* ", subsequent_indent="  ")
                for concern in self.concerns
            ]
        return "\n".join(lines)

    def html(self) -> str:
        facts = "".join(
            _row([_cell("th", name, "left"), _cell("td", fact, "left")])
            for name, fact in self.facts.items()
        )
        rows = _table_row("th", self.header) + "".join(_table_row("td", r) for r in self.rows)
        table = "border-collapse:collapse;margin:.6em 0;white-space:nowrap"
        prose = "max-width:48em;margin:.5em 0"
        sections = [
            f"<strong>{escape(self.title)}</strong>",
            f'<table style="{table}">{facts}</table>',
            f'<table style="{table};border-bottom:{_RULE}">{rows}</table>',
            f'<p style="{prose};font-size:90%">{escape(self.legend)}</p>',
        ]
        if self.concerns:
            items = "".join(f"<li>{escape(concern)}</li>" for concern in self.concerns)
            sections.append(
                f'<div style="{prose};padding:.1em .8em;border-left:4px solid #e69f00">'
                f'<strong>Take care</strong><ul style="margin:.3em 0">{items}</ul></div>'
            )
        # The classes keep MathJax 2 and 3 away from dollar signs in feature names.
        frame = 'class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto"'
        return f"<div {frame}>{''.join(sections)}</div>"


def _cell(tag: str, text: str, align: str) -> str:
    return f'<{tag} style="text-align:{align};padding:.15em .7em">{escape(text)}</{tag}>'


def _row(cells: list[str], style: str = "") -> str:
    return f'<tr style="background:none;{style}">{"".join(cells)}</tr>'


def _table_row(tag: str, texts: list[str]) -> str:
    cells = [
        _cell(tag, text, "left" if column < _N_LABEL_COLUMNS else "right")
        for column, text in enumerate(texts)
    ]
    return _row(cells, f"border-top:{_RULE}" if texts[0] else "")
