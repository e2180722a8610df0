"""The forest and the radial plot, read off their axes. The studies are simulated."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.pipeline import make_pipeline

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
    plot,
)

forest, radial = plot.ForestDisplay.from_estimator, plot.RadialDisplay.from_estimator
RNG = np.random.default_rng(0)
STD = RNG.uniform(0.1, 0.5, 12)
VALUES = RNG.normal(-0.7, np.hypot(0.6, STD))
X = Measurements.from_std(VALUES, STD)


def fit(X, n_components=1, **parameters):
    model = HeteroscedasticGaussianMixture(n_components, n_init=4, random_state=0, **parameters)
    return model.fit(X)


@pytest.fixture(scope="module")
def model():
    return fit(X)


def lines_of_text(display):
    """What stands beside each line of a forest plot, from the top, but for the weights."""
    lines = {}
    for text in display.ax_.texts:
        if text.get_text().endswith(("%", "weight")) or "I²" in text.get_text():
            continue
        lines.setdefault(text.xy[1], []).append(text.get_text().replace("−", "-"))
    return [" ".join(filter(None, lines[height])) for height in sorted(lines)]


def number(text):
    return float(text.get_text().replace("−", "-"))


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


def test_forest_of_one_population(model):
    display = forest(model, X, level=0.9, transform=np.exp)
    ends = np.transpose(stats.norm.interval(0.9, VALUES, STD))
    bars, *_, prediction = (np.array(c.get_segments()) for c in display.ax_.collections[::3])
    assert_allclose(bars[..., 0], ends)
    assert_allclose(prediction[0, :, 0], model.prediction_interval(level=0.9))

    precisions = 1 / (STD**2 + model.covariances_.item())
    squares = display.ax_.collections[1]
    assert_allclose(squares.get_offsets(), np.c_[VALUES, np.arange(12)])
    assert_allclose(squares.get_sizes() / squares.get_sizes().sum(), precisions / precisions.sum())
    mean = np.average(VALUES, weights=precisions)
    low, high = model.confidence_intervals(X, level=0.9)["means"][0, 0]
    (diamond,) = display.ax_.patches
    assert_allclose(diamond.get_xy()[:4, 0], [low, mean, high, mean], rtol=1e-5)

    lines = lines_of_text(display)
    assert lines[0] == "0 {:.2f} [{:.2f}, {:.2f}]".format(*np.exp([VALUES[0], *ends[0]]))
    assert lines[-2] == "pooled {:.2f} [{:.2f}, {:.2f}]".format(*np.exp([mean, low, high]))
    assert lines[-1] == "prediction [{:.2f}, {:.2f}]".format(*np.exp(prediction[0, :, 0]))
    assert display.ax_.get_xlabel() == "exp(x0)" and display.ax_.yaxis_inverted()


def test_shrunken_estimates_are_the_normal_posteriors():
    known = fit(X, compute_standard_errors=False)
    mean, variance = known.means_.item(), known.covariances_.item()
    kept = variance / (variance + STD**2)
    centres = mean + kept * (VALUES - mean)
    expected = np.c_[centres, *stats.norm.interval(0.95, centres, np.sqrt(kept) * STD)]
    display = forest(known, X, shrunken=True)
    assert_allclose(display.shrunken, expected)
    assert_allclose(np.array(display.ax_.collections[2].get_segments())[..., 0], expected[:, 1:])


def test_one_diamond_for_a_shared_mean_and_else_one_for_each_component():
    data = Measurements.from_std(np.r_[VALUES, VALUES[:6] + 9], np.r_[STD, STD[:6]])
    shared = forest(fit(data, 2, shared_means=True), data, method="wald", annotate=False)
    assert lines_of_text(shared)[18:] == ["pooled", "prediction"] and len(shared.ax_.patches) == 1

    model = fit(data, 2)
    apart = forest(model, data, method="wald", annotate=False)
    assert lines_of_text(apart)[18:20] == ["component 0 (67%)", "component 1 (33%)"]
    wald = model.confidence_intervals()["means"][:, 0]
    assert_allclose([patch.get_xy()[[0, 2], 0] for patch in apart.ax_.patches], wald)
    assert [len(marks.get_offsets()) for marks in apart.ax_.collections[1:3]] == [12, 6]


def test_limits_gaps_and_placeholders():
    values, std = np.r_[VALUES, -1, 0.5, np.nan, 999], np.r_[STD, 0.2, 0, 1, 1e6]
    rows = np.arange(16)[:, None]
    data = Measurements.from_std(values, std, upper_limit=rows == 12, lower_limit=rows == 13)
    model = fit(data)
    display = forest(model, data, shrunken=True)
    assert lines_of_text(display)[12:15] == [
        "12 -1.00 upper limit",
        "13 0.50 lower limit",
        "14 missing",
    ]
    assert np.abs(display.ax_.get_xlim()).max() < 5 and np.isfinite(display.shrunken).all()
    arrows = {
        line.get_marker(): line.get_ydata().round().tolist() for line in display.ax_.lines[2:4]
    }
    assert arrows == {"<": [12, 15], ">": [13, 15]}
    assert lines_of_text(forest(model, data, transform=np.negative))[12] == "12 1.00 lower limit"

    rays = radial(model, data)
    assert_array_equal(rays.limits, [0] * 12 + [1, 0])
    assert {"limits", "rows with no error: 1"} <= set(legend(rays))
    assert np.abs(rays.span).max() < 5


def test_weights_count_as_copies():
    counts = np.arange(12) % 3 + 1
    copies = X[np.repeat(np.arange(12), counts)]
    model = fit(copies)
    weighted, repeated = forest(model, X, sample_weight=counts), forest(model, copies)
    assert_allclose(weighted.pooled, repeated.pooled, rtol=1e-4)
    assert_allclose(weighted.shares, np.add.reduceat(repeated.shares, counts.cumsum() - counts))


@pytest.mark.parametrize(
    ("parameters", "fields"),
    [
        ({"error_scale": 2.0}, {}),
        ({"error_scale": "fit"}, {}),
        ({"background": "uniform"}, {}),
        ({"fixed_covariances": 0}, {}),
        ({}, {"bounds": (-4, 9)}),
    ],
)
def test_other_features(parameters, fields):
    rng = np.random.default_rng(1)
    std = rng.uniform(0.1, 1, (60, 2))
    values = rng.normal(0, np.hypot(0.5, std))
    values[0] = 8
    data = Measurements.from_std(values, std, **fields)
    model = fit(data, **parameters)
    errors = model.error_scale_ * std[:, 1]
    trees = forest(model, data, feature=1, shrunken=True, method="wald")
    assert_allclose(trees.studies[:, 1:].T, stats.norm.interval(0.95, values[:, 1], errors))
    assert_allclose(trees.pooled[0, 1:], model.confidence_intervals()["means"][0, 1])
    assert_allclose(trees.prediction, model.prediction_interval(1))
    rays = radial(model, data, feature=1)
    assert_allclose(rays.standardised, (values[:, 1] - model.means_[0, 1]) / errors)
    for display in trees, rays, plot.CornerDisplay.from_estimator(model, data):
        display.figure_.draw_without_rendering()
        assert ("background" in legend(display)) == ("background" in parameters)


def test_row_labels():
    names = [f"trial {letter}" for letter in "abcdefghijkl"]
    table = pd.DataFrame({"y": VALUES, "se": STD, "name": names}, index=np.arange(12) + 1990)
    pipeline = make_pipeline(AttachErrors(["y"], std=["se"]), HeteroscedasticGaussianMixture())
    pipeline.fit(table)
    assert forest(pipeline, table).row_labels[:2] == ["1990", "1991"]
    assert forest(pipeline, table, row_labels="name").row_labels == names
    assert forest(pipeline, table[::-1], row_labels=table["name"]).row_labels == names[::-1]
    two_levels = table.set_index("name", append=True)
    assert forest(pipeline, two_levels).row_labels[0] == "1990 trial a"


@pytest.mark.parametrize(
    "transform",
    [None, np.exp, math.tanh, special.expit, lambda x: 10 ** (4 * x), lambda x: 2459000 - x / 50],
)
def test_ticks_stand_where_their_numbers_belong(model, transform):
    read = np.vectorize(transform or float)
    ax = forest(model, X, transform=transform).ax_
    labelled = [number(text) for text in ax.get_xticklabels()]
    assert len(labelled) >= 2 and np.diff(np.sort(ax.get_xticks())).min() > 0.5
    assert_allclose(read(ax.get_xticks()), labelled, atol=1e-4 * np.ptp(labelled))

    # The ray through a label on the arc has the slope (value - centre).
    display = radial(model, X, transform=transform, centre=-0.5)
    ticks = display.ax_.texts[:-1]
    labelled = [number(text) for text in ticks]
    assert len(ticks) >= 2
    slopes = np.array([text.xy[1] / text.xy[0] for text in ticks])
    assert_allclose(read(slopes - 0.5), labelled, atol=1e-4 * np.ptp(labelled))


def test_given_ticks_set_the_span(model):
    keywords = {"transform": np.exp, "ticks": np.log([0.25, 1, 4]), "name": "risk ratio"}
    ax = forest(model, X, **keywords).ax_
    assert [text.get_text() for text in ax.get_xticklabels()] == ["0.25", "1", "4"]
    assert_allclose(ax.get_xlim(), np.log([0.25, 4]), rtol=0.1)
    texts = [text.get_text() for text in radial(model, X, **keywords).ax_.texts]
    assert texts == ["0.25", "1", "4", "risk ratio"]


def test_radial_coordinates_band_and_rays():
    values, std = np.r_[VALUES, VALUES[:6] + 9], np.r_[STD, STD[:6]]
    data = Measurements.from_std(values, std)
    model = fit(data, 2)
    display = radial(model, data, transform=np.exp)
    centre = model.weights_ @ model.means_[:, 0]
    *points, band = display.ax_.collections
    drawn = np.concatenate([marks.get_offsets() for marks in points])
    assert_allclose(drawn, np.c_[1 / std, (values - centre) / std])
    assert_allclose(band.get_paths()[0].get_extents().intervaly, [-2, 2])
    for ray, mean in zip(display.ax_.lines, model.means_[:, 0], strict=False):
        origin, (x, y) = ray.get_xydata()
        assert not origin.any() and y / x == pytest.approx(mean - centre)
    assert legend(display)[0] == f"component 0 (67%): {np.exp(model.means_[0, 0]):.3g}"
    days = radial(model, data, transform=lambda x: 2459000 + x)
    assert float(legend(days)[0].split()[-1]) == pytest.approx(
        2459000 + model.means_[0, 0], abs=0.1
    )
    assert not any("off the axes" in entry for entry in legend(display))


@pytest.mark.parametrize(
    ("draw", "keywords", "message"),
    [
        (forest, {"row_labels": "study"}, "row_labels='study' is no column of X"),
        (forest, {"row_labels": ["a"]}, "row_labels has 1 entries, but X has 12 rows"),
        (forest, {"reference": "1"}, "reference must be a finite number"),
        (forest, {"method": "exact"}, "method must be one of"),
        (forest, {"transform": "exp"}, "transform must be a function"),
        (forest, {"transform": np.square}, "rise or fall steadily"),
        (radial, {"transform": np.log}, "transform must be finite"),
        (radial, {"ticks": [1, np.nan]}, "ticks must be two or more"),
        (radial, {"centre": np.inf}, "centre must be a finite number"),
    ],
)
def test_refused_arguments(model, draw, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw(model, X, **keywords)


def test_refused_rows_and_estimators(model):
    with pytest.raises(ValueError, match=r"need the training rows.*pass method='wald'"):
        forest(model, X[:5])
    assert len(forest(model, X[:5], method="wald").studies) == 5
    with pytest.raises(ValueError, match="room for 300"):
        forest(model, X[np.arange(301) % 12])
    with pytest.raises(ValueError, match="no error above 0"):
        radial(model, VALUES, sample_error_var=0)
    with pytest.raises(TypeError, match="must be a HeteroscedasticGaussianMixture"):
        forest(RegressionMixture().fit(STD[:, None], VALUES), X)
    projected = Measurements.from_std(VALUES, STD, projection=np.full((1, 1, 1), 2.0))
    for draw in forest, radial, plot.CornerDisplay.from_estimator:
        with pytest.raises(ValueError, match="Rows with a projection"):
            draw(model, projected)
