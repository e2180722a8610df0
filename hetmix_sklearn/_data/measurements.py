"""Values and their errors in one object."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np

from .._saving import Saved, SavedByName
from .._typing import Array
from .checks import ROUNDING, variances_of
from .containers import as_numeric, frame_library, is_dask
from .fields import FIELDS, Incomplete, read_fields
from .labels import align_rows, column_labels, feature_names, lone_label, row_index
from .shapes import Values, in_feature_order, read_errors, read_values
from .units import as_strings, units_of


class Measurements(Saved, SavedByName):
    """Values with their known errors, to be passed as X, or as the y of a regression.

    Searches, cross-validation and pipelines split and forward this object as they do an
    array, so each row keeps its error. It refuses to become a plain array, so no step can
    drop the errors unnoticed. Arrays are held, not copied; memory maps and Dask arrays stay
    unread.

    Parameters
    ----------
    values : array-like of shape (n_samples, n_features) or (n_samples,)
        The observed values, with NaN where one is missing.
    error_var : float or array-like
        Error **variances**, in any shape that `sample_error_var` takes: a scalar,
        (n_samples,), (n_samples or 1, n_features), or (n_samples or 1, n_features, n_features)
        for covariance matrices. 0 is an exact value and `inf` a missing one.
    upper_limit, lower_limit : array-like of shape (n_samples, n_features), default=None
        Where True, the measurement is known only to lie below, or above, the value. The signs
        "<" and ">" among blanks are flags too, and one array of them may be given as both. A
        limit's error still counts: 0 makes it a hard limit, and NaN stands for the median error
        of the column's detections in the fit.
    bounds : (low, high), default=None
        A row is in the sample only because its **measured** values fell between these. Each
        broadcasts to (n_samples, n_features), with ±inf or None for an open end. A missing value
        is not subject to its bounds.
    completeness : callable, default=None
        From values (m, n_features) to the chance (m,) that a row with those measured values is in
        the sample.
    projection : array-like of shape (n_samples or 1, n_features, d), default=None
        Matrices R. A row shows R x plus its error, for a true x of d features.
    covariates : table or array-like of shape (n_samples, p) or (n_samples,), default=None
        Exact, complete numbers on which the populations may depend, such as a radius. They are
        conditioned on, and not modelled.
    labels : array-like of shape (n_samples,), default=None
        The number of a row's component where that is known, and NaN elsewhere. -1 is a background.
    dof : float or array-like of shape (n_samples,), default=None
        The degrees of freedom with which each row's variances were estimated, such as n - 1 for a
        mean of n observations. ``inf`` is a known variance.
    log : float, list or dict, default=None
        The base, such as 10, of the logarithm in which all features or each are modelled, with None
        for a linear one. Values and errors stay linear, and a value may be 0 or below.
    between : (low, high), default=None
        The measurement lies between these, each shaped like the values and NaN where that does not
        apply. Where it does, the value is ignored, and the error counts as that of a limit.
    asymmetry, exposure, trials : array-like, default=None
        What `from_std` and `from_counts` set, with NaN where it does not apply. The first is
        (above - below)/(above + below), for errors whose mean is the root of `error_var`.

    Attributes
    ----------
    values : array of shape (n_samples, n_features)
        The observed values.
    error_var : array
        Shape (n_samples or 1, n_features or 1) for independent errors, and
        (n_samples or 1, n_features, n_features) for covariance matrices.
    upper_limit, lower_limit, bounds, completeness, projection, covariates, labels, dof, log, ...
        As given, with a first axis for the rows; or None.
    covariate_names : ndarray of shape (p,) or None
        The column names of `covariates`, if it had any and all were strings.
    feature_names : ndarray of shape (n_features,) or None
        The column names of `values`, if it had any and all were strings.
    index : pandas.Index or None
        The row labels of `values`, if it was a pandas object.

    Examples
    --------
    >>> from hetmix_sklearn import Measurements
    >>> data = Measurements.from_std([1.0, 2.0, 4.0], [0.5, 1.0, 2.0])
    >>> data[1:].error_var
    array([[1.],
           [4.]])
    """

    upper_limit: Any
    lower_limit: Any
    bounds: Any
    completeness: Any
    projection: Any
    covariates: Any
    labels: Any
    dof: Any
    log: Any
    between: Any
    asymmetry: Any
    exposure: Any
    trials: Any

    def __init__(
        self,
        values: Any,
        error_var: Any,
        *,
        upper_limit: Any = None,
        lower_limit: Any = None,
        bounds: Any = None,
        completeness: Callable[[Array], Any] | None = None,
        projection: Any = None,
        covariates: Any = None,
        labels: Any = None,
        dof: Any = None,
        log: Any = None,
        between: Any = None,
        asymmetry: Any = None,
        exposure: Any = None,
        trials: Any = None,
    ) -> None:
        if error_var is None:
            raise ValueError("error_var is None. Pass the error variances, or 0 for exact values.")
        self.values = read_values(values, "values", with_errors=True)
        described = self._described(values)
        self.error_var = read_errors(error_var, "error_var", described)
        self.feature_names = feature_names(column_labels(values))
        self.index = row_index(values)
        self._library = frame_library(values)
        self._units = as_strings(described.units)
        self._lone_labels = lone_label(values), lone_label(error_var)
        fields = read_fields(
            described,
            upper_limit=upper_limit,
            lower_limit=lower_limit,
            bounds=bounds,
            completeness=completeness,
            projection=projection,
            covariates=covariates,
            labels=labels,
            dof=dof,
            log=log,
            between=between,
            asymmetry=asymmetry,
            exposure=exposure,
            trials=trials,
        )
        vars(self).update(fields)
        self.covariate_names = None
        self._covariate_units = None
        if covariates is not None:
            names = column_labels(covariates, "covariates") or [lone_label(covariates)]
            self.covariate_names = feature_names(names)
            self._covariate_units = as_strings(units_of(covariates, self.covariates.shape[1]))

    @classmethod
    @np.errstate(invalid="ignore")  # inf * 0, in the entries of a missing feature
    def from_std(
        cls, values: Any, std: Any, correlation: Any = None, *, std_above: Any = None, **fields: Any
    ) -> Self:
        """Build measurements from standard deviations and, optionally, correlations.

        Parameters
        ----------
        values : array-like of shape (n_samples, n_features) or (n_samples,)
            The observed values.
        std : float or array-like of shape (n_samples,) or (n_samples or 1, n_features)
            Standard deviations of the errors.
        correlation : float or array-like, default=None
            Correlations between the errors of a row: one matrix (n_features, n_features),
            a matrix per row (n_samples, n_features, n_features) or, for two features, a
            scalar or shape (n_samples,). None means independent errors.
        std_above : float or array-like shaped like `std`, default=None
            The errors above the values, if they are asymmetric. `std` then holds those below.
        **fields
            The keywords of `Measurements`, such as ``upper_limit`` or ``covariates``.

        Returns
        -------
        Measurements
            With S_jk = std_j std_k correlation_jk.
        """
        measurements = cls(values, 0.0, **fields)
        described = measurements._described(values)
        measurements._lone_labels = (lone_label(values), lone_label(std))
        std = _read_stds(std, "std", described).astype(np.float64)
        if std_above is not None:
            above = _read_stds(std_above, "std_above", described)
            least = np.minimum(std, above)
            asymmetry = np.where(least < 0, 0, (above - std) / (above + std))
            measurements.asymmetry = np.broadcast_to(asymmetry, (len(asymmetry), described.m))
            std = np.where(least < 0, least, (std + above) / 2)
        # Keeping the sign lets the fit refuse a placeholder such as -99 beside a value, and
        # ignore it beside a missing one, without reading a lazy array here.
        if correlation is None:
            measurements.error_var = std * abs(std)
        else:
            matrices = _read_correlation(correlation, described)
            measurements.error_var = std[:, :, None] * abs(std)[:, None, :] * matrices
        return measurements

    @classmethod
    def from_counts(
        cls, counts: Any, *, exposure: Any = None, trials: Any = None, **fields: Any
    ) -> Self:
        """Build measurements from counts: Poisson ones, or binomial ones if there are `trials`.

        The model is then in the natural logarithm of the rate, or in the log-odds.

        Parameters
        ----------
        counts : array-like of shape (n_samples, n_features) or (n_samples,)
            Whole numbers from 0 on, with NaN where one is missing.
        exposure : float or array-like, default=None
            The time, area or population by which the rate is multiplied. None is 1.
        trials : float or array-like, default=None
            The numbers of trials, among which the counts are the successes.
        **fields
            The keywords of `Measurements`, such as ``covariates``.

        Returns
        -------
        Measurements
            Its values are the counts. Its ``error_var`` is 1, and plays no part.
        """
        if exposure is not None and trials is not None:
            raise ValueError("Give exposure for Poisson counts, or trials for binomial ones.")
        if exposure is None and trials is None:
            exposure = 1
        measurements = cls(counts, 1.0, exposure=exposure, trials=trials, **fields)
        # A blank would turn its count into a value with a normal error, and a fit refuses -1.
        name = "exposure" if trials is None else "trials"
        sizes = getattr(measurements, name)
        setattr(measurements, name, np.where(np.isnan(sizes), -1, sizes))
        return measurements

    def _described(self, source: Any) -> Values:
        n, m = self.shape
        return Values(source, n, m, units_of(source, m))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, (n_samples, n_features)."""
        return self.values.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Self:
        """Select rows by position, or by a mask. The result is 2-D even for a single row."""
        rows = _read_index(rows, self.index)
        n = len(self)

        def selected(field: Any) -> Any:
            if type(field) is tuple:
                return tuple(map(selected, field))
            # A field that all rows share has a first axis of 1, or is a function.
            return field if callable(field) or len(field) != n else field[rows]

        subset = object.__new__(type(self))
        subset.__dict__ = vars(self).copy()
        for name in "values", "error_var", "index", *FIELDS:
            if (field := getattr(self, name)) is not None:
                setattr(subset, name, selected(field))
        return subset

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "Measurements cannot become a plain array, because the errors would be lost. In a "
            "pipeline, wrap the transformer: PropagateErrors(StandardScaler()). Transform a y "
            "with that before the fit. For the values alone, use the attribute .values."
        )

    def __repr__(self) -> str:
        form = "covariances" if self.error_var.ndim == 3 else "variances"
        names = "" if self.feature_names is None else f", features {self.feature_names.tolist()}"
        names += "".join(f", {name}" for name in incomplete_of(self).given)
        return f"<Measurements of shape {self.shape}, error {form} {self.error_var.shape}{names}>"


