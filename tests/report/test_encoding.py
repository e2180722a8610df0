"""All that the package prints fits cp1252, the encoding of redirected output on Windows."""

import ast
from pathlib import Path

import numpy as np

import hetmix_sklearn

PACKAGE = Path(hetmix_sklearn.__file__).parent
# The arguments of these are text to be recognised, or the label of an axis.
NOT_PRINTING = ("startswith", "replace", "PlottedResponses")
# The signs that mark a limit, and the characters that become LaTeX commands.
NOT_PRINTED = ("_SIGNS", "_SYMBOLS", "_BEYOND_TEX", "_MATH")


def printable_strings(node, is_printed):
    """The strings under a node that may be printed. In a plot, only messages are."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_table = isinstance(node, ast.stmt) and ast.unparse(node).startswith(NOT_PRINTED)
    if is_docstring or is_table or isinstance(node, ast.Compare):
        return
    called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
    is_printed |= isinstance(node, ast.Raise) or called in ("warn", "print")
    if is_printed and isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node
    for child in [node.func] if called in NOT_PRINTING else ast.iter_child_nodes(node):
        yield from printable_strings(child, is_printed)


def test_every_string_that_may_be_printed_fits():
    n_strings = 0
    for path in PACKAGE.rglob("*.py"):
        is_printed = path.parent.name != "plot"
        for node in printable_strings(ast.parse(path.read_text("utf-8")), is_printed):
            n_strings += 1
            kept = node.value.encode("cp1252", "ignore").decode("cp1252")
            assert kept == node.value, f"{path}:{node.lineno}"
    assert n_strings > 1000


def test_a_summary_with_a_caution_fits():
    X = np.random.default_rng(0).normal(size=60)
    summary = hetmix_sklearn.HeteroscedasticGaussianMixture().fit(X, sample_error_var=9).summary()
    assert "errors_too_large" in summary.concerns
    for text in str(summary), summary.to_latex():
        text.encode("cp1252")
