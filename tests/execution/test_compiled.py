"""The compiled pass against NumPy's. ``pytest --compiled`` puts the other tests through it too."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from simulated import COVARIANCE_TYPES, assert_dicts_close, gaussian
from sklearn.base import clone

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._engine.core.block import arrays_in
from hetmix_sklearn._engine.execution.rows import Rows
from hetmix_sklearn._engine.execution.work import sum_pass
from hetmix_sklearn._models.gaussian.compiled import backend
from hetmix_sklearn._models.gaussian.compiled.form import Task

pytestmark = pytest.mark.filterwarnings("error")

CASES = {
    **{kind: gaussian(3, missing=0.2, n=203, covariance_type=kind) for kind in COVARIANCE_TYPES},
    **{errors: gaussian(2, errors) for errors in ("none", "entries", "matrix")},
    "one": gaussian(1, "rows", n=61),
    "diagonal": gaussian(3, "entries", missing=0.2, covariance_type="diag"),
    "diagonal-shared": gaussian(3, "features", covariance_type="spherical"),
    "background": gaussian(2, background="uniform"),
    "shared-means": gaussian(2, shared_means=True),
    "penalised": gaussian(2, regularization=2, weight_prior=[3, 0]),
    "ten": gaussian(10, missing=0.05, n=700),
}


def both_passes(case, information, change=lambda params: params):
    """The sums of three runs, each on a simulated replicate with weights of its own."""
    found = []
    for name in ("numpy", "numba"):
        problem = clone(case.estimator).set_params(backend=name)._problem(**case.data)
        model, block, rng = problem.model, problem.rows.gather(), np.random.default_rng(0)
        assert model.backend.is_compiled == (name == "numba")
        params = model.assemble(*model.components.starts.fresh(block, np.arange(3), rng))
        block = model.simulate(params[0], block.written_out(3, rng), 3, rng)[0]
        rows = Rows.of_block(replace(block, weight=rng.integers(0, 3, (3, block.n_units)) / 2))
        found.append(sum_pass(model, rows, change(params), np.array([2, 0, 1]), information))
    return found


@pytest.mark.parametrize("information", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_all_sums_agree(name, information):
    for expected, found in zip(*map(arrays_in, both_passes(CASES[name], information)), strict=True):
        assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * abs(expected).max(), strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 1, 3])
def test_a_run_that_is_not_finite_stays_so_and_spoils_no_other(column, value):
    def spoilt(params):
        params[1, :, column] = value
        return params

    expected, found = both_passes(CASES["entries"], False, spoilt)
    assert not np.isfinite(found.log_likelihood[1])
    assert_allclose(found.log_likelihood[::2], expected.log_likelihood[::2], rtol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_fits_and_their_answers_agree(name):
    case = CASES[name]
    plain, compiled = (case.fit_quietly(backend=each, n_init=2) for each in ("numpy", "numba"))
    assert_allclose(compiled.log_likelihood_, plain.log_likelihood_, rtol=1e-9)
    assert_dicts_close(naive.parameters(compiled), naive.parameters(plain), rtol=1e-9, atol=1e-9)
    assert_dicts_close(compiled.standard_errors_, plain.standard_errors_, rtol=1e-7)
    for method in ("predict_proba", "score_samples", "score", "icl", "denoise"):
        found, expected = (getattr(model, method)(**case.data) for model in (compiled, plain))
        assert_allclose(found, expected, rtol=1e-9, atol=1e-9, err_msg=method)
    found, expected = (m.denoise(**case.data, return_cov=True)[1] for m in (compiled, plain))
    assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_extreme_errors_and_far_rows_follow_the_definition():
    model, rng = CASES["entries"].fit(backend="numba"), np.random.default_rng(0)
    X, variances = rng.normal(size=(200, 2)), 10 ** rng.uniform(-200, 200, (200, 2))
    X[:50] *= 10 ** rng.uniform(0, 5, (50, 1))
    data = {"X": X, "sample_error_var": variances}
    assert_allclose(model.score_samples(**data), naive.score_samples(model, data), rtol=1e-12)
    expected = naive.memberships(model, data)
    assert_allclose(model.predict_proba(**data), expected, rtol=1e-9, atol=1e-300)
    found = model.denoise(**data, return_cov=True, plug_in=True)[1][50:]
    prior = np.linalg.eigvalsh(model.covariances_).min()
    tiny = variances[50:] < 1e-12 * prior
    assert_allclose(np.einsum("naa->na", found)[tiny], variances[50:][tiny], rtol=1e-9, atol=1e-28)


@pytest.mark.parametrize("chunked", [False, True])
def test_threads_share_the_passes_and_change_no_digit(chunked, request, monkeypatch):
    if chunked:
        request.getfixturevalue("small_chunks")
    monkeypatch.setattr(backend, "_MOST_PAIRS", 0)
    monkeypatch.setattr(backend, "_MOST_NUMBERS", 0)
    case, threads, run = gaussian(2, n=3000, backend="numba", n_init=2), set(), backend._Call.run
    monkeypatch.setattr(
        backend._Call, "run", lambda *a, **k: threads.add(threading.get_ident()) or run(*a, **k)
    )
    serial = case.fit(n_jobs=1)
    answers = serial.predict_proba(**case.data), serial.denoise(**case.data)
    assert len(threads) == 1
    threaded = case.fit(n_jobs=2)
    assert len(threads) > 1
    assert_equal(threaded.information_matrix_, serial.information_matrix_)
    assert_equal((threaded.predict_proba(**case.data), threaded.denoise(**case.data)), answers)


def test_what_is_not_compiled_goes_through_numpy():
    X, variances = gaussian(2, "entries").data.values()
    limited = Measurements(np.maximum(X, -1), variances, upper_limit=X < -1)
    fits = [
        HeteroscedasticGaussianMixture(2, n_init=2, backend=name, random_state=0).fit(limited)
        for name in ("numpy", "numba")
    ]
    assert_equal(*(fit.means_ for fit in fits))


def test_without_numba_only_asking_for_it_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(backend, "_NANOSECONDS_WORTH_LOADING", 0)
    assert CASES["one"].fit().converged_
    with pytest.raises(ImportError, match="fast"):
        CASES["one"].fit(backend="numba")
    with pytest.raises(ValueError, match="backend"):
        CASES["one"].fit(backend="cuda")


@pytest.mark.parametrize("task", Task)
def test_a_kernel_that_fails_to_load_leaves_the_work_to_numpy(task, monkeypatch):
    from hetmix_sklearn._models.gaussian.compiled import kernels

    def kernel(form, load=kernels.kernel):
        if form.task == task:
            raise OSError("No space left on device")
        return load(form)

    def answers(**parameters):
        model = case.fit(n_init=2, n_jobs=2, **parameters)
        return model.predict_proba(**case.data), *model.denoise(**case.data, return_cov=True)

    case = CASES["entries"]
    monkeypatch.setattr(kernels, "kernel", kernel)
    monkeypatch.setattr(backend, "_obstacles", [])
    monkeypatch.setattr(backend, "_NANOSECONDS_WORTH_LOADING", 0)
    with pytest.warns(UserWarning, match="No space left.*NumPy does the work") as caught:
        found = answers()
    assert len(caught) == 1
    for each, expected in zip(found, answers(backend="numpy"), strict=True):
        assert_allclose(each, expected, atol=1e-8)
    with pytest.raises(RuntimeError, match=r"No space left.*NUMBA_CACHE_DIR"):
        answers(backend="numba")


def test_a_worker_without_numba_uses_numpy(monkeypatch):
    monkeypatch.setattr(backend, "_obstacles", [])
    monkeypatch.setattr(backend, "_NANOSECONDS_WORTH_LOADING", 0)
    case = CASES["entries"]
    fit = (fitted := case.fit(n_init=2))._restored(fitted._problem(**case.data))
    assert fit.model.backend.is_compiled
    sent = pickle.dumps(fit.model)
    monkeypatch.setitem(sys.modules, "hetmix_sklearn._models.gaussian.compiled.kernels", None)
    with pytest.warns(UserWarning, match="NumPy does the work"):
        sums = sum_pass(pickle.loads(sent), fit.rows, fit.params[None])
    assert_allclose(sums.log_likelihood, fitted.log_likelihood_, rtol=1e-12)


def output_of(program, folder, **variables):
    """What a new process prints. It looks for packages in the folder first, and caches there."""
    variables = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")} | variables
    return subprocess.check_output([sys.executable, "-c", program], cwd=folder, env=variables)


WITH_AN_OBSTACLE = """
import numpy as np, pytest
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture, Measurements
from hetmix_sklearn._models.gaussian.compiled import backend
backend._NANOSECONDS_WORTH_LOADING = 0
X = Measurements(np.random.default_rng(0).normal(size=50), np.linspace(0.1, 0.2, 50))
with pytest.warns(UserWarning, match="{cause}.*NumPy does the work") as caught:
    found = Mixture(random_state=0).fit(X).score(X)
