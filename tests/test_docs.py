"""The code of the README and of each page of the manual runs from top to bottom."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield lambda page: exec(compile(SCRIPTS[page], page, "exec"), {"__name__": "__main__"})
    plt.close("all")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", sorted(SCRIPTS.keys() - {"README.md"}))
def test_a_page_runs_without_warnings_and_its_assertions_hold(page, run):
    run(page)


def test_the_readme_gives_a_table_and_a_figure(run, tmp_path, capsys):
    run("README.md")
    assert "mean[mean radius]" in capsys.readouterr().out
    assert (tmp_path / "populations.png").stat().st_size > 0