def incomplete_of(X: Measurements) -> Incomplete:
    """Return the fields of `X` beyond its values and errors."""
    fields = {name: getattr(X, name) for name in FIELDS}
    low, high = fields.pop("bounds") or (None, None)
    least, most = fields.pop("between") or (None, None)
    return Incomplete(
        low=low,
        high=high,
        least=least,
        most=most,
        covariate_names=X.covariate_names,
        covariate_units=X._covariate_units,
        **fields,
    )


def labelled(values: Array, error_var: Array, fields: Incomplete, **labels: Any) -> Measurements:
    """Return `Measurements` of plain arrays, with the attributes that a table would have set."""
    result = Measurements(values, error_var, **{name: getattr(fields, name) for name in FIELDS})
    result.covariate_names = fields.covariate_names
    result._covariate_units = fields.covariate_units
    vars(result).update(labels)
    return result


def _read_index(key: Any, row_labels: Any) -> Any:
    """Return a slice or a 1-D array for the rows that `key` selects."""
    if isinstance(key, tuple):
        whole = (k is ... or (type(k) is slice and k == slice(None)) for k in key[1:])
        if not key or not all(whole):
            raise IndexError(
                "Measurements can only be indexed by row. Select columns before attaching "
                "the errors, or with PropagateErrors(ColumnTransformer(...))."
            )
        key = key[0]
    if key is ...:
        return slice(None)
    if isinstance(key, slice):
        return key
    if row_index(key) is not None and key.ndim == 1 and key.dtype.kind == "b":
        key = np.asarray(align_rows(key, "mask", row_labels), dtype=bool)
    rows = np.atleast_1d(key)
    if rows.ndim > 1:
        raise IndexError(f"Rows are selected by a 1-D index, got shape {rows.shape}.")
    return rows if rows.size else slice(0)


