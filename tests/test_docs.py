"""The code of the README and of each page of the manual runs from top to bottom.

The tutorial and the gallery are notebooks, which run when the site is built.
"""

import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/gallery/*.md")]
PAGES = {str(path.relative_to(ROOT)): path.read_text("utf-8") for path in PATHS}
SCRIPTS = {
    page: "\n".join(blocks)
    for page, text in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield lambda page: exec(compile(SCRIPTS[page], page, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", sorted(SCRIPTS.keys() - {"README.md"}))
def test_a_page_runs_without_warnings_and_its_assertions_hold(page, run, request):
    if "load_dwarf_galaxies" in SCRIPTS[page]:
        request.getfixturevalue("dwarf_file")
    run(page)


def test_the_readme_gives_a_table_and_a_figure(run, tmp_path, capsys):
    run("README.md")
    printed = capsys.readouterr().out
    for expected in ("2 components", "mean[log area]", "stability", "widened up to 1.4 times"):
        assert expected in printed
    assert "Take care" not in printed
    assert (tmp_path / "populations.png").stat().st_size > 0


@pytest.mark.parametrize("page", sorted(page for page in PAGES if "{code-cell}" in PAGES[page]))
def test_a_notebook_is_run_by_the_build_and_checks_its_claims(page):
    assert PAGES[page].startswith("---\nfile_format: mystnb\n")
    assert "\nassert " in PAGES[page].partition(":tags: [remove-cell]")[2]


def test_the_code_that_the_mathematics_names_exists():
    names = re.findall(r"`(_\w+(?:\.\w+)+)`", (ROOT / "docs/mathematics.md").read_text("utf-8"))
    assert names
    for name in names:
        assert callable(pkgutil.resolve_name(f"hetmix_sklearn.{name}")), name


def anchors(text):
    """The anchors that the site makes of a page's headings."""
    prose = re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)
    headings = re.findall(r"^#{1,3} (.+)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(PAGES), "CHANGELOG.md"])
def test_the_links_of_a_page_resolve(page):
    path = ROOT / page
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", path.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.is_file(), link
        assert not anchor or anchor in anchors(target.read_text("utf-8")), link
