"""Incomplete catalogues in tables, pipelines, searches, files, chunks and plots."""

import pickle

import astropy.units as u
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from naive_catalogues import CATALOGUES, fades, fitted, tobit
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, StandardScaler

from hetmix_sklearn import AttachErrors, Measurements, PropagateErrors, RegressionMixture, plot
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn._data.fields import FIELDS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
NAN, INF = np.nan, np.inf
TABLE = {
    "a": [1.0, NAN, 3.0, -99.0],
    "a_err": [0.1, NAN, 0.3, 0.2],
    "a_ul": [NAN, 0.6, NAN, 0.7],
    "b": [5.0, 6.0, 7.0, 8.0],
    "b_err": [0.5, 0.5, NAN, 0.5],
    "saturated": [False, None, True, False],
    "floor": [0.0, 1.0, 2.0, 3.0],
    "rho": [0.5, NAN, NAN, 0.1],
}


@pytest.mark.parametrize("library", [pd, pl])
def test_attach_errors_builds_every_field(library):
    attach = AttachErrors(
        ["a", "b"],
        std=["a_err", "b_err"],
        correlation={("a", "b"): "rho"},
        missing=[-99],
        upper_limit={"a": "a_ul"},
        lower_limit={"b": "saturated"},
        bounds={"b": ("floor", 20)},
        completeness=fades,
        projection=[[1, 0, "floor"], [0, 1, 0.5]],
    )
    X = pickle.loads(pickle.dumps(clone(attach).fit(library.DataFrame(TABLE)))).transform(
        library.DataFrame(TABLE)
    )
    assert_array_equal(X.values[:, 0], [1, 0.6, 3, 0.7])
    assert_array_equal(X.upper_limit, [[0, 0], [1, 0], [0, 0], [1, 0]])
    assert_array_equal(X.lower_limit, [[0, 0], [0, 0], [0, 1], [0, 0]])
    assert_allclose(
        np.einsum("naa->na", X.error_var), [[0.01, 0.25], [0.01, 0.25], [0.09, 0.25], [0.04, 0.25]]
    )
    assert_array_equal(X[2].bounds, [[[-INF, 2]], [[INF, 20]]])
    assert_array_equal(X[[3]].projection, [[[1, 0, 3], [0, 1, 0.5]]])
    assert X[1:].completeness is fades


def test_flags_of_zeros_and_ones_are_not_taken_for_limits():
    table = pd.DataFrame({"a": [1.0, 2.0], "e": 0.1, "flag": [0, 1]})
    with pytest.raises(ValueError, match="make it boolean"):
        AttachErrors("a", std="e", upper_limit={"a": "flag"}).fit_transform(table)
    with pytest.raises(ValueError, match="row 1: a value needs the limit in its place"):
        AttachErrors("a", std="e", upper_limit={"a": "flag"}).fit_transform(
            table.assign(a=[1, NAN], flag=[False, True])
        )
    with pytest.raises(ValueError, match="keys among"):
        AttachErrors("a", std="e", bounds={"z": (0, 1)}).fit(table)


def test_fields_are_paired_by_label():
    values = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}, index=list("xyz"))
    flags, low = values > 4.5, pd.Series({"b": 3, "a": 0})
    X = Measurements(
        values, 1, upper_limit=flags.iloc[::-1, ::-1], bounds=(low, values.iloc[::-1, ::-1] + 1)
    )
    assert_array_equal(X.upper_limit, flags)
    assert_array_equal(X.bounds[0], [[0, 3]])
    assert_array_equal(X.bounds[1], values + 1)


def test_fields_follow_their_values_into_other_units():
    values = np.random.default_rng(0).uniform(1, 3, 80)

    def in_units(unit, factor):
        def completeness(w):
            return stats.norm.cdf(w[:, 0] / factor - 1.5)

        errors = (0.1 * u.m) ** 2
        return Measurements(
            (values * u.m).to(unit), errors, bounds=(100 * u.cm, None), completeness=completeness
        )

    model = Mixture().fit(in_units(u.m, 1))
    assert_allclose(
        model.score_samples(in_units(u.mm, 1000)), model.score_samples(in_units(u.m, 1))
    )


