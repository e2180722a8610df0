"""The shipped data load as scikit-learn's do, with or without pandas."""

import sys
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from hetmix_sklearn import AttachErrors
from hetmix_sklearn.datasets import load_dwarf_galaxies


def test_the_frame_is_the_file_and_the_array_is_the_frame():
    plain, framed = load_dwarf_galaxies(), load_dwarf_galaxies(as_frame=True)
    expected = pd.read_csv(files("hetmix_sklearn.datasets") / "dwarf_galaxies.csv", index_col=0)
    pd.testing.assert_frame_equal(framed.frame, expected)
    pd.testing.assert_frame_equal(framed.data, expected)
    np.testing.assert_array_equal(plain.data, framed.data)
    assert plain.feature_names == list(expected.columns)
    assert plain.names.tolist() == list(expected.index)
    assert plain.frame is None


def test_the_description_explains_every_column_and_gives_the_credit():
    dwarfs = load_dwarf_galaxies()
    for name in dwarfs.feature_names:
        assert name.removesuffix("_em").removesuffix("_ep") in dwarfs.DESCR
    assert all(word in dwarfs.DESCR for word in ["Pace", "Local Volume Database", "CC0"])


def test_each_call_returns_a_copy_of_its_own():
    load_dwarf_galaxies().data[:] = 0
    assert load_dwarf_galaxies().data[0, 0] == -9.73


def test_only_the_frame_needs_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    attach = AttachErrors([3], std=[(4, 5)], upper_limit={3: 6})
    assert attach.fit_transform(load_dwarf_galaxies().data).upper_limit.sum() == 9
    with pytest.raises(ImportError, match="as_frame=True needs pandas"):
        load_dwarf_galaxies(as_frame=True)
