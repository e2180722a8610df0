"""A page of facts, a table and notes, as text, HTML or LaTeX."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping
from html import escape
from string import Template
from typing import NamedTuple

LABELS = ["component", "parameter"]
"""The first columns of the table. They are aligned to the left, and numbers to the right."""
# Text inherits the notebook's colour, and this grey shows on a light or a dark background.
_RULE = "1px solid #8888"


class Page(NamedTuple):
    """Cells are text. A row of the table that has a first cell starts a group.

    If none has, that column is left out.
    """

    title: str
    facts: dict[str, str]
    header: list[str]
    rows: list[list[str]]
    legend: str
    concerns: list[str]

    @property
    def _shown(self) -> list[list[str]]:
        """The header and the rows."""
        first = 0 if any(row[0] for row in self.rows) else 1
        return [row[first:] for row in (self.header, *self.rows)]

    def text(self) -> str:
        """The page in aligned columns, for a terminal."""
        columns = []
        for column in zip(*self._shown, strict=True):
            align = str.ljust if column[0] in LABELS else str.rjust
            width = max(map(len, column))
            columns.append([align(cell, width) for cell in column])
        header, *rows = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
        rule = "-" * len(header)
        indent = max(map(len, self.facts))
        lines = [self.title, "", *(f"{name:{indent}}  {fact}" for name, fact in self.facts.items())]
        lines += ["", header, rule, *rows, rule, textwrap.fill(self.legend)]
        if self.concerns:
            lines.append("\nTake care")
        for concern in self.concerns:
            lines += textwrap.wrap(concern, initial_indent="* ", subsequent_indent="  ")
        return "\n".join(lines)

    def html(self) -> str:
        """The page for a notebook. Every text is escaped."""
        facts = "".join(
            _row(_cell("th", name) + _cell("td", fact)) for name, fact in self.facts.items()
        )
        header, *body = self._shown
        rows = _html_row("th", header, header, f"border-top:{_RULE};border-bottom:{_RULE}")
        for texts, (group, *_) in zip(body, self.rows, strict=True):
            rows += _html_row("td", header, texts, f"border-top:{_RULE}" if group else "")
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


def _html_row(tag: str, header: list[str], texts: list[str], style: str) -> str:
    cells = "".join(
        _cell(tag, text, "left" if heading in LABELS else "right")
        for heading, text in zip(header, texts, strict=True)
    )
    return _row(cells, style)


def _cell(tag: str, text: str, align: str = "left") -> str:
    return f'<{tag} style="text-align:{align};padding:.15em .7em">{escape(text)}</{tag}>'


def _row(cells: str, style: str = "") -> str:
    return f'<tr style="background:none;{style}">{cells}</tr>'


_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩµ±×·√≤≥≈∞⊙☉−°"
_COMMANDS = r"""
    \alpha \beta \gamma \delta \varepsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu \xi \pi
    \rho \sigma \tau \upsilon \varphi \chi \psi \omega \Gamma \Delta \Theta \Lambda \Xi \Pi \Sigma
    \Upsilon \Phi \Psi \Omega \mu \pm \times \cdot \surd \leq \geq \approx \infty \odot \odot -
    ^\circ
