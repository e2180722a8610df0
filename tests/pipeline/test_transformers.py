"""AttachErrors and PropagateErrors on their own."""

import pickle
from unittest import mock

import astropy.table
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone, config_context
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    Normalizer,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from hetmix_sklearn import AttachErrors, Measurements, PropagateErrors
from hetmix_sklearn._data.checks import check_observations
from hetmix_sklearn._data.containers import is_dask

TABLE = {
    "name": ["p", "q", "r"],
    "b_err": [3.0, 1.0, 2.0],
    "a": [1.0, 2.0, 4.0],
    "b": [5, 7, 6],
    "a_err": [2.0, 1.0, 0.0],
    "rho": [0.5, -1.0, 0.0],
}
COVARIANCES = [[[4, 3], [3, 9]], [[1, -1], [-1, 1]], [[0, 0], [0, 4]]]
LOG = FunctionTransformer(np.log)


def attach(**changes):
    step = AttachErrors(["a", "b"], std=["a_err", "b_err"], correlation={("b", "a"): "rho"})
    return step.set_params(**changes)


@pytest.fixture
def values():
    return np.random.default_rng(0).lognormal(size=(40, 3))


@pytest.fixture
def covariances():
    factors = np.random.default_rng(1).normal(scale=0.1, size=(40, 3, 3))
    return factors @ factors.mT


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_attach_reads_tables(table):
    step = attach()
    data = step.fit_transform(table(TABLE))
    assert_array_equal(data.values, [[1, 5], [2, 7], [4, 6]])
    assert_array_equal(data.error_var, COVARIANCES)
    assert_array_equal(data.feature_names, ["a", "b"])
    assert_array_equal(step.get_feature_names_out(), ["a", "b"])


def test_attach_reads_variances_and_exact_features():
    table = pd.DataFrame(TABLE).eval("a_var = a_err ** 2").eval("b_var = b_err ** 2")
    data = attach(std=None, var=["a_var", "b_var"]).fit_transform(table)
    assert_array_equal(data.error_var, COVARIANCES)
    data = AttachErrors(["a", "b"], var=[None, "b_var"]).fit_transform(table)
    assert_array_equal(data.error_var, [[0, 9], [0, 1], [0, 4]])
    data = AttachErrors("a", std="a_err").fit_transform(table)
    assert_array_equal(data.error_var, [[4], [1], [0]])


@pytest.mark.parametrize("container", [np.asarray, da.from_array])
def test_attach_selects_by_position(container):
    array = container(pd.DataFrame(TABLE).drop(columns="name").to_numpy())
    step = AttachErrors([1, 2], std=[3, 0], correlation={(1, 2): -1})
    data = step.fit_transform(array)
    assert is_dask(data.error_var) == is_dask(array)
    assert_array_equal(data.error_var, COVARIANCES)
    assert_array_equal(step.get_feature_names_out(), ["x1", "x2"])
    with pytest.raises(ValueError, match="expecting 5 features"):
        step.transform(array[:, :4])


def test_attach_needs_only_its_named_columns_later():
    step = attach().fit(pd.DataFrame(TABLE))
    later = pd.DataFrame(TABLE)[["rho", "b", "a", "b_err", "a_err"]]
    assert_array_equal(step.transform(later).error_var, COVARIANCES)


def test_attach_ignores_the_errors_of_missing_values():
    changes = {"a": [1, None, 4], "a_err": [2, -99, np.inf], "rho": [0.5, None, 9]}
    data = attach().fit_transform(pd.DataFrame(TABLE | changes))
    check_observations(data.values, data.error_var)
    assert_array_equal(data.error_var[:, 1, 1], [9, 1, 4])


