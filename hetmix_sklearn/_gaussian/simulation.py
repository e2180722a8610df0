"""New measurements of a block's rows, drawn from one fit (K, q). The background has the label K."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._core.records import take_runs
from .._linalg.packed import diagonal, packed_index
from .._linalg.spreads import square_root
from .._typing import Array
from .completeness import CompletenessGrid
from .draws import Sources, censored
from .lifted import times
from .measured import Measured
from .observation import ObservationModel
from .structure import Structure
from .univariate import normal_cdf

# With a selection, a row's place in a component is its rank among so many simulated rows.
_N_RANKED = 16
# If all rows are alike, a background's is its rank among so many.
_N_TABULATED = 2**15


def _bounds(data: Measured) -> Array:
    """The bounds (2, m, 1, n) of the rows, which are open if they have none."""
    if data.bounds is not None:
        return data.bounds
    m, _, n = data.values.shape
    return np.broadcast_to(np.reshape([-np.inf, np.inf], (2, 1, 1, 1)), (2, m, 1, n))


class Simulator(NamedTuple):
    structure: Structure
    observation: ObservationModel
    params: Array
    rng: np.random.Generator

    def _sources(self, block: Block, low: Array, high: Array) -> Sources:
        """One for each component and row in turn, cut to ends that broadcast to (n, m)."""
        moments = self.observation.moments(self.structure, self.params[None], block.data)
        means, totals = moments.by_row(block.n_rows)
        low, high = (np.broadcast_to(end, means.shape) for end in (low, high))
        means, totals, low, high = (np.concatenate(a) for a in (means, totals, low, high))
        return Sources(means, totals, low, high, np.zeros(len(means), dtype=bool))

    @property
    def _chances(self) -> Any:
        """The function that thins the values, if there is one."""
        selection = self.observation.selection
        return selection.at if isinstance(selection, CompletenessGrid) else None

    def _within_bounds(self, block: Block) -> Sources:
        return self._sources(block, *_bounds(block.data)[:, :, 0].mT)

    def _from_background(self, data: Measured, ends: Array, rows: Array, chances: Any) -> Array:
        """Values (m, len(rows)) for some of the rows, between their ``ends`` (2, m, 1, n)."""
        variances = np.broadcast_to(self.observation.variances(data), ends.shape[1:])
        return self.observation.background.draw(
            variances[..., rows], ends[..., rows], self.rng, chances
        )

    def _selected(self, labels: Array, block: Block) -> Array:
        """Values (m, ..., n) that pass the selection, for labels (..., n)."""
        rows = np.broadcast_to(np.arange(block.n_rows), labels.shape)
        flat = labels == len(self.params)
        which = (labels * block.n_rows + rows)[~flat]
        values = np.empty((self.observation.n_measured, *labels.shape))
        values[:, ~flat] = self._within_bounds(block).draw(which, self.rng, self._chances).T
        if flat.any():
            ends = _bounds(block.data)
            values[:, flat] = self._from_background(block.data, ends, rows[flat], self._chances)
        return values

    def unselected(self, labels: Array, data: Measured) -> Array:
        means, spreads, scale = self.structure.split(self.params)
        rng = self.rng
        true = rng.standard_normal((means.shape[1], *labels.shape))
        shared = self.observation.shared_error
        for k, root in enumerate(square_root(self.structure.matrices(spreads))):
            true[:, labels == k] = means[k, :, None] + root @ true[:, labels == k]
        if data.projection is not None:
            true = times(data.projection[:, :-1], true) + data.projection[:, -1]
        noise = rng.standard_normal(true.shape) * scale[0].prod()
        if shared is not None:
            values = true + np.tensordot(square_root(shared), noise, axes=1)
        elif data.correlated_errors is not None:
            values = true + np.einsum("nab,brn->arn", square_root(data.error_matrices()), noise)
        else:
            values = true + np.sqrt(np.nan_to_num(data.error_variances, posinf=0)) * noise
        if (flat := labels == len(means)).any():
            ends = _bounds(data._replace(bounds=None))
            values[:, flat] = self._from_background(data, ends, flat.nonzero()[-1], None)
        return values

    def observe(self, labels: Array, block: Block) -> Block:
        """Replicates for labels (R, n), with the rows' errors, gaps, selection and censoring."""
        data: Measured = block.data
        if self.observation.selection is None:
            values = self.unselected(labels, data)
        else:
            values = self._selected(labels, block)
        present = data.present
        block = block.with_data(values=np.where(present, values, 0))
        if data.limit is None:
            return block
        features = zip(
            block.data.values, data.values[:, 0], data.limit[:, 0], present[:, 0], strict=True
        )
        shown, sides = zip(*(censored(*feature, self.rng) for feature in features), strict=True)
        return block.with_data(values=np.array(shown), limit=np.array(sides))

    def uncensor(self, labels: Array, block: Block) -> Block:
        """The block with a value drawn behind each limit, given the labels (n,) and the values."""
        rows = np.flatnonzero(block.data.limit[:, 0].any(axis=0))
        some = block.units(rows)
        values = block.data.values.copy()
        ends = np.array(some.data.intervals())
        flat = labels[rows] == len(self.params)
        sources = self._sources(some, *ends[:, :, 0].mT)
        sources = take_runs(sources, labels[rows] * ~flat * len(rows) + np.arange(len(rows)))
        sources = sources.given(some.data.values[:, 0].T, ~some.data.hidden[:, 0].T)
        drawn = np.empty(some.data.values.shape)
        drawn[:, 0, ~flat] = sources.draw(np.flatnonzero(~flat), self.rng).T
        if flat.any():
            drawn[:, 0, flat] = self._from_background(some.data, ends, flat, None)
        values[..., rows] = np.where(some.data.limit != 0, drawn, some.data.values)
        return block.with_data(values=values, limit=None)

    def _are_alike(self, block: Block) -> bool:
        bounds = block.data.bounds
        return self.observation.shared_error is not None and (
            bounds is None or (bounds == bounds[..., :1]).all()
        )

    def _tabulated(self, row: Block) -> list[Array]:
        """For each component, sorted values (m, N) of one selected row, over their CDF."""
        sources = self._within_bounds(row)
        weighted = [sources.evenly(k, self._chances) for k in range(len(self.params))]
        if self.observation.background is not None:
            same = np.zeros(_N_TABULATED, dtype=np.intp)
            drawn = self._from_background(row.data, _bounds(row.data), same, self._chances)
            weighted.append((drawn, np.ones(_N_TABULATED)))
        tables = []
        for points, weights in weighted:
            order = points.argsort(axis=1)
            below = (weights[order].cumsum(axis=1) - weights[order] / 2) / weights.sum()
            tables.append(np.array([np.take_along_axis(points, order, axis=1), below]))
        return tables

    def _margins(self, data: Measured) -> tuple[Array, Array]:
        """The mean and the variance (m, K, n or 1) of each measured value."""
        means, spreads, scale = self.structure.split(self.params)
        means = means.T[..., None]
        spreads = self.structure.variances(spreads).T[..., None]
        if data.projection is not None:
            mean, spread, *_ = self.observation.moments(self.structure, self.params[None], data)
            means = mean[:, :, 0]
            spreads = spread[diagonal(packed_index(len(mean))), :, 0]
        return means, spreads + self.observation.variances(data) * scale[0].prod() ** 2

    def places(self, block: Block) -> tuple[Array, Callable[[int, Array], Array]]:
        """`Residuals.transforms` and `Residuals.cdf`, for rows without limits."""
        values = block.data.values[:, 0]
        background = self.observation.background
        if self.observation.selection is not None and self._are_alike(block):
            tables = self._tabulated(block.units(slice(1)))

            def interpolated(j: int, value: Array) -> Array:
                value = np.broadcast_to(value, block.n_rows)
                return np.array([np.interp(value, *table[:, j]) for table in tables])

            return np.array([interpolated(j, row) for j, row in enumerate(values)]), interpolated
        if self.observation.selection is not None:
            labels = np.indices(
                (len(self.params) + (background is not None), _N_RANKED, block.n_rows)
            )[0]
            drawn = self._selected(labels, block)
            ranks = (drawn < values[:, None, None]).sum(axis=2)
            transforms = (ranks + self.rng.random(ranks.shape)) / (_N_RANKED + 1)
            return transforms, lambda j, value: (drawn[j] < value).mean(axis=1)

        means, totals = self._margins(block.data)

        def cdf(j: int, value: Array) -> Array:
            below = normal_cdf(value - means[j], totals[j])
            below = np.broadcast_to(below, (len(self.params), block.n_rows))
            if background is None:
                return below
            variances = self.observation.variances(block.data)[[j]]
            flat = background.of_features([j]).between(variances, -np.inf, value).ravel()
            flat = np.broadcast_to(flat, block.n_rows)
            # The outermost rows may have set the box, and are no outliers for lying on it.
            return np.vstack([below, (flat.clip(0, 1) * block.n_rows + 1) / (block.n_rows + 2)])

        return np.array([cdf(j, row) for j, row in enumerate(values)]), cdf
