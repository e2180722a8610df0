"""Standard errors that do not rely on the model's scatter (Huber 1967; White 1982)."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import add_records
from .._execution.passes import blocks
from .._typing import Array
from .bartlett import MOST_ROWS
from .fit import Fit, copies
from .louis import Louis

# Variances up to this many times the model's would widen an interval by less than 5%.
_NOTABLE = 1.1
# The chance that some estimate of a right model is taken to scatter too much.
_FALSE_ALARM_RATE = 0.05


class Sandwich(NamedTuple):
    """Louis' covariance of the Q estimates is R R', and the sandwich is R diag(ratios) R'.

    Attributes
    ----------
    root : array of shape (Q, r)
        R.
    ratios : array of shape (r,)
        With the small-sample factor. NaN if there are too few units.
    dof : array of shape (Q,)
        The degrees of freedom of each sandwich variance (Satterthwaite's).
    leverage : array of shape (Q,)
        How much more of each variance rests on a few units than it would for normal scores.
    exceeds : bool
        Whether some variance is larger than Louis' by more than chance explains.
    """

    root: Array
    ratios: Array
    dof: Array
    leverage: Array
    exceeds: bool


class _Moments(NamedTuple):
    """J (r, r) where I is the identity; Σ u⁴ (Q,) for each unit's influence u on an estimate."""

    scatter: Array
    fourth: Array


@np.errstate(all="ignore")
def _moments(
    model: Mixture, params: Array, whiten: Array, directions: Array, sampling: bool, chunk: Block
) -> _Moments:
    def of_block(block: Block) -> _Moments:
        # A sampling weight scales the score of one unit, and a frequency counts equal ones.
        weight = block.weight[0]
        scores = whiten.T @ model.unit_scores(params, block) * (weight if sampling else weight > 0)
        counts = copies(weight, sampling)
        fourth = np.square(np.square(directions @ scores)) @ counts
        return _Moments((scores * counts) @ scores.T, fourth)

    return add_records(map(of_block, blocks(model, chunk)))


def _small_sample_factor(fit: Fit, n_parameters: int) -> tuple[float, float]:
    """The factor G/(G - 1) · (n - 1)/(n - p) for G units of n rows, and G."""
    sampling = fit.sampling

    def sizes(block: Block) -> list[float]:
        return [copies(w, sampling).sum() for w in (block.weight, block.row_weights(block.weight))]

    n_units, n_rows = np.sum(fit.rows.map(sizes), axis=0)
    if n_units <= 1 or n_rows <= n_parameters:
        return np.nan, np.inf
    return n_units / (n_units - 1) * (n_rows - 1) / (n_rows - n_parameters), n_units


def sandwich(louis: Louis, tested: Array) -> Sandwich:
    """The sandwich of a fit. ``tested`` (Q,) marks the estimates that can show an excess.

    With I the information and J = Σ g g' the scatter of the units' scores, the covariance of the
    estimates is I⁻¹ J I⁻¹ (Huber 1967; White 1982). If the model is right, J is about I. A unit is
    a row or a group, so with groups the errors are clustered.
    """
    fit = louis.fit
    root = louis.root
    whiten = louis.whitening
    factor, n_units = _small_sample_factor(fit, root.shape[1])
    lengths = np.linalg.norm(root, axis=1, keepdims=True)
    directions = root / np.where(lengths > 0, lengths, 1)
    of_chunk = partial(_moments, fit.model, fit.params, whiten, directions, fit.sampling)

    # Louis' own sums most often hold J, so many rows of a right model need no further pass.
    moments = None
    scatter = None if fit.sampling else fit.model.score_scatter(fit.params, louis.sums)
    if scatter is None:
        moments = add_records(fit.rows.map(of_chunk))
        scatter = moments.scatter
    else:
        scatter = whiten.T @ scatter @ whiten
    values, vectors = np.linalg.eigh(np.nan_to_num(scatter))
    values = np.maximum(values, 0)
    variances = np.square(directions @ vectors) @ values
    notable = tested & (factor * variances > _NOTABLE)
    if moments is None and notable.any():
        moments = add_records(fit.rows.map(of_chunk))

    # A sum of u² has the relative variance Σ u⁴/(Σ u²)² - 1/G, which is 2/dof for a χ².
    normal = np.full(len(root), 2 / (np.clip(n_units, 2, MOST_ROWS) - 1))
    noise = normal
    if moments is not None:
        with np.errstate(all="ignore"):
            noise = np.fmax(noise, np.minimum(moments.fourth / variances**2 - 1 / n_units, 2))
    evidence = np.log(variances[notable]) / np.sqrt(noise[notable])
    exceeds = (evidence > -ndtri(_FALSE_ALARM_RATE / max(tested.sum(), 1))).any()
    return Sandwich(
        root=root @ vectors,
        ratios=factor * values,
        dof=2 / noise,
        leverage=noise - normal,
        exceeds=bool(exceeds),
    )
