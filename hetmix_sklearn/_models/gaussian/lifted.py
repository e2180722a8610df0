"""The likelihood of rows with limits, projections or an error scale, lifted to the true features.

A row shows w ~ N(R μ, R V R' + s² S), where R is its projection and s the error scale. If z and P
are its score and precision there, then R'z and R'P R take the place of those of a plain row.

It is the density of the other values, times the chance of the limits and curves given those.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.charts import Basis
from ..._engine.core.matrices import SMALLEST_PIVOT, congruence, diagonal, lower, packed_index
from ..._typing import Array
from .curves import hidden_curves, together
from .kernels import GaussianSums, MatrixTerms, in_basis, invert, matrix_sums
from .measured import OPEN, Curves, Measured
from .truncated import RULES, LogIntegral, over_box


class Subset(NamedTuple):
    """Some of a block's rows (R, n') for each replicate; all of them if None."""

    rows: Any = None

    def take(self, array: Array) -> Array:
        """Pick these rows from an array (..., B or 1, n or 1)."""
        if self.rows is None or array.shape[-1] == 1:
            return array
        if len(self.rows) == 1:
            return array.take(self.rows[0], axis=-1)
        return np.take_along_axis(array, self.rows[(None,) * (array.ndim - 2)], axis=-1)

    def add(self, array: Array, change: Array) -> None:
        """Add to these rows of an array (..., B, n), in place."""
        if self.rows is None:
            array += change
        elif len(self.rows) == 1:
            array[..., self.rows[0]] += change
        else:
            array[..., np.arange(len(self.rows))[:, None], self.rows] += change


class Part(NamedTuple):
    """A `LogIntegral` over c values of some rows, whose score adds ``directions``' z to theirs."""

    subset: Subset
    directions: Array
    integral: LogIntegral


class Shown(NamedTuple):
    """log f (K, B, n), z (m, K, B, n) and packed P among the measured values, and their parts."""

    log_density: Array
    z: Array
    precision: Array
    parts: Sequence[Part] = ()


def times(matrices: Array, vectors: Array) -> Array:
    """Multiply matrices (a, b, ...) by vectors (b, ...)."""
    return np.einsum("ab...,b...->a...", matrices, vectors)


def sandwiched(outside: Array, inside: Array) -> Array:
    """A M A', packed, for matrices A (a, b, ...) and M (b, b, ...)."""
    left = np.einsum("ab...,bc...->ac...", outside, inside)
    return np.concatenate([times(outside[: a + 1], row) for a, row in enumerate(left)])


def _trace_of_square(matrices: Array) -> Array:
    return np.einsum("ab...,ba...->...", matrices, matrices)


def _pooled(by_variances: Array, n_spreads: int) -> Array:
    """Add derivatives by each variance (d, ...), if one spread stands for them all."""
    return by_variances.sum(axis=0, keepdims=True) if n_spreads == 1 else by_variances


def row_sums(entries: Array, weighted: Array) -> Array:
    """Sums (B, K, ...) of entries (..., K, B, n)."""
    return np.moveaxis(np.vecdot(entries, weighted), [-1, -2], [0, 1])


class ErrorScale(NamedTuple):
    """s (B, 1), and the errors S (m, m, 1, 1, n) that it scales."""

    factor: Array
    errors: Array