@pytest.mark.parametrize(
    ("parameters", "columns", "message"),
    [
        ({"std": None}, {}, "either std"),
        ({"var": ["a_err", "b_err"]}, {}, "either std"),
        ({"std": ["a_err"]}, {}, "one column for each"),
        ({"std": ["a_err", "typo"]}, {}, "none is column 'typo'"),
        ({"std": ["a_err", 9]}, {}, "none is column 9"),
        ({"correlation": {("a", "a"): "rho"}}, {}, "a pair of two of values"),
        ({"correlation": {("a", "b"): "rho", ("b", "a"): "rho"}}, {}, "only once"),
        ({}, {"b_err": [1, -99, 1]}, "'b_err', row 1: .* at least 0"),
        ({}, {"b_err": [1, None, 1]}, "'b_err', row 1: .* at least 0"),
        ({}, {"rho": [0, 0, 1.5]}, "'rho', row 2: .* from -1 to 1"),
        ({}, {"a": ["1", "<0.1", "2"]}, "'a', row 1: '<0.1' is not a number"),
    ],
)
def test_attach_refuses(parameters, columns, message):
    with pytest.raises(ValueError, match=message):
        attach(**parameters).fit_transform(pd.DataFrame(TABLE | columns))


@pytest.mark.parametrize("linearize", [False, True])
def test_pca_rotates_the_errors(values, covariances, linearize):
    step = PropagateErrors(PCA(2, whiten=True), linearize=linearize)
    data = step.fit_transform(Measurements(values, covariances))
    pca = PCA(2, whiten=True).fit(values)
    matrix = pca.components_ / np.sqrt(pca.explained_variance_)[:, None]
    assert_allclose(data.values, pca.transform(values))
    assert_allclose(data.error_var, matrix @ covariances @ matrix.T, atol=1e-10)


@pytest.mark.parametrize(
    ("transformer", "given", "result"),
    [
        (StandardScaler(), (), (1, 3)),
        (StandardScaler(), (40,), (40, 3)),
        (StandardScaler(), (1, 3, 3), (1, 3, 3)),
        (PCA(), (1, 3), (1, 3, 3)),
        (PCA(), (40, 3), (40, 3, 3)),
    ],
)
def test_errors_keep_their_most_compact_shape(values, transformer, given, result):
    data = PropagateErrors(transformer).fit_transform(Measurements(values, np.ones(given)))
    assert data.error_var.shape == result


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e8), ([1, 0, 1], 7)])
def test_scaling_is_exact_in_any_units(values, scale, shift):
    step = PropagateErrors(StandardScaler())
    data = step.fit_transform(Measurements(values * scale + shift, 1))
    assert_allclose(data.error_var[0], step.transformer_.scale_**-2, rtol=1e-12)


def test_errors_that_cancel_stay_valid(values):
    difference = FunctionTransformer(lambda X: X @ [[0.1, 1], [-0.3, 0], [0, 1]])
    stds = values[:, :1] * [3, 1, 2]
    data = Measurements.from_std(values, stds, np.ones((3, 3)))
    result = PropagateErrors(difference).fit_transform(data)
    check_observations(result.values, result.error_var)
    assert_allclose(result.error_var[:, 0, 0], 0, atol=1e-12)


def test_an_in_place_transformer_leaves_the_input_alone(values):
    data = Measurements(values.copy(), 1)
    result = PropagateErrors(StandardScaler(copy=False)).fit_transform(data)
    assert_array_equal(data.values, values)
    assert_allclose(result.values, StandardScaler().fit_transform(values))


@pytest.mark.parametrize(
    "transformer",
    [
        LOG,
        FunctionTransformer(np.abs),
        MinMaxScaler(clip=True),
        Normalizer(),
        PowerTransformer("box-cox"),
        QuantileTransformer(n_quantiles=10),
    ],
)
def test_a_transformer_that_is_not_affine_is_refused_in_fit(values, transformer):
    with pytest.raises(ValueError, match=r"(?s)not affine.*linearize=True"):
        PropagateErrors(transformer).fit(Measurements(values, 1))


def test_new_rows_beyond_the_affine_range_are_refused(values):
    step = PropagateErrors(FunctionTransformer(lambda X: X.clip(max=1e6)))
    step.fit(Measurements(values, 1))
    with pytest.raises(ValueError, match="not affine"):
        step.transform(Measurements(values + 1e7, 1))


