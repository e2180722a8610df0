"""Where the background of measured rows lies: a guess from the rows, and then its best fit."""

from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import optimize
from scipy.special import ndtr

from ..._engine.core.block import Block
from ..._engine.core.matrices import TINY
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import total_pass
from ..._engine.optimize.climb import Stopping, climb
from ..._engine.optimize.runs import Objective
from ..._engine.search.effort import MOST_ROUNDS, STEPS_FROM_NEAR, sample_size
from ..._engine.search.schedule import Search
from ..._inference.checks import informative
from ..._inference.information import Louis
from ..._typing import Array
from .accuracy import NEGLIGIBLE_GAPS
from .background import Background, spill
from .inputs import MeasuredRows
from .kernels import whitening
from .selection import with_observation

_OUTWARDS = np.array([[-1], [1]])
# In a large field, the outermost rows lie about this many of their errors beyond its edge.
_OVERSHOOT = 2
# An edge is first guessed from so many times √n rows, among twice so many trial places.
_OUTER_ROWS = 5
_N_TRIALS = 32
# The edges are fitted to this share of their standard errors.
_PRECISION = NEGLIGIBLE_GAPS[0]
# Their slopes are differences over this share, which keeps half of the digits of a change.
_NUDGE = np.finfo(float).eps ** 0.25


def _range(measured: MeasuredRows) -> Array:
    """The rows' bounds (2, m) or, where those are open, the range of their values."""
    outline = measured.outline
    is_open = np.isinf(outline.hull)
    box = np.where(is_open, outline.values, outline.hull)
    # A limit at or beyond the outermost measured value hides how far the background reaches.
    hidden = is_open & (outline.limit[::-1] == -_OUTWARDS) & (outline.measured != outline.values)
    if hidden.any():
        raise ValueError(
            f"A background needs a range, and limits hide where the values of column "
            f"{measured.named(np.flatnonzero(hidden.any(axis=0)))} end. Give it bounds on that "
            "side."
        )
    if (flat := np.flatnonzero(box[1] <= box[0])).size:
        raise ValueError(
            f"A background needs a range in every feature, but column {measured.named(flat)} is "
            "constant. Remove it, or give it bounds."
        )
    return box


def _outermost(rows: Array, number: float) -> Array:
    """The highest of some ``rows`` (3, n) of values, errors and weights, up to so much weight."""
    most = min(int(number) + 1, rows.shape[1])
    rows = rows[:, np.argpartition(-rows[0], most - 1)[:most]] if most else rows
    rows = rows[:, np.argsort(-rows[0], stable=True)]
    return rows[:, rows[2].cumsum() - rows[2] < number]


class _Edge(NamedTuple):
    """A ``place``, the weight of the rows beyond it, and its gain over a field that goes on."""

    place: float
    n_beyond: float
    gain: float


@np.errstate(invalid="ignore")
def _edge(rows: Array, bound: float, softness: float) -> _Edge:
    """Where a flat field most likely ends, given its `_outermost` rows and their ``bound``.

    The likelihood is that of the values given that they exceed the lowest of them, so it holds
    whatever lies further in. A far row gets a floor under its density, and so moves nothing.
    """
    values, errors, weights = rows
    errors = np.hypot(errors, softness)
    # The places to try lie at some of the rows, and a few errors inside the lowest.
    ranks = np.unique(np.geomspace(1, len(values), _N_TRIALS).astype(int)) - 1
    inwards = np.median(errors) * np.linspace(0, _OVERSHOOT + 1, _N_TRIALS)
    places = np.r_[values[ranks] + softness, values[-1] - inwards].clip(max=bound)[:, None]
    lengths = np.maximum(places - values[-1], 0) + spill(places - values[-1], errors)
    lengths -= spill(places - bound, errors)
    densities = ndtr((places - values) / errors) / np.maximum(lengths, np.finfo(float).tiny)
    floor = 1 / (weights.sum() ** 2 * (np.ptp(values) + errors))
    heights = np.log(densities + floor) @ weights
    best = heights.argmax()
    gain = heights[best] + weights.sum() * np.log(bound - values[-1] + softness)
    return _Edge(places[best, 0], weights[densities[best] < floor].sum(), gain)