@dataclass
class LiftedTerms(MatrixTerms):
    """The kernel for rows with limits, a projection or an error scale, and for selections.

    ``lift`` is R' (d, m, 1, 1, n or 1), or None for the identity. With ``diagonal`` the sums have
    the form that `DiagonalTerms` gives them.
    """

    shown: Shown
    lift: Array | None
    scale: ErrorScale | None
    working_basis: Callable[[], Basis] | None
    diagonal: bool

    def __post_init__(self) -> None:
        self.log_density = self.shown.log_density

    def _lifted(self, vector: Array, packed: Array) -> tuple[Array, Array]:
        if self.lift is None:
            return vector, packed
        return times(self.lift, vector), sandwiched(self.lift, packed[packed_index(len(vector))])

    @cached_property
    def full(self) -> tuple[Array, Array]:
        """R'z, and R'P R packed."""
        return self._lifted(self.shown.z, self.shown.precision)

    def _entries(self, d: int) -> Array | slice:
        """The entries of a packed matrix that the sums keep."""
        return diagonal(packed_index(d)) if self.diagonal else slice(None)

    def per_row(self) -> tuple[Array, Array]:
        z, precision = self.full
        return z, precision[self._entries(len(z))]

    def sums(self, weighted: Array) -> GaussianSums:
        if self.lift is not None and self.lift.shape[-1] == 1:
            # One lift serves all rows, so it can wait for their sums.
            sums = matrix_sums(self.shown.z, self.shown.precision, weighted)
            lift = self.lift[..., 0, 0, 0]
            of_packed = congruence(lift).T
            sums = sums._replace(
                score=sums.score @ lift.T,
                score_products=sums.score_products @ of_packed,
                precision=sums.precision @ of_packed,
                squared_precision=sums.squared_precision @ lift.T**4,
            )
        else:
            sums = matrix_sums(*self.full, weighted)
        entries = self._entries(sums.score.shape[-1])
        sums = sums._replace(
            score_products=sums.score_products[..., entries], precision=sums.precision[..., entries]
        )
        if self.scale is None:
            return sums
        _, shares, excess = self._by_errors
        return sums._replace(
            scale_score=(row_sums(excess, weighted) * self.scale.factor)[..., None],
            scale_information=row_sums(_trace_of_square(shares)[None], weighted) / 2,
        )

    @cached_property
    def _by_errors(self) -> tuple[Array, Array, Array]:
        """S z, S P, and z'S z - tr S P, which is twice the score of s²."""
        assert self.scale is not None
        z = self.shown.z
        errors = self.scale.errors
        noise = times(errors, z)
        precision = self.shown.precision[packed_index(len(z))]
        shares = np.einsum("ab...,bc...->ac...", errors, precision)
        return noise, shares, (noise * z).sum(axis=0) - np.trace(shares)

    def derivatives(self, weighted: Array, sums: GaussianSums, scores: Array) -> Array:
        root = None if self.working_basis is None else self.working_basis().inverse
        z, precision = in_basis(root, *self.full)
        n_own = len(scores) - (self.scale is not None)
        information = np.empty((*weighted.shape[1::-1], len(scores), len(scores)))
        information[..., :n_own, :n_own] = self.plain_derivatives(
            z, precision, weighted, scores[:n_own]
        )
        n_spreads = n_own - len(z)
        if self.scale is not None:
            scores[-1] = self._by_errors[2] * self.scale.factor
            last = self._of_scale(root, z, weighted, n_spreads)
            information[..., -1, :] = information[..., -1] = last
        for part in self.shown.parts:
            information -= self._not_normal(part, root, z, weighted, n_spreads)
        return information

    def by_spread(self, left: Array, right: Array, n_spreads: int) -> Array:
        """left' E right/2 for each direction E of the spread, from vectors (d, ...)."""
        if self.working_basis is not None:
            a, b = lower(len(left))
            half = np.where(a == b, 0.25, 0.5).reshape(-1, *[1] * (left.ndim - 1))
            return (left[a] * right[b] + left[b] * right[a]) * half
        return _pooled(left * right / 2, n_spreads)

    def _of_scale(self, root: Array | None, z: Array, weighted: Array, n_spreads: int) -> Array:
        """The information's last row (B, K, q). s moves z by -2 s P S z, and P by -2 s P S P."""
        assert self.scale is not None
        noise, shares, excess = self._by_errors
        s, errors = self.scale
        precision = self.shown.precision[packed_index(len(noise))]
        pull = times(precision, noise)
        y, through = in_basis(root, *self._lifted(pull, sandwiched(precision, errors)))
        variances = diagonal(packed_index(len(y)))
        through[variances] /= 2
        if self.working_basis is None:
            through = _pooled(through[variances], n_spreads)
        by_spread = 2 * self.by_spread(y, z, n_spreads) - through
        own = 4 * (noise * pull).sum(axis=0) - 2 * _trace_of_square(shares)
        per_row = np.concatenate([2 * s * y, 2 * s * by_spread, [s * s * own - excess]])
        return row_sums(per_row, weighted)

    def _not_normal(
        self, part: Part, root: Array | None, z: Array, weighted: Array, n_spreads: int
    ) -> Array:
        """The part's `_cumulant_terms`, for the means, the spreads and any error scale."""
        take = part.subset.take
        weighted = take(weighted)
        c = len(part.directions)
        lifted = part.directions.swapaxes(0, 1)
        if self.lift is not None:
            lifted = times(take(self.lift)[:, :, None], lifted)
        if root is not None:
            lifted = np.einsum("bkij,jckbn->ickbn", root, lifted)
        linear = [lifted, 2 * self.by_spread(lifted, take(z)[:, None], n_spreads)]
        quadratic = [self.by_spread(lifted[:, :, None], lifted[:, None], n_spreads)]
        if self.scale is not None:
            s = self.scale.factor
            errors = take(self.scale.errors)
            linear.append(2 * s * times(part.directions, take(self._by_errors[0]))[None])
            quadratic.append(s * sandwiched(part.directions, errors)[None, packed_index(c)])
        return _cumulant_terms(part, stacked(linear), stacked(quadratic), weighted)


