"""Text, numbers and a page's table as LaTeX."""

import re
import textwrap
import unicodedata
from collections.abc import Mapping

from .page import Page

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SIGNS = "mu pm times cdot surd leq geq approx infty odot odot"
_MATH = {
    character: rf"\{name}"
    for characters, names in [
        ("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK),
        ("µ±×·√≤≥≈∞⊙☉", _SIGNS),
    ]
    for character, name in zip(characters, names.split(), strict=True)
}
_MATH |= {"−": "-", "°": r"^\circ"}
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


def escaped(text: str) -> str:
    """LaTeX that prints the text as it is. It needs no package."""
    replaced = unicodedata.normalize("NFC", text).translate(_REPLACEMENTS)
    return re.sub(r"([-',])(?=\1)", r"\1{}", replaced)  # or TeX would join the pair


def can_typeset(text: str) -> bool:
    """Whether LaTeX has all the characters without a package for another script."""
    return not _BEYOND_TEX.search(escaped(text))


def _number(cell: str) -> str:
    if cell.endswith("inf"):
        return "$" + cell.replace("inf", r"\infty") + "$"
    if not (match := _NUMBER.fullmatch(cell)):
        return escaped(cell)
    digits, exponent = match.groups()
    return rf"${digits} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"


def _line(cells: list[str]) -> str:
    line = " ".join(" & ".join(cells).split()) + r" \\"
    return "{}" * line.startswith(("[", "*")) + line  # or they would belong to the \\ above


def _grid(page: Page, symbols: Mapping[str, str]) -> tuple[str, list[str], list[str]]:
    """The format of the columns, the lines of the head, and those of the body.

    To fit a page, headings take two lines, and what concerns a whole component has a line of its
    own in place of a column.
    """
    names = [name for name in page.header[1:] if name != "stability"]
    above, _, below = zip(*(escaped(name).rpartition(" ") for name in names), strict=True)
    head = [r"\hline", *(_line(list(words)) for words in (above, below) if any(words))]
    several = any(row[0] not in ("", "0", "all") for row in page.rows)
    body = []
    for component, name, *cells in page.rows:
        numbers = cells[: len(names) - 1]
        stability = "".join(cells[len(names) - 1 :])
        body += [r"\hline"] * bool(component)
        if component and several:
            title = "All components" if component == "all" else f"Component {component}"
            title += f" (stability {stability})" * bool(stability)
            body.append(_line([rf"\multicolumn{{{len(names)}}}{{@{{}}l}}{{\textit{{{title}}}}}"]))
        body.append(_line([symbols.get(name, escaped(name)), *map(_number, numbers)]))
    return "@{}l" + "r" * (len(names) - 1) + "@{}", head, body


def table(
    page: Page, caption: str | None, label: str | None, symbols: Mapping[str, str], long: bool
) -> str:
    """The caption, the label and the ``symbols`` that replace parameters' names are LaTeX."""
    if caption is not None and re.search(r"(?<!\\)(\\\\)*%", caption):
        raise ValueError(r"caption is LaTeX, in which % would hide the rest of the line. Write \%.")
    title = rf"\caption{{{escaped(page.title) if caption is None else caption}}}"
    title += rf"\label{{{label}}}" if label else ""
    columns, head, body = _grid(page, symbols)
    facts = "".join(f"{name}: {fact}. " for name, fact in page.facts.items())
    notes = re.sub(r"(?<= )-(?=\d)", "$-$", escaped(facts + page.legend))
    notes = rf"\parbox{{\linewidth}}{{\footnotesize {notes}}}"
    style = r"\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}"

    lines = [f"% {line}" for c in page.concerns for line in textwrap.wrap(f"Take care: {c}", 86)]
    if long:
        lines += [r"\begingroup" + style, rf"\begin{{longtable}}{{{columns}}}", title + r" \\"]
        lines += [*head, r"\endfirsthead", *head, r"\hline", r"\endhead", *body, r"\hline"]
        lines += [r"\end{longtable}", r"\noindent" + notes, r"\endgroup"]
    else:
        lines += [r"\begin{table}", title, r"\smallskip\centering" + style]
        lines += [rf"\begin{{tabular}}{{{columns}}}", *head, *body, r"\hline", r"\end{tabular}"]
        lines += [r"\par\smallskip", notes, r"\end{table}"]
    return "\n".join(lines) + "\n"
