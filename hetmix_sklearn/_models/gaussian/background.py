"""A flat background: a field whose true values are uniform in a box, and a few strays beyond it.

Each feature is seen on its own, so correlations between errors play no part at the box's corners.
Arrays over rows are (m, R or 1, n), and the errors are given as variances, infinite for a gap.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, ndtr
from scipy.stats import norm

from ..._engine.core.matrices import SMALLEST_VARIANCE
from ..._typing import Array
from .completeness import CompletenessGrid
from .curves import as_normal
from .measured import OPEN, Measured
from .truncated import OUT_OF_REACH, Chances, by_rejection, log_interval
from .univariate import FLAT, Distribution, Terms, flat_terms


def spill(distance: Array, std: Array) -> Array:
    """The length of a flat field that an error e carries over a ``distance`` beyond its edge.

    That is E(|e| - |distance|)₊ / 2.
    """
    z = np.fmin(np.abs(distance) / std, 100)
    return std * (np.exp(-z * z / 2) / np.sqrt(2 * np.pi) - z * ndtr(-z))


class Box(NamedTuple):
    """A uniform distribution between ``ends`` (2, m, 1, 1), as rows with the errors ``std`` see it.

    ``edges`` are the ends where the true values stop, and infinite where the density goes on.
    """

    ends: Array
    edges: Array
    std: Array

    @property
    def widths(self) -> Array:
        return self.ends[1] - self.ends[0]

    @property
    def _goes_on(self) -> Any:
        """Where the density has no edge on either side."""
        return np.isinf(self.edges).all(axis=0)

    @property
    def lengths(self) -> Array:
        """The inverse density: the width, or more if a huge error thins out an open field."""
        is_open = np.isinf(self.edges).any(axis=0)
        return np.maximum(self.widths, np.sqrt(2 * np.pi) * self.std * is_open)

    @property
    def swamped(self) -> Array:
        """Where an error is so much wider than the field that rounding would merge its edges."""
        return self.std > FLAT * (self.edges[1] - self.edges[0])

    @np.errstate(invalid="ignore")
    def log_inside(self, values: Array) -> Array:
        """The log-chance that each value's error leads back to between the edges."""
        low, high = ((edge - values) / self.std for edge in self.edges)
        near = (low > -OUT_OF_REACH) | (high < OUT_OF_REACH)
        logs = np.zeros(low.shape)
        logs[near] = log_interval(low[near], high[near])
        if self.swamped.any():
            by_midpoint = np.log(self.widths / self.std) + norm.logpdf((low + high) / 2)
            return np.where(self.swamped, by_midpoint, logs)
        return logs

    def closed(self, low: Any, high: Any) -> tuple[Array, Array]:
        """An interval that stops at the box's end, where neither it nor the density would."""
        low = np.where(np.isinf(low) & np.isinf(self.edges[0]), self.ends[0], low)
        high = np.where(np.isinf(high) & np.isinf(self.edges[1]), self.ends[1], high)
        return low, high

    @np.errstate(invalid="ignore")
    def share(self, low: Any, high: Any) -> Array:
        """The chance of a measured value between two ends."""
        low, high = self.closed(low, high)
        first, last = self.edges
        length = np.maximum(np.minimum(high, last) - np.maximum(low, first), 0)
        if np.isfinite(self.edges).any():
            length = length + spill(last - low, self.std) - spill(last - high, self.std)
            length += spill(first - high, self.std) - spill(first - low, self.std)
        return np.maximum(length, 0) / self.widths

    def log_density(self, data: Measured) -> Array:
        """The logarithm (R, n) of each row's likelihood, without the block's constant."""
        logs = -np.log(self.lengths / np.sqrt(2 * np.pi))
        if np.isfinite(self.edges).any():
            logs = logs + self.log_inside(data.values)
        if data.limit is not None:
            logs = np.where(data.limit != 0, np.log(self.share(*data.intervals())), logs)
        if data.missing is not None:
            logs = np.where(data.missing, 0, logs)
        return logs.sum(axis=0)

    def log_selected(self, data: Measured, selection: Any) -> Array:
        """The log-chance (1, n or 1) of passing an `ObservationModel.selection`."""
        if isinstance(selection, CompletenessGrid):
            return np.log([[selection.mean_over(self.ends[..., 0, 0])]])
        shares = self.share(*data.bounds) * self.widths / self.lengths
        # An open window that begins beyond the box has no share of it, though the density goes on.
        return np.log(np.where((shares == 0) & self._goes_on, 1, shares)).sum(axis=0)

    def true_values(self, data: Measured, variances: Array) -> Terms:
        """The distribution (m, n, 1) of each true value, if its row belongs here.

        A value behind a limit is taken as uniform, without regard to its error.
        """
        values = data.values
        variances = np.broadcast_to(np.nan_to_num(variances, posinf=0), values.shape)
        std = np.sqrt(np.maximum(variances, SMALLEST_VARIANCE))
        cuts = np.stack([*((self.edges - values) / std), np.ones(values.shape)], axis=-1)
        hidden = self.swamped if data.hidden is None else self.swamped | data.hidden
        # Where no edge holds it in, a value whose error covers the box says as little as a gap.
        near = abs(values - self.ends.mean(axis=0)) < OUT_OF_REACH * self.std
        hidden = hidden | (near & (self.std > self.widths) & self._goes_on)
        if hidden.any():
            low, high = OPEN if data.limit is None else data.intervals()
            flat = flat_terms(*self.ends.clip(low, high))
            values = np.where(hidden, flat.means, values)
            variances = np.where(hidden, flat.variances, variances)
            cuts = np.where(hidden[..., None], flat.cuts, cuts)
        return Terms(*(np.moveaxis(field, 1, 2) for field in (values, variances, cuts)))


