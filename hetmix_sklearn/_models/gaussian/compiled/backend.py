"""The backend that runs the compiled kernels, and when it is chosen."""

import warnings
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, cast

import numpy as np

from ...._engine.core.block import Block, arrays_in
from ...._engine.core.matrices import SMALLEST_VARIANCE, diagonal, lower, pack, packed_index
from ...._engine.core.mixture import LOWEST_LOG_MEMBERSHIP, Mixture, NumpyBackend, make_room
from ...._engine.core.protocol import CountSums, Derivatives, LouisSums, Sums
from ...._typing import Array
from ..components import GaussianComponents
from ..kernels import GaussianSums, complete_information
from ..tracks import SlopeSums
from .form import Form, Task

# Loading numba takes about half a second, and compiling a kernel for the first time a few.
_NANOSECONDS_WORTH_LOADING = 1.5e9
# The code for a matrix grows as d³. With one error for all rows, NumPy factorises only once.
_MOST_FEATURES = 16
_MOST_IF_DIAGONAL = 32
_MOST_IF_SHARED = 6
# Row-component pairs in one call; numbers that Louis' sums may write; rows that hide the call.
_MOST_PAIRS = 2**18
_MOST_NUMBERS = 2**19
_FEWEST_ROWS = 512
# What stopped the compiled pass in this process. Under backend="auto" it is not tried again.
_obstacles: list[Exception] = []


def with_backend(model: Mixture, choice: str, work: float) -> Mixture:
    """A Gaussian mixture with the backend for so many nanoseconds of ``work`` in NumPy."""
    if choice not in ("auto", "numpy", "numba"):
        raise ValueError(f"backend must be 'auto', 'numpy' or 'numba', got {choice!r}.")
    if choice == "numpy" or (choice == "auto" and work < _NANOSECONDS_WORTH_LOADING):
        return model
    if find_spec("numba") is None:
        if choice == "auto":
            return model
        raise ImportError(
            "backend='numba' needs numba: pip install \".[fast]\" in the source directory, or use "
            "backend='auto'."
        )
    components = cast(GaussianComponents, model.components)
    observation = components.observation
    most = _MOST_FEATURES if observation.shared_error is None else _MOST_IF_SHARED
    most = _MOST_IF_DIAGONAL if observation.is_diagonal(components.structure) else most
    if observation.lifted or observation.selection is not None or components.d > most:
        return model
    mixing = model.mixing
    if mixing.labels or (mixing.covariates and mixing.has_fixed):
        return model
    n_slopes = components.structure.slopes(components.fixed).shape[-1] + mixing.width - 1
    if "spread_coef" in model.layout.columns or n_slopes > _MOST_IF_DIAGONAL:
        return model
    backend = CompiledBackend(is_required=choice == "numba")
    return replace(model, backend=backend) if backend.is_compiled else model


