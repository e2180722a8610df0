"""How rows show the true values, and so which kernel computes their likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.block import Block
from .._linalg.basis import Basis
from .._linalg.packed import diagonal
from .._linalg.spreads import square_root
from .._typing import Array
from .kernels import (
    WIDE,
    DiagonalTerms,
    GaussianTerms,
    PerRowTerms,
    SharedTerms,
    WideTerms,
    whitening,
)
from .measured import Measured
from .structure import Structure


@dataclass(frozen=True)
class ObservationModel:
    """A row shows w = x + u, with u ~ N(0, S). What holds of S for all rows is stated here.

    Attributes
    ----------
    n_measured : int
        The length of w. That of x is `Structure.n_features`.
    shared_error : array of shape (m, m), or None if the blocks carry the errors
        In the frame's units.
    correlated : bool
        Whether the errors were given as matrices.
    some_exact : bool
        Whether any error variance is 0.
    """

    n_measured: int
    shared_error: Array | None
    correlated: bool
    some_exact: bool

    @cached_property
    def _independent(self) -> bool:
        if (shared := self.shared_error) is None:
            return not self.correlated or self.n_measured == 1
        return np.count_nonzero(shared) == np.count_nonzero(diagonal(shared))

    def is_diagonal(self, structure: Structure) -> bool:
        """Whether V + S is. The sums then have one entry for each feature, and else are packed."""
        return self._independent and not structure.is_matrix

    def variances(self, data: Measured) -> Array:
        """The diagonal of S, (m, 1, n or 1)."""
        shared = self.shared_error
        return data.error_variances if shared is None else diagonal(shared)[:, None, None]

    def terms(
        self,
        structure: Structure,
        means: Array,
        spreads: Array,
        block: Block,
        working_basis: Callable[[], Basis],
    ) -> GaussianTerms:
        """The block under means (B, K, d) and packed spreads."""
        data, shared = block.data, self.shared_error
        if self.is_diagonal(structure):
            return DiagonalTerms(means, structure.variances(spreads), self.variances(data), data)
        basis = working_basis if structure.is_matrix else None
        if shared is None:
            return PerRowTerms(means, structure.matrices(spreads), data, basis)
        kernel = WideTerms if self.n_measured > WIDE else SharedTerms
        return kernel(means, whitening(structure.matrices(spreads) + shared), data, basis)

    def cost(self, structure: Structure) -> float:
        m = self.n_measured
        if not (structure.is_matrix or self.correlated):
            return 4 + 4 * m
        if self.shared_error is not None or m == 1:
            return 6 + 2 * m + 0.06 * m**2
        return 8 + 2 * m**2 + 0.3 * m**3

    def footprint(self, structure: Structure) -> int:
        m = self.n_measured
        per_row_matrices = self.shared_error is None and not self.is_diagonal(structure)
        return m * (m + 3) // 2 if per_row_matrices else m

    def observe(self, true: Array, block: Block, rng: np.random.Generator) -> Block:
        """The block with new measurements of true values (d, R, n), each row's error and gaps."""
        data: Measured = block.data
        noise = rng.standard_normal((self.n_measured, *true.shape[1:]))
        if self.shared_error is not None:
            errors = np.tensordot(square_root(self.shared_error), noise, axes=1)
        elif data.correlated_errors is not None:
            errors = np.einsum("nab,brn->arn", square_root(data.error_matrices()), noise)
        else:
            errors = np.sqrt(np.nan_to_num(data.error_variances, posinf=0)) * noise
        missing = False if data.missing is None else data.missing
        return block.with_data(values=np.where(missing, 0, true + errors))
