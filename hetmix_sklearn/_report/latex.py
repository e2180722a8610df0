"""Text, numbers and a page's table as LaTeX."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping
from string import Template

from .page import Page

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
_NUMBER = re.compile(r"(-?[\d.]+)(?:e([+-]\d+))?")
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
    if cell.endswith("inf"):
        return "$" + cell.replace("inf", r"\infty") + "$"
    if not (match := _NUMBER.fullmatch(cell)):
        return escaped(cell)
    digits, exponent = match.groups()
    return rf"${digits} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"


def _line(cells: Iterable[str]) -> str:
    line = " ".join(" & ".join(cells).split())
    guard = "{}" if line.startswith(("[", "*")) else ""  # or they would belong to the \\ above
    return f"{guard}{line} \\\\\n"


def _body(page: Page, n_numbers: int, symbols: Mapping[str, str]) -> str:
    """The table's rows. To fit a page, what concerns a whole component has a line of its own."""
    several = any(row[0] not in ("", "0", "all") for row in page.rows)
    body = ""
    for component, name, *cells in page.rows:
        if component:
            body += "\\hline\n"
        if component and several:
            title = "All components" if component == "all" else f"Component {component}"
            if stability := "".join(cells[n_numbers:]):
                title += f" (stability {stability})"
            body += _line([rf"\multicolumn{{{1 + n_numbers}}}{{@{{}}l}}{{\textit{{{title}}}}}"])
        body += _line([symbols.get(name, escaped(name)), *map(_number, cells[:n_numbers])])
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
