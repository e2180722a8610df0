"""The distribution of a new true value, averaged over what the rows leave open about μ and V.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-analysis. Its mean is integrated out under a flat prior. Its spread gets a prior that is flat
in the logarithm of the total variance (Jeffreys'), which for exact rows gives Student's prediction
interval. A few quantiles of that posterior then stand for all of it.
"""

from typing import NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.sums import Sums
from .._linalg.basis import ZERO_SHARE
from .._linalg.packed import diagonal, pack
from .._typing import Array, Arrays
from .components import GaussianComponents
from .kernels import GaussianSums, GaussianTerms
from .structure import Structure

# With more rows the likelihood has the shape that equal errors would give it.
MOST_ROWS_READ = 300
_N_QUANTILES = 9
_N_CELLS = 48
# The grid reaches this many standard errors of the log of the total variance down and up, but no
# further than the last figure.
_REACH_DOWN = 5
_REACH_UP = 9
_MOST_REACH = 14
# The quantiles are merged if the variance is known this well.
_NEGLIGIBLE = 0.02
# Rows that scatter too much count as fewer, but not as fewer than this: the tails would run wild.
_FEWEST_TRUSTED = 20
_TINY = 1e-100


class Predictive(NamedTuple):
    """M weighted sets of parameters, in the user's units. The doubt in a mean is added to its V.

    Attributes
    ----------
    weights : array of shape (M,)
    means : array of shape (M, K, d)
    spreads : array of shape (M, K, e)
        Packed, in the `predictive_structure`.
    excess : array of shape (K, e)
        By how much true values scatter about the fitted mean beyond the fitted spread.
    fitted : array
        The `fingerprint` of the estimates that all this belongs to.
    """

    weights: Array
    means: Array
    spreads: Array
    excess: Array
    fitted: Array


def fingerprint(estimates: Arrays) -> Array:
    return np.r_[np.ravel(estimates["means"]), np.ravel(estimates["covariances"])]


def predictive_structure(structure: Structure) -> Structure:
    """The doubt in the means differs between components and between features."""
    return Structure("full" if structure.is_matrix else "diag", structure.n_features)


class _Directions(NamedTuple):
    """Each row's weight, p and f'z, as arrays (K, G, s, n), and if the mean is free, (K, G, s)."""

    weight: Array
    precision: Array
    score: Array
    free_mean: Array

    def given(self, change: Array) -> tuple[Array, Array, Array, Array]:
        """For changes δ (M, K, G, s): Σ log(1 + δ p), the gain, and the mean's shift and C."""
        widened = np.maximum(1 + change[..., None] * self.precision, _TINY)
        shrunk = self.weight / widened
        variance = self.free_mean / (np.vecdot(shrunk, self.precision) + _TINY)
        pull = np.vecdot(shrunk, self.score)
        gain = change * np.vecdot(shrunk, self.score**2) + pull**2 * variance
        return np.vecdot(np.log(widened), self.weight), gain, pull * variance, variance


def _directions(
    model: Mixture, params: Array, sums: Sums, axes: Array, block: Block | None
) -> _Directions:
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    free = structure.vectors(components.free_means).max(axis=-1, keepdims=True)
    free = free & (not structure.shared_means)
    if block is None:
        # Two rows of equal error, one spread to either side, with as much information as all.
        total = components.blocks(sums.components.precision)[0]
        rows = diagonal(total) ** 2 / (
            structure.vectors(sums.components.squared_precision)[0] + _TINY
        )
        rows = rows.mean(axis=-1, keepdims=True)[..., None] + _TINY
        precision = diagonal(axes.mT @ total @ axes)[..., None] / rows
        return _Directions(
            rows * [0.5, 0.5], precision * [1, 1], np.sqrt(precision) * [-1, 1], free
        )
    step = model.e_step(params[None], block)
    score, precision = cast(GaussianTerms, step.terms).per_row()
    score = structure.vectors(score[:, :, 0].T)[..., None, :] @ axes
    precision = diagonal(axes.mT @ components.blocks(precision[:, :, 0].T) @ axes)
    precision, score = (
        np.moveaxis(a, 0, -1) for a in np.broadcast_arrays(precision, score[..., 0, :])
    )
    weight = (step.memberships * block.weight)[:, None] * (precision > 0)
    return _Directions(weight, precision, score, free)