def _cumulant_terms(part: Part, slopes: Array, bends: Array, weighted: Array) -> Array:
    """What a part's higher cumulants add to the Hessian, (B, K, q, q), over the part's rows.

    Each score is L ζ + Q ζ⊗ζ in the part's own score ζ, and adds L κ₃ Q' + Q κ₃' L' + Q κ₄ Q'.
    The ``slopes`` L are (q, c, ...). The ``bends`` Q (q', c, c, ...) are those of the last q'.
    """
    n_flat = len(slopes) - len(bends)
    bends = bends.reshape(len(bends), slopes.shape[1] ** 2, *bends.shape[3:])

    # If Q is the same for all rows, they are summed before it is applied.
    third, fourth = (cumulant * weighted for cumulant in part.integral.higher())
    rows = "n" if bends.shape[-1] > 1 else ""
    pulled = np.einsum(f"qakbn,aekbn->qekb{rows}", slopes, third)
    pulled = pulled.reshape(*pulled.shape[:4], -1)
    fourth = fourth if rows else fourth.sum(axis=-1, keepdims=True)
    pulled[n_flat:] += np.einsum("qf...,fe...->qe...", bends, fourth) / 2
    half = np.zeros((*weighted.shape[1::-1], len(slopes), len(slopes)))
    half[..., n_flat:] = _paired(pulled, bends)
    return half + half.mT


def _paired(left: Array, right: Array) -> Array:
    """Σ left · right' over the second axis and the rows, from (q, e, K, B, n) to (B, K, q, q')."""
    return (left.transpose(1, 3, 2, 0, 4) @ right.transpose(1, 3, 2, 4, 0)).sum(axis=0)


def derivatives_along(
    shown: Shown, shifts: Array, changes: Array, weighted: Array
) -> tuple[Array, Array]:
    """The scores (q, K, B, n) and -Σ r H, for parameters that move each row's moments linearly.

    The first move its mean by the ``shifts`` a (., m, K, B, n), and the others its covariance by
    the ``changes`` E (., m, m, K, B, n). With t = a or E z, -H is t' P t - tr(P E P E)/2.
    """
    z = shown.z
    precision = shown.precision[packed_index(len(z))]
    moves = stacked([shifts, np.einsum("qab...,b...->qa...", changes, z)])
    shares = np.einsum("ab...,qbc...->qac...", precision, changes)
    of_spreads = slice(len(shifts), None)
    scores = np.einsum("qa...,a...->q...", moves, z)
    scores[of_spreads] = (scores[of_spreads] - np.trace(shares, axis1=1, axis2=2)) / 2

    information = _paired(np.einsum("ab...,qb...->qa...", precision * weighted, moves), moves)
    counts = weighted if shares.shape[-1] > 1 else weighted.sum(axis=-1, keepdims=True)
    for a in range(len(z)):
        squares = _paired(shares[:, a] * counts, shares[:, :, a])
        information[..., of_spreads, of_spreads] -= squares / 2
    for part in shown.parts:
        take = part.subset.take
        directions = part.directions
        slopes = np.einsum("ca...,qa...->qc...", directions, take(moves))
        bends = np.einsum("ca...,qab...,eb...->qce...", directions, take(changes), directions) / 2
        information -= _cumulant_terms(part, slopes, bends, take(weighted))
    return scores, information


def stacked(arrays: list[Array]) -> Array:
    """Join arrays along the first axis, and broadcast them along the others."""
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    return np.concatenate([np.broadcast_to(array, (len(array), *shape)) for array in arrays])


# The most limits and curves in a row of dependent values, whose cost grows as their fourth power.
MOST_LIMITS = 8


def _groups(limited: Array, independent: bool) -> Iterator[tuple[Subset, Array, Array]]:
    """Rows with equally many limits; their features (c, R, n'); and which rows really belong.

    Replicates differ in their limits, so those with fewer such rows are filled up with others.
    """
    counts = limited.sum(axis=0)
    numbers = range(len(limited)) if independent else range(1, counts.max() + 1)
    for number in numbers:
        members = limited[number] if independent else counts == number
        if not (size := members.sum(axis=-1).max()):
            continue
        subset = Subset(np.argsort(~members, axis=-1, stable=True)[:, :size])
        features = np.full((1, *subset.rows.shape), number)
        if not independent:
            features = np.argsort(~subset.take(limited), axis=0, stable=True)[:number]
        yield subset, features, subset.take(members)


