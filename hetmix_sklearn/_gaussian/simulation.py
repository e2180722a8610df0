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


class Simulator(NamedTuple):
    """Random draws from the components ``params`` (K, q), as the ``observation`` shows them."""

    structure: Structure
    observation: ObservationModel
    params: Array
    rng: np.random.Generator

    def _sources(self, data: Measured, ends: Array) -> Sources:
        """The distribution of each component and row in turn, cut to ``ends`` (2, m, 1, n)."""
        moments = self.observation.moments(self.structure, self.params[None], data)
        means, totals = map(np.concatenate, moments.by_row(ends.shape[-1]))
        low, high = np.tile(ends[:, :, 0], len(self.params)).mT
        return Sources(means, totals, low, high)

    @property
    def _chances(self) -> Any:
        """The function that thins the values, if there is one."""
        selection = self.observation.selection
        return selection.at if isinstance(selection, CompletenessGrid) else None

    def _from_background(self, data: Measured, ends: Array, rows: Array, chances: Any) -> Array:
        """Values (m, len(rows)) for some of the rows, between their ``ends`` (2, m, 1, n)."""
        variances = np.broadcast_to(self.observation.variances(data), ends.shape[1:])
        return self.observation.background.draw(
            variances[..., rows], ends[..., rows], self.rng, chances
        )

    def _selected(self, labels: Array, data: Measured) -> Array:
        """Values (m, ..., n) that pass the selection, for labels (..., n)."""
        rows = np.indices(labels.shape)[-1]
        flat = labels == len(self.params)
        which = (labels * labels.shape[-1] + rows)[~flat]
        values = np.empty((len(data.values), *labels.shape))
        values[:, ~flat] = self._sources(data, data.window).draw(which, self.rng, self._chances).T
        if flat.any():
            values[:, flat] = self._from_background(data, data.window, rows[flat], self._chances)
        return values

    def unselected(self, labels: Array, data: Measured) -> Array:
        """Values (m, R, n) with the rows' errors and no selection, for labels (R, n)."""
        fit = self.structure.split(self.params)
        true = self.rng.standard_normal((self.structure.n_features, *labels.shape))
        shared = self.observation.shared_error
        for k, root in enumerate(square_root(self.structure.matrices(fit.spreads))):
            true[:, labels == k] = fit.means[k, :, None] + root @ true[:, labels == k]
        if data.projection is not None:
            true = times(data.projection[:, :-1], true) + data.projection[:, -1]
        noise = self.rng.standard_normal(true.shape) * fit.error_factor
        if shared is not None:
            values = true + np.tensordot(square_root(shared), noise, axes=1)
        elif data.correlated_errors is not None:
            values = true + np.einsum("nab,brn->arn", square_root(data.error_matrices()), noise)
        else:
            values = true + np.sqrt(data.finite_variances) * noise
        if (flat := labels == len(self.params)).any():
            ends = data._replace(bounds=None).window
            values[:, flat] = self._from_background(data, ends, flat.nonzero()[-1], None)
        return values

    def observe(self, labels: Array, block: Block) -> Block:
        """Replicates for labels (R, n), with the rows' errors, gaps, selection and censoring."""
        data: Measured = block.data
        draw = self.unselected if self.observation.selection is None else self._selected
        present = data.present
        values = np.where(present, draw(labels, data), 0)
        if data.limit is None:
            return block.with_data(values=values)
        features = zip(values, data.values[:, 0], data.limit[:, 0], present[:, 0], strict=True)
        shown, sides = zip(*(censored(*feature, self.rng) for feature in features), strict=True)
        return block.with_data(values=np.array(shown), limit=np.array(sides))

    def uncensor(self, labels: Array, block: Block) -> Block:
        """The block with a value drawn behind each limit, given the labels (n,) and the values."""
        rows = np.flatnonzero(block.data.limit[:, 0].any(axis=0))
        data = block.units(rows).data
        ends = data.intervals()
        flat = labels[rows] == len(self.params)
        own = labels[rows] * ~flat * len(rows) + np.arange(len(rows))
        sources = take_runs(self._sources(data, ends), own)
        sources = sources.given(data.values[:, 0].T, ~data.hidden[:, 0].T)
        drawn = np.empty(data.values.shape)
        drawn[:, 0, ~flat] = sources.draw(np.flatnonzero(~flat), self.rng).T
        if flat.any():
            drawn[:, 0, flat] = self._from_background(data, ends, flat, None)
        values = block.data.values.copy()
        values[..., rows] = np.where(data.limit, drawn, data.values)
        return block.with_data(values=values, limit=None)

    def _tabulated(self, row: Measured) -> list[Array]:
        """For each component, sorted values (m, N) of one selected row, over their CDF."""
        sources = self._sources(row, row.window)
        weighted = [sources.evenly(k, self._chances) for k in range(len(self.params))]
        if self.observation.background is not None:
            same = np.zeros(_N_TABULATED, dtype=np.intp)
            drawn = self._from_background(row, row.window, same, self._chances)
            weighted.append((drawn, np.ones(_N_TABULATED)))
        tables = []
        for points, weights in weighted:
            order = points.argsort(axis=1)
            below = (weights[order].cumsum(axis=1) - weights[order] / 2) / weights.sum()
            tables.append(np.array([np.take_along_axis(points, order, axis=1), below]))
        return tables

    def _margins(self, data: Measured) -> tuple[Array, Array]:
        """The mean and the variance (m, K, n or 1) of each measured value."""
        fit = self.structure.split(self.params)
        errors = self.observation.variances(data) * fit.error_factor**2
        if data.projection is None:
            # This spares the covariances between features, of which there may be very many.
            spreads = self.structure.variances(fit.spreads)
            return fit.means.T[..., None], spreads.T[..., None] + errors
        moments = self.observation.moments(self.structure, self.params[None], data)
        spreads = moments.spread[diagonal(packed_index(len(errors)))]
        return moments.mean[:, :, 0], spreads[:, :, 0] + errors

    def places(self, block: Block) -> tuple[Array, Callable[[int, Array], Array]]:
        """`Residuals.transforms` and `Residuals.cdf`, for rows without limits."""
        data = block.data
        n = block.n_rows
        observation = self.observation
        background = observation.background
        if observation.selection is None:
            means, totals = self._margins(data)

            def cdf(j: int, value: Array) -> Array:
                below = normal_cdf(value - means[j], totals[j])
                below = np.broadcast_to(below, (len(self.params), n))
                if background is None:
                    return below
                variances = observation.variances(data)[[j]]
                flat = background.of_features([j]).between(variances, -np.inf, value).ravel()
                # The outermost rows may have set the box, and are no outliers for lying on it.
                return np.vstack([below, np.broadcast_to((flat.clip(0, 1) * n + 1) / (n + 2), n)])

        elif observation.shared_error is not None and (data.window == data.window[..., :1]).all():
            tables = self._tabulated(block.units(slice(1)).data)

            def cdf(j: int, value: Array) -> Array:
                value = np.broadcast_to(value, n)
                return np.array([np.interp(value, *table[:, j]) for table in tables])

        else:
            labels = np.indices((len(self.params) + (background is not None), _N_RANKED, n))[0]
            drawn = self._selected(labels, data)
            ranks = (drawn < data.values[:, None]).sum(axis=2)
            transforms = (ranks + self.rng.random(ranks.shape)) / (_N_RANKED + 1)
            return transforms, lambda j, value: (drawn[j] < value).mean(axis=1)
        return np.array([cdf(j, values) for j, values in enumerate(data.values[:, 0])]), cdf
