"""Each form of the Gaussian likelihood, against matrices inverted one row at a time."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn._models.gaussian import kernels
from hetmix_sklearn._models.gaussian.measured import read_block

N_RUNS, K, N = 2, 3, 7


def matrices(rng, *shape):
    roots = rng.normal(size=(*shape, shape[-1] + 1))
    return roots @ roots.mT


def assert_sums(terms, X, means, totals, packed=True):
    """``totals`` (B, K, n, d, d) is V_k + S_i. NaN in X is missing."""
    weighted, d = np.random.default_rng(1).random((K, N_RUNS, N)), X.shape[1]
    z, precision = np.zeros(totals.shape[:-1]), np.zeros(totals.shape)
    for b, k, i in np.ndindex(totals.shape[:3]):
        seen = ~np.isnan(X[i])
        pairs = np.ix_(seen, seen)
        precision[b, k, i][pairs] = np.linalg.inv(totals[b, k, i][pairs])
        z[b, k, i] = precision[b, k, i] @ np.nan_to_num(X[i] - means[b, k])
        density = stats.multivariate_normal(means[b, k, seen], totals[b, k, i][pairs])
        constant = seen.sum() * np.log(2 * np.pi) / 2
        assert_allclose(terms.log_density[k, b, i] - constant, density.logpdf(X[i, seen]))
    rows, columns = np.tril_indices(d) if packed else np.diag_indices(d)
    expected = {
        "counts": np.ones((*z.shape[:-1], 1)),
        "score": z,
        "score_products": z[..., rows] * z[..., columns],
        "precision": precision[..., rows, columns],
        "squared_precision": np.einsum("...aa->...a", precision) ** 2,
    }
    sums = terms.sums(weighted)
    for name, per_row in expected.items():
        found = getattr(sums, name).reshape(N_RUNS, K, -1)
        assert_allclose(found, np.einsum("kbn,bkne->bke", weighted, per_row), atol=1e-9)


def rows_and_means(rng, d, gaps):
    X = rng.normal(size=(N, d))
    X[:, 1:][rng.random((N, d - 1)) < 0.4 * gaps] = np.nan
    return X, rng.normal(size=(N_RUNS, K, d))


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("d", [1, 3])
def test_independent_features(d, gaps):
    rng = np.random.default_rng(0)
    X, means = rows_and_means(rng, d, gaps)
    variances, errors = rng.random((N_RUNS, K, d)), rng.random((N, d))
    block = read_block(X, errors, None, gaps)
    by_entry = map(kernels.by_entry, (means, variances))
    terms = kernels.DiagonalTerms(*by_entry, block.data.error_variances, block.data)
    totals = (variances[:, :, None] + errors)[..., None] * np.eye(d)
    assert_sums(terms, X, means, totals, packed=False)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("d", [2, 3, 6])
def test_an_error_for_each_row(d, correlated, gaps):
    rng = np.random.default_rng(0)
    X, means = rows_and_means(rng, d, gaps)
    spreads, errors = matrices(rng, N_RUNS, K, d), matrices(rng, N, d)
    errors *= 1 if correlated else np.eye(d)
    block = read_block(X, errors if correlated else np.einsum("naa->na", errors), None, gaps)
    terms = kernels.PerRowTerms(means, spreads, block.data)
    assert_sums(terms, X, means, spreads[:, :, None] + errors)


@pytest.mark.parametrize("kernel", [kernels.SharedTerms, kernels.WideTerms])
@pytest.mark.parametrize("d", [2, 30])
def test_one_error_for_all_rows(kernel, d):
    rng = np.random.default_rng(0)
    X, means = rows_and_means(rng, d, False)
    totals = matrices(rng, N_RUNS, K, d) + np.eye(d)
    terms = kernel(means, kernels.whitening(totals), read_block(X, None, None, False).data)
    assert_sums(terms, X, means, np.repeat(totals[:, :, None], N, axis=2))
