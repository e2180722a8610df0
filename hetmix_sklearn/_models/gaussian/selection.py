"""The selection of measured rows: checked, tabulated, and interpolated over their errors.

Rows that have the same bounds differ in their chance of being selected through their errors alone,
and smoothly. So a few dozen integrals serve any number of rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement
from math import comb
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.linalg import qr

from ..._data.checks import ROUNDING
from ..._data.fields import chances_of
from ..._engine.core import partitions
from ..._engine.core.block import Block, arrays_in
from ..._engine.core.matrices import diagonal, is_singular, lower, packed_index
from ..._engine.core.mixture import Mixture
from ..._engine.core.partitions import Points
from ..._engine.core.selected import LEAST_LOG_CHANCE, SelectedMixture
from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import NANOSECONDS_OF_OVERHEAD
from ..._typing import Array
from .completeness import MOST_FEATURES_READ, CompletenessGrid, EvenGrid, features_read
from .components import TOKEN_ERROR, GaussianComponents
from .inputs import MeasuredRows
from .lifted import MOST_LIMITS
from .measured import extremes, widest
from .observation import MOST_BOUNDED
from .truncated import N_POINTS, Chances


def error_coordinates(features: Array, typical: Array, block: Block) -> Array:
    """The log-variances and correlations (D, n) of each row's error plus ``typical`` variances."""
    entries = packed_index(len(block.data.values))[features[:, None], features]
    errors = block.data.packed_errors()[entries, 0]
    variances = (errors.diagonal() + typical).T
    # The entries below the diagonal are [a + 1, b].
    a, b = lower(len(features) - 1)
    return np.r_[np.log(variances), errors[a + 1, b] / np.sqrt(variances[a + 1] * variances[b])]


@dataclass(frozen=True)
class Interpolation:
    """Chebyshev polynomials in those `error_coordinates` that vary between their ``ends`` (2, D).

    They have the highest total degree at which there are no more than ``most`` of them. With a
    ``block`` of the rows whose chances are computed, they are the `Nodes` of a selection.
    """

    features: Array
    typical: Array
    ends: Array
    most: int
    block: Any = None

    @cached_property
    def _varying(self) -> Array:
        return np.flatnonzero(self.ends[1] > self.ends[0])

    @cached_property
    def _powers(self) -> Array:
        """The degree (D, M) of each polynomial in each coordinate."""
        d = len(self._varying)
        # One coordinate needs no higher degree than two do.
        degree = max(p for p in range(self.most) if comb(p + max(d, 2), p) <= self.most)
        terms = np.array(list(combinations_with_replacement(range(d + 1), degree)))
        return (terms == np.arange(d)[:, None, None]).sum(axis=-1)

    def _places(self, block: Block) -> Array:
        """The coordinates from 0 to 1. Only rows without a weight can lie beyond."""
        low, high = self.ends[:, self._varying, None]
        coordinates = error_coordinates(self.features, self.typical, block)[self._varying]
        return ((coordinates - low) / (high - low)).clip(0, 1)

    def _at(self, block: Block) -> Array:
        """The values (M, n) of the polynomials."""
        values = np.ones((self._powers.shape[1], block.n_rows))
        for places, powers in zip(self._places(block), self._powers, strict=True):
            values *= chebvander(2 * places - 1, powers.max()).T[powers]
        return values

    def nodes_among(self, block: Block) -> Block:
        """Rows from which the polynomials are well determined on all the others."""
        block = block.units(np.flatnonzero(block.weight[0]))
        if not block.n_rows:
            return block
        # The candidates are one row from each of many small cubes.
        d = len(self._varying)
        side = N_POINTS ** (1 / max(d, 1))
        cubes = (side + 2) ** np.arange(d) @ np.round(side * self._places(block))
        if block.n_rows > N_POINTS:
            block = block.units(np.unique(cubes, return_index=True)[1])
        triangle, order = qr(self._at(block), mode="r", pivoting=True)
        return block.units(order[: np.count_nonzero(abs(triangle.diagonal()) > ROUNDING)])

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self._at(self.block))

    def to_rows(self, at_nodes: Array, block: Block) -> Array:
        return at_nodes @ self._inverse @ self._at(block)

    def weights(self, block: Block) -> Array:
        return block.weight @ self._at(block).T @ self._inverse.T


