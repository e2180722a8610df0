"""The data are downloaded once, and load as scikit-learn's do, with or without pandas."""

import re
import socket
import sys
import threading
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
import reference_cases

from hetmix_sklearn import AttachErrors, datasets
from hetmix_sklearn.datasets import load_dwarf_galaxies


def test_the_frame_is_the_file_and_the_array_is_the_frame(dwarf_file):
    plain, framed = load_dwarf_galaxies(), load_dwarf_galaxies(as_frame=True)
    expected = pd.read_csv(reference_cases.DATA / "dwarf_galaxies.csv", index_col=0)
    pd.testing.assert_frame_equal(framed.frame, expected)
    pd.testing.assert_frame_equal(framed.data, expected)
    np.testing.assert_array_equal(plain.data, framed.data)
    assert plain.feature_names == list(expected.columns)
    assert plain.names.tolist() == list(expected.index)
    assert plain.frame is None


def test_the_description_explains_every_column_and_gives_the_credit(dwarf_file):
    dwarfs = load_dwarf_galaxies()
    for name in dwarfs.feature_names:
        assert name.removesuffix("_em").removesuffix("_ep") in dwarfs.DESCR
    assert all(word in dwarfs.DESCR for word in ["Pace", "Local Volume Database", "CC0"])


def test_each_call_returns_a_copy_of_its_own(dwarf_file):
    load_dwarf_galaxies().data[:] = 0
    assert load_dwarf_galaxies().data[0, 0] == -9.73


def test_only_the_frame_needs_pandas(dwarf_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    attach = AttachErrors([3], std=[(4, 5)], upper_limit={3: 6})
    assert attach.fit_transform(load_dwarf_galaxies().data).upper_limit.sum() == 9
    with pytest.raises(ImportError, match="as_frame=True needs pandas"):
        load_dwarf_galaxies(as_frame=True)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A made-up table, which a server on loopback offers in the place of the real one."""
    path = tmp_path / "served.csv"
    path.write_text(f"key,{','.join(datasets._COLUMNS)},name\nx,-1.5,{'2,' * 8},Made Up I\n")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(datasets, "_SHA256", sha256(path.read_bytes()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(datasets, "_URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield path
        server.shutdown()


def test_the_table_is_downloaded_once(served, tmp_path):
    home, contents = tmp_path / "new" / "home", served.read_bytes()
    first = load_dwarf_galaxies(data_home=home)
    assert first.names.tolist() == ["Made Up I"]
    np.testing.assert_array_equal(first.data, [[-1.5, *[2] * 8, np.nan]])
    assert (home / "hetmix_sklearn" / "dwarf_mw.csv").read_bytes() == contents
    served.unlink()
    np.testing.assert_array_equal(load_dwarf_galaxies(data_home=str(home)).data, first.data)


def test_a_damaged_copy_is_replaced_and_a_wrong_download_is_refused(served, tmp_path):
    load_dwarf_galaxies(data_home=tmp_path)
    (tmp_path / "hetmix_sklearn" / "dwarf_mw.csv").write_text("name\n")
    with pytest.warns(UserWarning, match="checksum"):
        assert load_dwarf_galaxies(data_home=tmp_path).data.shape == (1, 10)
    served.write_text("Please log in.")
    with pytest.raises(OSError, match=r"could not be downloaded.*checksum"):
        load_dwarf_galaxies(data_home=tmp_path / "other")
    assert not list((tmp_path / "other" / "hetmix_sklearn").iterdir())


@pytest.mark.filterwarnings("ignore:Retry downloading")
def test_without_a_network_it_says_where_to_put_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    place = tmp_path / "hetmix_sklearn" / "dwarf_mw.csv"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # The port is ours, and nothing listens on it.
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/table.csv"
        monkeypatch.setattr(datasets, "_URL", url)
        with pytest.raises(OSError, match=f"Get {url} .* as {re.escape(str(place))}$"):
            load_dwarf_galaxies(data_home=tmp_path)
