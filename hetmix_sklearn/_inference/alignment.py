"""Matching the labels of many fits to those of one."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.partitions import one_hot
from .._execution.passes import total_pass
from .._execution.rows import Rows
from .._linalg.packed import diagonal
from .._typing import Array


def relabel(params: Array, order: Array) -> Array:
    """Parameters (B, K, q) with component ``order[b, k]`` in place k."""
    return np.take_along_axis(params, order[..., None], axis=1)


def align(model: Mixture, rows: Rows, reference: Array, params: Array) -> tuple[Array, Array]:
    """Fits (B, K, q) relabelled to match the reference (K, q), and their Jaccard overlaps (B, K).

    Labels go by the assignment that maximises the shared membership probability of the rows. The
    overlap is that of the sets of rows that each component wins (Hennig 2007); 0 if both are empty.
    """
    fits = np.concatenate([reference[None], params])

    def tables(block: Block) -> Array:
        """Cross the reference with each fit (2, B, K, K), by membership and by winner."""
        with np.errstate(all="ignore"):
            soft = model.e_step(fits, block).with_background
        both = np.stack([soft, one_hot(soft.argmax(axis=0), len(soft))])
        return (both[:, None, :, 0] * block.weight) @ both[:, :, 1:].transpose(0, 2, 3, 1)

    soft, hard = total_pass(model, rows, tables)
    own = slice(model.n_components)  # A background comes after the components.
    costs = np.where(model.patterns[:, None] == model.patterns, -soft[:, own, own], np.inf)
    order = np.empty(params.shape[:2], dtype=np.intp)
    for run, cost in enumerate(costs):
        order[run] = linear_sum_assignment(cost)[1]
    sizes = hard.sum(axis=2)[:, own]
    hard = np.take_along_axis(hard, order[:, None], axis=2)
    common = diagonal(hard)
    either = hard.sum(axis=1) + sizes - common
    return relabel(params, order), common / np.where(either > 0, either, 1)
