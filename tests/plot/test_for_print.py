"""Every display as a figure of a paper: in a narrow column, in greyscale, and under TeX."""

import shutil
import subprocess
import sys
from itertools import combinations, pairwise
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Text

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture, plot
from hetmix_sklearn.plot import _display

NAME = r"%_&$\a$#{~^<"
IN_TEX = r"\%\_\&\$\textbackslash{}a\$\#\{\textasciitilde{}\textasciicircum{}\textless{}"


@pytest.fixture(scope="module")
def displays():
    """Of simulated rows, by the name of their class."""
    rng = np.random.default_rng(0)
    values = rng.normal(np.arange(90)[:, None] % 3 * 6, 1, (90, 2))
    table = np.rec.fromarrays(values.T, names=[NAME, "b"])
    X = Measurements(table, rng.uniform(0.1, 0.5, (90, 2)), upper_limit=np.eye(90, 2, -1) > 0)
    settings = {"n_init": 2, "random_state": 0, "n_bootstrap": 4, "bootstrap_n_init": 0}
    model = HeteroscedasticGaussianMixture(3, **settings).fit(X)
    line = RegressionMixture().fit(table[[NAME]], values[:, 1], sample_error_var=0.1)
    along = Measurements(table, X.error_var, covariates=rng.normal(size=90))
    tracked = HeteroscedasticGaussianMixture(3, weight_covariates=0, n_init=2, random_state=0)
    arguments = dict.fromkeys(plot.__all__, ((model, X), {})) | {
        "BootstrapDisplay": ((model,), {}),
        "ForestDisplay": ((model, X[:6]), {"method": "wald", "row_labels": [NAME] * 6}),
        "RegressionDisplay": ((line, table[[NAME]], values[:, 1]), {"sample_error_var": 0.1}),
        "SelectionDisplay": ((HeteroscedasticGaussianMixture(), X), {"n_components": [1]}),
        "TrackDisplay": ((tracked.fit(along), along), {}),
    }
    plt.switch_backend("agg")
    return {
        name: getattr(plot, name).from_estimator(*given, **keywords)
        for name, (given, keywords) in arguments.items()
    }


def texts(display):
    return [text.get_text() for text in display.figure_.findobj(Text)]


@pytest.mark.parametrize("layout", ["constrained", "tight", None])
@pytest.mark.parametrize("name", plot.__all__)
def test_in_a_column_nothing_is_covered_or_cut_off(displays, name, layout):
    size = (7, 7) if name == "CornerDisplay" else (3.4, 3.6)
    figure, ax = plt.subplots(figsize=size, layout=layout)
    displays[name].plot(ax)
    figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    for panel in ax.child_axes or [ax]:
        assert not legend.overlaps(panel.bbox)
        assert not legend.overlaps(panel.xaxis.label.get_window_extent())
    whole = ax.get_tightbbox()
    assert (whole.min > -3).all() and (whole.max < figure.bbox.max + 3).all()
    assert ax.bbox.height > 0.4 * figure.bbox.height


def test_without_a_layout_engine_a_legend_stays_off_the_panel_below(displays):
    figure, (above, below) = plt.subplots(2, figsize=(5, 8))
    figure.tight_layout()
    displays["DensityDisplay"].plot(above)
    height = above.bbox.height
    displays["DensityDisplay"].plot(above)
    assert above.bbox.height == pytest.approx(height)
    assert above.get_legend().get_window_extent().y0 > below.bbox.y1 - 0.2 * figure.dpi


@pytest.mark.parametrize("ends", [(-17.5, -1), (0, 700_000), (0.00011, 0.00018)])
@plt.rc_context({"font.size": 8})
def test_long_numbers_on_the_axis_stay_apart(ends):
    x = np.linspace(*ends, 20)[:, None]
    y = np.sin(np.arange(20))
    display = plot.RegressionDisplay.from_estimator(RegressionMixture().fit(x, y), x, y)
    display.figure_.set_size_inches(3.4, 3.4)
    display.figure_.draw_without_rendering()
    boxes = [label.get_window_extent() for label in display.ax_.get_xticklabels()]
    assert len(boxes) >= 4
    assert all(right.x0 - left.x1 > left.height / 2 for left, right in pairwise(boxes))