@pytest.mark.parametrize("relative_error", [0, 1e-4, 0.1])
def test_a_linearized_log_gives_squared_relative_errors(values, relative_error):
    values = values * [1e-12, 1, 1e12]
    std = relative_error * values * values[::-1, [1]]
    data = PropagateErrors(LOG, linearize=True).fit_transform(Measurements.from_std(values, std))
    assert_allclose(data.values, np.log(values))
    assert_allclose(data.error_var, (std / values) ** 2, rtol=1e-5)


def test_linearizing_is_accurate_at_values_near_zero(values):
    values[:3, 0] = [0, 1e-30, -1e-12]
    step = PropagateErrors(StandardScaler(), linearize=True)
    data = step.fit_transform(Measurements(values, 1))
    assert_allclose(data.error_var * step.transformer_.var_, 1, rtol=1e-5)


@pytest.mark.parametrize("linearize", [False, True])
def test_a_function_of_the_whole_batch_is_refused(values, linearize):
    step = PropagateErrors(FunctionTransformer(lambda X: X - X.mean(axis=0)), linearize)
    with pytest.raises(ValueError, match="alone and among others" if linearize else "not affine"):
        step.fit_transform(Measurements(values, 1))


def test_a_value_outside_the_domain_is_named(values):
    values[7, 1] = -1
    with pytest.raises(ValueError, match="no finite value or derivative at row 7"):
        PropagateErrors(LOG, linearize=True).fit_transform(Measurements(values, 0.01))


@pytest.mark.parametrize("linearize", [False, True])
@pytest.mark.parametrize("correlated", [False, True])
def test_missing_values_pass_through_a_scaler(values, covariances, correlated, linearize):
    holed, errors = values.copy(), covariances.copy()
    holed[0, 1], errors[0, 1, :], errors[0, :, 1] = np.nan, np.nan, np.nan
    holed[1, 2], errors[1, 2, 2] = 9999, np.inf
    values[0, 1] = values[1, 2] = np.nan
    scaler = StandardScaler().fit(values)
    expected = covariances / np.outer(scaler.scale_, scaler.scale_)
    observed = ~np.isnan(values[:, :, None] + values[:, None, :])
    if not correlated:
        errors, expected, observed = (a.diagonal(0, 1, 2) for a in (errors, expected, observed))

    data = PropagateErrors(StandardScaler(), linearize).fit_transform(Measurements(holed, errors))
    assert_allclose(data.values, scaler.transform(values))
    assert_allclose(data.error_var[observed], expected[observed], rtol=1e-8)


def test_a_missing_value_is_never_filled_in():
    data = Measurements([-1, 0, 1, np.nan], 1)
    for step in (
        PropagateErrors(SimpleImputer()),
        PropagateErrors(FunctionTransformer(np.square), linearize=True),
    ):
        assert_array_equal(np.isnan(step.fit_transform(data).values[:, 0]), [0, 0, 0, 1])


def test_mixing_missing_with_observed_features_is_refused(values):
    step = PropagateErrors(PCA()).fit(Measurements(values, 1))
    values[2] = np.nan
    assert np.isnan(step.transform(Measurements(values, 1)).values[2]).all()
    values[5, 1] = np.nan
    with pytest.raises(ValueError, match=r"missing in row 5, column 1, .* mixes"):
        step.transform(Measurements(values, 1))
    with pytest.raises(ValueError, match=r"missing in row 2, .* cannot be fitted"):
        step.fit(Measurements(values, 1))


def test_a_negative_variance_is_not_hidden_by_mixing(values):
    with pytest.raises(ValueError, match="negative in row 0, column 2"):
        PropagateErrors(PCA()).fit(Measurements(values, [[5, 5, -0.01]]))


def test_errors_are_needed_in_both_fit_and_transform_or_neither(values):
    for first, second in [(values, Measurements(values, 1)), (Measurements(values, 1), values)]:
        with pytest.raises(ValueError, match="in both fit and transform"):
            PropagateErrors(StandardScaler()).fit(first).transform(second)