# So many typical rows stand for all in a search.
_N_TYPICAL = 12
# An interpolation is checked against the integrals of so many rows. It must spare more than that.
ROWS_TRIED = 200


class Reach(NamedTuple):
    """Where a completeness is wanted, and how finely.

    Attributes
    ----------
    box : array of shape (2, m)
    centre, scale : arrays of shape (m,)
        Typical values and deviations.
    level : int or None
        The fineness of the table. None in a model that was saved in format 2.
    means, covariances : arrays of shape (F, m) and (F, m, m)
        The moments of the measured values in each fitted component. The table is finest there.
    """

    box: Array
    centre: Array
    scale: Array
    level: int | None = 0
    means: Any = ()
    covariances: Any = ()

    def foci(self, features: Array) -> tuple[Array, Array]:
        """The means (F, c) and the covariances (F, c, c) of some features: first, of all rows."""
        means = np.array([self.centre, *self.means])
        covariances = np.array([np.diag(self.scale**2), *self.covariances])
        return means[:, features], covariances[:, features[:, None], features]

    def chances(self, measured: MeasuredRows, features: Array) -> Chances:
        """The completeness as a function of the features that it reads."""
        others = self.centre.clip(*measured.outline.hull)

        def of_features(values: Array) -> Array:
            # By column, NumPy's sums over a few features are many times faster.
            points = np.repeat(others[:, None], len(values), axis=1).T
            points[:, features] = values
            return chances_of(measured.completeness, points)

        return of_features

    @classmethod
    def of(cls, measured: MeasuredRows) -> "Reach":
        """The range of the training rows, with a margin for the tails that they miss."""
        frame = measured.frame(of_true=False)
        low, high = measured.outline.values
        share = max(0.3, 1.6 / np.log(measured.rows.n_units + 2))
        margin = share * np.maximum(high - low, 2 * frame.scale) + 2 * frame.error
        return cls(np.array([low - margin, high + margin]), frame.centre, frame.scale)

    def holding(self, measured: MeasuredRows, always: bool = False) -> "Reach":
        """A reach that holds new rows, and their errors if those are large or ``always``."""
        error = np.nan_to_num(measured.frame(of_true=False).error)
        low, high = self.box
        room = 4 * error * (always | (10 * error > high - low))
        return self._replace(box=widest([[low - room, high + room], measured.outline.values]))


def refuse_many_limits(measured: MeasuredRows, independent: bool) -> None:
    """Raise if a row has more limits than can be integrated."""
    if independent or not (measured.has_limits or measured.curved):
        return
    if (most := measured.outline.n_limits.max()) > MOST_LIMITS:
        raise ValueError(
            f"A row has {most:.0f} limits, counts or values with log or asymmetric errors, and at "
            f"most {MOST_LIMITS} can be integrated together. "
            "With covariance_type='diag' or 'spherical' and uncorrelated errors, any number can."
        )


def refuse_unseen_directions(measured: MeasuredRows) -> None:
    """Raise if the projections of all rows together hide a part of the true values."""

    def products(block: Block) -> Array:
        matrices = block.data.projection[:, :-1, 0] * (block.weight > 0)
        return np.einsum("adn,aen->de", matrices, matrices)

    if measured.projected and is_singular(total := np.sum(measured.rows.map(products), axis=0)):
        unseen = np.flatnonzero(diagonal(total) == 0)
        what = (
            f"the true feature {unseen[0]}"
            if unseen.size
            else "some combination of the true features"
        )
        raise ValueError(f"No row's projection shows {what}. Use fewer true features.")