FLIP = FunctionTransformer(lambda w: 3 - 2 * w, lambda w: (3 - w) / 2, check_inverse=False)


@pytest.mark.parametrize("name", ["limits-2d", "own bounds-gaps", "fades-gaps", "limits-exact"])
@pytest.mark.parametrize("linearize", [False, True])
def test_a_decreasing_transform_swaps_the_sides(name, linearize):
    model, X = fitted(name)
    step = PropagateErrors(FLIP, linearize)
    pipeline = make_pipeline(step, clone(model).set_params(n_init=8)).fit(X)
    assert_allclose((3 - pipeline[-1].means_[::-1]) / 2, model.means_, atol=1e-3)
    back = step.inverse_transform(step.transform(X))
    assert_allclose(model.score_samples(back), model.score_samples(X), atol=1e-5)


def test_a_logarithm_opens_a_bound_at_zero():
    X = Measurements(
        [[1.0, 1], [5, 2]], 0.01, bounds=([0, -1], [10, 8]), upper_limit=[[1, 0], [0, 0]]
    )
    found = PropagateErrors(
        FunctionTransformer(lambda w: -np.log(w)), linearize=True
    ).fit_transform(X)
    assert_allclose(found.bounds, [[-np.log([10, 8])], [[INF, INF]]])
    assert_array_equal([found.upper_limit, found.lower_limit], [np.zeros((2, 2)), X.upper_limit])


def test_a_bound_at_the_edge_of_a_domain_or_past_a_turning_point():
    values = np.random.default_rng(0).uniform(0.5, 3, 30)
    X = PropagateErrors(PowerTransformer("box-cox"), linearize=True).fit_transform(
        Measurements(values, 0.01, bounds=(0, 4))
    )
    assert X.bounds[0] < X.values.min() < X.values.max() < X.bounds[1]
    for function in np.square, np.reciprocal:
        with pytest.raises(ValueError, match="turns round"):
            PropagateErrors(FunctionTransformer(function), linearize=True).fit_transform(
                Measurements(values, 0.01, bounds=(-1, None))
            )


def test_a_projection_follows_a_scaling():
    model, X = fitted("projection-3d")
    pipeline = make_pipeline(PropagateErrors(StandardScaler(with_mean=False)), clone(model)).fit(X)
    assert_allclose(pipeline[-1].means_, model.means_, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "transformer", "message"),
    [
        ("cut-2d", PCA(), "mixes or repeats column 0, which has bounds"),
        ("limits-2d", PCA(), "which holds limits"),
        ("cut-2d", ColumnTransformer([("one", "passthrough", [1])]), "drops column 0"),
        ("fades-exact", PCA(1), "no exact inverse"),
        ("projection-3d", StandardScaler(), "a projection cannot follow"),
    ],
)
def test_what_a_transformer_cannot_carry_is_refused(name, transformer, message):
    with pytest.raises(ValueError, match=message):
        PropagateErrors(transformer).fit_transform(CATALOGUES[name][1])


@pytest.mark.parametrize("name", ["own bounds-gaps", "limits-1d", "projection-2d"])
def test_a_search_splits_the_fields(name):
    estimator, X = CATALOGUES[name]
    search = GridSearchCV(
        clone(estimator).set_params(n_init=4), {"n_components": [1, 2]}, cv=2, error_score="raise"
    )
    assert search.fit(X).best_params_ == {"n_components": 2}


def converted(X, convert):
    fields = {name: getattr(X, name) for name in FIELDS if getattr(X, name) is not None}
    for name in fields.keys() - {"completeness"}:
        fields[name] = (
            tuple(map(convert, fields[name])) if name == "bounds" else convert(fields[name])
        )
    return Measurements(convert(X.values), convert(X.error_var), **fields)