@pytest.mark.slow
def test_submodules_are_imported_when_first_used():
    program = (
        "import sys, hetmix_sklearn as hm; assert 'matplotlib' not in sys.modules;"
        "hm.plot.DensityDisplay, hm.datasets.load_dwarf_galaxies; assert not hasattr(hm, 'plots')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_legend_can_be_left_out(displays):
    assert displays["EllipseDisplay"].plot(legend=False).ax_.get_legend() is None


@pytest.mark.parametrize(
    "name", sorted(set(plot.__all__) - {"RegressionDisplay", "SelectionDisplay"})
)
def test_colour_alone_tells_nothing_apart(displays, name):
    legend = displays[name].plot().ax_.get_legend()
    looks = [
        (handle.get_marker(), handle._unscaled_dash_pattern)
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True)
        if text.get_text().startswith(("component", "errors"))
    ]
    assert len(looks) == 3 and all(first != second for first, second in combinations(looks, 2))


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"SelectionDisplay"}))
def test_names_are_not_mathtext(displays, name):
    display = displays[name].plot()
    display.figure_.draw_without_rendering()
    assert any(NAME.replace("$", r"\$") in text for text in texts(display))


@pytest.mark.parametrize("name", [NAME, r"\$", r"$\$", "US$ and $"])
def test_a_name_is_drawn_as_with_markup_switched_off(name):
    def pixels(literal):
        figure = plt.figure(figsize=(2, 0.5))
        text = figure.text(0.1, 0.4, name, parse_math=literal)
        if literal:
            _display.make_literal(text)
        figure.canvas.draw()
        return np.asarray(figure.canvas.buffer_rgba())

    assert (pixels(True) == pixels(False)).all()


def test_a_formula_can_replace_a_name(displays):
    ax = displays["DensityDisplay"].plot().ax_
    as_text = ax.set_ylabel(r"\$\alpha\$", rotation=0).get_window_extent().width
    assert ax.set_xlabel(r"$\alpha$").get_window_extent().width < as_text / 3


def test_escaping_for_tex_without_running_it():
    given = [Text(text=text) for text in (NAME, "95% at 1σ", "Müller", "Жуков $")]
    with plt.rc_context({"text.usetex": True}):
        _display.make_literal(*given)
    assert [(text.get_text(), text.get_usetex()) for text in given] == [
        (IN_TEX, True),
        (r"95\% at 1\ensuremath{\sigma}", True),
        ("Müller", True),
        (r"Жуков \$", False),
    ]


@pytest.mark.parametrize("name", plot.__all__)
def test_all_text_is_escaped_for_tex(displays, name, monkeypatch):
    """The text is prepared for TeX, but then measured without it."""
    monkeypatch.setattr(_display, "plt", SimpleNamespace(rcParams={"text.usetex": True}))
    monkeypatch.setattr(Text, "set_usetex", lambda text, _: vars(text).update(_usetex=False))
    written = "".join(texts(displays[name].plot(plt.subplots(figsize=(20, 8))[1])))
    assert (IN_TEX in written) == (name != "SelectionDisplay")
    assert not set("%σ±√") & set(written.replace(r"\%", ""))


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ["latex", "dvipng"])), reason="LaTeX and dvipng are not installed"
)
@pytest.mark.parametrize("name", plot.__all__)
def test_under_tex(displays, name, tmp_path):
    with plt.rc_context({"text.usetex": True}):
        display = displays[name].plot()
        display.figure_.savefig(tmp_path / "figure.png")
    assert any(IN_TEX in text for text in texts(display)) == (name != "SelectionDisplay")
    assert not any("%" in text.replace(r"\%", "") for text in texts(display))