def first_background(measured: MeasuredRows, earlier: Background | None) -> Background:
    """A guess from the outermost rows on each side, in the user's units.

    Before a bound the field ends only if the rows clearly thin out. The background of an
    ``earlier`` fit serves instead, if its rows had the same range.
    """
    reach = _range(measured)
    if earlier is not None and np.array_equal(earlier.reach, reach):
        return earlier
    outline = measured.outline
    blurred = np.isinf(outline.hull)
    # Limits, a completeness and bounds that differ also thin out the rows.
    hidden = (outline.limit[::-1] == -_OUTWARDS) | outline.bounds_differ
    sides = np.argwhere(blurred | (~hidden & (measured.completeness is None)))
    one_row = measured.rows.one_row
    n = max(measured.rows.total_weight / one_row, 2)
    number = min(_OUTER_ROWS * np.sqrt(n), n / 4)
    scale = measured.frame().scale
    shared = measured.shared_error

    def outermost(block: Block) -> list[Array]:
        data = block.data
        variances = data.error_variances[:, 0] if shared is None else np.diag(shared)[:, None]
        variances = np.broadcast_to(variances, data.values[:, 0].shape)
        useful = (block.weight > 0) & list(map(informative, data.values[:, 0], variances))
        if data.limit is not None:
            useful &= data.limit[:, 0] == 0
        found = []
        for side, j in sides:
            outwards = _OUTWARDS[side] * data.values[j, 0]
            rows = np.array([outwards, np.sqrt(variances[j]), block.weight[0] / one_row])
            found.append(_outermost(rows[:, useful[j]], number))
        return found

    box = reach.copy()
    n_strays = 1.0
    for (side, j), *chunks in zip(sides, *measured.rows.map(outermost), strict=True):
        if not (rows := _outermost(np.hstack(chunks), number)).size:
            continue
        edge = _edge(rows, _OUTWARDS[side, 0] * outline.hull[side, j], scale[j] / n)
        if edge.gain > np.log(n):
            blurred[side, j] = True
            box[side, j] = _OUTWARDS[side, 0] * edge.place
            n_strays += edge.n_beyond
    # Where the errors hide the field's width, the range of the rows must serve.
    box = np.where(box[0] < box[1], box, reach)
    strays = float(min(n_strays / n, 0.5) * blurred.any())
    return Background(box, blurred, softness=(box[1] - box[0]) / n, reach=reach, strays=strays)


def rescaled(background: Background | None, factor: float) -> Background | None:
    """The background with one more factor on the errors that blur it."""
    return background and background._replace(error_scale=background.error_scale * factor)


def _changes(model: Any, params: Array, others: list[Background], block: Block) -> Array:
    """The change (E, n) in each row's log-likelihood under ``others`` that are very near."""
    models = [model, *(with_observation(model, background=each) for each in others)]
    logs = np.array([each.components.log_background(block) for each in models])
    chances = np.array([np.atleast_2d(each.log_selected(params, block)) for each in models])
    memberships = model.e_step(params, block).with_background[-1]
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(memberships * (logs[1:] - logs[0]) - chances[1:] + chances[0])[:, 0]


def root_of_edges(louis: Louis) -> Array:
    """R (Q, E), with R R' what the uncertain edges of a field add to the estimates' covariance.

    The scatter of the rows' scores, by the parameters and by the edges, is their joint information.
    """
    fit = louis.fit
    field = cast(Any, fit.model.components).observation.background
    steps = np.eye(field.box.size).reshape(-1, *field.box.shape)[field.blurred.ravel()]
    others = [field._replace(box=field.box + _NUDGE * field.softness * step) for step in steps]
    model = fit.model
    params = fit.params
    whiten = louis.whitening

    def scatter(block: Block) -> Array:
        own = whiten.T @ model.unit_scores(params, block)
        scores = np.r_[own, _changes(model, params[None], others, block)]
        return scores * block.weight @ scores.T

    information = total_pass(model, fit.rows, scatter)
    lengths = np.sqrt(np.diag(information) + TINY)
    covariance = np.linalg.pinv(information / np.outer(lengths, lengths), hermitian=True)
    r = whiten.shape[1]
    return louis.root / lengths[:r] @ covariance[:r, r:] @ whitening(covariance[r:, r:]).T


