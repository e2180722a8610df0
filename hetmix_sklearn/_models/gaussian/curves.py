"""Values whose likelihood is one of the `LAWS`, or the chance of a limit: alone, and together.

Such a value is hidden, like a gap. Given the rest of its row it is normal, and its curve is then
averaged over that. Several that depend on each other are joined by expectation propagation.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._data.fields import Incomplete
from ..._engine.core.block import Block, map_arrays, take_runs
from ..._engine.core.matrices import SMALLEST_PIVOT, SMALLEST_VARIANCE
from ..._engine.search.effort import MOST_ROUNDS
from ..._typing import Array
from .kernels import DiagonalTerms
from .laws import KINDS, LAWS, Asymmetric, Binomial, Logarithm, LogarithmBetween, Poisson
from .measured import OPEN, Curves, Measured
from .quadrature import STANDARD_PIECES, averaged, pieces
from .truncated import LogIntegral, over_box

# The `Curves.kind` of a limit with a normal error. Its two numbers are its ends.
LIMIT = -1
# A curve is averaged again if the others have moved its normal by this many standard deviations.
_MOVED = 1e-4


@np.errstate(all="ignore")
def with_curves(block: Block, fields: Incomplete) -> Block:
    """The block, in the user's units, with the curves that its fields call for.

    A normal approximation takes the place of each such value and its error. A logarithm without
    an error needs no curve.
    """
    data: Measured = block.data
    asymmetry, base, exposure, trials = (
        np.broadcast_to(np.nan if field is None else field.T[:, None] * 1.0, data.values.shape)
        for field in (fields.asymmetry, fields.log, fields.exposure, fields.trials)
    )
    asymmetry = np.nan_to_num(asymmetry)
    variances = data.error_variances.copy()
    stds = np.sqrt(variances)
    ratios = data.values / stds
    per_log = np.log(base, dtype=float)
    limited = np.zeros(stds.shape, dtype=bool) if data.limit is None else data.limit != 0
    low, high = (OPEN if data.limit is None else data.intervals()) / stds
    logged = data.present & (base > 0)
    noisy = data.present & (stds > 0)
    cases: dict[Any, tuple[Any, ...]] = {
        # Where it applies, its two numbers, its unit, and what its variable lacks of the model's.
        Asymmetric: (noisy & ~limited & ~logged & (asymmetry != 0), ratios, asymmetry, 1 / stds, 0),
        Logarithm: (noisy & ~limited & logged, ratios, asymmetry, per_log, np.log(stds)),
        LogarithmBetween: (noisy & limited & logged, low, high, per_log, np.log(stds)),
        Poisson: (data.present & (exposure > 0), data.values, exposure, 1, -np.log(exposure)),
        Binomial: (data.present & (trials > 0), data.values, trials, 1, 0),
    }
    values = np.where(logged, np.log(data.values) / per_log, data.values)
    constants = np.where(logged & ~limited, -np.log(data.values * per_log), 0)
    curves = Curves(np.zeros(values.shape, dtype=np.int8), values, *np.zeros((3, *values.shape)))
    for law_type, (own, *numbers) in cases.items():
        first, second, unit, offset = (np.broadcast_to(each, own.shape)[own] for each in numbers)
        law = law_type(first, second)
        for field, entries in zip(
            curves, (KINDS[law_type], (law.origin + offset) / unit, unit, *law), strict=True
        ):
            field[own] = entries
        is_density = law_type in (Asymmetric, Logarithm)
        constants[own] = law.constant - (np.log(stds[own]) if is_density else 0)
        variances[own] = law.variance / unit**2
    if data.floor is not None:
        data = data._replace(
            floor=np.where(logged, np.log(data.floor.clip(0)) / per_log, data.floor)
        )
    data = data.with_variances(variances)._replace(values=values, curves=curves)
    return replace(block, data=data, constant=block.constant + constants.sum(axis=0))


def as_normal(data: Measured) -> tuple[Measured, Array]:
    """Rows with a normal curve of the same mean and variance for each `Asymmetric` one.

    Against a flat density the two differ by a constant, whose logarithm (R, n) is returned too.
    """
    curved = data.curved
    area, mean, variance = Asymmetric(data.values, data.curves.second * curved).moments
    stds = np.sqrt(data.finite_variances)
    logs = np.log(np.where(curved, area * stds / np.sqrt(2 * np.pi), 1)).sum(axis=0)
    data = data.with_variances(data.error_variances * np.where(curved, variance, 1))
    return data._replace(values=data.values + mean * stds, curves=None), logs


def hidden_curves(data: Measured) -> Curves:
    """The curves (m, R, n) of all hidden values, among which limits are one more kind."""
    curves = data.curves or Curves(*np.zeros((5, 1, 1, 1)))
    if data.limit is None:
        return curves
    limited = (data.limit != 0) & (curves.kind == 0)
    limits = (LIMIT, 0, 1, *data.intervals())
    return Curves._make(np.where(limited, *pair) for pair in zip(limits, curves, strict=True))


def _each_law(curves: Curves, mean: Array) -> Iterator[tuple[Array, Any, Array, Array]]:
    """For each law among flat curves: their numbers, the law, its unit, and its u at the mean."""
    for kind, law_type in LAWS.items():
        if (own := np.flatnonzero(curves.kind == kind)).size:
            some = take_runs(curves, own)
            u = some.unit * (mean[own] - some.centre)
            yield own, law_type(some.first, some.second), some.unit, u


def _flat(curves: Curves, mean: Array, variance: Array) -> tuple[Curves, Array, Array]:
    """The arguments, broadcast against each other and flattened to (N,)."""
    shape = np.broadcast_shapes(mean.shape, variance.shape)
    return map_arrays(lambda a: np.broadcast_to(a, shape).ravel(), (curves, mean, variance))


def one_by_one(curves: Curves, mean: Array, variance: Array) -> Array:
    """The log-average of flat curves over normals, and four derivatives by the mean, (5, N)."""
    found = np.zeros((5, len(mean)))
    for own, law, unit, u in _each_law(curves, mean):
        found[:, own] = averaged(law, u, unit**2 * variance[own]) * np.vander(unit, 5, True).T
    if (own := np.flatnonzero(curves.kind == LIMIT)).size:
        low, high = (end[None, own] - mean[own] for end in (curves.first, curves.second))
        box = over_box(low, high, variance[None, None, own])
        found[:, own] = np.vstack(
            [box.log_mass, box.score, -box.precision[0], *np.vstack(box.higher())]
        )
    return found


def posterior_pieces(curves: Curves, mean: Array, variance: Array) -> Array:
    """The `pieces` (3, G, ...) of each value, which are standard normal where it has no law."""
    shape = mean.shape
    curves, mean, variance = _flat(curves, mean, variance)
    found = np.tile(STANDARD_PIECES, len(mean))
    for own, law, unit, u in _each_law(curves, mean):
        found[..., own] = pieces(law, u, unit**2 * variance[own])
    return found.reshape(*found.shape[:2], *shape)


@np.errstate(all="ignore")
def redrawn(curves: Curves, true: Array, rng: np.random.Generator) -> Curves:
    """The curves of new measurements of the ``true`` values (m, R, n)."""
    flat, mean, _ = map_arrays(np.copy, _flat(curves, true, true))
    for own, law, unit, u in _each_law(flat, mean):
        drawn = law.drawn(u, rng)
        flat.centre[own] += (drawn.origin - law.origin) / unit
        flat.first[own] = drawn[0]
    return map_arrays(lambda array: array.reshape(true.shape), flat)


def _log_average(sites: Array, mean: Array, variance: Array) -> Array:
    """The logarithm of the average of exp(ν y - τ y²/2) over a normal y, for ``sites`` (ν, τ)."""
    pull, precision = sites
    widening = 1 + precision * variance
    energy = (2 * pull - precision * mean) * mean + pull**2 * variance
    return (energy / widening - np.log(widening)) / 2


def _given_sites(covariance: Array, sites: Array, chosen: Any) -> tuple[Array, Array, Any]:
    """The mean and covariance of centred values given the chosen sites, and their log-average."""
    mean = np.zeros(covariance.shape[1:])
    logs: Any = 0
    for j in chosen:
        pull, precision = sites[:, j]
        logs = logs + _log_average(sites[:, j], mean[j], covariance[j, j])
        gain = covariance[j] / (1 + precision * covariance[j, j])
        mean = mean + gain * (pull - precision * mean[j])
        covariance = covariance - (precision * gain)[:, None] * covariance[j]
    return mean, covariance, logs


@np.errstate(all="ignore")
def together(
    curves: Curves, centre: Array, covariance: Array
) -> tuple[LogIntegral, list[tuple[Array, LogIntegral]]]:
    """The average of c curves (c, ...) over a joint normal, by expectation propagation.

    Each curve in turn is replaced by the normal *site* that has the same effect, given the other
    sites (Minka 2001). That is exact for one curve, and for independent values. The score is the
    true slope of the result. Higher cumulants are taken curve by curve, and are returned beside it,
    each with the direction (c, ...) along which it acts.
    """
    c, *shape = centre.shape
    curves = map_arrays(lambda a: np.broadcast_to(a, centre.shape).reshape(c, -1), curves)
    covariance = np.broadcast_to(covariance, (c, *centre.shape)).reshape(c, c, -1)
    centre = centre.reshape(c, -1)
    sites = np.zeros((2, *centre.shape))
    before = np.full(sites.shape, np.inf)
    found = np.zeros((5, *centre.shape))
    directions = np.empty(covariance.shape)
    for _ in range(MOST_ROUNDS):  # Curves with two peaks may never agree.
        is_settled = True
        for j in range(c):
            means, left, _ = _given_sites(covariance, sites, np.delete(range(c), j))
            directions[j] = -left[j] * sites[1]
            directions[j, j] = 1
            std = np.sqrt(np.maximum(left[j, j], SMALLEST_PIVOT * covariance[j, j]))
            now = np.array([means[j], std])
            own = np.flatnonzero(~(abs(now - before[:, j]).sum(axis=0) <= _MOVED * std))
            is_settled &= not own.size
            before[:, j, own] = now[:, own]
            mean = means[j, own]
            variance = std[own] ** 2
            alone = one_by_one(
                Curves._make(field[j, own] for field in curves), centre[j, own] + mean, variance
            )
            precision = -alone[2] / np.maximum(1 + alone[2] * variance, SMALLEST_PIVOT)
            # Sites that widen the normal must leave it a normal, even all together.
            precision = np.maximum(precision, -1 / ((c - 0.5) * covariance[j, j, own]))
            sites[:, j, own] = alone[1] + precision * (mean + variance * alone[1]), precision
            alone[0] -= _log_average(sites[:, j, own], mean, variance)
            found[:, j, own] = alone
        if is_settled:
            break
    logs = found[0].sum(axis=0) + _given_sites(covariance, sites, range(c))[2]
    found = found.reshape(5, c, *shape)
    directions = directions.reshape(c, c, *shape)
    known: dict[Any, Array] = {(j,): found[1, j] for j in range(c)}
    known |= {(j, k): found[2, j] * directions[j, k] for j in range(c) for k in range(j, c)}
    whole = LogIntegral(logs.reshape(shape), c, None, known)
    return whole, [(directions[j], LogIntegral.of(found[:, j])) for j in range(c)]


class CurveTerms(DiagonalTerms):
    """`DiagonalTerms` for rows with limits or curves, each of which is averaged on its own."""

    def __init__(self, means: Array, variances: Array, errors: Array, data: Measured) -> None:
        hidden: Any = data.hidden
        blank = np.where(hidden, np.inf, errors)
        super().__init__(means, variances, blank, data._replace(missing=hidden))
        curves = hidden_curves(data)
        self._own = np.nonzero(np.broadcast_to(curves.kind[:, None], self.z.shape))

        def own(array: Array) -> Array:
            return np.broadcast_to(array, self.z.shape)[self._own]

        curves = map_arrays(lambda array: own(array[:, None]), curves)
        noise = np.where(curves.kind == LIMIT, own(errors[:, None]), 0)
        found = one_by_one(curves, own(means), own(variances) + noise + SMALLEST_VARIANCE)
        np.add.at(self.log_density, self._own[1:], found[0])
        self.z[self._own] = found[1]
        self.precision[self._own] = -found[2]
        self._higher = found[3] / 2, found[3] * found[1] + found[4] / 4

    def not_normal(self, weighted: Array) -> Array:
        places = np.ravel_multi_index(self._own[:3], self.z.shape[:3])
        weights = weighted[self._own[1:]]
        sums = [np.bincount(places, weights * h, self.z[..., 0].size) for h in self._higher]
        return np.reshape(sums, (2, *self.z.shape[:3]))