@pytest.mark.parametrize(
    ("step", "names"),
    [
        (PropagateErrors(StandardScaler()), ["a", "b"]),
        (PropagateErrors(PCA()), ["pca0", "pca1"]),
        (PropagateErrors(PowerTransformer(), linearize=True), ["a", "b"]),
    ],
)
@pytest.mark.parametrize(
    ("library", "output"),
    [(pd, "default"), (pd, "pandas"), (pl, "default"), (pl, "pandas"), (pl, "polars")],
)
@pytest.mark.filterwarnings("error")
def test_names_survive_under_any_output_setting(step, names, library, output):
    table = library.DataFrame(TABLE)
    with config_context(transform_output=output):
        globally = make_pipeline(attach(), clone(step)).fit_transform(table)
    pipeline = make_pipeline(attach(), clone(step)).set_output(transform=output)
    assert_array_equal(globally.feature_names, names)
    assert_array_equal(pipeline.fit_transform(table).feature_names, names)
    assert_array_equal(pipeline.get_feature_names_out(), names)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, astropy.table.Table])
def test_a_column_transformer_selects_by_name(table):
    columns = make_column_transformer((LOG, ["b"]), ("passthrough", ["a"]))
    pipeline = make_pipeline(attach(), PropagateErrors(columns, linearize=True))
    data = pipeline.fit_transform(table(TABLE))
    assert_allclose(data.error_var[0], [[9 / 25, 3 / 5], [3 / 5, 4]])


def test_a_polars_table_reaches_the_transformer_as_one():
    double = FunctionTransformer(lambda table: table.select(2 * pl.col("b")))
    data = make_pipeline(attach(), PropagateErrors(double)).fit_transform(pl.DataFrame(TABLE))
    assert_allclose(data.error_var.ravel(), [36, 4, 16])


def test_the_index_survives():
    table = pd.DataFrame(TABLE).set_index("name")
    data = make_pipeline(attach(), PropagateErrors(PCA())).fit_transform(table)
    assert_array_equal(data.index, ["p", "q", "r"])


def test_names_survive_a_function_that_declares_none():
    pipeline = make_pipeline(attach(n_sigma=10), PropagateErrors(LOG, linearize=True))
    assert_array_equal(pipeline.fit_transform(pd.DataFrame(TABLE)).feature_names, ["a", "b"])
    assert_array_equal(pipeline.get_feature_names_out(), ["a", "b"])


def test_set_output_applies_to_data_without_errors(values):
    step = clone(PropagateErrors(StandardScaler()).set_output(transform="pandas"))
    assert list(step.fit_transform(values).columns) == ["x0", "x1", "x2"]


def through_skops(model):
    trusted = [AttachErrors, PropagateErrors]
    return skops.io.loads(skops.io.dumps(model), trusted=trusted)


@pytest.mark.parametrize(
    "restore", [lambda model: pickle.loads(pickle.dumps(model)), through_skops]
)
def test_transformers_clone_and_can_be_saved(restore):
    table = pd.DataFrame(TABLE)
    pipeline = make_pipeline(attach(), PropagateErrors(PCA())).fit(table)
    restored = restore(pipeline)
    assert restored[0].get_params() == pipeline[0].get_params() == attach().get_params()
    for copy in (restored, clone(pipeline).fit(table)):
        assert_array_equal(copy.transform(table).error_var, pipeline.transform(table).error_var)


@parametrize_with_checks([PropagateErrors(StandardScaler())])
def test_propagate_errors_passes_the_estimator_checks(estimator, check):
    check(estimator)


@parametrize_with_checks([AttachErrors([0], std=[None])])
def test_attach_errors_passes_the_estimator_checks(estimator, check):
    # Some checks compare outputs as arrays, which Measurements refuses to be. With a window on
    # the values they run too.
    with mock.patch.object(Measurements, "__array__", lambda self, *_, **__: self.values):
        check(estimator)


def test_error_columns_can_be_keyed_by_their_values():
    table = pd.DataFrame(TABLE)
    data = attach(std={"b": "b_err", "a": "a_err"}).fit_transform(table)
    assert_allclose(data.error_var, COVARIANCES)


