"""The demo, with and without the optional packages."""

import subprocess
import sys

import pytest

from hetmix_sklearn.demo import main

pytestmark = pytest.mark.slow

# None in sys.modules makes an import fail as if the package were not installed.
WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "dask"]))
runpy.run_module("hetmix_sklearn.demo", run_name="__main__")
"""


def test_without_extras_it_prints_the_summary_and_names_the_extra_for_a_figure(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "--figure", tmp_path / "demo.png"]
    result = subprocess.run(command, capture_output=True, text=True)
    for expected in ("mean[log area]", "Louis SE", "bootstrap SE", "matches 89% of the diagnoses"):
        assert expected in result.stdout
    assert "Best by bic: 2" in result.stdout
    assert "Take care" not in result.stdout, "the demo's model does not suit its data"
    assert "Warning" not in result.stderr
    assert result.returncode == 2
    assert 'pip install ".[plot]"' in result.stderr
    assert "Traceback" not in result.stderr


def test_it_saves_a_figure(tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    path = tmp_path / "demo.png"
    main(["--figure", str(path)])
    assert f"Saved {path}" in capsys.readouterr().out
    pixels = image.imread(path)
    assert pixels.shape[:2] == (400, 1000)
    assert (pixels[..., 0] != pixels[..., 2]).mean() > 0.01, "nothing is drawn in colour"