assert found == Mixture(random_state=0, backend="numpy").fit(X).score(X)
with pytest.raises((ImportError, RuntimeError), match="{cause}.*backend='numpy'"):
    Mixture(backend="numba").fit(X)
print(len(caught))
"""


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["ImportError", "NUMBA_DISABLE_JIT", "EOFError"])
def test_a_numba_that_cannot_work_gives_one_warning_and_numpys_fit(cause, tmp_path):
    if cause == "ImportError":
        (tmp_path / "numba.py").write_text("raise ImportError('This NumPy is too new.')")
    if cause == "EOFError":
        output_of("import hetmix_sklearn._models.gaussian.compiled.kernels", tmp_path)
        for index in tmp_path.rglob("*.nbi"):
            index.write_bytes(b"")
    disabled = str(int(cause == "NUMBA_DISABLE_JIT"))
    program = WITH_AN_OBSTACLE.format(cause=cause)
    assert int(output_of(program, tmp_path, NUMBA_DISABLE_JIT=disabled)) == 1


def test_a_change_in_any_source_of_the_kernels_renames_them(tmp_path, monkeypatch):
    from hetmix_sklearn._models.gaussian.compiled import kernels

    assert kernels._DIGEST in kernels.kernel(kernels.Form(2, False, True, Task.SUMS)).__name__
    package = Path(kernels.__file__).parents[3]
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    folder = copy / "_models/gaussian/compiled"
    monkeypatch.setattr(kernels, "__file__", str(folder / "kernels.py"))
    digests = [kernels._digest_of_sources()]
    assert digests == [kernels._DIGEST]
    sources = {folder / "kernels.py"}
    for name in ("kernels", "lanes", "form"):
        text = (folder / f"{name}.py").read_text("utf-8")
        for up, module in re.findall(r"^from \.(\.*)([\w.]+)", text, re.M):
            sources.add([folder, *folder.parents][len(up)] / f"{module.replace('.', '/')}.py")
    for source in sources - {copy / "_typing.py"}:
        with source.open("a") as file:
            file.write("#")
        digests.append(kernels._digest_of_sources())
    assert len(set(digests)) == len(digests) > 4


def test_only_much_work_loads_numba_and_a_second_process_compiles_nothing():
    program = """
import sys, numpy as np
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
rng = np.random.default_rng(0)
X, errors = rng.normal(size=(10_000, 2)) + 9 * rng.integers(2, size=(10_000, 2)), rng.random(10_000)
Mixture(4, random_state=0).fit(X, sample_error_var=errors).denoise(X, sample_error_var=errors)
assert "numba" not in sys.modules
assert Mixture(64)._problem(X, sample_error_var=errors).model.backend.is_compiled
from hetmix_sklearn._models.gaussian.compiled.kernels import Form, Task, kernel
print(len(kernel(Form(2, False, True, Task.SUMS)).stats.cache_hits))
"""
    CASES["entries"].fit(backend="numba", n_init=1)
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 1
