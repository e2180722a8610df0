"""What the sandwich, the checks of fit and the uncertainty of predictions add to a default call."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._estimator import fitting
from hetmix_sklearn._models.gaussian.problem import GaussianProblem

from .report import duration, in_turns, table
from .workloads import WORKLOADS, Shape, simulate

FITS = [Shape(30, 1, 1, 0.3, 4), Shape(300, 1, 2, 0.3, 4), Shape(5000, 1, 1, 1, 4)]
FITS += [WORKLOADS["A"], WORKLOADS["B"], Shape(10**6, 2, 1, 1, 3)]


def _fit(X, k):
    return HeteroscedasticGaussianMixture(k, random_state=0).fit(X)


def _bare_fit(X, k, calibration):
    """With Louis' errors, but with the rest taken from an earlier fit or left out."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(fitting.Calibration, "of", lambda *_: calibration))
        stack.enter_context(patch.object(fitting, "symptoms", lambda *_: []))
        stack.enter_context(patch.object(GaussianProblem, "for_predictions", lambda *_: {}))
        return _fit(X, k)


def _fits():
    for shape in FITS:
        X = Measurements(*simulate(shape))
        bare = partial(_bare_fit, X, shape.k, _fit(X, shape.k)._record.calibration)
        repeats = 30 if shape.n <= 5000 else 3
        whole, without = in_turns([partial(_fit, X, shape.k), bare], repeats)
        yield f"{shape.n:,}", shape.d, shape.k, duration(whole), f"{whole / without - 1:.0%}"


def _denoising():
    for d, k in (1, 2), (3, 3):
        X = Measurements(*simulate(Shape(10**6, d, k, 1, 4)))
        denoise = partial(_fit(X[:200], k).denoise, X, return_cov=True)
        whole, without = in_turns([denoise, partial(denoise, plug_in=True)], 3)
        yield d, k, duration(whole), f"{whole / without - 1:.0%}"


def run():
    table("Uncertainty in a default fit", ["Rows", "d", "K", "Fit", "Added"], _fits())
    table("denoise of a million rows, with covariances", ["d", "K", "Time", "Added"], _denoising())