class Background(NamedTuple):
    """The shape of a background. Its weight is a parameter of the mixture.

    Attributes
    ----------
    box : array of shape (2, m)
        The range of the field's true values.
    blurred : boolean array of shape (2, m)
        The sides on which the field ends, so that errors blur its edge. On the others bounds have
        cut it, and its density goes on.
    softness : array of shape (m,)
        A tiny error that is added to all, so that exact rows too give the edges a slope.
    reach : array of shape (2, m)
        The range over which the measured values of strays are uniform. Their density goes on
        beyond it. They are no part of the population of true values.
    strays : float
        Their share of the background.
    error_scale : float
        The factor on the errors of the rows.
    """

    box: Array
    blurred: Array
    softness: Array
    reach: Array
    strays: float
    error_scale: float = 1.0

    def in_frame(self, centre: Array, scale: Array) -> "Background":
        """The background in a frame's units, from the user's."""
        return self._replace(
            box=(self.box - centre) / scale,
            softness=self.softness / scale,
            reach=(self.reach - centre) / scale,
        )

    def from_frame(self, centre: Array, scale: Array) -> "Background":
        """The background in the user's units, from a frame's."""
        return self.in_frame(-centre / scale, 1 / scale)

    def of_features(self, features: Array | list[int]) -> "Background":
        """The background of some of the features alone."""
        return self._replace(
            box=self.box[:, features],
            blurred=self.blurred[:, features],
            softness=self.softness[features],
            reach=self.reach[:, features],
        )

    @property
    def widths(self) -> Array:
        return self.box[1] - self.box[0]

    @property
    def has_fitted_edges(self) -> bool:
        """Whether the box is not simply the range of the rows."""
        return bool(self.blurred.any()) and not np.allclose(self.box, self.reach, rtol=1e-9)

    @property
    def shares(self) -> Array:
        """The shares of the parts: the field and, if there are any, the strays."""
        return np.array([1 - self.strays, self.strays] if self.strays else [1.0])

    @property
    def sharp(self) -> "Background":
        """The background without its softness, which only a fit needs."""
        return self._replace(softness=0 * self.softness)

    def parts(self, variances: Array) -> list[Box]:
        """The boxes that go with `shares`, for rows with these errors."""
        # A feature that is cut on both sides is flat whatever the errors.
        factors = self.error_scale**2 * np.any(self.blurred, axis=0).reshape(-1, 1, 1)
        variances = factors * np.where(variances < np.inf, variances, 0)
        std = np.sqrt(np.maximum(variances + self.softness[:, None, None] ** 2, SMALLEST_VARIANCE))
        box = self.box[..., None, None]
        field = Box(box, np.where(self.blurred[..., None, None], box, OPEN), std)
        strays = Box(self.reach[..., None, None], np.broadcast_to(OPEN, box.shape), std)
        return [field, strays] if self.strays else [field]

    @np.errstate(divide="ignore")
    def _joint(self, variances: Array, of_part: Callable[[Box], Array]) -> Array:
        """The logarithm (parts, R, n) of each part's share times a chance in it."""
        logs = np.array(np.broadcast_arrays(*map(of_part, self.parts(variances))))
        return logs + np.log(self.shares)[:, None, None]

    def log_density(self, data: Measured, variances: Array) -> Array:
        """The logarithm (R, n) of each row's likelihood, without the block's constant."""
        return np.logaddexp.reduce(self._joint(variances, lambda part: part.log_density(data)))

    def log_selected(self, data: Measured, variances: Array, selection: Any) -> Array:
        """The log-chance (1, n or 1) of passing an `ObservationModel.selection`."""
        joint = self._joint(variances, lambda part: part.log_selected(data, selection))
        return np.logaddexp.reduce(joint)

    def memberships(self, data: Measured, variances: Array) -> Array:
        """The chance (parts, n) that a row of the background belongs to each part."""
        joint = self._joint(variances, lambda part: part.log_density(data))[:, 0]
        joint = np.maximum(joint, -np.finfo(float).max)
        return np.exp(joint - logsumexp(joint, axis=0))

    def true_values(self, data: Measured, variances: Array) -> Distribution:
        """The distribution (m, n) of each true value, if its row belongs to the background.

        A stray is far out in what it shows. That says nothing of its other features.
        """
        if data.curves is not None:
            data, _ = as_normal(data)
            variances = data.error_variances
        parts = self.parts(variances)
        each = (part._replace(ends=parts[0].ends).true_values(data, variances) for part in parts)
        return Distribution(self.memberships(data, variances).T, *reduce(Terms.followed_by, each))

    def between(self, variances: Array, low: Any, high: Any) -> Array:
        """The chance (m, 1, n) of each measured value lying between two ends."""
        each = zip(self.shares, self.parts(variances), strict=True)
        return reduce(np.add, (share * part.share(low, high) for share, part in each))

    def draw(
        self,
        variances: Array,
        ends: Array,
        rng: np.random.Generator,
        chances: Chances | None = None,
    ) -> Array:
        """Measured values (m, n) between ``ends`` (2, m, 1, n), thinned by the ``chances``."""
        parts = self.sharp.parts(variances)
        joint = self._joint(variances, lambda part: np.log(part.share(*ends)).sum(axis=0))[:, 0]
        is_stray = self.strays and joint[-1] > joint[0] + rng.logistic(size=ends.shape[-1])
        low, high = np.where(is_stray, parts[-1].closed(*ends), parts[0].closed(*ends))[:, :, 0]
        first, last = np.where(is_stray, parts[-1].edges, parts[0].edges)[:, :, 0]
        std = np.where(np.isinf(first) & np.isinf(last), 0, parts[0].std[:, 0])
        std = np.broadcast_to(std, low.shape)
        # Only true values this near to the interval can be measured inside it.
        first = np.clip(low - OUT_OF_REACH * std, first, last)
        last = np.clip(high + OUT_OF_REACH * std, first, last)

        def propose(rows: Array) -> tuple[Array, Array]:
            drawn = rng.normal(rng.uniform(first.T[rows], last.T[rows]), std.T[rows])
            return drawn, drawn.clip(low.T[rows], high.T[rows])

        return by_rejection(propose, low.T.shape, rng, chances).T
