"""Each row's mean and covariance from its covariates, and the chain rule back to the parameters.

In a component, the true values of a row have the mean μ + B u and the covariance D V D, where D is
diagonal with the entries exp(Γ v). u and v are the row's two designs. What the row shows, given
those moments, is left to the kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.charts import Basis
from ..._engine.core.matrices import SMALLEST_PIVOT, SMALLEST_VARIANCE, lower, packed_index
from ..._engine.core.mixing import LEAST_INFORMATION, packed_products
from ..._engine.core.partitions import Points
from ..._typing import Array
from .kernels import DiagonalTerms, GaussianSums, by_entry, weighted_sums
from .lifted import LiftedTerms, Shown, derivatives_along, stacked
from .measured import Measured
from .structure import Structure


def _linear(coefficients: Array, design: Array) -> Array:
    """Multiply coefficients (B, K, d, r) by a design (r, 1 or B, n), to (d, K, B, n)."""
    turned = coefficients.transpose(2, 1, 0, 3)
    if design.shape[1] > 1:
        return np.einsum("dkbr,rbn->dkbn", turned, design)
    values = turned.reshape(-1, len(design)) @ design[:, 0]
    return values.reshape(*turned.shape[:-1], design.shape[-1])


def _by_design(entries: Array, design: Array) -> Array:
    """Σ_i entries · design', from (..., K, B, n) and (r, 1, n) to (B, K, ..., r)."""
    sums = entries.reshape(-1, entries.shape[-1]) @ design[:, 0].T
    return sums.reshape(*entries.shape[:-1], -1).transpose(-2, -3, *range(entries.ndim - 3), -1)


def _by_products(entries: Array, design: Array) -> Array:
    """`_by_design` for the packed products of the design's terms."""
    return _by_design(entries, packed_products(design, design))


def _each_term(directions: Array, design: Array) -> Array:
    """Each of the directions (a, ..., n or 1) times each term of a design (r, 1, n), in turn."""
    return np.concatenate(np.einsum("a...,r...->ar...", directions, design))


def regression(points: Points, weighted: Array, design: Array) -> Array:
    """Least-squares coefficients (d, K, B, r) on a design (r, 1, n), under weights (K, B, n).

    A share of one row's worth holds the slopes at 0 where those rows leave them open.
    """
    trusted = points.trust[:, None] * weighted
    moments = _by_design(trusted * points.coordinates[:, None], design)
    gram = _by_products(trusted, design)[..., packed_index(len(design))]
    heaviest = trusted.max(axis=-1).T[..., None]
    ridge = LEAST_INFORMATION * heaviest * (np.arange(len(design)) > 0) + SMALLEST_VARIANCE
    gram = gram + ridge[..., None] * np.eye(len(design))
    return np.linalg.solve(gram, moments[..., None])[..., 0].transpose(2, 1, 0, 3)


def mean_coefficients(structure: Structure, params: Array, n_terms: int) -> Array:
    """μ and B side by side (..., d, n_terms), from parameters (..., q)."""
    means = structure.split(params).means
    slopes = structure.slopes(params)[..., : means.shape[-1] * (n_terms - 1)]
    return np.concatenate([means[..., None], slopes.reshape(*means.shape, n_terms - 1)], axis=-1)


