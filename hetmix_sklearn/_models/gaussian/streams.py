"""A start for a thin stream in a broad field, whose mean follows many covariates such as splines.

No partition of the values finds one, and neither do random rows: too few belong to it. But a
stream can be followed. The rows are visited from one place in the covariates outwards, and many
guesses each keep a normal distribution of the coefficients, which narrows with every row that they
adopt. Guesses that go on meeting rows multiply, and the others die out. That is a particle filter
with Kalman's updates.
"""

import numpy as np
from scipy.special import expit, softmax

from ..._engine.core.block import Block
from ..._engine.core.matrices import SMALLEST_PIVOT, outer
from ..._engine.core.partitions import Points
from ..._typing import Array
from .tracks import regression
from .truncated import N_POINTS

# A guess adopts one row in so many. It suits streams of about that share of the rows, or more.
_ROWS_IN_A_STEP = 20


def stream_memberships(
    block: Block, points: Points, is_flat: bool, rng: np.random.Generator
) -> Array:
    """The chance (n,) that each row of one run is in a stream, in a flat or a Gaussian field."""
    data = block.data
    design = data.mean_design[:, 0]
    trust = (points.trust * (block.weight > 0))[:, 0]
    trend = regression(points, block.weight[None], data.mean_design)[:, 0, 0] @ design
    residuals = points.coordinates[:, 0] - trend
    trust = np.broadcast_to(trust, residuals.shape)
    field = (np.vecdot(trust, residuals**2) / trust.sum(axis=1))[:, None] + SMALLEST_PIVOT
    noise = np.zeros(residuals.shape)
    if data.has_errors and data.projection is None:
        noise = data.finite_variances[:, 0]
    # A flat field has the width √12 of its standard deviation.
    squares = np.full(residuals.shape, np.log(6 / np.pi)) if is_flat else residuals**2 / field
    log_field = -(np.log(field) + squares) / 2

    def log_ratios(rows: Array, means: Array, variances: Array) -> Array:
        """The log-ratios (N, n) of N streams' densities to the field's, from moments (N, d, n)."""
        logs = -(np.log(variances) + np.square(residuals[:, rows] - means) / variances) / 2
        return (trust[:, rows] * (logs - log_field[:, rows])).sum(axis=1)

    r, n = design.shape
    # It takes r rows of the stream to fix its coefficients. The cap bounds how faint it can be.
    n_guesses = min(_ROWS_IN_A_STEP**r, N_POINTS)
    guesses = np.arange(n_guesses)
    coefficients = np.zeros((n_guesses, len(residuals), r))
    # Guesses differ in how far the stream strays from the field's middle, and in how thin it is.
    strays = field * _ROWS_IN_A_STEP ** -rng.random((n_guesses, 1, 1))
    doubts = strays[..., None] * np.eye(r) / r
    widths = field * _ROWS_IN_A_STEP ** -rng.uniform(1, 3, (n_guesses, 1, 1))
    distances = np.square(design - design[:, [rng.integers(n)]]).sum(axis=0)
    for rows in np.array_split(np.argsort(distances), -(-n // _ROWS_IN_A_STEP)):
        terms = design[:, rows]
        means = coefficients @ terms
        pulls = (doubts.reshape(-1, r) @ terms).reshape(*doubts.shape[:3], -1)
        variances = np.einsum("gdrn,rn->gdn", pulls, terms) + widths + noise[:, rows]
        # The last choice is to adopt no row, which has Poisson's chance of none where one is due.
        odds = np.c_[log_ratios(rows, means, variances) - np.log(len(rows)), -np.ones(n_guesses)]
        chances = softmax(odds.ravel()).cumsum()
        drawn = np.searchsorted(chances, (guesses + rng.random()) / n_guesses * chances[-1])
        parents, choices = np.divmod(drawn, len(rows) + 1)
        adopts = choices < len(rows)
        choices = choices * adopts
        pull = pulls[parents, ..., choices]
        gain = adopts[:, None] * trust[:, rows[choices]].T / variances[parents, :, choices]
        surprise = residuals[:, rows[choices]].T - means[parents, :, choices]
        coefficients = coefficients[parents] + pull * (gain * surprise)[..., None]
        doubts = doubts[parents] - outer(pull * gain[..., None], pull)
        widths = widths[parents] * rng.lognormal(0, _ROWS_IN_A_STEP**-0.5, widths.shape)

    rows = np.arange(n)
    means = np.median(coefficients, axis=0)[None] @ design
    logs = log_ratios(rows, means, np.median(widths, axis=0) + noise[None])[0]
    return expit(logs - np.log(_ROWS_IN_A_STEP))
