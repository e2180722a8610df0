"""Fixtures that make a problem count as large, and that count the work of a fit."""

import pytest

from hetmix_sklearn._engine.core.mixture import Mixture
from hetmix_sklearn._engine.search import effort


@pytest.fixture
def large(monkeypatch):
    """Makes any fit of more than ten components a survey."""
    monkeypatch.setattr(effort, "_NANOSECONDS_TO_FINISH", 0)


@pytest.fixture
def rows_summed(monkeypatch):
    """A list that gains the rows of every sum that NumPy takes, times the runs that share it."""
    counts = []
    block_sums = Mixture.block_sums

    def counted(model, params, block, *others):
        counts.append(len(params) * block.n_rows)
        return block_sums(model, params, block, *others)

    monkeypatch.setattr(Mixture, "block_sums", counted)
    return counts