@pytest.mark.parametrize(
    "name", ["limits-1d", "cut-gaps", "fades-background", "projection-2d", "scale-1d"]
)
@pytest.mark.parametrize("store", ["dask", "memory map"])
def test_chunked_rows_give_the_same_fit(name, store, tmp_path, request):
    model, X = fitted(name)

    def convert(array):
        if store == "dask":
            return da.from_array(array, chunks=(170, *array.shape[1:]))
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    request.getfixturevalue("small_chunks")
    lazy = converted(X, convert)
    other = (
        clone(model)
        .set_params(n_init=8, n_bootstrap=2, bootstrap="parametric", bootstrap_n_init=0, n_jobs=2)
        .fit(lazy)
    )
    assert_allclose(other.log_likelihood_, model.log_likelihood_, atol=1e-3)
    assert_allclose(other.standard_errors_["means"], model.standard_errors_["means"], rtol=1e-2)
    assert_allclose(other.denoise(lazy), model.denoise(X), atol=1e-3)


@pytest.mark.parametrize("name", ["fades-background", "projection-2d", "shared-2d", "all-diag"])
def test_a_saved_model_is_whole_and_names_no_private_module(name):
    model, X = fitted(name)
    saved = pickle.dumps(model)
    assert b"hetmix_sklearn._" not in saved
    loaded = pickle.loads(saved)
    assert loaded.score(X) == model.score(X)
    assert repr(loaded.summary()) == repr(model.summary())
    assert loaded.set_params(warm_start=True).fit(X).n_iter_ <= 4


@pytest.fixture
def figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.usefixtures("figures")
@pytest.mark.parametrize(
    "name",
    ["limits-2d", "cut-2d", "fades-background", "background-2d", "scale-2d", "shared-2d"],
)
def test_the_displays_show_a_right_model_as_right(name):
    model, X = fitted(name)
    density = plot.DensityDisplay.from_estimator(model, X, feature=1, bins=8)
    heights, edges = density.histogram
    fitted_shares = np.diff(
        np.interp(
            edges, density.grid, np.r_[0, np.cumsum(np.diff(density.grid) * density.broadened[1:])]
        )
    )
    assert_allclose(heights * np.diff(edges), fitted_shares, atol=0.05)
    true = density.components.sum(axis=0) + density.background
    assert_allclose(true[1:-1], model.marginal(1).pdf(density.grid[1:-1]), atol=1e-6)
    errors = model.interval(lambda m: m.marginal(1).pdf(density.grid[true.argmax()]), robust=False)
    assert_allclose(
        density.band[1, true.argmax()], errors.estimate + 1.96 * errors.standard_error, rtol=1e-3
    )
    for kind in "distance", "value":
        check = plot.FitCheckDisplay.from_estimator(model, X, feature=1, kind=kind)
        assert check.distances_.max() < check.limit_
    for display in plot.EllipseDisplay, plot.ErrorDisplay, plot.DenoiseDisplay:
        keywords = {} if display is plot.EllipseDisplay else {"feature": 1}
        legend = display.from_estimator(model, X, **keywords).ax_.get_legend()
        labels = {text.get_text() for text in legend.get_texts()}
        assert ("limits" in labels, "background" in labels) == (
            "limits" in name,
            "background" in name,
        )


@pytest.mark.usefixtures("figures")
def test_displays_of_projections_and_of_a_censored_y():
    model, X = fitted("projection-3d")
    check = plot.FitCheckDisplay.from_estimator(model, X, feature=1)
    assert check.distances_.max() < check.limit_
    with pytest.raises(ValueError, match="Rows with a projection"):
        plot.EllipseDisplay.from_estimator(model, X)

    X, y = tobit()
    model = RegressionMixture(2, random_state=0).fit(X, y)
    check = plot.FitCheckDisplay.from_estimator(model, X, y, kind="value")
    assert check.distances_.max() < check.limit_
    limits = plot.RegressionDisplay.from_estimator(model, X, y).limits
    assert_array_equal(limits, (1 * y.upper_limit - y.lower_limit).ravel())
