"""The likelihood of w and y together.

A Gaussian y is one more measured value. Any other is a hidden value η, weighted by the density of
y, and so is treated as a value behind a limit is. Derivatives are taken by the joint mean and
covariance, and carried back to the parameters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.mixture import IMAGINARY_STEP
from .._core.protocol import count
from .._gaussian.kernels import by_entry, in_basis, matrix_sums, transform
from .._gaussian.lifted import LiftedTerms, Part, Shown, Subset, row_sums
from .._gaussian.limits import given_the_rest, show_rows, with_parts
from .._gaussian.measured import Measured
from .._glm.convolved import ByDispersion, convolved
from .._glm.family import Family, Responses
from .._linalg.basis import Basis
from .._linalg.packed import congruence, pack, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE
from .._typing import Array
from .line import Line


class Paired(NamedTuple):
    """A block's rows: the noisy covariates and then y, and the response with the exact covariates.

    In ``measured`` y is less its offset, or missing if it is not Gaussian.
    """

    measured: Measured
    response: Responses


def sheared(data: Measured, slopes: Array) -> Measured:
    """The rows of each run with y less its slopes (B, d) times w; see `Line.shear`."""
    matrices = np.tile(np.eye(len(data.values)), (len(slopes), 1, 1))
    matrices[:, -1, :-1] = -slopes
    values = (matrices @ data.values.swapaxes(0, 1)).swapaxes(0, 1)
    errors = (congruence(matrices) @ data.packed_errors().swapaxes(0, 1)).swapaxes(0, 1)
    return data._replace(values=values, independent_errors=None, correlated_errors=errors)


class LineSums(NamedTuple):
    """Sums (B, K, ...) over the rows, weighted by their memberships.

    Attributes
    ----------
    latent : GaussianSums or None
        Those of the true covariates.
    gradient
    coef_information
        Roughly that about β and γ.
    precision, squared_precision
        Σ P and Σ P² of the response given w.
    """

    counts: Array
    latent: Any
    gradient: Array
    coef_information: Array
    precision: Array
    squared_precision: Array


class Predictor(NamedTuple):
    """log f(w) under each component, and the mean and variance of η given w; each (K, B, n)."""

    log_density: Array
    mean: Array
    variance: Array


class Joint(NamedTuple):
    """The arguments of `show_rows` for some rows."""

    mean: Array
    spread: Array
    errors: Array
    data: Measured

    @classmethod
    def of(cls, line: Line, params: Array, rows: Paired) -> "Joint":
        (means, covariance), data = line.joint(params), rows.measured
        mean = means.transpose(3, 1, 0, 2) @ rows.response.design[:, 0]
        spread = by_entry(pack(covariance + SMALLEST_VARIANCE * np.eye(line.d + 1)))
        return cls(mean, spread, data.packed_errors(), data)

    def show(self) -> Shown:
        return show_rows(*self, independent=False)

    def without_y(self) -> tuple[Shown, Array, Array, Array]:
        """What w alone shows, and `given_the_rest` for y."""
        m, missing = len(self.mean), np.array(self.data.missing)
        missing[-1] = True
        shown = self._replace(data=self.data._replace(missing=missing, limit=None)).show()
        total = (self.spread + self.errors[:, None])[packed_index(m)]
        last = np.eye(m)[-1:, :, None, None, None]
        return shown, *given_the_rest(last, self.mean, total, shown.z, shown.precision)

    def predictor(self) -> Predictor:
        shown, _, mean, variance = self.without_y()
        return Predictor(shown.log_density, mean[0], variance[0, 0])


class LineTerms:
    """``family`` is None where y is among the measured values."""

    def __init__(
        self,
        line: Line,
        family: Family | None,
        params: Array,
        rows: Paired,
        basis: Callable[[], Basis],
    ) -> None:
        self.line, self.params, self.design = line, params, rows.response.design[:, 0]
        self.joint = Joint.of(line, params, rows)
        self.by_phi: ByDispersion | None = None
        if family is None:
            shown = self.joint.show()
        else:
            shown, directions, mean, variance = self.joint.without_y()
            phi = line.parts(params).dispersion.sum(axis=-1).T[..., None] + SMALLEST_VARIANCE
            eta = mean[0] + rows.response.offset
            integral, self.by_phi = convolved(family, eta, variance[0, 0], phi, rows.response)
            shown = with_parts(shown, [Part(Subset(), directions, integral)])
        self.shown, self.log_density, self._basis = shown, shown.log_density, basis

    def _gradients(self, weighted: Array) -> tuple[Array, Array, Array]:
        """The arguments of `Line.pull_back`."""
        z, precision = self.shown[1:3]
        scaled = (z * weighted).transpose(2, 1, 0, 3)
        excess = (
            scaled @ z.transpose(2, 1, 3, 0)
            - row_sums(precision, weighted)[..., packed_index(len(z))]
        )
        by_phi = count(weighted * (0 if self.by_phi is None else self.by_phi.slope))
        return (scaled @ self.design.T).mT, excess / 2, by_phi[..., None]

    def sums(self, weighted: Array) -> LineSums:
        line, (z, precision) = self.line, self.shown[1:3]
        parts, latent, of_y = line.parts(self.params), None, precision[-1] * weighted
        response = line.to_response @ self.design
        features = np.broadcast_to(response[:, None, None], (len(response), *weighted.shape))
        if line.d:
            lift = line.lift(parts)
            score = transform(lift, z)
            latent = matrix_sums(score, transform(congruence(lift), precision), weighted)
            true = (
                self.joint.mean[:-1]
                + transform(parts.spread, score)
                + line.origin[:, None, None, None]
            )
            features = np.concatenate([true, features])
        of_phi = precision[-1] if self.by_phi is None else self.by_phi.precision
        return LineSums(
            count(weighted),
            latent,
            line.pull_back(self.params, *self._gradients(weighted)),
            (features * of_y).transpose(2, 1, 0, 3) @ features.transpose(2, 1, 3, 0),
            count(weighted * of_phi),
            count(weighted * of_phi**2),
        )

    def _joint_derivatives(self, weighted: Array, basis: Basis) -> tuple[Array, Array]:
        """The scores and -Σ r H by Θ, packed C and any φ, in the working basis."""
        terms = LiftedTerms(self.shown, None, None, lambda: basis, diagonal=False)
        (z, precision), (r, n) = in_basis(basis.inverse, *self.shown[1:3]), self.design.shape
        m, e = len(z), len(precision)
        of_means, of_spread = slice(r * m), slice(r * m, r * m + e)
        scores = np.empty((of_spread.stop + (self.by_phi is not None), *weighted.shape))
        information = np.empty((*weighted.shape[1::-1], len(scores), len(scores)))

        # Each column of the design weights the derivatives by a constant mean.
        own = np.empty((m + e, *weighted.shape))
        blocks = [
            terms.derivatives(weighted * column, cast(Any, None), own) for column in self.design
        ]
        scores[of_means] = (self.design[:, None, None, None] * z).reshape(-1, *weighted.shape)
        scores[of_spread], information[..., of_spread, of_spread] = own[m:], blocks[0][..., m:, m:]
        between = np.concatenate([block[..., :m, m:] for block in blocks], axis=-2)
        information[..., of_means, of_spread], information[..., of_spread, of_means] = (
            between,
            between.mT,
        )
        among = (precision * weighted) @ (self.design[:, None] * self.design).reshape(-1, n).T
        among = among[packed_index(m)].reshape(m, m, *weighted.shape[:2], r, r)
        information[..., of_means, of_means] = among.transpose(3, 2, 4, 0, 5, 1).reshape(
            *weighted.shape[1::-1], r * m, -1
        )

        if self.by_phi is not None:
            scores[-1], by_mean, twice, by_itself, _ = self.by_phi
            along = transform(basis.inverse, self.shown.parts[0].directions[0])
            by_means = (self.design[:, None, None, None] * along * by_mean).reshape(
                -1, *weighted.shape
            )
            by_spread = terms.by_spread(along, 2 * by_mean * z + twice * along, e)
            mixed = -row_sums(np.concatenate([by_means, by_spread, [by_itself]]), weighted)
            information[..., -1, :] = information[..., -1] = mixed
        return scores, information

    def derivatives(self, weighted: Array, sums: LineSums, scores: Array) -> Array:
        basis, line = self._basis(), self.line
        joint_scores, information = self._joint_derivatives(weighted, basis)

        # The map to the joint parameters is a polynomial, so an imaginary step differentiates it.
        moved = self.params + 1j * IMAGINARY_STEP * np.eye(len(scores))[:, None, None]
        means, covariance = (part.imag / IMAGINARY_STEP for part in line.joint(moved))
        columns = [
            (means @ basis.forward).reshape(*moved.shape[:3], -1),
            pack(basis.forward.mT @ covariance @ basis.forward),
        ]
        if self.by_phi is not None:
            columns.append(line.parts(moved).dispersion.imag / IMAGINARY_STEP)
        slopes = np.moveaxis(np.concatenate(columns, axis=-1), 0, -2)
        bends = line.pull_back(moved, *self._gradients(weighted)).imag / IMAGINARY_STEP
        scores[:] = transform(slopes, joint_scores)
        return slopes @ information @ slopes.mT - np.moveaxis(bends, 0, -1)