def test_counts_can_be_their_own_variances():
    data = AttachErrors("b", var="b").fit_transform(pd.DataFrame(TABLE))
    assert_array_equal(data.error_var, data.values)


@pytest.mark.parametrize(
    ("std", "message"),
    [
        (["a", "b_err"], "which is the same column"),
        ([-4, "b_err"], "which is the same column"),
        (["a_err", 0], "Write None for an exact feature"),
        ({"a_err", "b_err"}, "must be lists"),
        ({"a": "a_err"}, "The keys of std must be"),
    ],
)
def test_error_columns_that_are_likely_slips_are_refused(std, message):
    with pytest.raises(ValueError, match=message):
        attach(std=std).fit_transform(pd.DataFrame(TABLE))


def test_a_refused_fit_leaves_the_step_as_it_was(values):
    data = Measurements(values, 0.1)
    step = PropagateErrors(StandardScaler()).fit(data)
    before = step.transform(data)
    with pytest.raises(ValueError, match="not affine"):
        step.set_params(transformer=LOG).fit(data)
    assert_array_equal(step.transform(data).error_var, before.error_var)
    fresh = PropagateErrors(LOG)
    with pytest.raises(ValueError, match="not affine"):
        fresh.fit(data)
    with pytest.raises(NotFittedError):
        fresh.transform(data)


@pytest.mark.parametrize(
    "step",
    [
        PropagateErrors(StandardScaler()),
        PropagateErrors(PCA(whiten=True)),
        PropagateErrors(FunctionTransformer(np.log, np.exp, check_inverse=False), linearize=True),
    ],
)
@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.filterwarnings("error")
def test_inverse_transform_undoes_transform(step, library, values, covariances):
    values = values + 50  # A logarithm must be nearly straight across the errors.
    data = Measurements(library.DataFrame(dict(zip("abc", values.T, strict=True))), covariances)
    moved = step.fit_transform(data)
    for rows in (slice(None), slice(1)):
        back = step.inverse_transform(moved[rows])
        assert_allclose(back.values, values[rows])
        assert_allclose(back.error_var, covariances[rows], atol=1e-8)
        assert_array_equal(back.feature_names, ["a", "b", "c"])
    assert_allclose(step.inverse_transform(moved.values), values)


def test_inverse_transform_after_a_reduction_gives_the_projection(values, covariances):
    step = PropagateErrors(PCA(2))
    back = step.inverse_transform(step.fit_transform(Measurements(values, covariances)))
    projection = step.transformer_.components_.T @ step.transformer_.components_
    assert_allclose(back.error_var, projection @ covariances @ projection, atol=1e-12)
    with pytest.raises(ValueError, match="the 2 features that transform returns"):
        step.inverse_transform(back)
    assert not hasattr(PropagateErrors(Normalizer()), "inverse_transform")


def test_inverse_transform_keeps_missing_values_missing():
    data = Measurements([[1, np.nan], [3, 4], [8, 6]], [[1, 2]])
    step = PropagateErrors(StandardScaler())
    back = step.inverse_transform(step.fit_transform(data))
    assert_allclose(back.values, data.values)
    assert_allclose(back.error_var, data.error_var)


def test_data_without_errors_get_the_transformers_own_fit_transform(values):
    levels, y = np.arange(40)[:, None] % 8, values[:, 0]
    encoder = TargetEncoder(target_type="continuous")
    found = PropagateErrors(encoder).fit_transform(levels, y)
    # Cross-fitting encodes one level differently in different folds.
    assert len(np.unique(found)) > len(np.unique(encoder.fit(levels, y).transform(levels)))


@config_context(enable_metadata_routing=True)
def test_metadata_for_transform_is_passed_on_or_refused(values):
    step = PropagateErrors(StandardScaler().set_transform_request(copy=True))
    scaled = step.fit(values).transform(changed := values.copy(), copy=False)
    assert_array_equal(changed, scaled)
    data = Measurements(values, 1)
    with pytest.raises(ValueError, match=r"depends on \['copy'\]"):
        step.fit(data).transform(data, copy=False)
