"""The pass over a block, for one number of features at a time. The formulas are those of NumPy's.

Rows go in tiles that stay in the processor's first cache. A tile is visited twice for each
component, for its density and then for the `Task`: factorising V + S again is quicker than keeping
the factors of all components.

Importing this module raises if numba cannot compile, or cannot use its cache.
"""

from collections.abc import Callable
from functools import cache
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
from numba import config, njit, types

from ...._engine.core.matrices import SMALLEST_PIVOT, TINY, lower
from ...._typing import Array
from .form import Form, Task
from .lanes import Lanes, Memory, log_product, vectorised

# So many rows stay in the first cache between their two visits.
_ROWS_IN_A_TILE = 64
# What is kept for each row while its components are weighed. Weights that differ between rows
# are normalised in the same way, and keep the same three after these.
_PEAK, _TOTAL, _SHARE, _OF_WEIGHTS = range(4)
# A row's entries: these two, then its values, their errors, and any terms of the two designs.
_WEIGHT, _BACKGROUND, _VALUES = range(3)


def _vector(memory: Memory, first: int, length: int) -> Array:
    return np.array([memory[first + a] for a in range(length)])


def _designs(form: Form, row: Memory) -> tuple[Array, Array]:
    """The terms of the means and those of the weights, each after a constant."""
    first = _VALUES + form.d + len(form.entries(form.correlated)[0])
    of_means = _vector(row, first, form.n_mean_terms)
    of_weights = _vector(row, first + form.n_mean_terms, form.n_weight_terms)
    return np.array([1, *of_means], dtype=object), np.array([1, *of_weights], dtype=object)


class _Pair:
    """Rows under one component, with V + S = L D L'.

    ``component`` holds the log-weight, μ and V, then B and the slopes of the log-weight or else
    whatever the task needs. With ``wider``, V is taken from there.
    """

    def __init__(self, form: Form, row: Memory, component: Memory, wider: bool = False) -> None:
        self.form = form
        d = form.d
        self.errors = self._symmetric(row, _VALUES + d, form.correlated)
        self.spread = self._symmetric(component, 1 + d + wider * form.n_entries, form.is_matrix)
        self.lower = np.eye(d, dtype=object)
        self.pivots = []
        self.reciprocals = np.zeros(d, object)
        self.white = _vector(row, _VALUES, d) - _vector(component, 1, d)
        if r := form.n_mean_terms:
            slopes = _vector(component, 1 + d + form.n_entries, d * r).reshape(d, r)
            self.white -= slopes @ _designs(form, row)[0][1:]
        scaled = np.zeros((d, d), dtype=object)  # L D
        for a in range(d):
            for b in range(a):
                scaled[a, b] = self.spread[a, b] + self.errors[a, b]
                for c in range(b):
                    scaled[a, b] -= scaled[a, c] * self.lower[b, c]
            pivot = total = self.spread[a, a] + self.errors[a, a]
            for b in range(a):
                self.lower[a, b] = scaled[a, b] * self.reciprocals[b]
                pivot -= scaled[a, b] * self.lower[a, b]
                self.white[a] -= self.lower[a, b] * self.white[b]
            self.pivots.append(pivot if pivot is total else pivot.at_least(total * SMALLEST_PIVOT))
            self.reciprocals[a] = 1 / self.pivots[a]

    def _symmetric(self, memory: Memory, first: int, of_matrix: bool) -> Array:
        matrix = np.zeros((self.form.d, self.form.d), dtype=object)
        for place, a, b in zip(count(first), *self.form.entries(of_matrix)):
            matrix[a, b] = matrix[b, a] = memory[place]
        return matrix

    def if_missing(self, a: int, if_so: Any, if_not: Any) -> Lanes:
        return self.errors[a, a].choose("==", np.inf, if_so, if_not)

    def log_density(self) -> Lanes:
        logs = log_product([self.if_missing(a, 1, pivot) for a, pivot in enumerate(self.pivots)])
        return (logs + (self.white * self.reciprocals) @ self.white) * -0.5

    def score(self) -> Array:
        """z = P (w - μ), with P the inverse of V + S."""
        z = self.white * self.reciprocals
        for a, b in reversed(list(zip(*np.tril_indices(self.form.d, -1), strict=True))):
            z[b] -= self.lower[a, b] * z[a]
        return z

    def precision(self) -> Array:
        """P, from its last column to its first: L' P is D⁻¹ on and above the diagonal."""
        precision = np.diag(self.reciprocals)
        for a in reversed(range(self.form.d)):
            later = slice(a + 1, None)
            for c in range(a + 1, self.form.d):
                precision[a, later] -= precision[c, later] * self.lower[c, a]
            precision[later, a] = precision[a, later]
            precision[a, a] -= self.lower[later, a] @ precision[later, a]
        return precision


