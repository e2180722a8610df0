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


class Simulator(NamedTuple):
    structure: Structure
    observation: ObservationModel
    params: Array
    rng: np.random.Generator

    def _sources(self, block: Block, low: Array, high: Array) -> Sources:
        """One for each component and row in turn, cut to ends that broadcast to (n, m)."""
        moments = self.observation.moments(self.structure, self.params[None], block.data)
        means, totals = moments.by_row(block.n_rows)
        if (box := self.observation.background) is not None:
            means, totals = (np.concatenate([a, a[:1]]) for a in (means, totals))
        low, high = (np.broadcast_to(end, means.shape).copy() for end in (low, high))
        if box is not None:
            low[-1], high[-1] = low[-1].clip(*box), high[-1].clip(*box)
        flat = np.repeat(np.arange(len(means)) == len(self.params), block.n_rows)
        means, totals, low, high = (np.concatenate(a) for a in (means, totals, low, high))
        return Sources(means, totals, low, high, flat)

    def _selecting(self, block: Block) -> tuple[Sources, Any]:
        """The sources within their bounds, and the function that thins them."""
        data, selection = block.data, self.observation.selection
        ends = np.array([-np.inf, np.inf]) if data.bounds is None else data.bounds[:, :, 0].mT
        return self._sources(block, *ends), selection.at if isinstance(
            selection, CompletenessGrid
        ) else None

    def _selected(self, labels: Array, block: Block) -> Array:
        """Values (m, ..., n) that pass the selection, for labels (..., n)."""
        sources, chances = self._selecting(block)
        which = labels * block.n_rows + np.arange(block.n_rows)
        drawn = sources.draw(which.ravel(), self.rng, chances)
        return drawn.T.reshape(-1, *labels.shape).copy()

    def unselected(self, labels: Array, data: Measured) -> Array:
        (means, spreads, scale), rng = self.structure.split(self.params), self.rng
        true, shared = (
            rng.standard_normal((means.shape[1], *labels.shape)),
            self.observation.shared_error,
        )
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
        if (box := self.observation.background) is not None:
            flat = labels == len(means)
            values[:, flat] = rng.uniform(box[0], box[1], (flat.sum(), len(values))).T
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
        some, values = block.units(rows), block.data.values.copy()
        sources = self._sources(some, *(end[:, 0].T for end in some.data.intervals()))
        sources = take_runs(sources, labels[rows] * len(rows) + np.arange(len(rows)))
        sources = sources.given(some.data.values[:, 0].T, ~some.data.hidden[:, 0].T)
        drawn = sources.draw(np.arange(len(rows)), self.rng).T[:, None]
        values[..., rows] = np.where(some.data.limit != 0, drawn, some.data.values)
        return block.with_data(values=values, limit=None)

    def _are_alike(self, block: Block) -> bool:
        bounds = block.data.bounds
        return self.observation.shared_error is not None and (
            bounds is None or (bounds == bounds[..., :1]).all()
        )

    def _tabulated(self, row: Block) -> list[Array]:
        """For each component, sorted values (m, N) of one selected row, over their CDF."""
        sources, chances = self._selecting(row)
        tables = []
        for k in range(len(sources.means)):
            points, weights = sources.evenly(k, chances)
            order = points.argsort(axis=1)
            below = (weights[order].cumsum(axis=1) - weights[order] / 2) / weights.sum()
            tables.append(np.array([np.take_along_axis(points, order, axis=1), below]))
        return tables

    def _margins(self, data: Measured) -> tuple[Array, Array]:
        """The mean and the variance (m, K, n or 1) of each measured value."""
        means, spreads, scale = self.structure.split(self.params)
        means, spreads = means.T[..., None], self.structure.variances(spreads).T[..., None]
        if data.projection is not None:
            mean, spread, *_ = self.observation.moments(self.structure, self.params[None], data)
            means, spreads = mean[:, :, 0], spread[diagonal(packed_index(len(mean))), :, 0]
        return means, spreads + self.observation.variances(data) * scale[0].prod() ** 2

    def places(self, block: Block) -> tuple[Array, Callable[[int, Array], Array]]:
        """`Residuals.transforms` and `Residuals.cdf`, for rows without limits."""
        values, box = block.data.values[:, 0], self.observation.background
        if self.observation.selection is not None and self._are_alike(block):
            tables = self._tabulated(block.units(slice(1)))

            def interpolated(j: int, value: Array) -> Array:
                value = np.broadcast_to(value, block.n_rows)
                return np.array([np.interp(value, *table[:, j]) for table in tables])

            return np.array([interpolated(j, row) for j, row in enumerate(values)]), interpolated
        if self.observation.selection is not None:
            labels = np.indices((len(self.params) + (box is not None), _N_RANKED, block.n_rows))[0]
            drawn = self._selected(labels, block)
            ranks = (drawn < values[:, None, None]).sum(axis=2)
            transforms = (ranks + self.rng.random(ranks.shape)) / (_N_RANKED + 1)
            return transforms, lambda j, value: (drawn[j] < value).mean(axis=1)

        means, totals = self._margins(block.data)

        def cdf(j: int, value: Array) -> Array:
            below = normal_cdf(value - means[j], totals[j])
            below = np.broadcast_to(below, (len(self.params), block.n_rows))
            if box is None:
                return below
            flat = np.broadcast_to((value - box[0, j]) / np.ptp(box[:, j]), block.n_rows)
            # The outermost rows may have set the box, and are no outliers for lying on it.
            return np.vstack([below, (flat.clip(0, 1) * block.n_rows + 1) / (block.n_rows + 2)])

        return np.array([cdf(j, row) for j, row in enumerate(values)]), cdf
