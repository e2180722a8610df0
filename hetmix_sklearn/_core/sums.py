"""What a pass keeps of the rows. Every array has B first, and adds up over the blocks."""

from typing import Any, NamedTuple

from .._typing import Array


class Derivatives(NamedTuple):
    """The gradient (B, width K) by the weights' parameters, and their labelled information."""

    gradient: Array
    information: Array


class Chances(NamedTuple):
    """log Z_k (B, K), a typical unit's log-chance of selection, and its gradient (B, K, q')."""

    logs: Array
    slopes: Array


class CountSums(NamedTuple):
    """The units (B, K) of each component, and then of any background.

    Under a selection, ``selected`` are those that the model expects to have passed it. After a
    whole pass there are also the components' `Chances`. Counts do not suffice for weights that
    depend on covariates, so those add up their `Derivatives`.
    """

    seen: Array
    selected: Array | None = None
    chances: Any = None
    derivatives: Any = None


class LouisSums(NamedTuple):
    """The three terms of Louis' identity, as `Mixture.louis_sums` writes it.

    Attributes
    ----------
    complete : array of shape (B, K, q', q')
        -Σ r H, for the q' parameters of the components alone.
    within : array of shape (B, K, q, q)
        Σ r s s'.
    between : array of shape (B, P, P)
        Σ g g'.
    """

    complete: Array
    within: Array
    between: Array


class Sums(NamedTuple):
    """The log-likelihood (B,), the record that `Terms.sums` returns, and what else was needed.

    ``mixing`` holds `CountSums`. After a whole pass, the log-likelihood is less the model's own
    `Mixture.penalty`.
    """

    log_likelihood: Array
    components: Any
    mixing: Any
    louis: LouisSums | None

    @property
    def counts(self) -> Array:
        """The expected number of units in each component, (B, K)."""
        return self.components.counts
