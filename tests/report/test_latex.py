"""The summary as LaTeX: its source, and where LaTeX is installed, the page that it gives."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._estimator.report.page import can_typeset, escaped

NAME = r"5% a_b & $c$ \d #{e} ~^ <f> |g|"
IN_TEX = (
    r"5\% a\_b \& \$c\$ \textbackslash{}d \#\{e\} \textasciitilde{}\textasciicircum{} "
    r"\textless{}f\textgreater{} \textbar{}g\textbar{}"
)
needs_latex = pytest.mark.skipif(
    not all(map(shutil.which, ["pdflatex", "pdftotext"])),
    reason="pdflatex and pdftotext are not installed",
)


@pytest.fixture(scope="module")
def summary():
    """Simulated. The first feature has no true spread, so a concern names it."""
    rng = np.random.default_rng(0)
    values = np.c_[rng.normal(-3, 0.5, 60), 1e-9 * rng.normal(np.arange(60) % 2 * 9)]
    X = Measurements(np.rec.fromarrays(values.T, names=[NAME, "b"]), [[1, 1e-19]])
    model = HeteroscedasticGaussianMixture(2, covariance_type="diag", n_init=2, random_state=0)
    return model.fit(X).summary()


def rows(source):
    return [line.split(" & ") for line in re.findall(r"^([^%].* & .*) \\\\$", source, re.M)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NAME, IN_TEX),
        ("a--b", "a-{}-b"),
        ("μ (yr⁻¹)", r"\ensuremath{\mu} (yr\ensuremath{^{-}}\ensuremath{^{1}})"),
        ("Mu\u0308ller", "Müller"),
    ],
)
def test_escaping(text, expected):
    assert escaped(text) == expected


def test_the_cells_are_the_numbers_of_the_table(summary):
    source = summary.to_latex()
    body = rows(source.replace(IN_TEX, "a"))[2:]
    assert [row[0] for row in body] == [
        name.replace(NAME, "a") for name in summary.table["parameter"]
    ]
    errors = np.nan_to_num(summary.table["standard_error"])
    for column, name in enumerate(["estimate", "standard_error", "low", "high"], start=1):
        cells = (re.sub(r" \\times 10\^\{(.*)\}", r"e\1", row[column]).strip("$ ") for row in body)
        printed = np.array([float(cell.replace("n/a", "nan")) for cell in cells])
        close = np.isclose(printed, summary.table[name], 0, 0.05 * errors, equal_nan=True)
        assert close[errors > 0].all()
    assert r"\times 10^{-9}" in source and r"95\% & 95\%" in source
    assert "Intervals: Wald." in source and "Pass the training rows" not in source


def test_concerns_are_comments(summary):
    comments, table = summary.to_latex().split(r"\begin{table}")
    assert "boundary" in comments and all(line[0] == "%" for line in comments.splitlines())
    assert "%" not in table.replace(r"\%", "")


def test_parameters_choose_and_rename_rows(summary):
    symbols = {"mean[b]": r"[Fe/H] $\mu$"}
    source = summary.to_latex(parameters=symbols, caption=r"In \%", label="t:a_b")
    assert [row[0] for row in rows(source)[2:]] == [r"{}[Fe/H] $\mu$"] * 2
    assert re.findall(r"Component \d", source) == ["Component 0", "Component 1"]
    assert r"\caption{In \%}\label{t:a_b}" in source
    assert len(rows(summary.to_latex(parameters=["weight", "std[b]"]))) == 2 + 4
    with pytest.raises(ValueError, match="parameters must be some of"):
        summary.to_latex(parameters=["means"])
    with pytest.raises(ValueError, match="caption is LaTeX"):
        summary.to_latex(caption="95% intervals")


def test_a_component_heads_its_rows_unless_it_is_the_only_one():
    values = np.random.default_rng(0).normal(np.arange(40) % 2 * 20)
    settings = {"covariance_type": "tied", "n_bootstrap": 3, "n_init": 2, "random_state": 0}
    one, two = (
        HeteroscedasticGaussianMixture(k, **settings).fit(values[:, None]).summary().to_latex()
        for k in (1, 2)
    )
    headings = [f"Component {k} (stability 1.00)" for k in (0, 1)] + ["All components"]
    assert re.findall(r"textit\{(.*?)\}", two) == headings
    assert {len(row) for row in rows(two)[1:]} == {6}
    assert "textit" not in one


def printed(body, folder, preamble=""):
    document = rf"\documentclass{{article}}{preamble}\begin{{document}}" + f"\n{body}\n"
    (folder / "paper.tex").write_text(document + r"\end{document}", "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    result = subprocess.run(command, cwd=folder, capture_output=True)
    assert result.returncode == 0, result.stdout.decode(errors="replace")
    return subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder).decode()


@needs_latex
@pytest.mark.parametrize("longtable", [False, True])
def test_it_compiles_and_prints_the_name(summary, longtable, tmp_path):
    preamble = r"\usepackage{longtable}" * longtable
    page = printed(summary.to_latex(longtable=longtable), tmp_path, preamble)
    # The default font draws an underscore as a rule, and ~ and ^ as accents.
    assert re.search(r"mean\[5% a.b & \$c\$ \\d #\{e\} .. <f> \|g\|\]", page)
    assert "Take care" not in page


@needs_latex
def test_every_character_that_is_said_to_be_known_compiles(tmp_path):
    known = [chr(code) for code in range(32, 0x2700) if can_typeset(chr(code))]
    assert {"σ", "é", "±"} <= set(known)
    assert "σ" in printed(escaped(" ".join(known)), tmp_path)