"""
_MATH = dict(zip(_SYMBOLS, _COMMANDS.split(), strict=True))
_MATH |= {raised: f"^{{{c}}}" for raised, c in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)}
_MATH |= {lowered: f"_{c}" for c, lowered in enumerate("₀₁₂₃₄₅₆₇₈₉")}
# In TeX's default fonts, < > | and the quotes would silently print as other characters.
_REPLACEMENTS = str.maketrans(
    {character: rf"\{character}" for character in "%_&$#{}"}
    | {character: rf"\ensuremath{{{math}}}" for character, math in _MATH.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "–": r"\textendash{}",
        "—": r"\textemdash{}",
        "’": "'",
    }
)
_BEYOND_TEX = re.compile("[^\n -~À-ÏÑ-Ýß-ïñ-ýÿĂăĆćČčĚěĞğİıŁłŃńŇňŐőŒœŘřŚśŞşŠšŮůŰűŹźŻżŽž]")
_NUMBER = re.compile(r"([-<]?[\d.]+)(?:e([+-]\d+))?")
_TABLE = r"""\begin{table}
$title
\smallskip\centering$style
\begin{tabular}{@{}l$columns@{}}
\hline
$head$body\hline
\end{tabular}
\par\smallskip
\parbox{\linewidth}{\footnotesize $notes}
\end{table}
"""
_LONG_TABLE = r"""\begingroup$style
\begin{longtable}{@{}l$columns@{}}
$title \\
\hline
$head\endfirsthead
\hline
$head\hline
\endhead
$body\hline
\end{longtable}
\noindent\parbox{\linewidth}{\footnotesize $notes}
\endgroup
"""


def escaped(text: str) -> str:
    """LaTeX that prints the text as it is. It needs no package."""
    replaced = unicodedata.normalize("NFC", text).translate(_REPLACEMENTS)
    return re.sub(r"([-',])(?=\1)", r"\1{}", replaced)  # or TeX would join the pair


def can_typeset(text: str) -> bool:
    """Tell whether LaTeX has all the characters without a package for another script."""
    return not _BEYOND_TEX.search(escaped(text))


def _number(cell: str) -> str:
    """A cell in LaTeX, with a number set as mathematics."""
    if cell.endswith("inf"):
        return "$" + cell.replace("inf", r"\infty") + "$"
    if not (match := _NUMBER.fullmatch(cell)):
        return escaped(cell)
    digits, exponent = match.groups()
    return rf"${digits} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"


def _line(cells: Iterable[str]) -> str:
    """One row of a LaTeX table."""
    line = " ".join(" & ".join(cells).split())
    guard = "{}" if line.startswith(("[", "*")) else ""  # or they would belong to the \\ above
    return f"{guard}{line} \\\\\n"


def _body(page: Page, n_numbers: int, symbols: Mapping[str, str]) -> str:
    """The table's rows. To fit a page, what concerns a whole component has a line of its own."""
    body = "" if page.rows[0][0] else "\\hline\n"
    for component, name, *cells in page.rows:
        if component:
            body += "\\hline\n"
            title = "All components" if component == "all" else f"Component {component}"
            if stability := "".join(cells[n_numbers:]):
                title += f" (stability {stability})"
            body += _line([rf"\multicolumn{{{1 + n_numbers}}}{{@{{}}l}}{{\textit{{{title}}}}}"])
        plain = escaped(re.sub(" std$", " SD", name))
        body += _line([symbols.get(name, plain), *map(_number, cells[:n_numbers])])
    return body


def latex_table(
    page: Page, caption: str | None, label: str | None, symbols: Mapping[str, str], long: bool
) -> str:
    """Write the page as LaTeX. The caption, the label and the ``symbols`` are LaTeX already."""
    if caption is not None and re.search(r"(?<!\\)(\\\\)*%", caption):
        raise ValueError(r"caption is LaTeX, in which % would hide the rest of the line. Write \%.")
    title = rf"\caption{{{escaped(page.title) if caption is None else caption}}}"
    title += rf"\label{{{label}}}" if label else ""
    # The last word of a heading goes on a second line.
    headings = [escaped(name).rpartition(" ") for name in page.header[1:] if name != "stability"]
    above, _, below = zip(*headings, strict=True)
    head = "".join(_line(words) for words in (above, below) if any(words))
    n_numbers = len(headings) - 1
    columns = "r" * n_numbers
    body = _body(page, n_numbers, symbols)
    facts = "".join(f"{name}: {fact}. " for name, fact in page.facts.items())
    notes = re.sub(r"(?<= )-(?=\d)", "$-$", escaped(facts + page.legend))
    style = r"\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}"
    comments = "".join(
        f"% {line}\n"
        for concern in page.concerns
        for line in textwrap.wrap(f"Take care: {concern}", 86)
    )
    return comments + Template(_LONG_TABLE if long else _TABLE).substitute(
        title=title, style=style, columns=columns, head=head, body=body, notes=notes
    )
