"""The pipeline step that carries errors through a transformer."""

import copy
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .._saving import Saved
from .._typing import Array
from .carry import carry_measurements
from .checks import find_missing, refuse_placeholders, variances_of
from .containers import as_numeric, make_frame
from .derivatives import MISSING_REMEDY, Map, center_and_spread
from .fields import Incomplete, without_limits
from .labels import check_columns, column_labels, feature_names, input_names, record_columns
from .laws import curved
from .measurements import Measurements, labelled
from .observations import Observations, read_observations


class BasePropagateErrors(
    Saved, MetaEstimatorMixin, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None
):  # type: ignore[call-arg]
    """The methods of `hetmix_sklearn.PropagateErrors`."""

    transformer: Any
    linearize: bool

    jacobian_: Array | None
    _names_out: Any
    _with_errors: bool
    transformer_: Any

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit the transformer on the values, y and the `params` it requests, and find its matrix A.

        Memory maps and Dask arrays are read into memory.
        """
        self._fit(X, y, self._routed("fit", params), "fit")
        return self

    def fit_transform(self, X: Any, y: Any = None, **params: Any) -> Any:
        """`fit`, then `transform`. Data without errors take the transformer's own shortcut."""
        params = self._routed("fit_transform", params)
        if not isinstance(X, Measurements) and hasattr(self.transformer, "fit_transform"):
            return self._fit(X, y, params, "fit_transform")
        self._fit(X, y, params, "fit")
        return self.transform(X)

    def _fit(self, X: Any, y: Any, params: dict[str, Any], method: str) -> Any:
        if not isinstance(self.linearize, bool | np.bool_):
            raise ValueError(f"linearize must be True or False, got {self.linearize!r}.")
        # On a copy: half a fit, with no matrix A, would pass for one with linearize=True.
        new = copy.copy(self)
        output = None
        new.transformer_ = clone(self.transformer)
        new.jacobian_ = None
        new._names_out = None
        new._with_errors = isinstance(X, Measurements)
        if new._with_errors:
            new._fit_measurements(X, y, params)
        else:
            output = getattr(new.transformer_, method)(X, y, **params)
            validate_data(new, X, skip_check_array=True)
        self.__dict__ = new.__dict__
        return output

    def _fit_measurements(self, X: Measurements, y: Any, params: dict[str, Any]) -> None:
        names = X.feature_names
        observations = read_observations(X, None).with_limit_var(None)
        self._limit_var = observations.limit_var
        values, error_var, fields = _load(observations)
        seen = without_limits(values, fields.sides())
        refuse_placeholders(lambda scan: [scan(seen, error_var, None, 0)], names)
        record_columns(self, values.shape[1], names)
        self._library = X._library
        self._units = X._units
        try:
            self.transformer_.fit(make_frame(self._library, values, names), y, **params)
        except ValueError as error:
            if not (np.isnan(values).any() and "NaN" in str(error)):
                raise
            row, column = np.argwhere(np.isnan(values))[0]
            raise ValueError(
                f"X is missing in row {row}, column {column}, and {self.transformer!r} cannot be "
                f"fitted with missing values. {MISSING_REMEDY}"
            ) from error

        self._center, self._spread = center_and_spread(values)
        if names is not None:
            try:
                self._names_out = self.transformer_.get_feature_names_out(names)
            except AttributeError:  # FunctionTransformer(np.log) has only the columns it returns
                output = self._call("transform", names, self._center[None])
                self._names_out = feature_names(column_labels(output))
        if self.linearize:
            # A value with a law of its own does not follow by its slope.
            variances = variances_of(error_var) * ~curved(fields)
            self._forward().require_straight(values, variances)
        else:
            self.jacobian_ = self._forward().find_matrix(values)

    def transform(self, X: Any, **params: Any) -> Any:
        """Transform the values and their errors. X is `Measurements` if and only if `fit`'s was."""
        check_is_fitted(self, "transformer_")
        if isinstance(X, Measurements) != self._with_errors:
            # Plain values here may mean that their errors are bypassing this step by keyword.
            raise ValueError(
                "PropagateErrors needs Measurements in both fit and transform, or in neither. "
                "Pass Measurements(X, error_var), with error_var=0 for exact values."
            )
        params = self._routed("transform", params)
        if not self._with_errors:
            return self.transformer_.transform(X, **params)
        if params:
            raise ValueError(f"Errors cannot follow a transform that depends on {list(params)}.")
        check_columns(self, X.shape[1], X.feature_names)
        observations = read_observations(X, None, self._units).with_limit_var(self._limit_var)
        carried = carry_measurements(self._forward(), *_load(observations))
        return labelled(
            *carried, feature_names=self._names_out, index=X.index, _units=None, _library=X._library
        )

    @available_if(lambda self: hasattr(self.transformer, "inverse_transform"))
    def inverse_transform(self, X: Any) -> Any:
        """Take `Measurements`, or plain values such as ``means_``, back to the units of `fit`."""
        check_is_fitted(self, "transformer_")
        if not isinstance(X, Measurements):
            return self.transformer_.inverse_transform(X)
        if not self._with_errors:
            raise ValueError("PropagateErrors was fitted without errors. Fit it on Measurements.")
        forward: Any = self._forward()
        center = forward.function(self._center[None])[0]
        has_names = X.feature_names is None or np.array_equal(X.feature_names, self._names_out)
        if X.shape[1] != len(center) or not has_names:
            raise ValueError(f"X must have the {len(center)} features that transform returns.")
        values, error_var, fields = _load(read_observations(X, None))
        spread = center_and_spread(values)[1]
        back = Map(forward.inverse, forward.function, self.transformer, center, spread)
        if self.jacobian_ is not None:
            back = back._replace(spread=np.maximum(spread, abs(self.jacobian_) @ self._spread))
            back = back._replace(matrix=back.find_matrix(values))
        carried = carry_measurements(back, values, error_var, fields)
        names = getattr(self, "feature_names_in_", None)
        return labelled(
            *carried, feature_names=names, index=X.index, _units=self._units, _library=X._library
        )

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the transformer's names for its outputs, given those of its inputs."""
        names = input_names(self, input_features)
        if self._names_out is not None:
            return self._names_out.copy()
        return self.transformer_.get_feature_names_out(names)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the transformer's output container. `Measurements` stay `Measurements`."""
        for transformer in (self.transformer, getattr(self, "transformer_", self.transformer)):
            if hasattr(transformer, "set_output"):
                transformer.set_output(transform=transform)
        return self

    def get_metadata_routing(self) -> MetadataRouter:
        """Request whatever the transformer requests."""
        mapping = MethodMapping()
        for method in ("fit", "fit_transform", "transform"):
            mapping.add(caller=method, callee=method)
        return MetadataRouter(owner=self).add(transformer=self.transformer, method_mapping=mapping)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = get_tags(self.transformer)
        tags.input_tags = inner.input_tags
        tags.target_tags = inner.target_tags
        tags.transformer_tags = inner.transformer_tags or tags.transformer_tags
        return tags

    def _routed(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        if not get_config()["enable_metadata_routing"]:
            return params
        return process_routing(self, method, **params).transformer[method]

    @np.errstate(all="ignore")  # a row outside the domain is reported by its number instead
    def _call(self, method: str, names: Array | None, rows: Array) -> Any:
        return getattr(self.transformer_, method)(make_frame(self._library, rows, names))

    def _images(self, method: str, names: Array | None, rows: Array) -> Array:
        output = self._call(method, names, rows)
        images = as_numeric(output, f"The output of {type(self.transformer_).__name__}")
        return images.astype(np.float64, copy=False).reshape(len(rows), -1)

    def _forward(self) -> Map:
        function = partial(self._images, "transform", getattr(self, "feature_names_in_", None))
        inverse = None
        if hasattr(self.transformer_, "inverse_transform"):
            inverse = partial(self._images, "inverse_transform", self._names_out)
        return Map(function, inverse, self.transformer, self._center, self._spread, self.jacobian_)


def _load(observations: Observations) -> tuple[Array, Array, Incomplete]:
    """Return checked values, with NaN where missing, and finite errors."""
    values, errors, fields = observations.in_memory()
    error_var = errors.astype(np.result_type(errors.dtype, np.float32), copy=False)
    values = values.astype(np.float64, copy=False)
    if np.isfinite(error_var).all():
        return values, error_var, fields
    values = np.where(find_missing(values, error_var), np.nan, values)
    return values, np.where(np.isfinite(error_var), error_var, 0), fields
