"""How rows show the true values, and so which kernel computes their likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._linalg.basis import Basis
from .._linalg.packed import diagonal, lower, pack, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE
from .._typing import Array
from .completeness import CompletenessGrid
from .integrals import over_box
from .kernels import (
    WIDE,
    DiagonalTerms,
    GaussianTerms,
    PerRowTerms,
    SharedTerms,
    WideTerms,
    by_entry,
    whitening,
)
from .lifted import ErrorScale, LiftedTerms, Part, Shown, Subset, sandwiched, times
from .limits import show_rows
from .measured import Measured
from .structure import Structure

# Rough nanoseconds for a row and component, by the number of features that have bounds.
_COSTS_OF_BOUNDS = {1: 50, 2: 1500, 3: 50_000}
MOST_BOUNDED = max(_COSTS_OF_BOUNDS)
# The same by the number that a completeness reads.
_COSTS_OF_COMPLETENESS = {1: 1000, 2: 10_000, 3: 200_000}


class Moments(NamedTuple):
    """R μ (m, K, B, n or 1), packed R V R' and s² S, and what `LiftedTerms` need of R and s."""

    mean: Array
    spread: Array
    errors: Array
    lift: Array | None
    scale: ErrorScale | None

    def by_row(self, n_rows: int) -> tuple[Array, Array]:
        """The means (K, n, m) and total covariances (K, n, m, m) of a single run."""
        total = (self.spread + self.errors[:, None])[packed_index(len(self.mean))]
        mean, total = self.mean[:, :, 0].transpose(1, 2, 0), total[:, :, :, 0].transpose(2, 3, 0, 1)
        return (
            np.broadcast_to(mean, (len(mean), n_rows, *mean.shape[2:])),
            np.broadcast_to(total, (len(mean), n_rows, *total.shape[2:])),
        )


