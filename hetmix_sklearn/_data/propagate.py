"""The pipeline step that carries errors through a transformer."""

import copy
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._saving import Saved
from .._typing import Array
from .features import check_columns, input_names, record_columns
from .jacobians import (
    departs_from_plane,
    propagate,
    row_jacobians,
    secant_jacobian,
)
from .labels import column_labels, feature_names, make_frame
from .measurements import Measurements
from .numeric import as_numeric
from .observations import read_observations
from .validity import check_observations, find_missing, variances_of

_MISSING_REMEDY = (
    "Drop the incomplete rows, or use a transformer that treats each feature on its own, such "
    "as StandardScaler."
)


class PropagateErrors(
    Saved, MetaEstimatorMixin, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None
):  # type: ignore[call-arg]
    """Apply a transformer to the values of `Measurements`, and its derivative to the errors.

    An affine transformer, x -> A x + b, turns an error covariance S into exactly A S A'.
    Scalers, PCA and column selections are affine; any other is refused unless `linearize` is
    set. Data without errors simply pass through the transformer.

    A missing value stays missing, in every output that depends on it. A row is refused if one
    output mixes its missing and its observed features, as PCA does.

    Parameters
    ----------
    transformer : transformer
        Cloned, and fitted on the values alone, with NaN where they are missing. Named columns
        of a pandas or polars table reach it as such a table.
    linearize : bool, default=False
        Use each row's own derivative for A, which is right to first order. A log then gives
        the variance (std / value)², a good approximation while the ratio is small.

    Attributes
    ----------
    transformer_ : transformer
        The fitted clone.
    jacobian_ : ndarray of shape (n_features_out, n_features) or None
        The matrix A. None if `linearize` is set, or the data had no errors.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> from hetmix_sklearn import Measurements, PropagateErrors
    >>> data = Measurements([0.0, 4.0], [1.0, 2.0])
    >>> PropagateErrors(StandardScaler()).fit_transform(data).error_var
    array([[0.25],
           [0.5 ]])
    """

    def __init__(self, transformer: Any, linearize: bool = False) -> None:
        self.transformer = transformer
        self.linearize = linearize

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the transformer on the values, and find its matrix A.

        Parameters
        ----------
        X : Measurements or array-like of shape (n_samples, n_features)
            The training rows. Memory maps and Dask arrays are read into memory.
        y : array-like of shape (n_samples,), default=None
            Passed to the transformer.

        Returns
        -------
        self
            The fitted step.
        """
        if not isinstance(self.linearize, bool | np.bool_):
            raise ValueError(f"linearize must be True or False, got {self.linearize!r}.")
        # On a copy: half a fit, with no matrix A, would pass for one with linearize=True.
        self.__dict__ = copy.copy(self)._fit(X, y).__dict__
        return self

    def _fit(self, X: Any, y: Any) -> Self:
        self.jacobian_: Array | None = None
        self._names_out: Array | None = None
        self._with_errors = isinstance(X, Measurements)
        if not self._with_errors:
            self.transformer_ = clone(self.transformer).fit(X, y)
            validate_data(self, X, skip_check_array=True)
            return self

        values, _, missing = _load(X)
        record_columns(self, values.shape[1], X.feature_names)
        self._library = None if X.feature_names is None else X._library
        try:
            self.transformer_ = clone(self.transformer).fit(self._present(values), y)
        except ValueError as error:
            if not (missing.any() and "NaN" in str(error)):
                raise
            row, column = np.argwhere(missing)[0]
            raise ValueError(
                f"X is missing in row {row}, column {column}, and {self.transformer!r} cannot be "
                f"fitted with missing values. {_MISSING_REMEDY}"
            ) from error

        self._center, self._spread = _center_and_spread(values, missing)
        if X.feature_names is not None:
            self._names_out = self._find_names_out()
        if not self.linearize:
            self.jacobian_ = self._find_jacobian(np.where(missing, self._center, values))
        return self

    def transform(self, X: Any) -> Any:
        """Transform the values and their errors.

        Parameters
        ----------
        X : Measurements or array-like of shape (n_samples, n_features)
            `Measurements` if and only if `fit` was given `Measurements`.

        Returns
        -------
        Measurements or array-like of shape (n_samples, n_features_out)
            Of the same kind as X.
        """
        check_is_fitted(self, "transformer_")
        if isinstance(X, Measurements) != self._with_errors:
            # Plain values here may mean that their errors are bypassing this step by keyword.
            raise ValueError(
                "PropagateErrors needs Measurements in both fit and transform, or in neither. "
                "Pass Measurements(X, error_var), with error_var=0 for exact values."
            )
        if not self._with_errors:
            return self.transformer_.transform(X)

        check_columns(self, X.shape[1], X.feature_names)
        values, error_var, missing = _load(X)
        rows = np.where(missing, self._center, values)
        images = self._apply(rows)
        if self.jacobian_ is None:
            stds = np.where(missing, self._spread, np.sqrt(abs(variances_of(error_var))))
            jacobians = row_jacobians(self._apply, rows, stds, missing)
            self._require_finite(images, jacobians)
            self._require_row_by_row(rows, images)
        else:
            self._require_affine(rows, images, self.jacobian_)
            jacobians = self.jacobian_[None]
        if missing.any():
            images = np.where(self._missing_outputs(jacobians, missing), np.nan, images)

        result = Measurements(images, propagate(jacobians, error_var))
        result.feature_names, result.index, result._library = self._names_out, X.index, X._library
        return result

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the transformer's names for its outputs.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of the input features; by default those seen in `fit`.

        Returns
        -------
        ndarray of shape (n_features_out,)
            The names of the features of the output.
        """
        names = input_names(self, input_features)
        if self._names_out is not None:
            return self._names_out.copy()
        return self.transformer_.get_feature_names_out(names)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the transformer's output container. `Measurements` stay `Measurements`.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, default=None
            As for any scikit-learn transformer.

        Returns
        -------
        self
            This step.
        """
        for transformer in (self.transformer, getattr(self, "transformer_", self.transformer)):
            if hasattr(transformer, "set_output"):
                transformer.set_output(transform=transform)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.transformer)
        tags.input_tags = inner.input_tags
        tags.target_tags = inner.target_tags
        tags.transformer_tags = inner.transformer_tags or tags.transformer_tags
        return tags

    def _present(self, rows: Array) -> Any:
        """Return a copy of `rows` for the transformer, which may work in place."""
        if self._library is None:
            return rows.copy()
        return make_frame(self._library, rows.copy(), list(self.feature_names_in_))

    @np.errstate(all="ignore")  # a row outside the domain is reported by its number instead
    def _apply(self, rows: Array) -> Array:
        output = self.transformer_.transform(self._present(rows))
        images = as_numeric(output, f"The output of {type(self.transformer_).__name__}")
        return images.astype(np.float64, copy=False).reshape(len(rows), -1)

    @np.errstate(all="ignore")
    def _find_names_out(self) -> Array | None:
        try:
            return self.transformer_.get_feature_names_out(self.feature_names_in_)
        except AttributeError:  # FunctionTransformer(np.log) has only the columns it returns
            output = self.transformer_.transform(self._present(self._center[None]))
            return feature_names(column_labels(output))

    @np.errstate(all="ignore")
    def _find_jacobian(self, rows: Array) -> Array:
        # Probes on both sides of the data expose clipping now, in fit, where a search stops.
        probes = self._center + np.kron([[-2.0], [2.0]], np.diag(self._spread))
        rows = np.vstack([rows, probes])
        try:
            jacobian = secant_jacobian(self._apply, self._center, self._spread)
            images = self._apply(rows)
        except ValueError as error:  # an affine map has no edge to its domain
            raise self._not_affine() from error
        self._require_affine(rows, images, jacobian)
        return jacobian

    def _require_affine(self, rows: Array, images: Array, jacobian: Array) -> None:
        if departs_from_plane(
            self._apply, rows, images, jacobian, self._center, self._spread
        ).any():
            raise self._not_affine()

    def _not_affine(self) -> ValueError:
        return ValueError(
            f"{self.transformer!r} is not affine, so the errors cannot be propagated exactly. To "
            f"propagate them to first order, use PropagateErrors({self.transformer!r}, "
            "linearize=True)."
        )

    def _require_finite(self, images: Array, jacobians: Array) -> None:
        finite = np.isfinite(images) & np.isfinite(jacobians).all(axis=2)
        if not finite.all():
            raise ValueError(
                f"{self.transformer!r} has no finite value or derivative at row "
                f"{np.argwhere(~finite)[0, 0]} of X. Drop the row, or set the value that lies "
                "outside the transformer's domain to NaN."
            )

    def _require_row_by_row(self, rows: Array, images: Array) -> None:
        """Raise if a row's output depends on the other rows, which all moved at once."""
        alone = self._apply(rows[:1])
        if not np.allclose(alone, images[:1], atol=1e-5 * np.ptp(images, axis=0)):
            raise ValueError(
                f"{self.transformer!r} transforms a row differently alone and among others, so "
                "it has no derivative per row. Learn statistics of the data in fit, as "
                "StandardScaler does."
            )

    def _missing_outputs(self, jacobians: Array, missing: Array) -> Array:
        """Flag the outputs (n, m) that depend on a missing feature."""
        depends = jacobians != 0
        on_missing = (depends & missing[:, None, :]).any(axis=2)
        mixed = on_missing & (depends & ~missing[:, None, :]).any(axis=2)
        if mixed.any():
            row = np.argwhere(mixed)[0, 0]
            raise ValueError(
                f"X is missing in row {row}, column {np.argmax(missing[row])}, and "
                f"{self.transformer!r} mixes that feature with observed ones. {_MISSING_REMEDY}"
            )
        return on_missing


def _load(X: Measurements) -> tuple[Array, Array, Array]:
    """Return checked values with NaN where missing, finite errors, and the missing flags."""
    values = np.asarray(read_observations(X, None).values, dtype=np.float64)
    error_var = np.asarray(X.error_var, dtype=np.result_type(X.error_var.dtype, np.float32))
    # Before the errors are mixed, which could hide a negative variance in a positive sum.
    check_observations(values, error_var)
    missing = find_missing(values, error_var)
    return (
        np.where(missing, np.nan, values),
        np.where(np.isfinite(error_var), error_var, 0),
        missing,
    )


def _center_and_spread(values: Array, missing: Array) -> tuple[Array, Array]:
    """Return each feature's median and a positive measure of its range, both (d,)."""
    values = np.where(missing.all(axis=0), 0.0, values)
    low, center, high = np.nanquantile(values, [0, 0.5, 1], axis=0)
    spread = np.maximum(high - low, 1e-6 * abs(center))
    return center, np.where(spread > 0, spread, 1.0)
