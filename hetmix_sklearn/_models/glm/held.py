"""Fixed intercepts and coefficients: linear constraints on the coefficients of a design."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import orth

from ..._data.containers import as_numeric
from ..._data.labels import row_index
from ..._data.shapes import in_feature_order
from ..._engine.core.matrices import SMALLEST_PIVOT
from ..._typing import Array, Arrays


def _read(estimator: Any, key: str, shape: tuple[int, ...], names: Any) -> Array:
    """The parameter that fixes an attribute, in its shape. Axes of length 1 may be left out.

    One row of coefficients serves all components.
    """
    name = f"fixed_{key}"
    if (value := getattr(estimator, name)) is None:
        return np.full(shape, np.nan)
    if key == "coef" and names is not None and np.ndim(value) == 1 and row_index(value) is not None:
        value = value.to_frame().T
    array = np.array(as_numeric(in_feature_order(value, name, names), name), dtype=float)
    is_for_all = key == "coef" and array.shape == shape[-1:]
    if array.ndim and not is_for_all and array.squeeze().shape != np.empty(shape).squeeze().shape:
        raise ValueError(f"{name} must have shape {shape}, like {key}_, got {array.shape}.")
    if np.isinf(array).any():
        raise ValueError(f"{name} must be finite, or NaN for what is free, got {value!r}.")
    return np.resize(array, shape)


class Held(NamedTuple):
    """Flat coefficients (P,) may differ from ``origin`` only at right angles to ``across`` (P, m).

    ``values`` holds the user's ``"intercept"`` and ``"coef"``, with NaN for what is free.
    """

    values: Arrays
    origin: Array
    across: Array

    @classmethod
    def read(
        cls,
        estimator: Any,
        to_user: Callable[[Array], Arrays],
        size: int,
        aliased: Arrays,
        names: Any,
    ) -> "Held | None":
        """Read the estimator's parameters; None if they fix nothing.

        ``to_user`` is the affine map from flat coefficients (B, size) to the two attributes.
        """
        if estimator.fixed_intercept is None and estimator.fixed_coef is None:
            return None
        # The real part is the value at 0, and the imaginary parts are the slopes.
        mapped = to_user(1j * np.eye(size))
        values = {
            "intercept": _read(estimator, "intercept", mapped["intercept"].shape[1:], None),
            "coef": _read(estimator, "coef", mapped["coef"].shape[1:], names),
        }
        equations = []
        for key, given in values.items():
            fixed = ~np.isnan(given)
            found = mapped[key][:, fixed]
            lengths = np.linalg.norm(found.imag, axis=0)
            if (fixed & aliased[key]).any() or not lengths.all():
                raise ValueError(
                    f"fixed_{key} holds a value for a term that is not in the model, or that is "
                    "constant or collinear. Write NaN for it. A known effect can go in offset."
                )
            equations.append(np.vstack([found.imag, given[fixed] - found[0].real]) / lengths)
        *slopes, targets = np.hstack(equations)
        if not targets.size:
            return None
        origin = np.linalg.lstsq(np.transpose(slopes), targets, SMALLEST_PIVOT)[0]
        return cls(values, origin, orth(slopes, SMALLEST_PIVOT))

    @property
    def masks(self) -> Arrays:
        """Which entries of each attribute are fixed."""
        return {key: np.array(~np.isnan(given)) for key, given in self.values.items()}

    @property
    def n_fixed(self) -> int:
        return self.across.shape[1]

    def nearest(self, flat: Array) -> Array:
        """The coefficients (..., P) that meet the constraints, nearest to these."""
        return flat - (flat - self.origin) @ self.across @ self.across.T

    def narrowed(self, root: Array) -> Array:
        """The root F (B, ·, ·) of a covariance F F', given the constraints on its first P rows."""
        closed = np.linalg.qr(root[:, : len(self.origin)].mT @ self.across).Q
        return root - root @ closed @ closed.mT

    def exact(self, estimates: Arrays) -> Arrays:
        """The estimates with the fixed values as they were given, to the last digit."""
        return estimates | {
            key: np.where(np.isnan(given), estimates[key], given)
            for key, given in self.values.items()
        }


def free_axes(held: Held | None, index: Array) -> Array:
    """Orthonormal axes (K, r, r) of the coefficients at ``index`` (K, r); 0 for what is held."""
    across = held.across[index] if held else np.zeros((*index.shape, 0))
    closed, axes = np.linalg.eigh(across @ across.mT)
    return axes * (closed[:, None] < 0.5)