def show_rows(
    mean: Array,
    spread: Array,
    errors: Array,
    data: Measured,
    independent: bool,
    rough: bool = False,
) -> Shown:
    """The log-density, score and precision of rows with any gaps, limits and curves.

    The means are (m, K, B, n or 1), the packed spreads like them, and the errors (e, B or 1, n).
    If the values are ``independent``, each limit is integrated on its own. If ``rough``, only
    the closed forms for up to two limits are exact.
    """
    assert data.dof is None, "`TailTerms` must come first"
    m = len(mean)
    hidden = data.hidden
    index = packed_index(m)
    masked = errors
    if hidden is not None:
        a, b = lower(m)
        masked = np.where((a == b)[:, None, None] & hidden[a], np.inf, errors)
    z = data.values[:, None] - mean
    precision = spread + masked[:, None]
    shown = Shown(-0.5 * invert(precision, z, hidden), z, precision)
    if data.limit is None and data.curves is None:
        return shown

    curves = hidden_curves(data)
    errors = normal_errors(errors, data)
    special = curves.kind != 0
    # Limits alone have an exact integral, if they are few enough.
    in_box = ~data.curved.any(axis=0) & (
        independent or special.sum(axis=0) <= (min if rough else max)(RULES)
    )
    added = []
    parts = []
    for is_box, chosen in (True, special & in_box), (False, special & ~in_box):
        for subset, features, belong in _groups(chosen, independent):
            take = subset.take
            picks = (features[:, None] == np.arange(m)[:, None, None])[:, :, None] * 1.0
            total = (take(spread) + take(errors)[:, None])[index]
            directions, centre, covariance = given_the_rest(
                picks, take(mean), total, take(z), take(precision)
            )
            own = Curves._make(np.take_along_axis(take(a), features, 0)[:, None] for a in curves)
            if is_box:
                low, high = np.where(belong, [own.first, own.second], OPEN[..., None])
                whole = over_box(low - centre, high - centre, covariance)
                parts.append(Part(subset, directions, whole))
            else:
                whole, each = together(own._replace(kind=own.kind * belong), centre, covariance)
                across = directions.swapaxes(0, 1)
                parts += [Part(subset, times(across, along)[None], one) for along, one in each]
            added.append(Part(subset, directions, whole))
    return with_parts(shown, added)._replace(parts=parts)


def normal_errors(errors: Array, data: Measured) -> Array:
    """Packed errors without those that only stand in for curves, which read the true values."""
    if data.curves is None:
        return errors
    return np.where(data.curved[lower(len(data.values))[0]], 0, errors)


def given_the_rest(
    picks: Array, mean: Array, total: Array, z: Array, precision: Array
) -> tuple[Array, Array, Array]:
    """`Part.directions`, mean and covariance of the hidden values that ``picks`` (c, m) take.

    ``total`` is the covariance (m, m) of all values; z and the packed P are those of the seen ones.
    """
    cross = np.einsum("ca...,ab...->cb...", picks, total)
    directions = picks - np.einsum("ca...,ab...->cb...", cross, precision[packed_index(len(z))])
    covariance = np.einsum("ca...,ea...->ce...", directions, cross)
    for j, least in enumerate(SMALLEST_PIVOT * (picks * cross).sum(axis=1)):
        covariance[j, j] = np.maximum(covariance[j, j], least)
    return directions, times(picks, mean) + times(cross, z), covariance


def behind(
    picks: Array, moments: Sequence[Array], data: Measured, independent: bool
) -> tuple[Shown, Array, Array, Array, Curves]:
    """What the rest of each row says about the hidden value in the mask ``picks`` (m, 1, n).

    Returns the `Shown` of the rows without that value, the three results of `given_the_rest` for
    it, and its curve (1, n). ``moments`` are the first three arguments of `show_rows`.
    """
    mean, spread, errors = moments
    own = hidden_curves(data)
    others = data._replace(missing=picks & (own.kind != 0) | ~data.present)
    if data.limit is not None:
        others = others._replace(limit=data.limit * ~picks)
    if data.curves is not None:
        others = others._replace(curves=data.curves._replace(kind=data.curves.kind * ~picks))
    shown = show_rows(mean, spread, errors, others, independent)
    total = (spread + normal_errors(errors, data)[:, None])[packed_index(len(mean))]
    found = given_the_rest(picks[None, :, None], mean, total, shown.z, shown.precision)
    return shown, *found, Curves._make(field.sum(axis=0, where=picks) for field in own)


def with_parts(shown: Shown, parts: list[Part]) -> Shown:
    """Add each integral to the log-density, score and precision of its rows, in place."""
    for subset, directions, integral in parts:
        subset.add(shown.log_density, integral.log_mass)
        subset.add(shown.z, times(directions.swapaxes(0, 1), integral.score))
        subset.add(shown.precision, sandwiched(directions.swapaxes(0, 1), integral.precision))
    return shown._replace(parts=parts)
