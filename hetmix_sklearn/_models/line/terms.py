"""The terms of a line, from those of the Gaussian model of x and ε.

All parameters but β are that model's own. β is in its projection, so a change of β_j acts as if ε
took up that share of x_j.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import map_arrays
from ..._engine.core.charts import Basis
from ..._engine.core.matrices import packed_index
from ..._engine.core.protocol import count
from ..._typing import Array
from ..gaussian.components import GaussianComponents
from ..gaussian.kernels import GaussianSums, in_basis, matrix_sums
from ..gaussian.lifted import Shown, derivatives_along, row_sums, stacked, times
from ..gaussian.tracks import Tracks
from ..glm.components import dispersion_basis
from ..glm.convolved import ByDispersion
from .parameters import Line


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
    spread_metric
        As in `SlopeSums`, or None.
    scale_score, scale_information
        As in `GaussianSums`, for fitted tails.
    """

    counts: Array
    latent: Any
    gradient: Array
    coef_information: Array
    precision: Array
    squared_precision: Array
    spread_metric: Any
    scale_score: Any = None
    scale_information: Any = None

    def pooled(self) -> "LineSums":
        """The sums (B, 1, ...) over all components, for the parameters that they share."""
        return map_arrays(lambda array: array.sum(axis=1, keepdims=True), self)

    @property
    def phi_basis(self) -> Basis:
        return dispersion_basis(self.precision, self.squared_precision, self.counts)


def _products(left: Array, right: Array) -> Array:
    """The products of matrices (., m, m, ...), one of which may have a first axis of 1."""
    return np.einsum("qab...,qbc...->qac...", left, right)


