"""Checks of a fit against its own rows, on a bounded number of them.

Each is a test whose statistic has mean 0 under the model. Fitting only makes such a statistic vary
less, and so does weighting a row by its memberships, so the tests err towards silence.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc, gammainc, gammaincc, kolmogorov, ndtr, ndtri

from .._data.checks import ROUNDING
from .._engine.core.block import Block, Frame, map_arrays, take_runs
from .._engine.core.mixture import Mixture
from .._typing import Array
from .fit import Fit, Seed, copies

# These bound the time that the checks take, and the least that they look at.
_MOST_ROWS = 4000
_FEWEST_ROWS = 200
_FEWEST_GROUPS = 20
_MOST_NUMBERS = 10**6
# The level of each test, for all features together. ``benchmarks concerns`` has the rates.
_FALSE_ALARMS = {
    "shape": 0.0075,
    "scatter": 0.005,
    "errors_too_small": 0.01,
    "errors_too_large": 0.02,
    "errors_follow_values": 0.0075,
    "lower_edge": 0.002,
    "upper_edge": 0.002,
    "lower_pile": 0.002,
    "upper_pile": 0.002,
}
# Normal scores stop here, so that one wild row is noticed but stays finite.
_WILDEST = 1e-9
# Rows do not thin out towards an edge if the fit expects fewer than this many for each.
_CROWDED = 1.2
# Gaps are not at random if they shift the place of another feature by this many standard errors.
_GAPS_DEPEND = 2.5
# An error this many times the scatter of the rows leaves its value under 1% of a say in the fit.
_HUGE_ERROR = 10
# Rounding does not put this many times more rows on the outermost value than on those next to it.
_PILED = 2


class Symptom(NamedTuple):
    """A test that one of the checked features failed.

    ``value`` is the place of an edge in the frame's units, or the z-score of a trend.
    """

    name: str
    feature: int
    value: float


class _Sample(NamedTuple):
    """The rows that have one feature. Arrays are (n,), or (K, n) from ``memberships`` on.

    ``places`` is each row's probability of a lower value under the whole mixture, and
    ``expected`` its weight times the mixing weights. The other fields are those of `Residuals`,
    and the ``stated_errors`` of `symptoms`.
    """

    values: Array
    error_var: Array
    weight: Array
    places: Array
    memberships: Array
    expected: Array
    transforms: Array
    score: Any
    precision: Any
    stated_errors: Any

    @property
    def shares(self) -> Array:
        """The weight (K, n) that each row has in each component."""
        return self.memberships * self.weight


def informative(values: Array, error_var: Array) -> Array:
    """Flag the rows (n,) that have a value, and not one with a huge error, such as 0 ± 10⁶."""
    present = error_var < np.inf
    errors = error_var[present]
    # No scatter is below the smallest error, so most often it need not be found.
    if not errors.size or errors.max() <= _HUGE_ERROR**2 * errors.min():
        return present
    (scatter,) = Frame.of(values[None, present], errors[None]).scale
    # The most precise rows always count, so that errors that are all too large are noticed.
    return error_var <= _HUGE_ERROR**2 * (scatter**2 + np.quantile(errors, 0.05))


def _rows_to_check(
    model: Mixture, params: Array, block: Block, sampling: bool, most: int, rng: np.random.Generator
) -> tuple[Block, Array, Array, Block]:
    """Single rows, with their memberships and mixing weights (K, n), and the rows as they were.

    Copies are written out, and a value is drawn behind each limit.
    """
    weight = block.row_weights(block.weight)[0]
    counts = copies(weight, sampling)
    # Systematic sampling, which leaves whole weights as they are if they are few enough.
    drawn = np.floor(np.cumsum(counts * min(1, most / counts.sum())) + rng.random())
    chosen = np.repeat(np.arange(block.n_rows), np.diff(drawn, prepend=0).astype(np.intp))
    weight = weight if sampling else np.ones(len(weight))
    single = replace(block, weight=weight[None], first_rows=None, row_weight=None).units(chosen)
    stated = single
    if block.first_rows is None:
        units = single = model.uncensor(params, single, rng)
        chosen = np.arange(len(chosen))
    else:
        # A row's membership is that of its whole group.
        units = model.uncensor(params, block, rng)
        single = replace(single, data=map_arrays(lambda a: a[..., chosen], units.data))
    memberships = model.e_step(params[None], units).with_background[:, 0]
    mixing = np.full(memberships.shape, model.expected_memberships(params[None], units)[:, 0])
    return single, units.to_rows(memberships)[:, chosen], units.to_rows(mixing)[:, chosen], stated


def _chances(tail: Array, skewness: Array) -> Array:
    """P(Z > tail) for a gamma variable Z with mean 0, variance 1 and this skewness."""
    shape = 4 / np.maximum(np.square(skewness), 1e-4)
    position = np.maximum(shape + np.where(skewness < 0, -tail, tail) * np.sqrt(shape), 0)
    return np.where(skewness < 0, gammainc(shape, position), gammaincc(shape, position))


def _shape(rows: _Sample) -> float:
    """Test the variance, skewness and kurtosis of the normal scores, by Hermite polynomials."""
    x = ndtri(rows.transforms.clip(_WILDEST, 1 - _WILDEST))
    squares = x * x
    w = rows.weight
    terms = [
        (squares - 1) / 2**0.5,
        x * (squares - 3) / 6**0.5,
        (squares * (squares - 6) + 3) / 24**0.5,
    ]
    length = np.linalg.norm(w)
    z = np.einsum("akn,kn->a", terms, rows.shares) / length
    skewness = np.sqrt([8, 0, 216]) * np.vdot(w, w * w) / length**3
    # The short tail is taken as normal, for a gamma's ends too soon. That makes six tests.
    return 6 * np.where(z > 0, _chances(z, skewness), ndtr(z)).min()


def _scatter(rows: _Sample, most_alike: int) -> float:
    """Kolmogorov's test for each third of the rows by error, as `FitCheckDisplay` draws it.

    ``most_alike`` is the greatest number of rows that have one value.
    """
    n = len(rows.values)
    ends = np.sort(rows.error_var)[[(n - 1) // 3, (2 * n - 1) // 3, -1]]
    # Equal errors leave fewer than three parts.
    parts = np.searchsorted(sorted(set(ends)), rows.error_var)
    sizes = np.sqrt(np.bincount(parts, rows.weight**2))
    # Rounded values climb in steps, and the tallest is no sign of anything.
    steps = np.bincount(parts, rows.weight) * (most_alike - 1) / n
    # The distance is read at as many points as there are rows, which spares sorting them.
    n_bins = max(n, _FEWEST_ROWS)

    def distances(uniform: Array, weights: Array) -> Array:
        bins = np.minimum(uniform * n_bins, n_bins - 1).astype(np.intp) + n_bins * parts
        counts = np.bincount(bins.ravel(), weights.ravel(), len(sizes) * n_bins)
        counts = counts.reshape(-1, n_bins)
        excess = (counts - counts.sum(axis=1, keepdims=True) / n_bins).cumsum(axis=1)
        return (np.abs(excess).max(axis=1) - steps) / sizes

    from_centres = distances(abs(2 * rows.transforms - 1), rows.shares)
    by_value = distances(rows.places, rows.weight)
    return len(sizes) * kolmogorov(max(0, *from_centres, *by_value))


def _error_scale(rows: _Sample, n_locations: Array) -> tuple[float, float]:
    """The chances of errors that look this much too small, and too large.

    The score of a factor on the errors is Σ h (q - 1), with q = z²/P a row's squared residual and
    h = S P the error's share of its variance. A spread can make up for as much of h as is
    proportional to P, unless it is at 0, so the test is made both without that and with it.
    """
    precision = rows.precision
    weighted = rows.shares * precision
    # Fitting the locations takes its leverage out of each row's expected q.
    leverage = weighted / (weighted.sum(axis=1, keepdims=True) + 1e-300)
    kept = np.maximum(1 - n_locations[:, None] * leverage, 0)
    excess = rows.score**2 / precision - kept
    share = np.minimum(rows.error_var * precision, 1)
    slope = np.vecdot(weighted, share) / (np.vecdot(weighted, precision) + 1e-300)
    factors = rows.weight * np.array([share, share - slope[:, None] * precision])
    squares = rows.memberships * kept * factors**2
    second = squares.sum(axis=(1, 2))
    third = (squares * factors).sum(axis=(1, 2))
    # With equal errors, nothing is left for the second test.
    testable = second > ROUNDING * second[0]
    z = np.where(testable, np.einsum("akn,kn->a", factors, rows.memberships * excess), 0)
    z = z / np.sqrt(2 * second + 1e-300)
    skewness = 8**0.5 * third / (second**1.5 + 1e-300)
    # Rows that scatter too much on the whole are no sign of errors that are too large. Factors of
    # both signs leave a longer lower tail than a gamma has, hence the half.
    too_large = _chances(-z, -skewness * [1, 0.5]).min() if z[0] < 1 else 1
    return _chances(z, skewness).min(), 2 * too_large


def _trend(rows: _Sample) -> tuple[float, float]:
    """Test the rank correlation of the rows' errors with their places; return its z-score too."""
    errors = np.round(np.log(rows.error_var + 1e-300) / ROUNDING)
    _, codes, counts = np.unique(errors, return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return 1, 0
    ranks = (counts.cumsum() - counts / 2)[codes]
    shares = rows.weight / rows.weight.sum()
    ranks -= ranks @ shares
    places = rows.places - rows.places @ shares
    terms = rows.weight * ranks * places
    # Each of the two variances is too small in some cases: the model's, and the observed one.
    variance = max(np.square(rows.weight * ranks).sum() / 12, terms @ terms)
    z = terms.sum() / np.sqrt(variance)
    return 2 * ndtr(-abs(z)), z


def _edge(rows: _Sample, side: int, edge: Array, cdf: Callable[[Array], Array]) -> float:
    """The chance of no row beyond the edge, if the rows do not thin out before it."""
    n_near = min(max(int(np.sqrt(len(rows.values))), 3), len(rows.values) - 1)
    order = np.argpartition(-side * rows.values, n_near)[: n_near + 1]
    near = rows.values[order[-1]]

    def expected_beyond(value: Array) -> float:
        return (rows.expected * (cdf(value) if side < 0 else 1 - cdf(value))).sum()

    weight = rows.weight[order].mean()
    beyond = expected_beyond(edge)
    chance = np.exp(-beyond / max(weight, rows.weight.mean()))
    suspect = chance <= _FALSE_ALARMS["lower_edge"]
    if suspect and not expected_beyond(near) - beyond < _CROWDED * n_near * weight:
        return 1
    return chance


def _pile(counts: Array) -> float | None:
    """The chance that rounding alone piles the rows on the outermost value; None without a pile.

    ``counts`` are those of the distinct values, from that end inwards.
    """
    outermost, *inner = counts[:4]
    if len(inner) < 3 or outermost <= _PILED * max(inner):
        return None
    return bdtrc(outermost - 1, outermost + max(inner), _PILED / (_PILED + 1))


def _gaps_depend_on_others(seen: Array, places: Array) -> bool:
    """Test whether rows with a feature differ in the ``places`` (m, n) of their other values."""
    have, lack = (np.isfinite(places[:, rows]).sum(axis=1) for rows in (seen, ~seen))
    shift = np.nansum(places[:, seen], axis=1) / have - np.nansum(places[:, ~seen], axis=1) / lack
    error = np.sqrt((1 / have + 1 / lack) / 12)
    return any(abs(shift) > _GAPS_DEPEND * error)


def _tests(
    rows: _Sample, n_locations: Array, cdf: Any, representative: bool
) -> Iterator[tuple[str, float, float]]:
    """The name, the chance and the value of each symptom.

    Unless the rows are ``representative``, they need not follow the feature's own distribution.
    """
    values, counts = np.unique(rows.values, return_counts=True)
    if representative:
        yield "shape", _shape(rows), 0
        yield "scatter", _scatter(rows, counts.max()), 0
    if rows.error_var.any() and rows.score is not None:
        too_small, too_large = _error_scale(rows, n_locations)
        yield "errors_too_small", too_small, 0
        yield "errors_too_large", too_large, 0
    if rows.error_var.any() and representative:
        readings = [rows.error_var] if rows.stated_errors is None else rows.stated_errors
        chances, scores = np.transpose([_trend(rows._replace(error_var=each)) for each in readings])
        if scores[0] * scores[-1] > 0:
            yield "errors_follow_values", chances.max(), scores[0]
    if cdf is None and not (rows.values % 1).any():
        return  # counts pile up at 0 by nature
    for end, side in ("lower", -1), ("upper", 1):
        edge, *inner = values[::-side][:2]
        if inner and counts[::-side][0] > 1:
            edge += (edge - inner[0]) / 2  # A rounded value stands for half a step more.
        chance = 1.0 if cdf is None else _edge(rows, side, edge, cdf)
        pile = _pile(counts[::-side])
        if pile is not None:
            yield f"{end}_pile", min(chance, pile), 0
        else:
            yield f"{end}_edge", chance, edge


def symptoms(fit: Fit, seed: Seed, stated_errors: Any = None) -> list[Symptom]:
    """The tests that the fit fails, clearest first.

    Values that are drawn behind an error law lose their errors. ``stated_errors(block, feature)``
    may give one or two readings (., n) of those, which must agree on any trend with the values.
    """
    model = fit.model
    rows = fit.rows
    most = _MOST_NUMBERS // (model.n_components * model.components.footprint)
    if model.cost > model.components.cost:
        # Under a selection that differs from row to row, each is simulated for each component.
        most = min(most, _MOST_ROWS // model.n_components)
    most = min(max(most, _FEWEST_ROWS), _MOST_ROWS)
    check = partial(_symptoms, model, fit.params, fit.sampling, most, seed, stated_errors)
    if not rows.in_memory:
        return rows.on_sample(check, most, seed)
    block = rows.chunks[0]
    if block.first_rows is None:
        # These rows are sorted, so a lottery with one seed would always miss the same outer ones.
        return check(block)
    n_groups = max(most * block.n_units // block.n_rows, _FEWEST_GROUPS)
    return rows.on_sample(check, n_groups, seed)


@np.errstate(all="ignore")
def _symptoms(
    model: Mixture,
    params: Array,
    sampling: bool,
    most: int,
    seed: Seed,
    stated_errors: Any,
    block: Block,
) -> list[Symptom]:
    rng = np.random.default_rng([*seed, 1])
    block, memberships, mixing, stated = _rows_to_check(model, params, block, sampling, most, rng)
    limits = model.limits(stated)
    residuals = model.components.residuals(model.split(params).components, block, rng)
    if residuals is None:
        return []
    found = []
    weight = block.weight[0]
    # Far from a component its CDF may overflow, for a row that has no share in it.
    transforms = np.where(np.isnan(residuals.transforms), 0.5, residuals.transforms)
    counted = np.array(list(map(informative, residuals.values, residuals.error_var)))
    places = np.where(counted, (transforms * mixing).sum(axis=1), np.nan)
    for j, seen in enumerate(counted):
        if seen.sum() < 3:
            continue
        own = take_runs(residuals._replace(cdf=None), j)
        error_var = own.error_var
        if limits is not None and limits[j, error_var == 0].any():
            # A limit without an error would pass for a precise row at one end of the distribution.
            error_var = np.zeros(len(seen))
        rows = _Sample(
            values=own.values,
            error_var=error_var,
            weight=weight,
            places=places[j],
            memberships=memberships,
            expected=mixing * weight,
            transforms=transforms[j],
            score=own.score,
            precision=own.precision,
            stated_errors=stated_errors and stated_errors(stated, j),
        )
        if not seen.all():
            rows = map_arrays(partial(np.compress, seen, axis=-1), rows)
        cdf = residuals.cdf and partial(_cdf_of_rows, residuals.cdf, j, seen)
        representative = seen.all() or not _gaps_depend_on_others(seen, places)
        for name, chance, value in _tests(rows, own.n_locations, cdf, representative):
            if chance * len(counted) < _FALSE_ALARMS[name]:
                found.append((chance, Symptom(name, j, float(value))))
    return [symptom for _, symptom in sorted(found)]


def _cdf_of_rows(
    cdf: Callable[[int, Array], Array], feature: int, rows: Array, value: Array
) -> Array:
    return cdf(feature, value)[:, rows]
