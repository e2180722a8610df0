import shutil
from pathlib import Path

import pytest
import reference_cases

from hetmix_sklearn import datasets
from hetmix_sklearn._engine.execution import rows, work
from hetmix_sklearn._models.gaussian.compiled import backend


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="make backend='auto' choose numba")


def pytest_configure(config):
    if config.getoption("--compiled"):
        backend._NANOSECONDS_WORTH_LOADING = 0


@pytest.fixture(autouse=True, scope="session")
def data_home(tmp_path_factory):
    """No test touches the user's cache of data sets, or downloads one from its real address."""
    folder = tmp_path_factory.mktemp("data_home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCIKIT_LEARN_DATA", str(folder))
        patch.setattr(datasets, "_URL", "offline://nowhere/table.csv")
        yield folder


@pytest.fixture
def dwarf_file(data_home):
    """The file of `load_dwarf_galaxies`, put in its cache from the reference data."""
    source = reference_cases._path("dwarf_mw.csv")
    (data_home / "hetmix_sklearn").mkdir(exist_ok=True)
    return Path(shutil.copyfile(source, data_home / "hetmix_sklearn" / source.name))


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few hundred rows take the path of many millions."""
    monkeypatch.setattr(rows, "_NUMBERS_KEPT_IN_MEMORY", 0)
    monkeypatch.setattr(rows, "_NUMBERS_IN_A_CHUNK", 0)
    monkeypatch.setattr(work, "_NANOSECONDS_IN_A_SHARED_PASS", 0)