def _read_stds(stds: Any, name: str, values: Values) -> Array:
    """Return standard deviations of shape (n or 1, d or 1)."""
    array = read_errors(stds, name, values, power=1)
    if array.ndim == 3:
        raise ValueError(
            f"{name} has shape {array.shape}, but must hold one number per value. Pass "
            "covariance matrices as Measurements(values, error_var)."
        )
    return array


def _read_correlation(correlation: Any, values: Values) -> Array:
    """Return correlation matrices of shape (n or 1, d, d)."""
    X, n, d, _ = values
    name = "correlation"
    array = as_numeric(correlation, name)
    if d == 2 and array.shape in ((), (n,)):
        array = values.numbers(correlation, name)
        return np.where(np.eye(2, dtype=bool), 1.0, array.reshape(-1, 1, 1))
    if array.shape == (d, d):
        matrix = in_feature_order(correlation, name, column_labels(X), square=True)
        array = as_numeric(matrix, name)[None]
    if array.shape not in ((1, d, d), (n, d, d)):
        remedy = (
            f"Pass shape {d, d} or {n, d, d}; for two features, a scalar or ({n},) also serves."
        )
        raise values.wrong_shape(name, array, remedy)
    not_one = abs(variances_of(array) - 1.0) > ROUNDING
    if not is_dask(array) and not_one.any():
        raise ValueError(
            f"correlation must have 1 on its diagonal, but row {np.argwhere(not_one)[0, 0]} does "
            "not. Pass covariance matrices as Measurements(values, error_var)."
        )
    return array