class FieldFit(NamedTuple):
    """The background of a model whose fit so far is ``params`` (K, q), all in the frame's units.

    ``is_open`` (2, m) marks the sides that have no bound.
    """

    model: Any
    rows: Rows
    params: Array
    stop: Stopping
    is_open: Array

    @property
    def _present(self) -> Background:
        return self.model.components.observation.background

    def _objective(self, background: Background) -> Objective:
        return Objective(with_observation(self.model, background=background), self.rows)

    @property
    def _n_rows(self) -> float:
        return max(self.rows.total_weight / self.rows.one_row, 2)

    @property
    def _roughly(self) -> Stopping:
        return self.stop._replace(tol=max(self.stop.tol, _PRECISION**2 * self.rows.one_row))

    @property
    def _price(self) -> float:
        """What BIC charges for one parameter, in log-likelihood."""
        return self.rows.one_row * np.log(self._n_rows) / 2

    def better(self) -> Background | None:
        """A background that fits better, or a plainer one that does as well."""
        present = self._present
        height = self._objective(present).at(self.params[None]).height[0]
        if present.has_fitted_edges:
            fitted, highest = self._best_edges()
            strays = float(self.is_open.any() / self._n_rows)
            wide = present._replace(box=present.reach, blurred=self.is_open, strays=strays)
            # Rows that thin out before a bound are most often the tail of a population.
            if (present.blurred != self.is_open).any() and self._near(wide) > highest - self._price:
                return wide
            if highest - height > max(_PRECISION * self.rows.one_row, self.stop.slack):
                return fitted
            if not self._beats(wide):
                return wide
        if present.blurred.all():
            return None
        # The field may end just where the bounds do, and then thins out towards them.
        ending = present._replace(
            blurred=np.ones_like(present.blurred),
            softness=present.widths / self._n_rows,
            strays=max(present.strays, 1 / self._n_rows),
        )
        return ending if self._near(ending) > height + self._price else None

    def _near(self, background: Background) -> float:
        """The height that a few steps reach with another background."""
        trial = self._roughly._replace(max_iter=STEPS_FROM_NEAR)
        run = climb(self._objective(background), self.params[None], trial, near=True)
        return run.log_likelihood[0] if run.proper[0] else -np.inf

    def _beats(self, wide: Background) -> bool:
        """Whether the edges earn their price, without which a box could pose as a population.

        Strays are left out, for the component that such a box sets free would profit from them.
        """
        present = self._present
        # A stray is a row at which the field has thinned out n times.
        alike = present._replace(reach=present.box, strays=1 / self._n_rows)
        block = self.rows.sample(sample_size(self.model), (0,))
        variances = self.model.components.observation.variances(block.data)
        in_field = alike.memberships(block.data, variances)[0] > 0.5
        if not in_field.any():
            return False
        rows = Rows.of_block(block.units(np.flatnonzero(in_field)))
        height = Objective(self.model, rows).at(self.params[None]).height[0]
        search = Search(self._objective(wide).model, self._roughly, seed=(0,), thrifty=True)
        rivals = search.run(rows, self.params[None], n_starts=1)
        highest = rivals.merit.max(where=rivals.proper, initial=-np.inf)
        return height > highest + self._price * (present.blurred.sum() + 1)

    def _best_edges(self) -> tuple[Background, float]:
        """The maximum over the edges and the strays of the profile likelihood, and its height."""
        components = self.model.components
        present = self._present
        means, _, scale = components.split(self.model.split(self.params).components)
        if scale.size:
            present = present._replace(error_scale=float(scale[0, 0]))
        blurred = present.blurred
        n = self._n_rows
        n_field = n * (1 - self.model.weights(self.params[None]).sum()) + 1
        # A unit of each variable is about its standard error.
        blur = np.hypot(components.frame.error / components.frame.scale, present.softness)
        units = (_OUTWARDS * np.sqrt(blur * present.widths / n_field))[blurred]

        def moved(steps: Array) -> Background:
            box = present.box.copy()
            box[blurred] += steps[:-1] * units
            return present._replace(box=box, strays=present.strays * float(np.exp(steps[-1])))

        best = present
        best_height = -np.inf
        start = self.params[None]

        def loss(steps: Array) -> tuple[float, Array]:
            nonlocal best, best_height, start
            objective = self._objective(moved(steps))
            run = climb(objective, start, self._roughly, near=True)
            params = run.params if run.proper[0] else start
            here = (run.log_likelihood if run.proper[0] else objective.at(start).height)[0]
            if here > best_height:
                best = moved(steps)
                best_height = here
                start = params
            others = list(map(moved, steps + _NUDGE * np.eye(len(steps))))
            changes = partial(_changes, objective.model, params, others)
            rises = total_pass(self.model, self.rows, lambda rows: changes(rows) @ rows.weight[0])
            return -here / self.rows.one_row, -rises / (_NUDGE * self.rows.one_row)

        # The field lies behind the populations, or it could shrink to take the place of one.
        means = means.clip(*present.box)
        inner = np.array([means.min(axis=0), means.max(axis=0)]) + _OUTWARDS * present.softness
        outer = present.reach + _OUTWARDS * _OVERSHOOT * blur
        inwards, outwards = ((ends - present.box)[blurred] / units for ends in (inner, outer))
        # The strays may dwindle to one row, and not grow.
        lowest = np.r_[inwards, -np.log(n * present.strays)].clip(max=0)
        highest = np.r_[outwards, 0].clip(min=0)
        optimize.minimize(
            loss,
            np.zeros(len(lowest)),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lowest, highest),
            options={"gtol": _PRECISION, "ftol": 0, "maxfun": MOST_ROUNDS},
        )
        return best, best_height