def with_selection(measured: MeasuredRows, reach: Reach | None) -> tuple[MeasuredRows, Any]:
    """The rows with their own chances, and an `ObservationModel.selection` in their units."""
    selection = tabulated(measured, reach) if measured.is_selected else None
    if reach is None or not isinstance(selection, CompletenessGrid):
        return measured, selection
    centre = reach.centre.clip(*measured.outline.hull)
    own = partial(_with_own_chances, measured.completeness, centre)
    return measured._replace(rows=measured.rows.apply_with_position(own)), selection


def tabulated(measured: MeasuredRows, reach: Reach | None) -> CompletenessGrid | Array | None:
    """An `ObservationModel.selection` in the user's units. Raises if it cannot be integrated."""
    outline = measured.outline
    read = np.empty(0, dtype=np.intp)
    if reach is not None:
        box = reach.box.clip(*outline.hull)
        chances = partial(chances_of, measured.completeness)
        read = features_read(chances, box, *reach.foci(np.arange(measured.n_measured)))
    cut = np.union1d(read, outline.bounded)
    most = MOST_FEATURES_READ if read.size else MOST_BOUNDED
    if len(cut) > most:
        raise ValueError(
            f"The selection involves columns {measured.named(cut)}, and at most {most} can be "
            "integrated. Leave out the bounds that cut off next to nothing."
        )
    if reach is None or not read.size:
        return cut if cut.size else None
    if outline.bounds_differ:
        raise ValueError(
            "completeness cannot be combined with bounds that differ between rows. Cut all rows at "
            "the narrowest bounds."
        )
    for flags, what in ((outline.missing, "missing values"), (outline.limit, "limits")):
        if (lacking := cut[flags[:, cut].any(axis=0)]).size:
            raise ValueError(
                f"completeness cannot be combined with {what} in column "
                f"{measured.named(lacking)}, on which the selection depends: the chance of such "
                "a row is not known. Drop those rows."
            )
    of_cut = reach.chances(measured, cut)
    ends = box[:, cut]
    if reach.level is None:
        grid: CompletenessGrid = EvenGrid.over(of_cut, cut, ends)
    else:
        grid = CompletenessGrid.of(of_cut, cut, ends, reach.foci(cut), reach.level)
    if not grid.upright.chances.any():
        raise ValueError("completeness is 0 all over the range of the rows. Check its units.")
    return grid


def _with_own_chances(completeness: Any, centre: Array, block: Block, first_row: int) -> Block:
    """The block, in the user's units, with the log-chance of each row in its constant."""
    values = block.data.values
    if (hidden := block.data.hidden) is not None:
        # The chances do not depend on the features that have gaps.
        values = np.where(hidden, centre[:, None, None], values)
    own = chances_of(completeness, values[:, 0].T)
    own = np.where(block.weight > 0, own, 1)
    if not own.all():
        raise ValueError(
            f"completeness is 0 for row {first_row + own.argmin()}, which is in the sample. Check "
            "the order and the units of the features that it expects, or drop the row."
        )
    return replace(block, constant=block.constant + np.log(own))


