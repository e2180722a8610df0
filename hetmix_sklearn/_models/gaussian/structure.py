"""The four covariance types: how their parameters are stored, and the attributes that show them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import diagonal, pack, packed_index
from ..._engine.core.table import SHARED, Attribute, Constraint, Role
from ..._typing import Array, Arrays

# Fitted tails stop at so many degrees of freedom, where no sample tells them from normal ones.
_MOST_DOF = 1e4
TAIL_WEIGHT = Attribute(
    "tail_weight", (), "tail weight", Role.SCALE, constraint=Constraint.POSITIVE, owner=SHARED
)


def dof_of(tail_weight: Any) -> Any:
    """ν, which is about the inverse square of the weight of the tails."""
    return 1 / (tail_weight**2 + 1 / _MOST_DOF)


class Parameters(NamedTuple):
    """Views of the means (..., d), packed spreads (..., e), and what is fitted of the errors.

    That ``scale`` (..., 0 to 2) holds a factor on them, and then the τ of `Structure.dof`.
    """

    means: Array
    spreads: Array
    scale: Array


@dataclass(frozen=True)
class Structure:
    """How a covariance type is stored, and which sums it pools.

    A component's covariance is G blocks of s × s: one of d × d for "full" and "tied", d of
    1 × 1 for "diag", and one of 1 × 1 for "spherical".
    """

    name: str
    n_features: int
    shared_means: bool = False
    fits_error_scale: bool = False
    fits_tails: bool = False

    @property
    def n_scales(self) -> int:
        return self.fits_error_scale + self.fits_tails

    def error_factor(self, params: Array) -> float:
        """The factor on the errors in one fit (K, q): its scale, or 1 if it has none."""
        return self.split(params).scale[0, : self.fits_error_scale].prod()

    def tail_weight(self, params: Array) -> Array:
        """τ/2 (..., K). So normal errors are an ordinary point, τ = 0, and a start is ν = 4."""
        return self.split(params).scale[..., -1] / 2

    def dof(self, params: Array) -> Array:
        """The fitted ν (..., K)."""
        return dof_of(self.tail_weight(params))

    def scales(self, estimates: Arrays) -> Array:
        """The `Parameters.scale` that the estimates of one fit stand for."""
        root = 2 * estimates.get("tail_weight", 0)
        return np.array([estimates.get("error_scale", 1), root])[
            [self.fits_error_scale, self.fits_tails]
        ]

    @property
    def is_matrix(self) -> bool:
        return self.name in ("full", "tied") and self.n_features > 1

    @property
    def tied(self) -> bool:
        return self.name == "tied"

    @property
    def spherical(self) -> bool:
        return self.name == "spherical"

    def layout(self, n_components: int) -> Layout:
        """A component's mean, its packed covariance, and the error scale if that is fitted."""
        mean = Segment("mean", self.n_features, self.shared_means)
        scale = Segment("error_scale", self.n_scales, shared=True)
        return Layout(n_components, (mean, Segment("spread", self.width, self.tied), scale))

    def split(self, params: Array) -> Parameters:
        """Name the segments of parameters (..., q). Nothing else needs to know their places."""
        d = self.n_features
        end = d + self.width
        scale = params[..., end : end + self.n_scales]
        return Parameters(params[..., :d], params[..., d:end], scale)

    def slopes(self, params: Array) -> Array:
        """A view of the coefficients of any covariates, which follow the other parameters."""
        return params[..., self.n_features + self.width + self.n_scales :]

    def join(self, fixed: Array, means: Array, spreads: Array, scale: Array | float = 1.0) -> Array:
        """Parameters from means (B, K, d), packed spreads (B, K or 1, ...) and ``fixed``."""
        params = np.zeros((*means.shape[:2], fixed.shape[-1]))
        own = self.split(params)
        own.means[:] = means[:, :1] if self.shared_means else means
        own.spreads[:] = spreads.reshape(*spreads.shape[:2], -1)
        own.scale[:] = scale
        return np.where(np.isnan(fixed), params, fixed)

    @property
    def width(self) -> int:
        """The length e of a packed spread."""
        d = self.n_features
        return d * (d + 1) // 2 if self.is_matrix else d if self.name == "diag" else 1

    def blocks(self, packed: Array) -> Array:
        """Parameters or per-feature sums (..., e) as (..., G, s, s)."""
        if self.is_matrix:
            return packed[..., None, packed_index(self.n_features)]
        return packed[..., None, None]

    def vectors(self, per_feature: Array) -> Array:
        """Reshape (..., d) to (..., G, s), to go with `blocks` of sums."""
        return per_feature[..., None, :] if self.is_matrix else per_feature[..., None]

    def pool(self, sums: Array) -> Array:
        """Add (B, K, G, ...) over the components or features that share a spread."""
        if self.tied:
            return sums.sum(axis=1, keepdims=True)
        return sums.sum(axis=2, keepdims=True) if self.spherical else sums

    def distinct(self, per_component: Array) -> Array:
        """Drop the repeats of a tied covariance from (B, K, ...)."""
        return per_component[:, :1] if self.tied else per_component

    def variances(self, packed: Array) -> Array:
        """The diagonals (..., d) of packed spreads."""
        if self.is_matrix:
            return packed[..., diagonal(packed_index(self.n_features))]
        return packed.repeat(self.n_features // self.width, axis=-1)

    def matrices(self, packed: Array) -> Array:
        """Unpack spreads (..., e) to (..., d, d)."""
        if self.is_matrix:
            return packed[..., packed_index(self.n_features)]
        return packed[..., None] * np.eye(self.n_features)

    def packed(self, matrices: Array) -> Array:
        """Pack spreads (..., d, d) to (..., e)."""
        return pack(matrices) if self.is_matrix else diagonal(matrices)[..., : self.width]

    def shape(self, n_components: int) -> tuple[int, ...]:
        """The shape of ``covariances_``, as in scikit-learn."""
        k = n_components
        d = self.n_features
        return {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}[self.name]

    def to_attribute(self, packed: Array) -> Array:
        """Unpack spreads (..., K, e) to the shape of ``covariances_``."""
        if self.tied:
            return self.matrices(packed[..., 0, :])
        if self.name == "full":
            return self.matrices(packed)
        return packed if self.name == "diag" else packed[..., 0]

    def from_attribute(self, covariances: Array, n_components: int) -> Array:
        """Pack arrays of the shape of ``covariances_`` to (..., K, e)."""
        if self.tied:
            covariances = np.repeat(covariances[..., None, :, :], n_components, axis=-3)
        if self.name in ("full", "tied"):
            return self.packed(covariances)
        return covariances if self.name == "diag" else covariances[..., None]


def gaussian_attributes(
    structure: Structure,
    n_components: int,
    free_means: ArrayLike,
    free_covariances: ArrayLike,
    free_scale: ArrayLike,
) -> tuple[Attribute, ...]:
    """Means, standard deviations and covariances. A summary shows a variance by its root."""
    shape = (n_components, structure.n_features)
    tied = structure.tied
    spherical = structure.spherical
    component, feature = np.indices(shape, sparse=True)
    owner = SHARED if tied else None
    above = np.array(False)
    positive = np.array(True)
    if structure.is_matrix:
        row, column = np.indices(shape[1:] * 2)
        above = row < column
        positive = row == column
    means = Attribute("means", shape, "mean[{}]", Role.LOCATION, free_means)
    if structure.shared_means:
        means = replace(
            means, free=(component == 0) & free_means, owner=SHARED, listed=component == 0
        )
    scale = Attribute(
        "error_scale", (), "error scale", Role.SCALE, free_scale, Constraint.POSITIVE, SHARED
    )
    return (
        means,
        Attribute(
            "variances",
            shape,
            "std" if spherical else "std[{}]",
            Role.SPREAD,
            free=False,
            constraint=Constraint.POSITIVE,
            owner=owner,
            listed=component == 0 if tied else feature == 0 if spherical else True,
            root="stds",
        ),
        Attribute(
            "covariances",
            structure.shape(n_components),
            "cov[{}, {}]",
            Role.SPREAD,
            free=free_covariances,
            constraint=np.where(positive, Constraint.POSITIVE, Constraint.NONE),
            owner=owner,
            listed=above,
            symmetric=structure.is_matrix,
        ),
        *[scale] * structure.fits_error_scale,
        *[TAIL_WEIGHT] * structure.fits_tails,
    )
