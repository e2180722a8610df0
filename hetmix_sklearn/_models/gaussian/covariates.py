"""Covariates as users hold them, and the designs that the likelihood reads.

A row's *terms* are its p covariates, then with ``error_trend`` the logarithms of its d errors, and
last the mean of those. All are counted from their means over the training rows.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from ..._data.attached_columns import as_list
from ..._data.checks import ROUNDING, variances_of
from ..._data.labels import column_label
from ..._data.observations import Observations
from ..._data.units import scaled, to_fitted
from ..._engine.core.block import Block
from ..._engine.core.matrices import SMALLEST_PIVOT
from ..._engine.core.mixing import WeightCovariates
from ..._engine.execution.rows import Rows
from ..._estimator import settings
from ..._estimator.reader import Chunk
from ..._typing import Array
from .measured import extremes, widest

PARAMETERS = ("mean_covariates", "spread_covariates", "weight_covariates")


class TermDesign(NamedTuple):
    """Some terms, turned and scaled so that they have unit variance on the training rows.

    Coefficients are (..., g, r) on the design and (..., g, p) for the user. They have a row for
    each feature, or one for all.

    Attributes
    ----------
    terms : int array of shape (r,)
    basis : array of shape (r, r)
        The design is ``basis.T`` times those terms.
    places : int array of shape (g, p)
        Which of the r terms each of the user's coefficients belongs to.
    free : boolean array of shape (g, p)
        False for the trend of a feature whose errors are all alike.
    names : list of p str
    """

    terms: Array
    basis: Array
    places: Array
    free: Array
    names: list[str]

    def of(self, terms: Array) -> Array:
        """The design (r, 1, n), from all terms (T, n)."""
        return (self.basis.T @ terms[self.terms])[:, None]

    def picked(self, values: Array) -> Array:
        """Of values (..., g, r), those (..., g, p) that the user has coefficients for."""
        return values[..., np.arange(len(self.places))[:, None], self.places]

    def spread_out(self, values: Array) -> Array:
        """The inverse of `picked`, with zeros in all other places."""
        return np.einsum("kgp,gpr->kgr", values, np.eye(len(self.terms))[self.places])

    def to_user(self, coefficients: Array) -> Array:
        return self.picked(coefficients @ self.basis.T)

    def from_user(self, coefficients: Array) -> Array:
        return self.spread_out(coefficients[:, : len(self.places)]) @ np.linalg.inv(self.basis.T)

    def for_weights(self, reference: Any = ()) -> WeightCovariates:
        """The design as that of the mixing weights, whose intercept is at the mean covariates."""
        features = np.zeros(len(self.names), dtype=int)  # not used beside names
        return WeightCovariates(block_diag(1, self.basis), features, reference, self.names)


class Designs(NamedTuple):
    """The designs of the means, the spreads and the weights; None where those are constant."""

    mean: TermDesign | None = None
    spread: TermDesign | None = None
    weight: TermDesign | None = None


class Covariates(NamedTuple):
    """What a model knows of its covariates.

    Attributes
    ----------
    names, units
        Those of the p covariates. The names are None for an array.
    listed : three int arrays
        The covariates in each of `PARAMETERS`.
    error_trend, spherical : bool
        A spherical covariance stays so, by following the row's mean log error as the weights do.
    centre : array of shape (p,) or (p + d,)
        The means of the terms. NaN for the logarithm of errors that are all 0.
    varies : boolean array of shape (T,)
    factor : array of shape (T, T)
        R, with R'R the covariance of the terms.
    """

    names: Any
    units: list[Any]
    listed: list[Array]
    error_trend: bool
    spherical: bool
    centre: Any = None
    varies: Any = None
    factor: Any = None

    @classmethod
    def asked_for(cls, estimator: Any, X: Observations) -> "Covariates | None":
        """The checked parameters of an estimator, before any row has been read."""
        settings.check_choice("error_trend", estimator.error_trend, (True, False))
        names = X.incomplete.covariate_names
        units = X.incomplete.covariate_units or []
        listed = [
            _columns(name, getattr(estimator, name), names, len(units)) for name in PARAMETERS
        ]
        for column in np.setdiff1d(range(len(units)), np.concatenate(listed)):
            raise ValueError(
                f"No parameter uses the covariate {column_label(names, column)}. List it in "
                "mean_covariates, spread_covariates or weight_covariates, or leave it out of X."
            )
        if estimator.error_trend and X.incomplete.projection is not None:
            raise ValueError(
                "error_trend cannot be combined with a projection, whose errors belong to no true "
                "feature. Give the logarithm of an error as a covariate."
            )
        if not (units or estimator.error_trend):
            return None
        spherical = estimator.covariance_type == "spherical"
        return cls(names, units, listed, bool(estimator.error_trend), spherical)

    def reader(self, X: Observations) -> partial[Array]:
        """A function that reads the `_raw_terms` of a chunk of X. Raises for other covariates."""
        names = X.incomplete.covariate_names
        units = X.incomplete.covariate_units or []
        order = list(range(len(units)))
        by_name = names is not None and self.names is not None
        if len(units) != len(self.units) or (by_name and set(names) != set(self.names)):
            wanted, found = (
                len(u) if n is None else list(n)
                for n, u in ((self.names, self.units), (names, units))
            )
            raise ValueError(
                f"The model was fitted with covariates ({wanted}), and these rows have others "
                f"({found}). Pass those of the fit, as in Measurements(..., covariates=table)."
            )
        if by_name:
            order = [list(names).index(name) for name in self.names]
        factors, _ = to_fitted([units[j] for j in order], self.units, self.names)
        return partial(self._raw_terms, order, factors)

    def _raw_terms(
        self, order: list[int], factors: Array, chunk: Chunk, error_var: Array, first_row: int
    ) -> Array:
        """The covariates and any log errors (., 1, n). Those of gaps and hard limits are +∞."""
        terms = np.empty((len(chunk.values), 0))
        if order:
            terms = scaled(chunk.fields.covariates[:, order].astype(float), factors)
        for row, column in np.argwhere(~np.isfinite(terms)):
            raise ValueError(
                f"The covariate {column_label(self.names, column)} is {terms[row, column]} in row "
                f"{first_row + row}. Covariates must be complete: drop the row, or make that "
                "column a feature, which may have gaps."
            )
        if self.error_trend:
            variances = variances_of(error_var).astype(float)
            sides = chunk.fields.sides()
            is_hard = False if sides is None else (sides != 0) & (variances == 0)
            with np.errstate(divide="ignore"):
                logs = np.log(np.where(np.isnan(chunk.values) | is_hard, np.inf, variances)) / 2
            terms = np.c_[terms, logs]
        return np.ascontiguousarray(terms.T[:, None])

    def fitted_to(self, rows: Rows) -> "Covariates":
        """The covariates with their moments. Raises for constant ones."""

        def totals(block: Block) -> tuple[Array, Array]:
            raw = block.data.covariates[:, 0]
            counted = np.isfinite(raw) & (block.weight > 0)
            sums = np.array([np.where(counted, raw, 0), counted]) @ block.weight[0]
            return sums, extremes(raw, counted)

        p = len(self.units)
        sums, ranges = zip(*rows.map(totals), strict=True)
        total, weight = np.sum(sums, axis=0)
        centre = total / np.where(weight > 0, weight, np.nan)
        least, greatest = widest(ranges)
        rounding = np.where(np.arange(len(centre)) < p, SMALLEST_PIVOT * abs(centre), ROUNDING)
        varies = greatest - least > rounding
        for column in np.flatnonzero(~varies[:p]):
            raise ValueError(
                f"The covariate {column_label(self.names, column)} is constant. Leave it out: "
                "means, spreads and weights have their own intercepts."
            )
        if self.error_trend and not varies[p:].any():
            raise ValueError("error_trend needs errors that differ between the rows. Leave it out.")
        centred = self._replace(centre=centre, varies=np.r_[varies, True])
        total_weight = rows.total_weight

        def triangle(block: Block) -> Array:
            scaled_terms = centred.terms(block) * np.sqrt(block.weight / total_weight)
            return _triangle(scaled_terms.T)

        square = np.zeros((len(centre) + 1,) * 2)  # for there may be fewer rows than terms
        return centred._replace(factor=_triangle(np.vstack([*rows.map(triangle), square])))

    def terms(self, block: Block) -> Array:
        """All terms (T, n). A value without an error of its own counts as having a typical one."""
        p = len(self.units)
        raw = block.data.covariates[:, 0]
        terms = np.where(self.varies[:-1, None] & (raw < np.inf), raw - self.centre[:, None], 0)
        for column in np.flatnonzero(np.isinf(terms[p:][:, block.weight[0] > 0]).any(axis=1)):
            raise ValueError(
                f"error_trend follows the logarithm of the errors, and column {column} of X has an "
                "error of 0. Give those rows their errors. For the distribution of the true "
                "values, use marginal(given=X)."
            )
        terms[np.isinf(terms)] = 0
        n_with_errors = max(np.isfinite(self.centre[p:]).sum(), 1)
        return np.vstack([terms, terms[p:].sum(axis=0) / n_with_errors])

    def _whitening(self, parameter: str, terms: Array) -> Array:
        """The basis in which some terms are uncorrelated. Raises if they are collinear."""
        columns = self.factor[:, terms]
        triangle = _triangle(columns)
        for term in terms[abs(triangle.diagonal()) <= ROUNDING * np.hypot.reduce(columns)]:
            if term >= len(self.units):
                raise ValueError(
                    f"The logarithm of the errors is a linear function of {parameter}, so "
                    "error_trend adds nothing to them. Leave one of the two out."
                )
            raise ValueError(
                f"In {parameter}, {column_label(self.names, term)} is collinear with the "
                "intercept and the covariates before it. Leave it out. Dummies need "
                "drop_first=True, and splines include_bias=False."
            )
        return np.linalg.inv(triangle)

    def named(self, columns: Any) -> list[str]:
        """The names of some covariates, and then that of any error trend."""
        names = [f"c{j}" if self.names is None else self.names[j] for j in columns]
        return names + ["log error"] * self.error_trend

    def _design(self, parameter: str, listed: Array, n_rows: int) -> TermDesign | None:
        """The design for coefficients of so many rows, or None if they have no terms.

        With ``error_trend``, one row follows the mean log error, and several follow each their own.
        """
        if not (names := self.named(listed)):
            return None
        terms = listed
        trends = listed[:0]
        if self.error_trend and n_rows == 1:
            terms = np.r_[listed, len(self.centre)]
        elif self.error_trend:
            trends = len(self.units) + np.arange(n_rows)
        for trend in trends[self.varies[trends]]:
            self._whitening(parameter, np.r_[listed, trend])
        lengths = np.where(self.varies, np.hypot.reduce(self.factor), 1)
        basis = block_diag(self._whitening(parameter, terms), np.diag(1 / lengths[trends]))
        places = np.tile(np.arange(len(names)), (n_rows, 1))
        places[: len(trends), -1] += np.arange(len(trends))
        terms = np.r_[terms, trends]
        return TermDesign(terms, basis, places, self.varies[terms][places], names)

    def designs(self, n_features: int) -> Designs:
        """The designs of a model with so many true features."""
        n_rows = n_features, 1 if self.spherical else n_features, 1
        return Designs(*map(self._design, PARAMETERS, self.listed, n_rows))

    def designed(self, designs: Designs, block: Block) -> Block:
        """The block with its designs in the place of its raw terms."""
        terms = self.terms(block)
        mean, spread, weight = designs
        constant = np.ones((1, 1, block.n_rows))
        block = block.with_data(
            covariates=None,
            mean_design=np.r_[constant, mean.of(terms)] if mean else spread and constant,
            spread_design=spread and spread.of(terms),
        )
        return replace(block, weight_design=weight and np.r_[constant, weight.of(terms)])


def _triangle(matrix: Array) -> Any:
    """The factor R of a QR decomposition."""
    return np.linalg.qr(matrix, mode="r")


def _columns(parameter: str, chosen: Any, names: Any, n_covariates: int) -> Array:
    """The numbers of the covariates that a parameter lists, in its order."""
    known = [] if names is None else names.tolist()
    numbers = []
    for item in [] if chosen is None else as_list(chosen):
        number = known.index(item) if item in known else item
        if not (np.issubdtype(type(number), np.integer) and -n_covariates <= number < n_covariates):
            remedy = f"Use the numbers 0 to {n_covariates - 1}{f' or {known}' if known else ''}."
            if not n_covariates:
                remedy = "Give X some, with covariates= in Measurements or AttachErrors."
            raise ValueError(f"{parameter} holds {item!r}, which is no covariate of X. {remedy}")
        numbers.append(number % n_covariates)
    return np.array(numbers, dtype=int)
