import pytest

from hetmix_sklearn._compiled import backend
from hetmix_sklearn._execution import rows, tasks


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="make backend='auto' choose numba")


def pytest_configure(config):
    if config.getoption("--compiled"):
        backend._NANOSECONDS_WORTH_LOADING = 0


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a few hundred rows take the path of many millions."""
    monkeypatch.setattr(rows, "_NUMBERS_KEPT_IN_MEMORY", 0)
    monkeypatch.setattr(rows, "_NUMBERS_IN_A_CHUNK", 0)
    monkeypatch.setattr(tasks, "_NANOSECONDS_IN_A_SHARED_PASS", 0)
