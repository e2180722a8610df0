"""Columns of X as an orthonormal design, so that neither their units nor collinearity matter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._typing import Array

# A direction in which columns of unit length differ by less than this is taken as collinear.
_RANK_TOLERANCE = 1e-7
# A column that varies by less than this share of its mean is constant but for rounding.
_CONSTANT = 1e-13
# A column with more than this share in a collinear direction has no coefficient of its own.
_INVOLVED = 1e-6
# A row that lies more than this many typical deviations from the middle of a column is far.
FAR = 30


class Design(NamedTuple):
    """The design is ``basis.T @ [1, x - centre]``.

    Attributes
    ----------
    centre : array of shape (p,)
    basis : array of shape (1 + p, r)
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
        aliased = np.zeros(1 + n_features, dtype=bool)
        return cls(
            np.zeros(n_features),
            basis,
            0,
            aliased,
            basis[1 + columns],
            basis[:, :0],
            True,
            columns,
            columns[:0],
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
        """From R with R'R the mean of [1, x - centre][1, x - centre]', and columns of X.

        The intercept, the own and the shared columns are each made orthogonal to those before,
        which changes no fit. Collinear columns get the smallest standardised coefficients.

        ``with_far_rows`` is R with the far rows at their full weight, if there are any. The design
        is turned so that it is orthogonal under that too: a far row is then large in few columns.
        """
        lengths = np.linalg.norm(factor, axis=0)
        constant = lengths <= _CONSTANT * np.abs(np.r_[0, centre])
        lengths = np.where(constant, 1, lengths)
        factor = factor / lengths * ~constant
        identity = np.eye(len(lengths))
        basis = identity[:, :0]
        null = identity[:, :0]
        n_kept = 0
        stages: Sequence[Array] = [np.arange(int(intercept)), 1 + own, 1 + shared]
        for columns in stages:
            rest = identity[:, columns] - basis @ ((factor @ basis).T @ factor[:, columns])
            _, singular, directions = np.linalg.svd(factor @ rest)
            n_kept = int((singular > _RANK_TOLERANCE).sum())
            # The intercept's column must be +1, whatever sign the decomposition chose.
            directions *= np.where(directions.sum(axis=1, keepdims=True) < 0, -1, 1)
            kept = rest @ directions[:n_kept].T / singular[:n_kept]
            if with_far_rows is not None and n_kept > 1:
                kept = kept @ np.linalg.svd(with_far_rows / lengths @ kept)[2].T
            basis = np.c_[basis, kept]
            null = np.c_[null, rest @ directions[n_kept:].T]
        involved = np.abs(null) > _INVOLVED
        pulls = (np.r_[0, centre] / lengths)[:, None] * null * involved
        involved[0] |= np.abs(pulls.sum(axis=0)) > _INVOLVED * np.abs(pulls).sum(axis=0)
        own_columns = factor[:, 1 + own].T @ factor @ basis[:, : basis.shape[1] - n_kept]
        basis = basis / lengths[:, None]
        aliased = involved.sum(axis=1) > 0
        null = null * involved / lengths[:, None]
        null[0] = (null[0] - centre @ null[1:]) * aliased[0]
        return cls(centre, basis, n_kept, aliased, own_columns, null, intercept, own, shared)

    @property
    def to_user(self) -> Array:
        """From coefficients of the design to the intercept and those of X, (1 + p, r)."""
        return np.vstack([self.basis[0] - self.centre @ self.basis[1:], self.basis[1:]])

    def from_user(self, coefficients: Array) -> Array:
        """The inverse of `to_user`, for an intercept and coefficients (K, 1 + p)."""
        centred = coefficients.copy()
        centred[:, 0] += coefficients[:, 1:] @ self.centre
        lengths = np.linalg.norm(self.basis, axis=1)
        lengths[lengths == 0] = 1
        return centred / lengths @ np.linalg.pinv(self.basis / lengths[:, None]).T

    def of(self, features: Array) -> Array:
        """Features (p, 1, n) as a design (r, 1, n)."""
        centred = features[:, 0] - self.centre[:, None]
        return (self.basis[1:].T @ centred + self.basis[0][:, None])[:, None]
