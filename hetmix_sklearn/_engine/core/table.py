"""The table of a model's estimates: all that inference, summaries and plots know about them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._typing import Array, Arrays

SHARED = -1
"""The owner of an estimate that all components have in common."""


class Role(IntEnum):
    """What an estimate says about a population. It decides the small-sample correction."""

    LOCATION = auto()
    SPREAD = auto()
    SCALE = auto()
    WEIGHT = auto()
    LOG_ODDS = auto()


class Constraint(IntEnum):
    """The values that an estimate can take: any, none below 0, or those from 0 to 1."""

    NONE = auto()
    POSITIVE = auto()
    SHARE = auto()


@dataclass(frozen=True)
class Attribute:
    """One array of estimates, such as ``means_``. Its masks broadcast to ``shape``.

    Attributes
    ----------
    key : str
        Its name in `Mixture.estimates`.
    shape : tuple of int
    label : str
        The name of an entry in a summary. Each ``{}`` takes the feature of one of the last axes.
    role : Role
    free : mask
        A set of distinct entries that are estimated.
    constraint : Constraint, or an array of them
    owner : int array, or None if the first axis is the component
        The component of each entry, or `SHARED`.
    listed : mask
        The entries that a summary shows.
    features : int array, or None for all
        The columns of X along the last axis.
    terms : sequence of str
        The names along the last axis, if they are not those of columns of X.
    root : str or None
        If given, users see only the square root, under this key.
    linear : bool
        Whether the estimates are an affine function of the parameters.
    symmetric : bool
        Whether the last two axes are those of a symmetric matrix.
    """

    key: str
    shape: tuple[int, ...]
    label: str
    role: Role
    free: ArrayLike = True
    constraint: ArrayLike = Constraint.NONE
    owner: ArrayLike | None = None
    listed: ArrayLike = True
    features: Array | None = None
    root: str | None = None
    linear: bool = True
    symmetric: bool = False
    terms: Sequence[str] = ()

    @property
    def public_key(self) -> str:
        return self.root or self.key

    @property
    def owners(self) -> Array:
        """The component of each entry, or `SHARED`."""
        return self.full(np.indices(self.shape)[0] if self.owner is None else self.owner)

    def full(self, values: ArrayLike) -> Array:
        return np.full(self.shape, values)


class Entry(NamedTuple):
    """A line of a summary: the estimate at ``[key][..., *position]`` in ``standard_errors_``."""

    owner: int
    label: str
    key: str
    position: tuple[Any, ...]

    def of(self, arrays: Arrays) -> Any:
        return np.asarray(arrays[self.key])[..., *self.position]

    def __str__(self) -> str:
        return self.label + ("" if self.owner == SHARED else f" of component {self.owner}")


@dataclass(frozen=True)
class Table:
    """The attributes in order. Their entries, one after the other, are the Q flat estimates."""

    attributes: tuple[Attribute, ...]

    def __iter__(self) -> Iterator[Attribute]:
        return iter(self.attributes)

    @cached_property
    def spans(self) -> dict[str, range]:
        """The place of each attribute among the Q."""
        ends = accumulate(prod(attribute.shape) for attribute in self)
        return {a.key: range(end - prod(a.shape), end) for a, end in zip(self, ends, strict=True)}

    def column(self, of: Callable[[Attribute], ArrayLike]) -> Array:
        """One property (Q,) of all estimates, from that of each attribute."""
        return np.concatenate([attribute.full(of(attribute)).ravel() for attribute in self])

    @cached_property
    def roles(self) -> Array:
        return self.column(lambda attribute: attribute.role)

    @cached_property
    def constraints(self) -> Array:
        return self.column(lambda attribute: attribute.constraint)

    @cached_property
    def owners(self) -> Array:
        return self.column(lambda attribute: attribute.owners)

    @cached_property
    def is_free(self) -> Array:
        """The masks of `free` as one (Q,)."""
        return self.mask(self.free)

    @property
    def ranges(self) -> Array:
        """The least and the greatest value (Q, 2) that the constraints allow."""
        lowest = np.where(self.constraints == Constraint.NONE, -np.inf, 0)
        return np.c_[lowest, np.where(self.constraints == Constraint.SHARE, 1, np.inf)]

    @property
    def free(self) -> Arrays:
        """The masks of the attributes that users see as they are."""
        return {a.key: np.full(a.shape, a.free, dtype=bool) for a in self if not a.root}

    def mask(self, masks: Arrays) -> Array:
        """Masks by key as one (Q,). An attribute that is left out gets False."""
        return self.column(lambda attribute: masks.get(attribute.key, False))

    def flatten(self, estimates: Arrays) -> Array:
        """Arrays with B first as one array (B, Q)."""
        arrays = [estimates[attribute.key] for attribute in self]
        return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)

    def unflatten(self, flat: Array) -> Arrays:
        """(Q, ...) as arrays shaped like the attributes, with the further axes last."""
        return {a.key: flat[self.spans[a.key]].reshape(a.shape + flat.shape[1:]) for a in self}

    def published(self, arrays: Arrays, root: Callable[[Array], Array] = np.sqrt) -> Arrays:
        """Copies under the keys that users see, with ``root`` applied where it is due."""
        return {a.public_key: (root if a.root else np.array)(arrays[a.key])[()] for a in self}

    def published_errors(self, errors: Array, estimates: Array) -> Arrays:
        """Flat standard errors under the keys that users see. For √v, that is error/(2 √v).

        The axis of a batch (R, Q) comes last.
        """
        is_square = self.column(lambda attribute: attribute.root is not None) & (estimates > 0)
        divisors = np.where(is_square, 2 * np.sqrt(abs(estimates)), 1)
        return self.published(self.unflatten((errors / divisors).T), root=np.array)

    def unpublished(self, arrays: Arrays) -> Array:
        """Estimates under the keys that users see, after any leading axes, as (..., Q)."""
        columns = []
        for attribute in self:
            values = np.asarray(arrays[attribute.public_key], dtype=float)
            leading = values.shape[: values.ndim - len(attribute.shape)]
            values = values.reshape(*leading, prod(attribute.shape))
            columns.append(np.square(values) if attribute.root else values)
        return np.concatenate(columns, axis=-1)

    def entries(self, feature_names: Sequence[str]) -> list[Entry]:
        """The lines of a summary: by component, with the shared ones last."""
        found = []
        for attribute in self:
            names = np.array(feature_names, dtype=object)
            owners = attribute.owners
            names = names if attribute.features is None else names[attribute.features]
            first_named = len(attribute.shape) - attribute.label.count("{}")
            axes = [*[names] * (len(attribute.shape) - 1), attribute.terms or names]
            for position in map(tuple, np.argwhere(attribute.full(attribute.listed)).tolist()):
                named = range(first_named, len(position))
                label = attribute.label.format(*(axes[a][position[a]] for a in named))
                found.append(Entry(int(owners[position]), label, attribute.public_key, position))
        return sorted(found, key=lambda entry: (entry.owner == SHARED, entry.owner))
