"""Named segments, shared anywhere among a component's parameters; and the seam of a pass."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulated import CASES
from sklearn.base import clone

from hetmix_sklearn._engine.core.layout import Layout, Segment
from hetmix_sklearn._engine.core.mixture import NumpyBackend
from hetmix_sklearn._engine.optimize.climb import Stopping, climb
from hetmix_sklearn._engine.optimize.runs import Objective


@pytest.mark.parametrize("shared", ["", "a", "b", "c", "ac", "abc"])
def test_derivatives_fold_by_the_chain_rule_wherever_a_segment_is_shared(shared):
    widths = {"a": 2, "b": 1, "c": 3}
    layout = Layout(4, tuple(Segment(name, n, name in shared) for name, n in widths.items()))
    assert layout.size == sum(n * (1 if name in shared else 4) for name, n in widths.items())
    assert_array_equal(layout.positions("a", "b", "c"), range(layout.size))
    for name in widths:
        assert (np.ptp(layout.view(layout.index, name), axis=0) == 0).all() == (name in shared)

    rng, spread = np.random.default_rng(0), np.eye(layout.size)[layout.index]
    gradients, hessians = rng.normal(size=(6, 4, 5)), rng.normal(size=(5, 4, 6, 6))
    assert_allclose(layout.fold(gradients), np.einsum("kqp,qkb->pb", spread, gradients))
    expected = np.einsum("kqp,bkqr,krs->bps", spread, hessians, spread)
    assert_allclose(layout.fold_matrix(hessians), expected)


def test_a_backend_gets_whole_passes_in_blocks_of_its_own_size():
    seen = []

    class Watched(NumpyBackend):
        def sums(self, model, params, block, information):
            seen.append((block.n_rows, information))
            return super().sums(model, params, block, information)

        def block_size(self, model, information):
            return 50 * model.n_components

    estimator, data = CASES["full-3d"]
    problem = estimator._problem(**data)
    start = clone(estimator).set_params(means_init=np.eye(3)[:2])._problem(**data)
    usual, watched = (
        climb(Objective(model, problem.rows), start.first_start(0)[None], Stopping(1e-8, 100))
        for model in (problem.model, replace(problem.model, backend=Watched()))
    )
    assert set(seen) == {(50, False), (50, True)}
    assert len(seen) > 4 * watched.n_iter[0]
    assert_allclose(watched.params, usual.params, rtol=1e-7)
