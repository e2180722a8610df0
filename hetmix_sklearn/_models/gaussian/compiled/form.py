"""What a kernel is compiled for."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...._engine.core.matrices import lower
from ...._typing import Array


class Task(IntEnum):
    """What is made of the memberships."""

    MEMBERSHIPS = 0
    SUMS = 1
    LOUIS = 2
    MEANS = 3
    COVARIANCES = 4


class Form(NamedTuple):
    """The number of features, whether the errors are matrices, and whether V + S is.

    The means and the log-weights are linear in so many terms, beside their constants.
    """

    d: int
    correlated: bool
    is_matrix: bool
    task: Task
    n_mean_terms: int = 0
    n_weight_terms: int = 0

    @property
    def code(self) -> int:
        """The form as one number, which compiled code can hold as a constant."""
        return int.from_bytes(bytes(self), "little")

    @classmethod
    def of(cls, code: int) -> "Form":
        d, correlated, is_matrix, task, *terms = code.to_bytes(len(cls._fields), "little")
        return cls(d, bool(correlated), bool(is_matrix), Task(task), *terms)

    def entries(self, of_matrix: bool) -> tuple[Array, Array]:
        """The row and column of each number that is kept of a symmetric or a diagonal matrix."""
        return lower(self.d) if of_matrix else (np.arange(self.d), np.arange(self.d))

    @property
    def n_lanes(self) -> int:
        """Rows at once: more hide the waits between dependent steps, and fewer fit the registers.

        It is the same on every processor, and so is the order of all sums.
        """
        return 4 if self.is_matrix and self.d > 8 else 8

    @property
    def n_sums(self) -> list[int]:
        """How many sums a component has: of each of `GaussianSums`, its slopes and its weight."""
        d = self.d
        r = self.n_mean_terms + bool(self.n_mean_terms)
        w = self.n_weight_terms + bool(self.n_weight_terms)
        e = self.n_entries
        return [1, d, e, e, d, d * r, e * r * (r + 1) // 2, w, w * (w + 1) // 2]

    @property
    def n_entries(self) -> int:
        return len(self.entries(self.is_matrix)[0])
