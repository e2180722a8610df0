"""The attributes of Gaussian components."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from .._core.table import SHARED, Attribute, Constraint, Role
from .structure import Structure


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
    )
