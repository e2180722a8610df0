"""Measured rows as blocks, and the ranges in which they lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._data.fields import median
from ..._engine.core.block import Block, Frame
from ..._engine.core.matrices import diagonal, lower, outer, pack, packed_index, square_root
from ..._typing import Array

# The ends (2, m, R, n) of an interval that holds all values.
OPEN = np.reshape([-np.inf, np.inf], (2, 1, 1, 1))


def places_of(entries: Array, m: int) -> tuple[Array, ...]:
    """The row and the column of each entry of an m × m matrix that is packed, or only diagonal."""
    return np.diag_indices(m) if len(entries) == m else lower(m)


class Curves(NamedTuple):
    """For each value (m, R, n), its likelihood as a function of the true value x.

    ``kind`` is the number of one of the `LAWS`, or 0 for a normal error. The law is made of the
    ``first`` and the ``second`` number, and its variable is u = unit (x - centre).
    """

    kind: Array
    centre: Array
    unit: Array
    first: Array
    second: Array


class Measured(NamedTuple):
    """A block's rows of m measured values. They carry no errors if all rows share one.

    Attributes
    ----------
    values : array of shape (m, R, n)
        0 where missing.
    errors : array of shape (m, 1, n) or (m (m + 1)/2, 1, n), or None
        Variances, or packed covariances. The variance is infinite where a value is missing.
    missing : boolean array of shape (m, 1, n), or None if no value is
    limit : int array of shape (m, R, n), or None if no value is one
        1 for an upper limit, -1 for a lower one, and else 0.
    bounds : array of shape (2, m, 1, n), or None
        Open where a value is missing.
    projection : array of shape (m, d + 1, 1, n), or None
        R, and a last column that is added to R x.
    covariates : array of shape (T, 1, n), or None
        The raw terms of `Covariates`, until they have been made into the designs.
    mean_design : array of shape (1 + r, 1, n), or None
        A constant, and then any terms in which the means are linear. A spread design needs it too.
    spread_design : array of shape (r, 1, n), or None
        The terms in which the logarithms of the standard deviations are linear.
    floor : array of shape (m, R, n), or None
        For a value between two limits, which counts as an upper one, the lower end; else -inf.
    curves : Curves or None
        Where one applies, the value and its error are only a normal approximation to it.
    dof : array of shape (1, n), or None
        The errors are Student's, with these degrees of freedom. `TailTerms` integrate that out.
    known : boolean array of shape (m, 1, n), or None
        The errors that stay normal in spite of ``dof``. They do not correlate with the others.
    response : Responses or None
        What a line keeps of its y beside the values.
    """

    values: Array
    errors: Any = None
    missing: Array | None = None
    limit: Any = None
    bounds: Any = None
    projection: Any = None
    covariates: Any = None
    mean_design: Any = None
    spread_design: Any = None
    floor: Any = None
    curves: Any = None
    dof: Any = None
    known: Any = None
    response: Any = None

    @property
    def has_tracks(self) -> bool:
        """Whether the rows differ in the moments of their true values."""
        return self.mean_design is not None

    @property
    def present(self) -> Array:
        """The mask of entries that hold a value or a limit."""
        return np.ones(self.values.shape, dtype=bool) if self.missing is None else ~self.missing

    @property
    def hidden(self) -> Array | None:
        """The mask of gaps, limits and curves, if there are any."""
        if self.limit is None and self.curves is None:
            return self.missing
        hidden = self.curved if self.limit is None else self.curved | (self.limit != 0)
        return hidden if self.missing is None else hidden | self.missing

    @property
    def curved(self) -> Array:
        """The mask of the values that have a curve."""
        return np.zeros((1, 1, 1), dtype=bool) if self.curves is None else self.curves.kind != 0

    @property
    def tailed(self) -> Array:
        """The mask of the values whose errors are Student's."""
        return np.full((1, 1, 1), self.dof is not None) if self.known is None else ~self.known

    @property
    def window(self) -> Array:
        """The bounds (2, m, 1, n) of the rows, which are open if they have none."""
        bounds = OPEN if self.bounds is None else self.bounds
        return np.broadcast_to(bounds, (2, *self.values[:, :1].shape))

    def intervals(self) -> Array:
        """The ends (2, m, R, n) between which each value behind a limit lies; open elsewhere."""
        low, high = OPEN if self.bounds is None else self.bounds
        low = np.where(self.limit < 0, np.maximum(self.values, low), low)
        low = low if self.floor is None else np.maximum(self.floor, low)
        high = np.where(self.limit > 0, np.minimum(self.values, high), high)
        return np.where(self.limit == 0, OPEN, [low, high])

    @property
    def has_errors(self) -> bool:
        return self.errors is not None

    @property
    def is_correlated(self) -> bool:
        """Whether the rows' own errors are packed covariances."""
        return len(self.errors) > len(self.values)

    @property
    def error_variances(self) -> Array:
        """The error variances (m, 1, n) of rows that carry their errors; infinite for a gap."""
        if self.is_correlated:
            return self.errors[diagonal(packed_index(len(self.values)))]
        return self.errors

    @property
    def finite_variances(self) -> Array:
        """The error variances (m, 1, n), with 0 for a gap."""
        return np.nan_to_num(self.error_variances, posinf=0)

    def given_factors(self, factors: Array) -> "Measured":
        """The rows with normal errors in the place of Student's, times a factor (R, n) each."""
        if self.known is not None:
            features, _ = places_of(self.errors, len(self.known))
            factors = np.where(self.known[features], 1, factors)
        return self._replace(dof=None, known=None, errors=self.errors * factors)

    def with_variances(self, variances: Array) -> "Measured":
        """The rows with other error variances (m, 1, n), and the same correlations."""
        if not self.is_correlated:
            return self._replace(errors=variances)
        own = self.finite_variances
        ratios = np.sqrt(np.divide(variances, own, out=np.ones(variances.shape), where=own > 0))
        a, b = lower(len(own))
        errors = self.errors * ratios[a] * ratios[b]
        errors[a == b] = variances
        return self._replace(errors=errors)

    def less(self, origin: Array) -> "Measured":
        """The rows, counted from an ``origin`` (m, 1, n or 1)."""
        values = self.values - origin
        if self.missing is not None:
            values[self.missing] = 0
        return self._replace(
            values=values,
            bounds=None if self.bounds is None else self.bounds - origin,
            floor=None if self.floor is None else self.floor - origin,
            curves=self.curves and self.curves._replace(centre=self.curves.centre - origin),
        )

    @property
    def error_covariances(self) -> Array:
        """The packed error covariances (m (m + 1)/2, 1, n), with an infinite variance for a gap."""
        if self.is_correlated:
            return self.errors
        m = len(self.values)
        packed = np.zeros((m * (m + 1) // 2, *self.errors.shape[1:]))
        packed[diagonal(packed_index(m))] = self.errors
        return packed

    def packed_errors(self) -> Array:
        """The `error_covariances`, with 0 for a gap."""
        errors = self.error_covariances
        return errors if self.missing is None else np.where(errors == np.inf, 0, errors)

    def error_matrices(self) -> Array:
        """The error covariances (n, m, m), with 0 for a gap."""
        return self.packed_errors()[:, 0].T[:, packed_index(len(self.values))]


def as_matrices(error_var: Array, d: int) -> Array:
    """Variances (n, d or 1) or covariances (n, d, d), as covariances."""
    return error_var if error_var.ndim == 3 else error_var[..., None] * np.eye(d)


def read_block(
    values: Array, error_var: Array | None, weight: Array | None, any_missing: bool
) -> Block:
    """Checked rows (n, m) as a block in the user's units. A row with no value gets no weight."""
    n, m = values.shape
    data = Measured(np.array(values.T[:, None], dtype=float, order="C"))
    weight = np.ones((1, n)) if weight is None else np.array(weight, dtype=float)[None]
    if error_var is not None:
        entries = (pack(error_var) if error_var.ndim == 3 else error_var).T
        errors = np.empty((max(len(entries), m), 1, n))
        errors[:, 0] = entries
        data = data._replace(errors=errors)
        if any_missing:
            missing = np.isnan(data.values) | (data.error_variances == np.inf)
            a, b = places_of(errors, m)
            of_a_gap = np.where(a == b, np.inf, 0)[:, None, None]
            np.copyto(errors, of_a_gap, where=missing[a] | missing[b])
            data.values[missing] = 0
            weight[missing.all(axis=0)] = 0
            data = data._replace(missing=missing)
    return Block(data, np.zeros((1, n)), weight)


def with_fields(block: Block, limit: Any, bounds: Any, projection: Any) -> Block:
    """The block with any sides (n, m), bounds (2, n or 1, m) and projection (n or 1, m, d)."""
    present = block.data.present
    if limit is not None:
        limit = np.where(present, limit.T[:, None], 0).astype(np.int8, order="C")
    if bounds is not None:
        bounds = np.where(present, bounds.mT[:, :, None], OPEN).copy()
    if projection is not None:
        with_origin = np.insert(projection, projection.shape[2], 0, axis=2)
        matrices = with_origin.transpose(1, 2, 0)[:, :, None]
        projection = np.where(present[:, None], matrices, 0).astype(float, order="C")
    return block.with_data(limit=limit, bounds=bounds, projection=projection)


def ungrouped(block: Block) -> Block:
    """The block in which every row stands alone."""
    return replace(block, weight=block.row_weights(block.weight), first_rows=None, row_weight=None)


def back_projected(data: Measured) -> tuple[Array, Array]:
    """The least true values (d, R, n) that each row allows, and its share (d, 1, n) in each.

    Features count by the size of their columns in R, and imprecise values count for little.
    """
    matrices = data.projection[:, :-1, 0].transpose(2, 0, 1)
    n_showing = np.maximum(matrices.any(axis=1).sum(axis=0), 1)
    sizes = np.linalg.norm(matrices, axis=(0, 1)) / np.sqrt(n_showing)
    sizes = np.where(sizes > 0, sizes, 1)
    matrices = matrices / sizes

    # The errors and the values, as those of a projection of length 1.
    lengths = np.square(matrices).sum(axis=2)
    lengths = np.where(lengths > 0, lengths, 1)
    errors = data.finite_variances[:, 0].T / lengths
    typical = np.median(errors) + np.median(np.square(data.values[:, 0].T) / lengths)
    ridge = as_matrices(lengths * (1e-6 + errors / (4 * typical or 1)), len(data.values))
    inverse = np.linalg.solve(matrices @ matrices.mT + ridge, matrices)
    values = np.einsum("nad,arn->drn", inverse / sizes, data.values - data.projection[:, -1])
    return values, (inverse * matrices).sum(axis=1).T[:, None]


def typical_error(block: Block) -> Array:
    """S̄ (d, d) of rows that carry their errors: the median variances and correlations.

    With projections, it is the error that holds as much information as a row has on average.
    """
    data = block.data
    weight = block.weight[0]
    variances = data.error_variances[:, 0]
    stds = np.sqrt(np.nan_to_num([median(each, weight) for each in variances]))
    if data.projection is not None:
        floored = np.maximum(stds, 1e-6 * stds.max() or np.inf)
        scaled = data.projection[:, :-1, 0] / floored[:, None, None]
        return np.linalg.pinv(np.einsum("adn,aen->de", scaled * weight, scaled) / weight.sum())
    if not data.is_correlated:
        return np.diag(stds**2)
    a, b = lower(len(stds))
    with np.errstate(invalid="ignore"):
        products = np.sqrt(np.where(variances < np.inf, variances, np.nan))
        correlations = data.errors[:, 0] / (products[a] * products[b])
    medians = np.nan_to_num([median(each, weight) for each in correlations])
    # Medians of valid correlations need not be valid together.
    root = square_root(medians[packed_index(len(stds))])
    return root @ root.T * outer(stds, stds)


def frame_of(block: Block, shared_variances: Array, of_true: bool = True) -> Frame:
    """The frame of a block; ``shared_variances`` (m,) stand in if it has no errors of its own."""
    data: Measured = block.data
    values = data.values[:, 0]
    variances = data.error_variances[:, 0] if data.has_errors else shared_variances[:, None]
    if data.projection is not None and of_true:
        values, shares = (a[:, 0] for a in back_projected(data))
        shown = shares > 0.1 * shares.max(axis=1, keepdims=True)
        values = values / np.where(shown, shares, 1)
        variances = np.where(shown, 0, np.inf)
    if not block.weight.all():
        variances = np.where(block.weight > 0, variances, np.inf)
    return Frame.of(values, np.broadcast_to(variances, values.shape))


def measured_frame(frame: Frame, n_measured: int, projected: bool) -> Frame:
    """With a projection the frame is that of the true features, and the values stay as they are."""
    return Frame(np.zeros(n_measured), np.ones(n_measured)) if projected else frame


def standardise(block: Block, frame: Frame) -> Block:
    """The block in the frame's units, with a constant that keeps the density in the user's."""
    data: Measured = block.data
    if data.projection is not None:
        matrices = data.projection[:, :-1]
        origin = np.einsum("adrn,d->arn", matrices, frame.centre)[:, None]
        data = data._replace(projection=np.hstack([matrices * frame.scale[:, None, None], origin]))
    frame = measured_frame(frame, len(data.values), data.projection is not None)
    data = data.less(frame.centre[:, None, None])
    scale = frame.scale[:, None, None]
    data.values[:] /= scale
    if data.has_errors:
        a, b = places_of(data.errors, len(scale))
        data = data._replace(errors=data.errors / (scale[a] * scale[b]))
    if data.bounds is not None:
        data = data._replace(bounds=data.bounds / scale)
    if data.floor is not None:
        data = data._replace(floor=data.floor / scale)
    if curves := data.curves:
        curves = curves._replace(centre=curves.centre / scale, unit=curves.unit * scale)
        data = data._replace(curves=curves)
    per_feature = -np.log(frame.scale * np.sqrt(2 * np.pi))
    hidden = data.hidden
    constant = per_feature.sum() if hidden is None else np.einsum("a,arn->rn", per_feature, ~hidden)
    return replace(block, data=data, constant=block.constant + constant)


def extremes(values: Array, counted: Array) -> Array:
    """The least and the greatest (2, m) of the values (m, ..., n) that are counted."""
    values, counted = (a.reshape(len(a), -1) for a in np.broadcast_arrays(values, counted))
    least = values.min(axis=1, where=counted, initial=np.inf)
    return np.array([least, values.max(axis=1, where=counted, initial=-np.inf)])


def widest(ranges: Sequence[ArrayLike]) -> Array:
    """The range (2, m) that holds all of some `extremes`."""
    least, greatest = np.stack(ranges, axis=1)
    return np.array([least.min(axis=0), greatest.max(axis=0)])


class Outline(NamedTuple):
    """The least and the greatest (2, m) of some numbers, over the rows that have a weight.

    Attributes
    ----------
    values, low, high
        The values and their two bounds.
    measured
        The values that are no limits.
    errors
        Each entry of the rows' own errors.
    missing, limit
        The flags of gaps, and the sides of limits.
    n_limits
        The number of limits and curves in a row.
    """

    values: Array
    low: Array
    high: Array
    measured: Array
    errors: Array
    missing: Array
    limit: Array
    n_limits: Array

    @classmethod
    def of(cls, block: Block) -> "Outline":
        data = block.data
        weighs = block.weight[None] > 0
        nothing = np.zeros(data.values.shape)
        limit = nothing if data.limit is None else data.limit * 1.0
        present = weighs & data.present
        measured = present & (limit == 0)
        low, high = data.window
        # A gap, or a limit without an error, says nothing about the other rows' errors.
        whole = measured.all(axis=0, keepdims=True)
        return cls(
            values=extremes(data.values, present),
            low=extremes(low, present),
            high=extremes(high, present),
            measured=extremes(data.values, measured),
            errors=extremes(data.errors if data.has_errors else nothing, whole),
            missing=extremes(1.0 - data.present, weighs),
            limit=extremes(limit, weighs),
            n_limits=extremes(
                ((limit != 0) | data.curved).sum(axis=0, keepdims=True) * 1.0, weighs
            ),
        )

    @classmethod
    def join(cls, outlines: Sequence["Outline"]) -> "Outline":
        return cls._make(map(widest, zip(*outlines, strict=True)))

    @property
    def bounded(self) -> Array:
        """The numbers of the features in which some row has a bound."""
        return np.flatnonzero((self.low[1] > -np.inf) | (self.high[0] < np.inf))

    @property
    def hull(self) -> Array:
        """The box (2, m) that holds the bounds of all rows."""
        lacking = self.low[0] > self.high[1]
        return np.where(lacking, [[-np.inf], [np.inf]], [self.low[0], self.high[1]])

    @property
    def bounds_differ(self) -> bool:
        return bool(((self.low[0] < self.low[1]) | (self.high[0] < self.high[1])).any())