@dataclass
class Tracks:
    """The moments of the rows' true values under parameters (B, K, q), as (..., K, B, n or 1).

    `Structure.slopes` holds B and then Γ, row by row. One row of Γ may serve all features.
    """

    structure: Structure
    params: Array
    data: Measured

    @property
    def means(self) -> Array:
        """μ + B u, (d, ...)."""
        if (design := self.data.mean_design) is None:
            return by_entry(self.structure.split(self.params).means)
        return _linear(mean_coefficients(self.structure, self.params, len(design)), design)

    @property
    def served(self) -> Array:
        """A matrix (d or 1, d) with a 1 for each feature that a row of Γ stretches."""
        d = self.structure.n_features
        return np.ones((1, d)) if self.structure.spherical else np.eye(d)

    @cached_property
    def stretch(self) -> Array:
        """The diagonal of D, (d, ...)."""
        stretch = np.ones((*self.params.shape[1::-1], 1))
        if self.data.spread_design is not None:
            n_mean_slopes = self.structure.n_features * (len(self.data.mean_design) - 1)
            slopes = self.structure.slopes(self.params)[..., n_mean_slopes:]
            slopes = slopes.reshape(*slopes.shape[:2], -1, len(self.data.spread_design))
            logs = _linear(slopes, self.data.spread_design)
            # A wild trial step must leave the sums finite.
            stretch = np.exp(np.minimum(logs, -np.log(SMALLEST_PIVOT), out=logs))
        return np.broadcast_to(stretch, (self.structure.n_features, *stretch.shape[-3:]))

    @property
    def variances(self) -> Array:
        """The diagonal of `spreads`, (d, ...)."""
        variances = by_entry(self.structure.variances(self.structure.split(self.params).spreads))
        return variances if self.data.spread_design is None else variances * self.stretch**2

    def stretched(self, matrices: Array) -> Array:
        """D M D (..., d, d, K, B, n or 1), for matrices M (B, K, ..., d, d)."""
        turned = np.moveaxis(matrices, [0, 1], [-1, -2])[..., None]
        if self.data.spread_design is None:
            return turned
        return turned * (self.stretch[:, None] * self.stretch)

    @property
    def spreads(self) -> Array:
        """D V D, (d, d, ...)."""
        return self.stretched(self.structure.matrices(self.structure.split(self.params).spreads))

    @cached_property
    def covariances(self) -> Array:
        """`spreads`, with the floor that keeps the density of an exact row finite."""
        floor = SMALLEST_VARIANCE * np.eye(self.structure.n_features)
        return self.spreads + floor[..., None, None, None]


class SlopeSums(NamedTuple):
    """Sums (B, K, ...) over the rows, weighted by their memberships.

    Attributes
    ----------
    by_means : array of shape (B, K, d, 1 + r)
        The gradient by μ and B, Σ z u'.
    mean_metric : array of shape (B, K, e, f)
        Σ P ⊗ u u', with P as `GaussianSums` has it and u u' packed.
    by_spreads : array of shape (B, K, d or 1, r), or None
        The gradient by Γ.
    spread_metric : array of shape (B, K, d or 1, d or 1, f), or None
        Its expected information, with v v' packed.
    """

    by_means: Array
    mean_metric: Array
    by_spreads: Any = None
    spread_metric: Any = None