@dataclass(frozen=True)
class ObservationModel:
    """A row shows w = R x + u, with u ~ N(0, s² S). What holds for all rows is stated here.

    Attributes
    ----------
    n_measured : int
        The length of w. That of x is `Structure.n_features`.
    shared_error : array of shape (m, m), or None if the blocks carry the errors
        In the frame's units.
    correlated : bool
        Whether the errors were given as matrices.
    some_exact : bool
        Whether any error variance is 0.
    lifted : bool
        Whether there are limits or projections, which need `LiftedTerms`, as a fitted s does.
    projected : bool
    selection : int array, CompletenessGrid or None
        The features that have bounds, or else the completeness with any bounds folded into it.
    background : Background or None
    """

    n_measured: int
    shared_error: Array | None
    correlated: bool
    some_exact: bool
    lifted: bool = False
    projected: bool = False
    selection: Any = None
    background: Any = None

    @property
    def is_plain(self) -> bool:
        return not self.lifted and self.selection is None and self.background is None

    @cached_property
    def _independent(self) -> bool:
        if (shared := self.shared_error) is None:
            return not self.correlated or self.n_measured == 1
        return np.count_nonzero(shared) == np.count_nonzero(diagonal(shared))

    def is_diagonal(self, structure: Structure) -> bool:
        """Whether V + S is. The sums then have one entry for each feature, and else are packed."""
        return self._independent and not (structure.is_matrix or self.projected)

    def variances(self, data: Measured) -> Array:
        """The diagonal of S, (m, 1, n or 1)."""
        shared = self.shared_error
        return data.error_variances if shared is None else diagonal(shared)[:, None, None]

    def errors(self, data: Measured) -> Array:
        """S, packed, (e, 1, n or 1), with 0 for a missing value."""
        if self.shared_error is not None:
            return pack(self.shared_error)[:, None, None]
        return data.packed_errors()

    def moments(
        self, structure: Structure, params: Array, data: Measured, features: Any = slice(None)
    ) -> Moments:
        """Those of some of the measured values, under parameters (B, K, q)."""
        means, spreads, scale = structure.split(params)
        floor = SMALLEST_VARIANCE * np.eye(structure.n_features)
        mean, spread = by_entry(means), structure.matrices(spreads) + floor
        errors, lift = self.errors(data), None
        if not isinstance(features, slice):
            errors = errors[pack(packed_index(self.n_measured)[np.ix_(features, features)])]
            lift = np.eye(self.n_measured)[:, features, None, None, None]
        if data.projection is None:
            mean, spread = mean[features], by_entry(pack(spread[..., features, :][..., features]))
        else:
            matrices = data.projection[features, :, None]
            mean = times(matrices[:, :-1], mean) + matrices[:, -1]
            spread = sandwiched(matrices[:, :-1], spread.transpose(2, 3, 1, 0)[..., None])
            lift = matrices[:, :-1].swapaxes(0, 1)
        if not structure.fits_error_scale:
            return Moments(mean, spread, errors, lift, None)
        unscaled = ErrorScale(scale[:, 0], errors[packed_index(len(mean)), None])
        return Moments(mean, spread, errors * scale[:, 0] ** 2, lift, unscaled)

    def selected(
        self, structure: Structure, params: Array, block: Block, working_basis: Callable[[], Basis]
    ) -> GaussianTerms:
        """Terms whose density is the chance of being selected, given a row's error and bounds."""
        grid = self.selection if isinstance(self.selection, CompletenessGrid) else None
        features, data = self.selection if grid is None else grid.features, block.data
        moments, c = self.moments(structure, params, data, features), len(features)
        mean, spread, errors = moments[:3]
        ends = np.zeros(1) if grid else data.bounds[:, features, None]
        # Rows that are all alike need one integral between them.
        if all((a[..., -1] == a[..., 0]).all() and (a == a[..., :1]).all() for a in (errors, ends)):
            errors, ends = errors[..., :1], ends[..., :1]
        total = (spread + errors[:, None])[packed_index(c)]
        integral = (
            grid.integral(mean, total) if grid else over_box(ends[0] - mean, ends[1] - mean, total)
        )
        z, precision = (
            np.broadcast_to(a, (*a.shape[:-1], block.n_rows))
            for a in (integral.score, integral.precision[lower(c)])
        )
        part = Part(Subset(), np.eye(c)[..., None, None, None], integral)
        shown = Shown(np.broadcast_to(integral.log_mass, z.shape[1:]).copy(), z, precision, [part])
        return self._lifted(structure, shown, moments, working_basis)

    def _lifted(
        self,
        structure: Structure,
        shown: Shown,
        moments: Moments,
        working_basis: Callable[[], Basis],
    ) -> LiftedTerms:
        basis = working_basis if structure.is_matrix else None
        return LiftedTerms(shown, moments.lift, moments.scale, basis, self.is_diagonal(structure))

    def terms(
        self, structure: Structure, params: Array, block: Block, working_basis: Callable[[], Basis]
    ) -> GaussianTerms:
        data, shared, (means, spreads, _) = block.data, self.shared_error, structure.split(params)
        if self.lifted:
            moments = self.moments(structure, params, data)
            shown = show_rows(*moments[:3], data, self.is_diagonal(structure))
            return self._lifted(structure, shown, moments, working_basis)
        if self.is_diagonal(structure):
            return DiagonalTerms(means, structure.variances(spreads), self.variances(data), data)
        basis = working_basis if structure.is_matrix else None
        if shared is None:
            return PerRowTerms(means, structure.matrices(spreads), data, basis)
        kernel = WideTerms if self.n_measured > WIDE else SharedTerms
        return kernel(means, whitening(structure.matrices(spreads) + shared), data, basis)

    def cost(self, structure: Structure) -> float:
        m = max(self.n_measured, structure.n_features)
        if self.lifted:
            return 30 + 6 * m**2 + m**3
        if not (structure.is_matrix or self.correlated):
            return 4 + 4 * m
        if self.shared_error is not None or m == 1:
            return 6 + 2 * m + 0.06 * m**2
        return 8 + 2 * m**2 + 0.3 * m**3

    @property
    def selection_cost(self) -> float:
        if isinstance(self.selection, CompletenessGrid):
            return _COSTS_OF_COMPLETENESS[len(self.selection.features)]
        return _COSTS_OF_BOUNDS[len(self.selection)]

    def footprint(self, structure: Structure) -> int:
        m = max(self.n_measured, structure.n_features)
        per_row_matrices = self.shared_error is None and not self.is_diagonal(structure)
        return m * (m + 3) // 2 if per_row_matrices or self.lifted else m
