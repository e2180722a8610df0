"""Columns of X as an orthonormal design, and weighted least squares on it."""

from typing import NamedTuple

import numpy as np

from ..._engine.core.charts import Basis
from ..._engine.core.layout import Layout
from ..._engine.core.matrices import SMALLEST_PIVOT, diagonal, outer
from ..._typing import Array

# The least information about a coefficient, as a share of a typical one.
SLIGHT = 1e-9
# A direction in which columns of unit length differ by less than this is taken as collinear.
RANK_TOLERANCE = 1e-7
# A column that varies by less than this share of its mean is constant but for rounding.
_CONSTANT = 1e-13
# A column or a row that holds no more than this share of a direction takes no part in it.
NEGLIGIBLE_SHARE = 1e-6
# A row that lies more than this many typical deviations from the middle of a column is far.
FAR = 30


class Design(NamedTuple):
    """The design is ``basis.T @ [1, x - centre]``.

    Attributes
    ----------
    centre : array of shape (p,)
    basis, dual : arrays of shape (1 + p, r)
        ``dual`` leads back from the design to ``[1, x - centre]``, for the columns that it uses.
    n_shared : int
        How many of the last columns have one coefficient for all components.
    aliased : boolean array of shape (1 + p,)
        Which of the intercept and the coefficients the data cannot determine.
    own_columns : array of shape (n_own_columns, r - n_shared)
        The columns of X that are not shared, scaled to length 1, in terms of the design.
    null : array of shape (1 + p, m)
        The changes of the intercept and the coefficients that change no prediction.
    intercept : bool
    own, shared : int arrays
        The columns of X with a coefficient for each component, and with one for all.
    """

    centre: Array
    basis: Array
    dual: Array
    n_shared: int
    aliased: Array
    own_columns: Array
    null: Array
    intercept: bool
    own: Array
    shared: Array

    @classmethod
    def plain(cls, n_features: int, columns: Array) -> "Design":
        """The intercept and the given columns, as they are."""
        basis = np.eye(1 + n_features)[:, np.r_[0, 1 + columns]]
        return cls(
            centre=np.zeros(n_features),
            basis=basis,
            dual=basis,
            n_shared=0,
            aliased=np.zeros(len(basis), dtype=bool),
            own_columns=basis[1 + columns],
            null=basis[:, :0],
            intercept=True,
            own=columns,
            shared=columns[:0],
        )

    @classmethod
    def orthonormal(
        cls,
        centre: Array,
        factor: Array,
        intercept: bool,
        own: Array,
        shared: Array,
        with_far_rows: Array | None,
    ) -> "Design":
        """Build the design from a factor R, with R'R the mean of [1, x - centre][1, x - centre]'.

        The intercept, the own and the shared columns are each made orthogonal to those before,
        which changes no fit. Collinear columns get the smallest standardised coefficients.

        ``with_far_rows`` is R with the far rows at their full weight, if there are any. The design
        is turned so that it is orthogonal under that too: a far row is then large in few columns.
        """
        lengths = np.hypot.reduce(factor)
        means = np.r_[0, centre]
        constant = lengths <= _CONSTANT * abs(means)
        lengths[constant] = 1
        factor = factor / lengths * ~constant
        identity = np.eye(len(lengths))
        basis = null = identity[:, :0]
        for columns in (np.arange(int(intercept)), 1 + own, 1 + shared):
            rest = identity[:, columns] - basis @ ((factor @ basis).T @ factor[:, columns])
            _, singular, directions = np.linalg.svd(factor @ rest)
            n_kept = int((singular > RANK_TOLERANCE).sum())
            # The intercept's column must be +1, whatever sign the decomposition chose.
            directions[directions.sum(axis=1) < 0] *= -1
            kept = rest @ directions[:n_kept].T / singular[:n_kept]
            if with_far_rows is not None and n_kept > 1:
                kept = kept @ np.linalg.svd(with_far_rows / lengths @ kept)[2].T
            basis = np.c_[basis, kept]
            null = np.c_[null, rest @ directions[n_kept:].T]
        involved = abs(null) > NEGLIGIBLE_SHARE
        # The user's intercept takes part too, unless the means of those columns cancel.
        pulls = (means / lengths)[:, None] * null * involved
        involved[0] |= abs(pulls.sum(axis=0)) > NEGLIGIBLE_SHARE * abs(pulls).sum(axis=0)
        dual = factor.T @ (factor @ basis)
        aliased: Array = np.any(involved, axis=1)
        null = null * involved / lengths[:, None]
        null[0] = (null[0] - centre @ null[1:]) * aliased[0]
        return cls(
            centre=centre,
            basis=basis / lengths[:, None],
            dual=dual * lengths[:, None],
            n_shared=n_kept,
            aliased=aliased,
            own_columns=dual[1 + own, : basis.shape[1] - n_kept],
            null=null,
            intercept=intercept,
            own=own,
            shared=shared,
        )

    @property
    def to_user(self) -> Array:
        """The matrix (1 + p, r) from the design's coefficients to the intercept and those of X."""
        return np.vstack([self.basis[0] - self.centre @ self.basis[1:], self.basis[1:]])

    def from_user(self, coefficients: Array) -> Array:
        """The inverse of `to_user`, for an intercept and coefficients (K, 1 + p)."""
        at_centre = coefficients @ np.r_[1, self.centre]
        return np.c_[at_centre, coefficients[:, 1:]] @ self.dual

    def of(self, features: Array) -> Array:
        """Features (p, 1, n) as a design (r, 1, n)."""
        centred = features[:, 0] - self.centre[:, None]
        return (self.basis[1:].T @ centred + self.basis[0][:, None])[:, None]


def on_design(design: Array, coef: Array) -> Array:
    """x_i'β, from (r, n) or (B, r, n), and (B, K, r), to (K, B, n)."""
    return np.ascontiguousarray((coef @ design).swapaxes(0, 1))


def weighted_sum(design: Array, weights: Array) -> Array:
    """Σ_i weights x_i, from (r, n) or (B, r, n), and (K, B, n) to (B, K, r)."""
    return weights.swapaxes(0, 1) @ design.mT


def gram(design: Array, weights: Array) -> Array:
    """Σ_i weights x_i x_i', from (r, n) or (B, r, n), and (K, B, n) to (B, K, r, r)."""
    design = design[..., None, :, :]
    return (weights.swapaxes(0, 1)[:, :, None] * design) @ design.mT


def inverse_root(layout: Layout, information: Array, floor: Array) -> Array:
    """F (B, P, P) with F F' the inverse of information (B, K, r, r) plus floor (B, K)."""
    # Along a direction that no row determines, rounding must not look like a curvature.
    padding = floor[..., None] + RANK_TOLERANCE * diagonal(information)
    padding = padding[..., None] * np.eye(information.shape[-1])
    return Basis.of(layout.fold_matrix(information + padding)).forward


def solve(layout: Layout, information: Array, floor: Array, gradient: Array) -> Array:
    """The Newton step (B, K, r) for a gradient (B, K, r)."""
    matrix = information + floor[..., None, None] * np.eye(information.shape[-1])
    if layout.n_shared:
        matrix = layout.fold_matrix(matrix)
        gradient = layout.fold(gradient.T).T
    scale = np.sqrt(diagonal(matrix))
    correlation = matrix / outer(scale, scale) + SMALLEST_PIVOT / 10 * np.eye(scale.shape[-1])
    step = np.linalg.solve(correlation, (gradient / scale)[..., None])[..., 0] / scale
    return step[:, layout.index] if layout.n_shared else step