class _Call:
    """The arguments that the kernels share, for runs (B, K, q) on one block."""

    def __init__(self, model: Mixture, params: Array, block: Block) -> None:
        components = cast(GaussianComponents, model.components)
        self.components = components
        observation = components.observation
        data = block.data
        make_room(model, _MOST_PAIRS, information=False)
        self.block = block
        mixing, self.own = model.split(params)
        is_matrix = not observation.is_diagonal(components.structure)
        self.errors = data.errors
        if self.errors is None:
            self.errors = observation.errors(data) if is_matrix else observation.variances(data)
        correlated = len(self.errors) > components.d
        self.slopes = np.dstack([components.structure.slopes(self.own), mixing[..., 1:]])
        self.terms = [design[1:] for design in arrays_in((data.mean_design, block.weight_design))]
        n_terms = len(data.mean_design) - 1 if data.has_tracks else 0, model.mixing.width - 1
        self.form = Form(components.d, correlated, is_matrix, Task.MEMBERSHIPS, *n_terms)
        if model.mixing.covariates:
            # The kernel normalises them, with the background's log-weight at 0.
            self.log_weights = np.pad(mixing[..., 0], [(0, 0), (0, 1)])
        else:
            self.log_weights = model.mixing.log_weights(mixing, block)[..., 0].T
        self.background_logit = 0.0 if model.mixing.background else -np.inf
        self.background = np.full((1, 1), -np.inf)
        if model.mixing.background:
            self.background = components.log_background(block) + self.log_weights[:, -1:]

    def entries(self, matrices: Array) -> Array:
        """The numbers of spreads (..., d, d) that a kernel reads."""
        floored = matrices + SMALLEST_VARIANCE * np.eye(self.components.d)
        floored[np.isinf(floored)] = np.nan  # The kernels would take it for a finite number.
        return pack(floored) if self.form.is_matrix else diagonal(floored)

    def run(self, task: Task, out: Array, *extra: Array) -> tuple[Array, Array]:
        """The kernel's results (B, 2, n) and (B, K, ...). ``out`` is (B or 1, K or 1, ..., N)."""
        from .kernels import kernel

        n_runs, k, _ = self.own.shape
        structure = self.components.structure
        block = self.block
        form = self.form._replace(task=task)
        n = block.n_rows
        means, spreads, _ = structure.split(self.own)
        own = self.log_weights[:, :k, None], means, self.entries(structure.matrices(spreads))
        numbers = np.ascontiguousarray(np.concatenate([*own, self.slopes, *extra], axis=-1))
        per_row = np.empty((n_runs, 4 if form.n_weight_terms else 2, out.shape[-1]))
        is_fitting = task in (Task.SUMS, Task.LOUIS)
        n_sums = sum(form.n_sums) * is_fitting
        sums = np.zeros((n_runs, k, n_sums, form.n_lanes))
        floor = np.array([LOWEST_LOG_MEMBERSHIP if is_fitting else -np.inf, self.background_logit])
        parts = [block.weight[None], self.background[None], block.data.values, self.errors]
        parts += self.terms
        rows = self.room(sum(map(len, parts)))
        for b in range(n_runs):
            first = 0
            for part in parts:
                if b < part.shape[1]:
                    rows[first : first + len(part), :n] = part[:, b]
                first += len(part)
            # Spare lanes repeat the last row, with no weight.
            rows[:, n:] = rows[:, n - 1 : n]
            rows[0, n:] = 0
            kernel(form)(rows, numbers[b], floor, per_row[b], sums[b], out[b % len(out)])
        if form.n_weight_terms:
            per_row[:, 0, :n] -= per_row[:, 2, :n]
        return per_row[:, :2, :n], sums.sum(axis=-1)

    def room(self, *shape: int) -> Array:
        """An empty array with a last axis for the rows, and for the lanes that they leave spare."""
        n_lanes = self.form.n_lanes
        # An odd number of vectors keeps the entries from competing for one place in the cache.
        return np.empty((*shape, (-(-self.block.n_rows // n_lanes) | 1) * n_lanes))


class CompiledBackend(NumpyBackend):
    """The pass for a Gaussian mixture without limits, projections, selection or error scale.

    Unless it ``is_required``, it is NumPy's pass in any process where a kernel cannot be loaded.
    """

    def __init__(self, is_required: bool) -> None:
        self.is_required = is_required

    @property
    def is_compiled(self) -> bool:
        return self._loads()

    def _loads(self, *forms: Form) -> bool:
        """Whether numba works here, and has these kernels ready. If not, warn once, or raise."""
        if _obstacles and not self.is_required:
            return False
        try:
            from .kernels import kernel

            for form in forms:
                kernel(form)
        except Exception as error:
            reason = f"numba cannot run the compiled pass ({type(error).__name__}: {error})."
            remedy = (
                "Repair numba, or pass backend='numpy'. If its cache is unwritable, full or "
                "damaged, set the environment variable NUMBA_CACHE_DIR to a new folder."
            )
            if self.is_required:
                kind = ImportError if isinstance(error, ImportError) else RuntimeError
                raise kind(f"{reason} {remedy}") from error
            _obstacles.append(error)
            if _obstacles[0] is error:  # Several threads may fail at once.
                warnings.warn(f"{reason} NumPy does the work, more slowly. {remedy}", stacklevel=1)
            return False
        return True

    def _call(self, model: Mixture, params: Array, block: Block, *tasks: Task) -> _Call | None:
        """The arguments for the kernels of these tasks, or None if the work falls to NumPy."""
        call = _Call(model, params, block)
        if call.terms and Task.MEANS in tasks:
            return None
        return call if self._loads(*(call.form._replace(task=task) for task in tasks)) else None

    def _has_information(self, model: Mixture) -> bool:
        structure = cast(GaussianComponents, model.components).structure
        is_constant = not (model.mixing.covariates or "mean_coef" in model.layout.columns)
        return is_constant and (structure.is_matrix or structure.n_features == 1)

    def sums(self, model: Mixture, params: Array, block: Block, information: bool) -> Sums:
        task = Task.LOUIS if information else Task.SUMS
        has_kernel = not information or self._has_information(model)
        call = self._call(model, params, block, task) if has_kernel else None
        if call is None:
            return super().sums(model, params, block, information)
        n_runs, k, q = params.shape
        d = call.form.d
        e = call.form.n_entries
        louis = None
        if information:
            root = np.ones((n_runs, k, 1))
            if d > 1:
                root = call.components.working_basis(call.own).inverse.reshape(n_runs, k, -1)
            out = call.room(n_runs, e + 2 * q, k)
            per_row, sums = call.run(task, out.swapaxes(1, 2), root)
            louis = _louis_sums(model, out, d)
        else:
            per_row, sums = call.run(task, call.room(1, 1, 0))
        ends = np.cumsum(call.form.n_sums[:-1])
        counts, *plain, by_means, mean_metric, by_weights, weight_metric = np.split(sums, ends, -1)
        own = GaussianSums(counts[..., 0], *plain)
        if call.form.n_mean_terms:
            slopes = by_means.reshape(n_runs, k, d, -1), mean_metric.reshape(n_runs, k, e, -1)
            own = own._replace(slopes=SlopeSums(*slopes))
        per_row[:, 0] += block.constant
        totals = np.vecdot(per_row, block.weight[:, None])
        seen = np.c_[own.counts, totals[:, 1]] if model.mixing.background else own.counts
        of_weights = _weight_derivatives(by_weights, weight_metric) if by_weights.size else None
        return Sums(totals[:, 0], own, CountSums(seen, derivatives=of_weights), louis)

    def weigh(self, model: Mixture, params: Array, block: Block) -> tuple[Array, Array]:
        call = self._call(model, params[None], block, Task.MEMBERSHIPS)
        if call is None:
            return super().weigh(model, params, block)
        k = model.n_components
        out = call.room(1, k + model.mixing.background, 1)
        ((log_likelihood, background),) = call.run(Task.MEMBERSHIPS, out[:, :k])[0]
        memberships = out[0, :, 0, : block.n_rows]
        memberships[k:] = background
        return log_likelihood + block.constant[0], memberships

    def true_values(
        self, model: Mixture, params: Array, block: Block, spreads: Array | None
    ) -> tuple[Array, Any] | None:
        """Posterior means (n, d), and any covariances about them. None leaves them to NumPy.

        Those are under the ``spreads``: variances (K, d) if V + S is diagonal, else (K, d, d).
        """
        tasks = [Task.MEANS] if spreads is None else [Task.MEANS, Task.COVARIANCES]
        call = self._call(model, params[None], block, *tasks)
        if call is None:
            return None
        d = call.form.d
        out = call.room(1, 1, d + len(lower(d)[0]) * (spreads is not None))
        out[:] = 0
        per_row = out[0, 0, :, : block.n_rows].T
        call.run(Task.MEANS, out)
        if spreads is None:
            return per_row, None
        matrices = spreads if spreads.ndim == 3 else spreads[..., None] * np.eye(d)
        call.run(Task.COVARIANCES, out, call.entries(matrices[None]))
        covariances = per_row[:, d + packed_index(d)]
        return per_row[:, :d], np.where(np.eye(d), abs(covariances), covariances)

    def block_size(self, model: Mixture, information: bool) -> int:
        if not self.is_compiled or (information and not self._has_information(model)):
            return super().block_size(model, information)
        pairs = _MOST_NUMBERS // (3 * model.layout.width) if information else _MOST_PAIRS
        return max(pairs, _FEWEST_ROWS * model.n_components)


def _weight_derivatives(gradient: Array, metric: Array) -> Derivatives:
    """Flatten a gradient (B, K, w), and Σ α_k v v' packed, which stands in for the information.

    It leaves out the terms between components, and so errs towards short steps. Newton's method
    and standard errors get the true information, from NumPy's pass.
    """
    n_runs, k, width = gradient.shape
    blocks = np.einsum("bkuv,kl->bukvl", metric[..., packed_index(width)], np.eye(k))
    return Derivatives(gradient.mT.reshape(n_runs, -1), blocks.reshape(n_runs, k * width, -1))


def _louis_sums(model: Mixture, scores: Array, d: int) -> LouisSums:
    """Louis' sums from what `Task.LOUIS` wrote, (B, entries, K, N)."""
    q = model.layout.width
    a, b = lower(d)
    own = scores[:, :-q].swapaxes(1, 2)
    e = len(a)
    products = own @ own.mT
    mixed = products[..., :e, e + 1 :] * np.r_[np.ones(d), 1 + (a == b)]
    complete = complete_information(products[..., :e, e], mixed, products[..., :e, :e])
    units = model.layout.fold(scores[:, -q:].transpose(1, 2, 0, 3)).swapaxes(0, 1)
    return LouisSums(complete, products[..., e:, e:], units @ units.mT)