def _quantiles(
    rows: _Directions, structure: Structure, fitted: Array, trust: Array, levels: Array
) -> Array:
    """The posterior quantiles (M, K, G, s) of each variance, where the total is about 1."""

    def pooled(values: Array) -> Array:
        return structure.pool(values[None] if values.ndim == 3 else values)

    n_rows = pooled(rows.weight.sum(axis=-1)) + _TINY
    first, second = (pooled(np.vecdot(rows.weight, rows.precision**n)) for n in (1, 2))
    n_effective = first**2 / (second + _TINY) + _TINY
    trust = np.maximum(trust, np.minimum(_FEWEST_TRUSTED / n_effective, 1))
    error = np.sqrt(2 / np.maximum(trust * n_effective, 1))
    # Cells are even in log(τ + sqrt(τ² + noise)): like τ near 0, and like its log far from it.
    noise = np.maximum(1 - fitted, ZERO_SHARE)
    # One very precise row sets the unit, and the others lie this far above it in the logarithm.
    logs = np.vecdot(rows.weight, np.log(np.where(rows.weight > 0, rows.precision, 1)))
    above = np.maximum(-pooled(logs) / n_rows, 0) * (n_effective < 2)
    reach = np.concatenate(
        [-_REACH_DOWN * error, np.minimum(_REACH_UP * error, _MOST_REACH) + above]
    )
    ends = np.maximum((fitted + noise) * np.exp(reach) - noise, 0)
    low, high = np.log(np.sqrt(ends) + np.sqrt(ends + noise))

    def variances(cells: Array) -> Array:
        position = np.exp(low + (high - low) * cells / _N_CELLS)
        return np.square(position - noise / position) / 4

    grid = variances(np.arange(0.5, _N_CELLS)[:, None, None, None])
    widening, gain, _, variance = rows.given(grid - fitted)
    of_mean = np.log(np.where(rows.free_mean, variance, 1))
    # The prior is worth two more rows, and each of the other directions costs one.
    extra = (3 - fitted.shape[-1]) * pooled(widening) / n_rows
    cell_sizes = np.log(grid * (grid + noise))
    log_density = (trust * pooled(gain + of_mean - widening) - extra + cell_sizes) / 2
    mass = np.exp(log_density - log_density.max(axis=0)) + _TINY
    mass /= mass.sum(axis=0)
    below = mass.cumsum(axis=0) - mass
    return variances(((levels[:, None, None, None, None] - below) / mass).clip(0, 1).sum(axis=1))


def with_lost_information(
    components: GaussianComponents, sums: GaussianSums, errors: Arrays, ratios: Arrays
) -> Arrays:
    """The ``ratios``, times how much more the estimates vary than their sums of P suggest.

    That is what a selection, limits or an error scale cost. ``errors`` are the standard errors.
    """
    scale = components.frame.scale
    precision = diagonal(components.blocks(sums.precision)).reshape(-1, len(scale))
    means = np.square(errors["means"] / scale) * precision
    variances = np.square(errors["variances"] / scale**2) * sums.squared_precision[0] / 2
    return {
        key: ratios[key] * np.fmax(lost, 1)
        for key, lost in (("means", means), ("variances", variances))
    }


def predictive(
    model: Mixture, params: Array, sums: Sums, ratios: Arrays, block: Block | None
) -> Predictive:
    """From a fit (K, q), its sums, and its rows unless they are more than `MOST_ROWS_READ`.

    ``ratios`` (K, d) say how much more ``"means"`` and ``"variances"`` vary than the model allows.
    """
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    own = model.split(params).components
    fitted, axes = (a[0] for a in components.principal_axes(own[None], sums.components))
    rows = _directions(model, params, sums, axes, block)
    nodes, weights = hermegauss(_N_QUANTILES)
    weights = weights / weights.sum()
    of_means, of_spreads = (
        structure.vectors(ratios[key]).mean(-1, keepdims=True) for key in ("means", "variances")
    )

    quantiles = _quantiles(
        rows, structure, fitted, 1 / of_spreads[: len(fitted), : fitted.shape[1]], ndtr(nodes)
    )
    n_rows = rows.weight.sum(axis=-1)
    # A component with no rows says nothing about itself, and has no weight either.
    used = n_rows > 1e-3
    changes = np.where(used & components.free_spreads[:, None, None], quantiles - fitted, 0)
    shifts, doubts = (np.where(used, a, 0) for a in rows.given(changes)[2:])
    doubts = doubts * of_means

    # The top quantile has almost no weight, but with few rows it would outweigh the others.
    excess = np.minimum(changes + doubts + shifts**2, (changes + doubts)[-3] + shifts[-3] ** 2)
    excess = np.tensordot(weights, excess, 1).clip(0)
    if (np.abs(changes[_N_QUANTILES // 2 + 1]) <= _NEGLIGIBLE * fitted).all():
        changes, shifts, doubts = (
            np.tensordot(weights, a, 1)[None] for a in (changes, shifts, doubts)
        )
        weights = np.ones(1)

    scale = components.frame.scale
    free = structure.vectors(components.free_means)
    user_axes = structure.vectors(scale)[..., None] * axes

    def matrices(values: Array, axes: Array) -> Array:
        packed = pack((axes * values[..., None, :]) @ axes.mT)
        return packed.reshape(*packed.shape[:-2], -1)

    estimates = components.estimates(own)
    free_axes = user_axes * free[..., None]
    held = ~components.free_spreads[:, None]
    shifts = (free_axes @ shifts[..., None]).reshape(len(weights), *estimates["means"].shape)
    as_fitted = structure.from_attribute(estimates["covariances"], len(own))
    spreads = np.where(held, as_fitted, matrices(fitted + changes, user_axes))
    common = np.zeros(spreads.shape[-1])
    if structure.shared_means:
        root = components.shared_mean_root(own[None], sums.components) * np.sqrt(
            of_means[0, ..., None]
        )
        root *= structure.vectors(scale)[..., None]
        common = pack(root @ root.mT).ravel()
    return Predictive(
        weights,
        estimates["means"] + shifts,
        spreads + matrices(doubts, free_axes) + common,
        np.where(held, matrices(excess, free_axes), matrices(excess, user_axes)) + common,
        fingerprint(estimates),
    )
