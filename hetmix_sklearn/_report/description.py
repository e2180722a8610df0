"""What an estimator tells a summary, beside its public attributes."""

from typing import NamedTuple

from .._core.table import Entry
from .._typing import Arrays

Concerns = dict[str, str]
"""A message for each concern, by its name."""


class Wording(NamedTuple):
    """The phrases that depend on the model.

    Attributes
    ----------
    model : str
        Such as "full covariance".
    known_errors : str
        What follows the number of rows if they had errors.
    lacking : dict
        For each spread that can vanish, by its name, the components in which it has.
    why_lacking : str
        A sentence on what that says about the data.
    whole : str
        What lacks a spread that belongs to no component.
    """

    model: str
    known_errors: str
    lacking: dict[str, list[int]]
    why_lacking: str
    whole: str = "y"


class Description(NamedTuple):
    """A fit's lines, its estimates keyed like ``standard_errors_``, how it was made, its checks."""

    entries: list[Entry]
    estimates: Arrays
    wording: Wording
    with_errors: bool
    sampling: bool
    bootstrap: str
    checks: Concerns
    uncorrected: Arrays | None = None
    """The estimates of a fit that ignores the errors, to be shown beside these."""

    @property
    def n_components(self) -> int:
        """The number of components, which is 1 if no estimate belongs to one."""
        return 1 + max(0, *(entry.owner for entry in self.entries))


class Widening(NamedTuple):
    """Why intervals follow the sandwich ("scatter", "sampling" or "asked"); the top factor."""

    reason: str
    factor: float


class Intervals(NamedTuple):
    """The ``ends`` by one method, keyed like ``standard_errors_``.

    ``robust_errors`` are given if there was a ``widening``. ``vanished`` holds, by owner, the upper
    limit of a standard deviation that is 0 along a combination of features.
    """

    method: str | None
    ends: Arrays
    widening: Widening | None
    robust_errors: Arrays | None
    vanished: dict[int, float]