@vectorised
def _begin(form: Form, row: Memory, kept: Memory) -> None:
    kept[_PEAK] = row[_BACKGROUND]
    kept[_TOTAL] = 0


@vectorised
def _density(form: Form, row: Memory, component: Memory, joint: Memory, kept: Memory) -> None:
    log_weight = component[0]
    if form.n_weight_terms:
        first = 1 + form.d + form.n_entries + form.d * form.n_mean_terms
        log_weight += _vector(component, first, form.n_weight_terms) @ _designs(form, row)[1][1:]
        joint[1] = log_weight
        kept[_OF_WEIGHTS + _PEAK] = log_weight.at_least(kept[_OF_WEIGHTS + _PEAK]) + TINY
    joint[0] = value = _Pair(form, row, component).log_density() + log_weight
    # The addition keeps this from becoming a conditional store, which is slow.
    kept[_PEAK] = value.at_least(kept[_PEAK]) + TINY


@vectorised
def _exponentiate(form: Form, joint: Memory, kept: Memory, lowest: Memory) -> None:
    joint[0] = value = (joint[0] - kept[_PEAK]).at_least(lowest[0]).exp()
    kept[_TOTAL] += value


@vectorised
def _normalise(form: Form, row: Memory, kept: Memory, lowest: Memory, out: Memory) -> None:
    """Write the log-likelihood, and the background's membership."""
    background = (row[_BACKGROUND] - kept[_PEAK]).at_least(lowest[0]).exp()
    total = kept[_TOTAL] + background
    kept[_SHARE] = share = 1 / total
    # The difference is 0, or a NaN that the logarithm would lose.
    out[0] = kept[_PEAK] + log_product([total]) + (total - total)
    out[1] = background * share


def _summands(form: Form, z: Array, precision: Array, weighted: Lanes) -> list[Any]:
    """What the rows add to `GaussianSums`, in the order of its fields."""
    scaled = z * weighted
    a, b = form.entries(form.is_matrix)
    squares = precision.diagonal() * precision.diagonal()
    return [[weighted], scaled, scaled[a] * z[b], precision[a, b] * weighted, squares * weighted]


def _products(design: Array) -> Array:
    a, b = lower(len(design))
    return design[a] * design[b]


def _write_scores(z: Array, precision: Array, roots: tuple[Lanes, Lanes], out: Memory) -> None:
    """Write P and the scores times the first root, then the scores times the second."""
    entries = list(zip(*lower(len(z)), strict=True))
    excess = [(z[a] * z[b] - precision[a, b]) * (0.5 if a == b else 1) for a, b in entries]
    scores = [1, *z, *excess]
    first = [roots[0] * each for each in [*(precision[entry] for entry in entries), *scores]]
    for place, value in enumerate([*first, *(roots[1] * each for each in scores)]):
        out[place] = value


def _add_covariance(pair: _Pair, gap: Array, membership: Lanes, out: Memory) -> None:
    """V - G V with G = V P. Where a value is there, that is G S, which cancels no digits."""
    d = pair.form.d
    gain = pair.spread @ pair.precision()
    errors = pair.errors.copy()
    np.fill_diagonal(errors, [pair.if_missing(a, 0, errors[a, a]) for a in range(d)])
    for place, a, b in zip(count(d), *lower(d)):
        unseen = pair.spread[a, b] - gain[a] @ pair.spread[:, b]
        out[place] += membership * (
            gap[a] * gap[b] + pair.if_missing(b, unseen, gain[a] @ errors[:, b])
        )


