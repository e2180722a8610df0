"""How often BIC invents a population, and how often it finds two that are there."""

import warnings
from itertools import product

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture, select_n_components

from .report import table

# The range of the errors' standard deviations, which are log-uniform. The true spread is 1.
ERRORS = {"negligible": (1e-4, 1e-4), "moderate": (0.1, 1), "very unequal": (0.01, 10)}
MODELS = ("1 feature", "2 features", "meta-regression")
SIZES = (15, 30, 100)


def _chosen(model, errors, n, separation, seed):
    """Whether BIC chooses several components, and whether two of them are the populations."""
    warnings.simplefilter("ignore")
    rng, d = np.random.default_rng(seed), 1 + (model == "2 features")
    std = np.exp(rng.uniform(*np.log(ERRORS[errors]), (n, d)))
    values = rng.normal(0, np.hypot(1, std))
    values[:, 0] += separation * (rng.random(n) < 0.5)
    estimator, data = HeteroscedasticGaussianMixture, [values]
    if model == "meta-regression":
        x, std = rng.normal(size=(n, 1)), std[:, 0]
        estimator, data = RegressionMixture, [x, (values + x)[:, 0]]
    best = select_n_components(
        estimator(compute_standard_errors=False, random_state=0),
        *data,
        n_components=[1, 2, 3],
        sample_error_var=std**2,
    ).best_estimator
    centres = best.intercept_ if model == "meta-regression" else best.means_[:, 0]
    shares = [best.weights_[abs(centres - true) < 1.5].sum() for true in (0, separation)]
    return best.n_components > 1, min(shares) > 0.2


def _rows(n_samples):
    invented = []
    for number, (model, errors) in enumerate(product(MODELS, ERRORS)):
        shares = []
        for n, separation in [*((n, 0) for n in SIZES), (100, 4)]:
            chosen = Parallel(-1)(
                delayed(_chosen)(model, errors, n, separation, (number, n, separation, i))
                for i in range(n_samples)
            )
            shares.append(np.mean(chosen, axis=0)[int(separation > 0)])
        invented.append(shares[:-1])
        yield model, errors, *(f"{share:.0%}" for share in shares)
    yield "all", f"{np.mean(invented):.1%}", *(f"{s:.0%}" for s in np.mean(invented, axis=0)), ""


def run(n_samples=1000):
    count = max(n_samples // 10, 1)
    header = ["Model", "Errors", *(f"One, n = {n}" for n in SIZES), "Two, n = 100"]
    table(
        f"BIC invents a population, or finds both of two, in {count} samples", header, _rows(count)
    )
