"""The share of a cluster on a flat field, whose edges the errors blur."""

import warnings
from itertools import product

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

from .report import table

WIDTH, SPREAD, SHARE = 10, 0.5, 0.25
# In one feature, fewer rows leave the share with a standard error of 7% of itself.
ROWS = {1: 20_000, 2: 4000, 3: 4000}
ERRORS = {"1%": (0.08, 0.12), "1 to 10%": (0.1, 1), "10%": (0.8, 1.2)}
OPEN, FAR = "No bounds", "No bounds, three far rows"
CUT, ENDING = "Bounds cut a wider field", "Bounds where the field ends"


def catalogue(rng, d, errors, kind):
    """A simulated cluster and field, of which `SHARE` are members within the field's width."""
    margin = WIDTH / 2 * (kind == CUT)
    n_members = rng.binomial(ROWS[d], SHARE)
    n_field = round((ROWS[d] - n_members) * (1 + 2 * margin / WIDTH) ** d)
    members = rng.normal(rng.uniform(3, 7, d), SPREAD, (n_members, d))
    true = np.r_[members, rng.uniform(-margin, WIDTH + margin, (n_field, d))]
    std = rng.uniform(*errors, true.shape)
    values = rng.normal(true, std)
    if kind == FAR:
        distances = WIDTH * 10 ** rng.uniform(0, 2, (3, 1)) * rng.uniform(0.7, 1, (3, d))
        values[-3:] = WIDTH / 2 + rng.choice([-1, 1], (3, d)) * distances
    if kind in (OPEN, FAR):
        return Measurements.from_std(values, std)
    inside = ((values > 0) & (values < WIDTH)).all(axis=1)
    return Measurements.from_std(values[inside], std[inside], bounds=(0, WIDTH))


def _one(d, errors, kind, seed):
    """Whether the share is within a tenth of itself, and whether its interval holds it."""
    X = catalogue(np.random.default_rng([seed, d]), d, errors, kind)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = HeteroscedasticGaussianMixture(background="uniform", random_state=seed).fit(X)
    low, high = model.confidence_intervals()["weights"][0]
    return abs(model.weights_[0] / SHARE - 1) < 0.1, low < SHARE < high


def _rows(n_samples):
    for kind, d in product((OPEN, FAR, CUT, ENDING), ROWS):
        found = [
            Parallel(-1)(delayed(_one)(d, errors, kind, seed) for seed in range(n_samples))
            for errors in ERRORS.values()
        ]
        close, covered = np.mean(found, axis=1).T
        yield kind, d, *(f"{share:.2f}" for share in close), f"{covered.mean():.2f}"


def run(n_samples):
    header = ["Catalogue", "Features", *(f"Errors of {size}" for size in ERRORS), "Coverage"]
    table(f"Shares within 10%, in {n_samples} samples", header, _rows(n_samples))