@dataclass
class TrackTerms:
    """The terms of rows with covariates, from the ``inner`` ones at each row's own moments.

    The sums that concern V have D z and D P D in the place of z and P. Derivatives by V are in its
    working basis, and all others in none.
    """

    tracks: Tracks
    inner: DiagonalTerms | LiftedTerms
    working_basis: Callable[[], Basis]

    def __post_init__(self) -> None:
        self.log_density = self.inner.log_density

    def per_row(self) -> tuple[Array, Array]:
        return self.inner.per_row()

    @cached_property
    def _precision(self) -> Array:
        """P among the true features, (d, d, K, B, n or 1)."""
        z, precision = self.per_row()
        if len(precision) == len(z):
            return precision * np.eye(len(z))[..., None, None, None]
        return precision[packed_index(len(z))]

    @property
    def shown(self) -> Shown:
        if isinstance(self.inner, LiftedTerms):
            return self.inner.shown
        return Shown(self.log_density, self.inner.z, self._precision[lower(len(self.inner.z))])

    def _by_spread_slopes(self, changes: Array, weighted: Array) -> Array:
        """Σ diag((z z' - P) E) v' by the rows of Γ, for matrices E (..., d, d, K, B, n).

        For E = D V D that is the gradient by Γ, (B, K, d or 1, r).
        """
        z = self.per_row()[0]
        per_row = np.einsum("abkrn,...abkrn->...akrn", z[:, None] * z - self._precision, changes)
        return self.tracks.served @ _by_design(per_row * weighted, self.tracks.data.spread_design)

    def sums(self, weighted: Array) -> GaussianSums:
        sums = self.inner.sums(weighted)
        data = self.tracks.data
        z, precision = self.per_row()
        slopes = SlopeSums(
            _by_design(z * weighted, data.mean_design),
            _by_products(precision * weighted, data.mean_design),
        )
        if data.spread_design is None:
            return sums._replace(slopes=slopes)

        covariances = self.tracks.covariances
        gain = np.einsum("ab...,bc...->ac...", covariances, self._precision)
        explained = np.einsum("ab...,bc...->ac...", gain, covariances)
        information = gain * gain.swapaxes(0, 1) + self._precision * explained
        metric = _by_products(information * weighted, data.spread_design)
        if self.tracks.structure.spherical:
            metric = metric.sum(axis=(2, 3), keepdims=True)
        stretch = self.tracks.stretch
        a, b = np.diag_indices(len(z)) if len(precision) == len(z) else lower(len(z))
        factors = stretch[a] * stretch[b]
        precision = precision * factors
        return sums._replace(
            score_products=weighted_sums(z[a] * z[b] * factors, weighted),
            precision=weighted_sums(precision, weighted),
            squared_precision=weighted_sums(np.square(precision[a == b]), weighted),
            slopes=slopes._replace(
                by_spreads=self._by_spread_slopes(covariances, weighted), spread_metric=metric
            ),
        )

    def derivatives(self, weighted: Array, sums: GaussianSums, scores: Array) -> Array:
        tracks = self.tracks
        structure = tracks.structure
        data = tracks.data
        d = structure.n_features
        lift = self.inner.lift if isinstance(self.inner, LiftedTerms) else None
        scale = self.inner.scale if isinstance(self.inner, LiftedTerms) else None

        # How each parameter moves the mean or the covariance of the true values.
        shifts = np.eye(d)[..., None, None, None] if lift is None else lift
        shifts = stacked([shifts, _each_term(shifts, data.mean_design[1:])])
        units = structure.matrices(np.eye(structure.width))[None, None]
        if structure.is_matrix:
            root = self.working_basis().inverse[:, :, None]
            units = root.mT @ units @ root
        changes = tracks.stretched(units)
        if data.spread_design is not None:
            doubled = (tracks.served[:, :, None] + tracks.served[:, None])[..., None, None, None]
            by_slopes = _each_term(doubled * tracks.covariances, data.spread_design)
            changes = stacked([changes, by_slopes])
            # D V D is not linear in Γ, which adds to the Hessian.
            bends = self._by_spread_slopes(changes, weighted)
            bends = bends.reshape(*bends.shape[:3], -1)

        if lift is not None:
            changes = np.einsum("ax...,qab...->qxb...", lift, changes)
            changes = np.einsum("qxb...,by...->qxy...", changes, lift)
        if scale is not None:
            changes = stacked([changes, 2 * scale.factor * scale.errors[None]])
        found, information = derivatives_along(self.shown, shifts, changes, weighted)

        # The order so far is μ, B, V, Γ and s.
        means, mean_slopes, spreads, spread_slopes, last = np.split(
            np.arange(len(scores)),
            [d, len(shifts), len(shifts) + structure.width, len(scores) - (scale is not None)],
        )
        if data.spread_design is not None:
            information[..., np.r_[spreads, spread_slopes][:, None], spread_slopes] -= bends
            information[..., spread_slopes[:, None], spreads] -= bends[..., : len(spreads), :].mT
        if scale is not None:
            information[..., -1, -1] -= np.vecdot(found[-1] / scale.factor, weighted).T
        order = np.r_[means, spreads, last, mean_slopes, spread_slopes]
        scores[:] = found[order]
        return information[..., order[:, None], order]
