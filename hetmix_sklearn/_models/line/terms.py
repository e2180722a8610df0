"""The likelihood of w and y together.

A Gaussian y is one more measured value. Any other is a hidden value η, weighted by the density of
y, and so is treated as a value behind a limit is. Derivatives are taken by the joint mean and
covariance, and carried back to the parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import map_arrays
from ..._engine.core.charts import Basis
from ..._engine.core.matrices import SMALLEST_VARIANCE, congruence, pack, packed_index
from ..._engine.core.mixture import IMAGINARY_STEP
from ..._engine.core.protocol import count
from ..._typing import Array
from ..gaussian.kernels import by_entry, in_basis, matrix_sums, transform
from ..gaussian.lifted import (
    LiftedTerms,
    Part,
    Shown,
    Subset,
    given_the_rest,
    row_sums,
    show_rows,
    with_parts,
)
from ..gaussian.measured import Measured
from ..glm.components import dispersion_basis
from ..glm.convolved import ByDispersion, convolved
from ..glm.family import Family
from .parameters import Line, Paired


def sheared(data: Measured, slopes: Array) -> Measured:
    """The rows of each run, with y less its slopes (B, d) times w; see `Line.shear`."""
    matrices = np.tile(np.eye(len(data.values)), (len(slopes), 1, 1))
    matrices[:, -1, :-1] = -slopes
    values = matrices @ data.values.swapaxes(0, 1)
    errors = congruence(matrices) @ data.packed_errors().swapaxes(0, 1)
    return Measured(values.swapaxes(0, 1), None, errors.swapaxes(0, 1), data.missing, data.limit)


class LineSums(NamedTuple):
    """Sums (B, K, ...) over the rows, weighted by their memberships.

    Attributes
    ----------
    latent : GaussianSums or None
        The sums of the true covariates, if any are noisy.
    gradient
    coef_information
        Roughly the information about β and γ.
    precision, squared_precision
        Σ P and Σ P² of the response given w.
    """

    counts: Array
    latent: Any
    gradient: Array
    coef_information: Array
    precision: Array
    squared_precision: Array

    def pooled(self) -> "LineSums":
        """The sums (B, 1, ...) over all components, for the parameters that they share."""
        return map_arrays(lambda array: array.sum(axis=1, keepdims=True), self)

    @property
    def phi_basis(self) -> Basis:
        return dispersion_basis(self.precision, self.squared_precision, self.counts)


class Predictor(NamedTuple):
    """What w alone shows, and the `Part.directions`, mean and variance (K, B, n) of η given w."""

    shown: Shown
    directions: Array
    mean: Array
    variance: Array


class Joint(NamedTuple):
    """The distribution of (w, η) in some rows, as `show_rows` takes it."""

    mean: Array
    spread: Array
    errors: Array
    data: Measured

    @classmethod
    def of(cls, line: Line, params: Array, rows: Paired) -> "Joint":
        means, covariance = line.joint(params)
        mean = means.transpose(3, 1, 0, 2) @ rows.response.matrix
        spread = by_entry(pack(covariance + SMALLEST_VARIANCE * np.eye(len(mean))))
        return cls(mean, spread, rows.measured.packed_errors(), rows.measured)

    @property
    def total(self) -> Array:
        """The covariance (m, m, K, B, n) with the errors."""
        return (self.spread + self.errors[:, None])[packed_index(len(self.mean))]

    def predictor(self) -> Predictor:
        missing = np.array(self.data.missing)
        missing[-1] = True
        without_y = self.data._replace(missing=missing, limit=None)
        shown = show_rows(self.mean, self.spread, self.errors, without_y, independent=False)
        last = np.eye(len(missing))[-1:, :, None, None, None]
        directions, mean, variance = given_the_rest(
            last, self.mean, self.total, shown.z, shown.precision
        )
        return Predictor(shown, directions, mean[0], variance[0, 0])


class LineTerms:
    """The `Terms` of `Paired` rows. ``family`` is None where y is among the measured values."""

    def __init__(
        self,
        line: Line,
        family: Family | None,
        params: Array,
        rows: Paired,
        working_basis: Callable[[], Basis],
    ) -> None:
        self.line = line
        self.params = params
        self.design = rows.response.matrix
        self.working_basis = working_basis
        self.joint = Joint.of(line, params, rows)
        self.by_phi: ByDispersion | None = None
        if family is None:
            self.shown = show_rows(*self.joint, independent=False)
        else:
            shown, directions, mean, variance = self.joint.predictor()
            phi = line.parts(params).dispersion.sum(axis=-1).T[..., None] + SMALLEST_VARIANCE
            eta = mean + rows.response.offset
            integral, self.by_phi = convolved(family, eta, variance, phi, rows.response)
            self.shown = with_parts(shown, [Part(Subset(), directions, integral)])
        self.log_density = self.shown.log_density

    def _gradient(self, params: Array, weighted: Array) -> Array:
        """The gradient by the joint parameters, pulled back at ``params``."""
        _, z, precision, _ = self.shown
        scaled = (z * weighted).swapaxes(0, 2)
        expected = row_sums(precision, weighted)[..., packed_index(len(z))]
        excess = scaled @ z.swapaxes(0, 2).mT - expected
        by_phi = count(weighted * self.by_phi.slope)[..., None] if self.by_phi else 0
        return self.line.pull_back(params, (scaled @ self.design.T).mT, excess / 2, by_phi)

    def sums(self, weighted: Array) -> LineSums:
        line = self.line
        _, z, precision, _ = self.shown
        parts = line.parts(self.params)
        lift = line.lift(parts)
        score = transform(lift, z)
        latent = None
        if line.d:
            latent = matrix_sums(score, transform(congruence(lift), precision), weighted)

        # The design of η, with the expected true covariates in the place of the noisy ones.
        true = self.joint.mean[:-1] + transform(parts.spread, score)
        design = np.empty((*weighted.shape[1::-1], line.d + len(line.to_response), z.shape[-1]))
        design[:, :, : line.d] = true.swapaxes(0, 2) + line.origin[:, None]
        design[:, :, line.d :] = line.to_response @ self.design
        of_y = (precision[-1:] * weighted).swapaxes(0, 2)
        of_phi = self.by_phi.precision if self.by_phi else precision[-1]
        return LineSums(
            counts=count(weighted),
            latent=latent,
            gradient=self._gradient(self.params, weighted),
            coef_information=design * of_y @ design.mT,
            precision=count(weighted * of_phi),
            squared_precision=count(weighted * of_phi**2),
        )

    def _by_means(self, by_mean: Array) -> Array:
        """Derivatives (r m, K, B, n) by Θ, from those (m, K, B, n) by each row's mean."""
        return (self.design[:, None, None, None] * by_mean).reshape(-1, *by_mean.shape[1:])

    def _joint_derivatives(
        self, weighted: Array, sums: LineSums, basis: Basis
    ) -> tuple[Array, Array]:
        """The scores and -Σ r H by Θ, packed C and any φ, in the working basis."""
        terms = LiftedTerms(self.shown, None, None, lambda: basis, diagonal=False)
        z, precision = in_basis(basis.inverse, *terms.full)
        m = len(z)

        # Each column of the design weights the derivatives by a constant mean. Those give the
        # information between Θ and C; that among the entries of Θ needs each pair of columns.
        own = np.empty((m + len(precision), *weighted.shape))
        blocks = [terms.derivatives(weighted * column, sums.latent, own) for column in self.design]
        between = np.concatenate([block[..., :m, m:] for block in blocks], axis=-2)
        r = len(self.design)
        pairs = (self.design[:, None] * self.design).reshape(r * r, -1)
        among = (precision * weighted @ pairs.T)[packed_index(m)]
        among = among.reshape(*among.shape[:-1], r, r)
        among = np.einsum("ijkbst->bksitj", among).reshape(*between.shape[:-1], -1)
        information = np.block([[among, between], [between.mT, blocks[0][..., m:, m:]]])
        scores = [self._by_means(z), own[m:]]

        if self.by_phi:
            slope, by_mean, twice_by_mean, by_itself, _ = self.by_phi
            scores.append(slope[None])
            along = transform(basis.inverse, self.shown.parts[0].directions[0])
            pull = 2 * by_mean * z + twice_by_mean * along
            by_spread = terms.by_spread(along, pull, len(precision))
            mixed = np.concatenate([self._by_means(along) * by_mean, by_spread, [by_itself]])
            information = np.pad(information, [(0, 0), (0, 0), (0, 1), (0, 1)])
            information[..., -1, :] = information[..., -1] = -row_sums(mixed, weighted)
        return np.concatenate(scores), information

    def derivatives(self, weighted: Array, sums: LineSums, scores: Array) -> Array:
        basis = self.working_basis()
        joint_scores, information = self._joint_derivatives(weighted, sums, basis)

        # The map to the joint parameters is a polynomial, so an imaginary step differentiates it.
        moved = self.params + 1j * IMAGINARY_STEP * np.eye(len(scores))[:, None, None]
        means, covariance = self.line.joint(moved)
        columns = [
            (means.imag @ basis.forward).reshape(*moved.shape[:3], -1),
            pack(basis.forward.mT @ covariance.imag @ basis.forward),
        ]
        if self.by_phi:
            columns.append(self.line.parts(moved.imag).dispersion)
        slopes = np.moveaxis(np.concatenate(columns, axis=-1), 0, -2) / IMAGINARY_STEP
        bends = self._gradient(moved, weighted).imag / IMAGINARY_STEP
        scores[:] = transform(slopes, joint_scores)
        return slopes @ information @ slopes.mT - np.moveaxis(bends, 0, -1)
