"""One measured column as the displays draw it: on the model's scale, and by its error law."""

from typing import Any

import numpy as np
from scipy import stats
from scipy.special import betaincinv, gammaincinv, logit, ndtr

from .._data.checks import find_missing, variances_of
from .._data.fields import Incomplete
from .._data.observations import Observations
from .._estimator.inspection import variance_prior
from .._estimator.reader import Arguments
from .._inference.checks import informative
from .._models.gaussian.inputs import measured_rows
from .._typing import Array


class Feature:
    """One column of some rows. That of a regression's y has the number -1.

    Attributes
    ----------
    column : int
    name : str
        With the scale, for a logarithm or a count.
    values : array of shape (n,)
        Where each row is drawn: at its value, at its limit, or in the middle between two. NaN if it
        is missing.
    limits : array of shape (n,)
        1 for an upper limit, -1 for a lower one, and else 0. A bar that is open on one side, as for
        a count of 0, becomes a limit at its other end.
    spans : array of shape (n,)
        Half the distance between two limits, and else 0.
    bars : array of shape (2, n)
        How far the `interval` of 1σ reaches below and above. 0 for limits.
    errors : array of shape (n,)
        The standard deviations of the normal errors that come closest to the law.
    stated : array of shape (n,)
        The errors as they were given, times any ``error_scale_``. A count has none.
    bounds : pair of arrays of shape (n or 1,)
        NaN without any.
    is_count, is_limit : boolean arrays of shape (n or 1,)
        The rows that were given as counts; and as one limit or two.
    observed, informative : boolean arrays of shape (n,)
        The rows that have a value; and those whose error is small enough to belong on the axes.
    data : Measured
        The column as the model reads it, in the user's units.
    """

    @np.errstate(all="ignore")
    def __init__(
        self, model: Any, rows: tuple[Array, Array, Incomplete], column: int, name: str
    ) -> None:
        """Take a column of what `Observations.in_memory` returns."""
        values, error_var, fields = rows
        variances = np.broadcast_to(variances_of(error_var), values.shape)[:, [column]]
        variances = variances.astype(float) * getattr(model, "error_scale_", 1) ** 2
        values = values[:, [column]].astype(float)
        fields = fields._replace(projection=None, covariates=None, labels=None, completeness=None)
        fields = fields.map_arrays(lambda array: array[:, [column]] if array.ndim > 1 else array)
        alone = Observations(
            values, variances, [None], None, None, fields._replace(low=None, high=None)
        )
        tails = getattr(model, "error_tails_", None)
        measured = measured_rows(Arguments(alone), per_row=True, tails=tails)
        self.data = measured.pooled(variance_prior(model, column)).rows.gather().data
        self.column = column
        self._given = np.where(find_missing(values, variances), np.nan, values).ravel()
        self._fields = fields = Incomplete(*(np.ravel(np.nan if a is None else a) for a in fields))
        self.name = _on_its_scale(name, fields)
        self.bounds = fields.low, fields.high
        self.is_count = (fields.exposure > 0) | (fields.trials > 0)
        self.is_limit = (fields.upper_limit == 1) | (fields.lower_limit == 1)
        self.stated = np.where(self.is_count, 0, np.sqrt(variances.ravel()))

        value, low, high = self.interval(1)
        self.limits = np.isinf(low) * 1 - np.isinf(high)
        self.spans = np.where(np.isnan(value) & np.isfinite(high - low), (high - low) / 2, 0)
        kinds = self.limits > 0, self.limits < 0, self.spans > 0
        places = np.select(kinds, [high, low, low + self.spans], value)
        self.observed = np.isfinite(places)
        self.values = np.where(self.observed, places, np.nan)
        bars = np.array([value - low, high - value])
        self.bars = np.where(np.isfinite(bars).all(axis=0), bars, 0)
        variances = self.data.error_variances.ravel() + self.spans**2 / 3
        self.errors = np.where(self.observed, np.sqrt(variances), np.nan)
        self.informative = informative(self.values, self.errors**2)

    @np.errstate(all="ignore")
    def interval(self, z: float) -> Array:
        """Each value and the ends of its interval (3, n), at the level of z normal errors.

        The ends are where Barlow's curve has fallen as a normal one would, or Student's quantiles.
        Counts get the exact intervals of Garwood, and of Clopper and Pearson. An open end is
        infinite. Limits are their own ends, and between two the value is NaN.
        """
        fields = self._fields
        given = self._given
        tail = ndtr(-z)
        scale = self.stated
        if self.data.dof is not None:
            z = stats.t.isf(tail, self.data.dof[0])
            scale = np.sqrt(self.data.error_variances.ravel())
        # What was measured at 0 or below bounds its logarithm as a measurement of 0 would.
        is_faint = (fields.log > 0) & (given <= 0)
        value = np.where(is_faint, 0, given)
        is_upper = (fields.upper_limit == 1) & ~is_faint
        is_lower = fields.lower_limit == 1
        shift = z * np.nan_to_num(fields.asymmetry)
        root = np.sqrt(1 + shift**2 * (1 - 1 / z**2))
        low, high = value + z * scale * np.array([shift - root, shift + root])
        low = np.select([is_upper, is_lower], [np.fmax(fields.least, -np.inf), value], low)
        high = np.select([is_upper, is_lower], [value, np.inf], high)
        found = np.array([np.where(is_upper & (low > -np.inf), np.nan, value), low, high])
        found = np.where(fields.log > 0, np.log(found.clip(0)) / np.log(fields.log), found)
        if self.is_count.any():
            failures = fields.trials - given
            rates = given, gammaincinv(given, tail), gammaincinv(given + 1, 1 - tail)
            shares = (
                given / fields.trials,
                betaincinv(given, failures + 1, tail),
                betaincinv(given + 1, failures, 1 - tail),
            )
            counted = np.where(fields.trials > 0, logit(shares), np.log(rates / fields.exposure))
            # An end that does not exist, as below a count of 0, lies at the infinite value.
            found = np.where(self.is_count, np.where(np.isnan(counted), counted[0], counted), found)
        return np.where(np.isnan(given), np.nan, found)


def _on_its_scale(name: str, fields: Incomplete) -> str:
    """The name of what the model describes, for a column of this name."""
    if (fields.log > 0).any():
        base = np.nanmax(fields.log)
        return f"ln({name})" if base == np.e else f"log{base:g}({name})"
    if (fields.exposure > 0).any():
        return f"ln(rate of {name})"
    return f"log-odds of {name}" if (fields.trials > 0).any() else name