def selected_mixture(
    model: Mixture, components: GaussianComponents, rows: Rows, measured: MeasuredRows, n_nodes: int
) -> SelectedMixture:
    """The model under the selection of its training rows, which are standardised.

    Where it repays, their chances are interpolated from at most ``n_nodes``, unless that is 0.
    """
    observation = components.observation
    outline = measured.outline
    grid = observation.selection if isinstance(observation.selection, CompletenessGrid) else None
    frame = components.measured_frame
    hull = (outline.hull - frame.centre) / frame.scale
    features = grid.features if grid else outline.bounded
    # Integrals cost more with each feature, and with a table.
    n_typical = _N_TYPICAL // (len(features) + bool(grid))
    model = SelectedMixture(
        model.mixing,
        components,
        typical=rows.on_sample(partial(_typical_rows, hull, n_typical), N_POINTS, (0,)),
        restrained=components.free_spreads,
        selection_cost=observation.selection_cost,
        log_greatest=np.log(grid.greatest) if grid else 0.0,
    )
    # Z must be a function of a row's errors alone, for a few rows to stand for all.
    if outline.bounds_differ or outline.missing[1, outline.bounded].any() or observation.projected:
        return model
    # With covariates, a search on typical rows finds false maxima that hide between those rows.
    if any(measured.designs):
        return model
    if observation.shared_error is not None:
        model = replace(model, selection_cost=0)  # which is then exact
    # The integrals of one bounded feature are cheap already.
    if not grid and len(features) == 1:
        return model
    # A component that runs away crawls, so a search holds it back sooner. That lowers a maximum by
    # 19 at most, which leaves it among those that the model itself climbs.
    rough = replace(model, selection_cost=0, least_log_chance=LEAST_LOG_CHANCE / 3)
    if grid:
        # Its integrals keep half of their digits.
        rough = with_observation(rough, selection=replace(grid, blur=grid.blur / 2))
    slow = rows.n_units * model.selection_cost > NANOSECONDS_OF_OVERHEAD
    if slow and 0 < n_nodes < rows.n_units - ROWS_TRIED:
        nodes = _interpolation(rows, features, model.typical, n_nodes)
        share = nodes.block.n_rows / rows.n_units
        model = replace(model, nodes=nodes, selection_cost=share * model.selection_cost)
    return replace(model, for_search=rough)


def with_observation(model: Any, **changes: Any) -> Any:
    """The model, and any rough twin of it, with other fields in its `ObservationModel`."""
    observation = replace(model.components.observation, **changes)
    model = replace(model, components=replace(model.components, observation=observation))
    if rough := getattr(model, "for_search", None):
        return replace(model, for_search=with_observation(rough, **changes))
    return model


def _interpolation(rows: Rows, features: Array, few: Block, n_nodes: int) -> Interpolation:
    """The interpolation over the errors of some features, from at most ``n_nodes`` of the rows.

    A ``few`` typical rows give the errors their scale.
    """
    variances = few.data.error_variances[features, 0] + TOKEN_ERROR
    typical = np.exp(np.log(variances) @ few.weight[0])

    def ends(block: Block) -> Array:
        return extremes(error_coordinates(features, typical, block), block.weight > 0)

    polynomials = Interpolation(features, typical, widest(rows.map(ends)), n_nodes)
    candidates = Block.join(rows.map(polynomials.nodes_among))
    return replace(polynomials, block=polynomials.nodes_among(candidates))


def _typical_rows(hull: Array, n_typical: int, block: Block) -> Block:
    """A row for each cluster of errors, with the share of that cluster and the widest bounds."""
    data = block.data
    n = block.n_rows
    sizes = np.zeros((1, 1, n))
    if data.has_errors:
        sizes = np.log(data.finite_variances + 0.05)
    if data.projection is not None:
        sizes = np.concatenate([sizes, data.projection[:, :-1].reshape(-1, 1, n)])
    sizes = np.concatenate([sizes, *arrays_in((data.mean_design, data.spread_design))])
    points = Points(sizes, np.ones((1, 1, n)))
    once = np.array([True])
    free = np.full((min(n_typical, n) if sizes.any() else 1, len(sizes)), np.nan)
    rng = np.random.default_rng(0)
    centres = partitions.seed_centres(points, block.weight, once, free, rng)
    weighted = partitions.k_means(points, block.weight, centres, once) * block.weight
    weighted = weighted[weighted.any(axis=(1, 2))]
    centres = partitions.centroids(points, weighted).swapaxes(0, 1)
    typical = block.units(np.array([partitions.distances(points, c).argmin() for c in centres]))
    if data.bounds is not None:
        bounds = np.broadcast_to(hull[..., None, None], typical.data.bounds.shape)
        typical = typical.with_data(bounds=bounds)
    return replace(typical, weight=weighted.sum(axis=-1).T / weighted.sum())