@dataclass
class LineTerms:
    """The `Terms` of a line, from the `TrackTerms` that its ``joint`` components ``found``.

    ``by_phi`` is for a dispersion that is no variance. It goes with the last part of those terms.
    """

    line: Line
    joint: GaussianComponents
    found: Any
    by_phi: ByDispersion | None = None

    def __post_init__(self) -> None:
        self.log_density = self.found.log_density

    @cached_property
    def per_row(self) -> tuple[Array, Array]:
        """z and packed P among (x, ε). Each run has one projection for all rows."""
        lift = self.found.inner.lift
        matrices = None if lift is None else lift[..., 0].transpose(3, 2, 0, 1)
        return in_basis(matrices, self.found.shown.z, self.found.shown.precision)

    @cached_property
    def _means(self) -> Array:
        """The means (d, K, B, n) of x."""
        return self.found.tracks.means[:-1]

    @cached_property
    def true_values(self) -> Array:
        """The expected x (d, K, B, n), given the row."""
        return self._means + times(self.found.tracks.covariances[:-1], self.per_row[0])

    @property
    def regressors(self) -> Array:
        """What β and γ multiply (., K, B, n), with the expected x."""
        return self.line.regressors(self.true_values, self.found.tracks.data.mean_design)

    def sums(self, weighted: Array) -> LineSums:
        line = self.line
        z, precision = self.per_row
        data = self.found.tracks.data
        slopes = [row_sums(z[:, None] * data.mean_design[1:, None], weighted)]
        if data.spread_design is None:
            sums = matrix_sums(z, precision, weighted)
        else:
            inner = replace(
                self.found.inner, shown=Shown(self.log_density, z, precision), lift=None
            )
            sums = replace(self.found, inner=inner).sums(weighted)
            slopes.append(sums.slopes.by_spreads)
        flat = (each.reshape(*sums.counts.shape, -1) for each in slopes)
        gradient = np.concatenate([self.joint.gradient(sums), *flat], axis=-1) @ line.placement.T
        of_y = precision[-len(z) :]
        by_slope = z[-1] * self.true_values - times(self.found.tracks.covariances[:-1], of_y)
        line.layout.view(gradient, "slope")[:] += row_sums(by_slope, weighted)
        # This only sizes the steps, and some error laws bend the wrong way.
        of_phi = of_eta = abs(of_y[-1])
        if self.by_phi:
            of_phi = self.by_phi.precision
            line.layout.view(gradient, "dispersion")[..., 0] = count(weighted * self.by_phi.slope)
        regressors = self.regressors.swapaxes(0, 2)
        latent = GaussianSums(
            counts=sums.counts,
            score=sums.score[..., :-1],
            score_products=sums.score_products[..., : -len(z)],
            precision=sums.precision[..., : -len(z)],
            squared_precision=sums.squared_precision[..., :-1],
        )
        return LineSums(
            counts=sums.counts,
            latent=latent if line.d else None,
            gradient=gradient,
            coef_information=regressors * (of_eta[None] * weighted).swapaxes(0, 2) @ regressors.mT,
            precision=count(weighted * of_phi),
            squared_precision=count(weighted * of_phi**2),
            spread_metric=sums.slopes and sums.slopes.spread_metric,
        )

    def _directions(self) -> tuple[Array, Array, Array]:
        """How the parameters move the mean and the covariance C of (x, ε), as `Line.movers` has it.

        The last result holds the matrices N of Γ and β, each of which changes C by N C + C N'.
        """
        line = self.line
        tracks = self.found.tracks
        structure = tracks.structure
        identity = np.eye(line.d + 1)[..., None, None, None]
        linear = line.placement[line.columns_of("mean", "coef", "mean_coef"), None]
        shifts = Tracks(structure, linear, tracks.data).means.transpose(2, 0, 1, 3)[:, :, None]
        of_slope = (self._means.T + line.origin).T[:, None] * identity[-1]

        generators = identity[-1, :, None] * identity[:-1, None]
        if (design := tracks.data.spread_design) is not None:
            stretches = (identity[:-1, :, None] * identity)[:, None] * design[:, None, None, None]
            generators = stacked([*stretches, generators])
        half = _products(generators, tracks.covariances[None])
        spreads = structure.split(line.placement[line.columns_of("spread", "dispersion")]).spreads
        changes = tracks.stretched(structure.matrices(spreads)[None, None])
        changes = stacked([changes, half + half.swapaxes(1, 2)])
        return stacked([shifts, of_slope]), changes, generators

    def _bends(self, shifts: Array, changes: Array, generators: Array, weighted: Array) -> Array:
        """What the Hessian (B, K, ., .) owes to the moments not being linear in β and Γ."""
        d = self.line.d
        z, precision = self.per_row
        excess = (z[:, None] * z - precision[packed_index(len(z))]) * weighted
        if changes.shape[-1] == 1:
            excess = excess.sum(axis=-1, keepdims=True)
        n = len(shifts)
        size = n + len(changes)
        bends = np.zeros((*weighted.shape[1::-1], size, size))
        pulls = _products(excess[None], generators)
        bends[..., size - len(pulls) :, n:] = np.einsum("gackbn,qcakbn->bkgq", pulls, changes)
        bends[..., size - d :, :n] = row_sums(shifts[:, :-1], z[-1] * weighted).mT
        # Γ acts before β does, so only the later of two parameters bends the earlier.
        return np.tril(bends) + np.tril(bends, -1).mT

    def derivatives(self, weighted: Array, sums: LineSums, scores: Array) -> Array:
        shown = self.found.shown
        shifts, changes, generators = self._directions()
        bends = self._bends(shifts, changes, generators, weighted)
        if (lift := self.found.inner.lift) is not None:
            shifts = np.einsum("ax...,qa...->qx...", lift, shifts)
            changes = _products(_products(lift.swapaxes(0, 1)[None], changes), lift[None])
        own, information = derivatives_along(shown, shifts, changes, weighted)
        information -= bends
        if self.by_phi:
            slope, by_mean, twice_by_mean, by_itself, _ = self.by_phi
            (along,) = shown.parts[-1].directions
            pull = by_mean * shown.z + twice_by_mean * along / 2
            by_spreads = np.einsum("a...,qab...,b...->q...", along, changes, pull)
            mixed = np.concatenate([times(shifts, along) * by_mean, by_spreads])
            phi = len(shifts) + len(changes) - len(generators) - 1
            own[phi] = slope
            mixed[phi] = by_itself
            information[..., phi, :] = information[..., phi] = -row_sums(mixed, weighted)
        movers = self.line.movers
        scores[:] = np.tensordot(movers, own, 1)
        return movers @ information @ movers.T