@vectorised
def _task(
    form: Form,
    row: Memory,
    component: Memory,
    joint: Memory,
    kept: Memory,
    sums: Memory,
    out: Memory,
) -> None:
    membership = joint[0] * kept[_SHARE]
    d = form.d
    task = form.task
    if task == Task.MEMBERSHIPS:
        out[0] = membership
        return
    pair = _Pair(form, row, component, wider=task == Task.COVARIANCES)
    z = pair.score()
    if task in (Task.SUMS, Task.LOUIS):
        precision = pair.precision()
        weighted = membership * row[_WEIGHT]
        summands = _summands(form, z, precision, weighted)
        of_means, of_weights = _designs(form, row)
        if form.n_mean_terms:
            _, scores, _, precisions, _ = summands
            summands += np.kron(scores, of_means), np.kron(precisions, _products(of_means))
        if form.n_weight_terms:
            expected = joint[1] * kept[_OF_WEIGHTS + _SHARE] * row[_WEIGHT]
            summands += of_weights * (weighted - expected), _products(of_weights) * expected
        for place, summand in enumerate(chain(*summands)):
            sums[place] += summand
        if task == Task.LOUIS:
            root = _vector(component, 1 + d + form.n_entries, d * d).reshape(d, d)
            roots = weighted.sqrt(), (weighted * membership).sqrt()
            _write_scores(root @ z, root @ precision @ root.T, roots, out)
        return
    centre = pair.spread @ z + _vector(component, 1, d)
    if task == Task.MEANS:
        for a in range(d):
            out[a] += membership * centre[a]
    else:
        _add_covariance(pair, centre - _vector(out, 0, d), membership, out)


def _digest_of_sources() -> str:
    """A digest of all that goes into a kernel. numba itself watches only this file."""
    here = Path(__file__)
    paths = [*sorted(here.parent.glob("*.py")), here.parents[3] / "_engine/core/matrices.py"]
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _compile(function: Callable[..., None], name: str, *arguments: Any) -> Callable[..., None]:
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    # The cache goes by the name, so no two kernels may share one, nor those of two releases.
    function.__qualname__ = function.__name__ = f"{name}_{_DIGEST}"
    return njit(types.none(*arguments), cache=True, nogil=True)(function)


_DIGEST = _digest_of_sources()
_compile(lambda: None, "trial")


def _array(ndim: int, layout: Any, readonly: bool = True) -> Any:
    return types.Array(types.float64, ndim, layout, readonly=readonly)


@cache
def kernel(form: Form) -> Callable[..., None]:
    """The compiled pass of one run over N rows, a multiple of `Form.n_lanes`.

    It reads the rows (entries, N), the components (K, entries) and two numbers: the lowest
    log-membership and the background's log-weight. It writes the log-likelihood, the background's
    membership and, with covariates in the weights, the same for those (2 or 4, N). It adds to the
    sums (K, entries, `Form.n_lanes`), and leaves ``out`` (K or 1, entries, N) to the task.
    """
    code = form.code
    n_lanes = form.n_lanes
    varying = int(form.n_weight_terms > 0)

    def run(rows: Any, components: Any, lowest: Any, per_row: Any, sums: Any, out: Any) -> None:
        n = rows.shape[1]
        n_components = len(components)
        joint = np.empty((n_components, _ROWS_IN_A_TILE // n_lanes, 1 + varying, n_lanes))
        kept = np.empty((_ROWS_IN_A_TILE // n_lanes, _OF_WEIGHTS * (1 + varying), n_lanes))
        for first in range(0, n, _ROWS_IN_A_TILE):
            places = range(first, min(first + _ROWS_IN_A_TILE, n), n_lanes)
            for v, i in enumerate(places):
                _begin(code, (rows[:, i:], kept[v]))
                if varying:
                    _begin(code, (lowest, kept[v, _OF_WEIGHTS:]))
            for k in range(n_components):
                for v, i in enumerate(places):
                    _density(code, (rows[:, i:], components[k], joint[k, v], kept[v]))
            for k in range(n_components):
                for v in range(len(places)):
                    _exponentiate(code, (joint[k, v], kept[v], lowest))
                    if varying:
                        _exponentiate(code, (joint[k, v, 1:], kept[v, _OF_WEIGHTS:], lowest))
            for v, i in enumerate(places):
                _normalise(code, (rows[:, i:], kept[v], lowest, per_row[:, i:]))
                if varying:
                    _normalise(code, (lowest, kept[v, _OF_WEIGHTS:], lowest, per_row[2:, i:]))
            for k in range(n_components):
                own = out[k % len(out)]
                for v, i in enumerate(places):
                    _task(
                        code,
                        (rows[:, i:], components[k], joint[k, v], kept[v], sums[k], own[:, i:]),
                    )

    read = _array(2, "C"), _array(2, "C"), _array(1, "C")
    written = _array(2, "C", False), _array(3, "C", False), _array(3, "A", False)
    return _compile(run, f"run_{code}", *read, *written)
