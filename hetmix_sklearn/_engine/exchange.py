"""From one maximum to a higher one, by rearranging the components within parts of the rows."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations

import numpy as np

from .._models.mixture import Mixture
from .._typing import Array
from .climb import Stopping, climb, climb_by_em
from .rows import Rows
from .runs import Runs

_MOST_TRIALS = 2000
_MOST_ROUNDS = 20
_SWAPS_FOLLOWED = 3


@dataclass(frozen=True)
class Exchange:
    """Moves in each of the ``parts`` (C, q, q) that `Starts.parts` gives.

    Two components trade places. If ``thorough``, one also jumps to just beyond another, to split
    its rows with it, or, if there are few, trades places with a pair.
    """

    model: Mixture
    rows: Rows
    parts: Array
    stop: Stopping
    slack: float
    thorough: bool

    @cached_property
    def _moves(self) -> Array:
        """T - I for each move, where T (K, K) gives the new components in terms of the old."""
        unit = np.eye(self.model.n_components)
        moves = [-np.outer(a - b, a - b) for a, b in combinations(unit, 2)]
        if self.thorough:
            moves += [1.3 * np.outer(a, b - a) for a, b in permutations(unit, 2)]
        if self.thorough and len(unit) <= 5:
            for k, a in enumerate(unit):
                pairs = combinations(np.delete(unit, k, axis=0), 2)
                moves += [np.outer(b + c - a, a - (b + c) / 2) for b, c in pairs]
        return np.array(moves)

    def improve(self, runs: Runs, n: int) -> Runs:
        """The runs on n replicates, with the lowest replaced by what moves make of the winners."""
        winners = runs.take(runs.best(n, self.slack))
        fits, last = self._continue(winners)
        places, rose = runs.lowest(n), fits.merit > winners.merit
        runs.put(places[:n][rose], fits.take(rose))
        if n == 1:
            rivals = last.take(last.proper & (last.merit < fits.merit - 10 * self.slack))
            for place, rival in zip(places[1:], np.argsort(-rivals.merit), strict=False):
                if not runs.proper[place] or rivals.merit[rival] > runs.merit[place]:
                    runs.put(place, rivals.take(rival))
        return runs

    def _continue(self, fits: Runs) -> tuple[Runs, Runs]:
        """Each replicate's fit once no move gains ``slack``, and the runs of the last round."""
        fits, going = fits.take(np.arange(len(fits.params))), np.flatnonzero(fits.proper)
        found = fits.take(slice(0))
        for _ in range(_MOST_ROUNDS):
            if not going.size or not (starts := self._promising(fits, going)).size:
                break
            found = climb(self.model, self.rows, starts, np.resize(going, len(starts)), self.stop)
            best = found.take(found.best(len(going), self.slack))
            better = best.proper & (best.merit > fits.merit[going] + self.slack)
            going = going[better]
            fits.put(going, best.take(better))
        return fits, found

    def _promising(self, fits: Runs, going: Array) -> Array:
        """Try every move for a few EM steps, and return starts (m · len(going), K, q).

        Parts hardly interact, so one start makes the best move of every part that gains.
        """
        moves, base, n, slack = self._moves, fits.params[going], len(going), self.slack
        parts = self.parts[: max(_MOST_TRIALS // len(moves), 1)]
        starts = (base + moves[:, None] @ base @ parts.mT[:, None, None]).reshape(
            -1, *base.shape[1:]
        )
        brief = self.stop._replace(max_iter=min(4 if self.thorough else 1, self.stop.max_iter))
        trials = climb_by_em(self.model, self.rows, starts, np.resize(going, len(starts)), brief)
        gains = np.where(trials.proper, trials.merit, -np.inf).reshape(len(parts), len(moves), n)
        gains -= fits.merit[going]
        if not self.thorough and not (gains > slack).any():
            return starts[:0]
        for part, gain in zip(parts, gains, strict=True):
            gaining = gain.max(axis=0) > slack
            base[gaining] += moves[gain.argmax(axis=0)[gaining]] @ base[gaining] @ part.T
        leading = gains.reshape(-1, n).argmax(axis=0)[None]
        if self.thorough:
            # A short trial understates a gain, and a swap that loses little is a rival maximum.
            is_swap = (moves == moves.mT).all(axis=(1, 2))[:, None]
            losses = np.where(is_swap & (np.abs(gains) > slack), -gains, np.inf).reshape(-1, n)
            leading = np.r_[leading, np.argsort(losses, axis=0, stable=True)[:_SWAPS_FOLLOWED]]
        return np.concatenate([base, trials.params[(leading * n + np.arange(n)).ravel()]])
