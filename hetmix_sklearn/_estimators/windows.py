"""The selection of measured rows, checked against its limits and built."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.partitions import Points
from .._core.selected import SelectedMixture
from .._execution.rows import Rows
from .._gaussian.completeness import MOST_FEATURES_READ, CompletenessGrid, features_read
from .._gaussian.components import GaussianComponents
from .._gaussian.limits import MOST_LIMITS
from .._gaussian.observation import MOST_BOUNDED
from .._input.incomplete import chances_of
from .._linalg.packed import diagonal
from .._linalg.spreads import is_singular
from .._typing import Array
from .measured_rows import MeasuredRows

_N_TYPICAL, _ROWS_SAMPLED = 12, 2000


class Reach(NamedTuple):
    """Where a completeness is wanted: a box (2, m), and typical values and deviations (m,)."""

    box: Array
    centre: Array
    scale: Array

    @classmethod
    def of(cls, measured: MeasuredRows) -> "Reach":
        """The rows show where selected values lie, and a margin holds the tails that they miss."""
        frame, ends = measured.frame(of_true=False), measured.outline.values
        margin = max(0.3, 1.6 / np.log(measured.rows.n_units + 2)) * np.maximum(
            ends[1] - ends[0], 2 * frame.scale
        )
        return cls(ends + np.outer([-1, 1], margin + 2 * frame.error), frame.centre, frame.scale)

    def holding(self, measured: MeasuredRows, always: bool = False) -> "Reach":
        """Wide enough for new rows, with room for their errors if those are large or ``always``."""
        error, values = np.nan_to_num(measured.frame(of_true=False).error), measured.outline.values
        room = 4 * error * (always | (10 * error > np.ptp(self.box, axis=0)))
        low, high = (
            np.minimum(self.box[0] - room, values[0]),
            np.maximum(self.box[1] + room, values[1]),
        )
        return self._replace(box=np.array([low, high]))


def refuse_many_limits(measured: MeasuredRows, independent: bool) -> None:
    if (
        measured.has_limits
        and not independent
        and (most := measured.outline.n_limits[1, 0]) > MOST_LIMITS
    ):
        raise ValueError(
            f"A row has {most:.0f} limits, and at most {MOST_LIMITS} can be integrated together. "
            "With covariance_type='diag' or 'spherical' and uncorrelated errors, any number can."
        )


def refuse_unseen_directions(measured: MeasuredRows) -> None:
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
    if not measured.is_selected:
        return measured, None
    outline, read = measured.outline, np.empty(0, dtype=np.intp)
    if reach is not None:
        chances, box = partial(chances_of, measured.completeness), reach.box.clip(*outline.hull)
        centre = reach.centre.clip(*box)
        read = features_read(chances, box, centre, reach.scale)
    cut, most = np.union1d(read, outline.bounded), MOST_FEATURES_READ if read.size else MOST_BOUNDED
    if len(cut) > most:
        raise ValueError(
            f"The selection involves columns {measured.named(cut)}, and at most {most} can be "
            "integrated. Leave out the bounds that cut off next to nothing."
        )
    if not read.size:
        return measured, cut if cut.size else None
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
    grid = CompletenessGrid.of(chances, cut, box, centre)
    if not grid.cells.any():
        raise ValueError("completeness is 0 all over the range of the rows. Check its units.")
    rows = measured.rows.apply_with_position(partial(_with_own_chances, chances, centre))
    return measured._replace(rows=rows), grid


def own_chances(chances: Callable[[Array], Array], centre: Array, block: Block) -> Array:
    """Those (n,) of rows in the user's units. Gaps, on which they do not depend, are filled."""
    values, hidden = block.data.values[:, 0].T, block.data.hidden
    return chances(values if hidden is None else np.where(hidden[:, 0].T, centre, values))


def _with_own_chances(
    chances: Callable[[Array], Array], centre: Array, block: Block, first_row: int
) -> Block:
    own = np.where(block.weight > 0, own_chances(chances, centre, block), 1)
    if not own.all():
        raise ValueError(
            f"completeness is 0 for row {first_row + own.argmin()}, which is in the sample. Check "
            "the order and the units of the features that it expects, or drop the row."
        )
    return replace(block, constant=block.constant + np.log(own))


def selected_mixture(
    model: Mixture, components: GaussianComponents, rows: Rows, measured: MeasuredRows
) -> SelectedMixture:
    """The model under the selection of its training rows, which are standardised."""
    observation, outline = components.observation, measured.outline
    hull = (outline.hull - components.measured_frame.centre) / components.measured_frame.scale
    typical = rows.on_sample(partial(_typical_rows, hull), _ROWS_SAMPLED, (0,))
    bounded = outline.bounded
    alike = not (
        outline.bounds_differ or outline.missing[1, bounded].any() or observation.projected
    )
    model = SelectedMixture(
        model.mixing, components, typical=typical, restrained=components.free_spreads
    )
    rough = replace(model, selection_cost=0)
    if alike and observation.shared_error is not None:
        return rough  # which is then exact
    if gridded := isinstance(observation.selection, CompletenessGrid):
        coarse = replace(observation, selection=observation.selection.coarse())
        rough = replace(rough, components=replace(components, observation=coarse))
    repays = alike and (gridded or (len(bounded) > 1 and rows.n_units > 4 * _N_TYPICAL))
    return replace(
        model, selection_cost=observation.selection_cost, for_search=rough if repays else None
    )


def _typical_rows(hull: Array, block: Block) -> Block:
    """A row for each cluster of errors, with the share of that cluster and the widest bounds."""
    data, n = block.data, block.n_rows
    sizes = np.zeros((1, 1, n))
    if data.has_errors:
        sizes = np.log(np.nan_to_num(data.error_variances, posinf=0) + 0.05)
    if data.projection is not None:
        sizes = np.concatenate([sizes, data.projection[:, :-1].reshape(-1, 1, n)])
    points, once = Points(sizes, np.ones((1, 1, n))), np.array([True])
    free, rng = (
        np.full((min(_N_TYPICAL, n) if sizes.any() else 1, len(sizes)), np.nan),
        np.random.default_rng(0),
    )
    centres = partitions.seed_centres(points, block.weight, once, free, rng)
    weighted = partitions.k_means(points, block.weight, centres, once) * block.weight
    weighted = weighted[weighted.any(axis=(1, 2))]
    centres = partitions.centroids(points, weighted).swapaxes(0, 1)
    typical = block.units(np.array([partitions.distances(points, c).argmin() for c in centres]))
    if data.bounds is not None:
        typical = typical.with_data(
            bounds=np.broadcast_to(hull[..., None, None], typical.data.bounds.shape)
        )
    return replace(typical, weight=weighted.sum(axis=-1).T / weighted.sum())
