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
    """The number of features, whether the errors are matrices, and whether V + S is."""

    d: int
    correlated: bool
    is_matrix: bool
    task: Task

    @property
    def code(self) -> int:
        """The form as one number, which compiled code can hold as a constant."""
        return 1000 * self.d + 100 * self.correlated + 10 * self.is_matrix + self.task

    @classmethod
    def of(cls, code: int) -> "Form":
        return cls(code // 1000, bool(code // 100 % 10), bool(code // 10 % 10), Task(code % 10))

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
    def n_entries(self) -> int:
        return len(self.entries(self.is_matrix)[0])
