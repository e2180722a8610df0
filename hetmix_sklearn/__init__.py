"""Mixture models for measurements with known errors, as scikit-learn estimators."""

from importlib.metadata import version

from ._estimators.gaussian import HeteroscedasticGaussianMixture
from ._estimators.n_components import Selection, select_n_components
from ._estimators.regression import RegressionMixture
from ._pipeline.attach import AttachErrors
from ._pipeline.measurements import Measurements
from ._pipeline.propagate import PropagateErrors
from ._report import Summary

__version__ = version("hetmix-sklearn")

__all__ = [
    "AttachErrors",
    "HeteroscedasticGaussianMixture",
    "Measurements",
    "PropagateErrors",
    "RegressionMixture",
    "Selection",
    "Summary",
    "select_n_components",
]

# Saved models name each class by its module, so this lets the private modules move.
for _name in __all__:
    globals()[_name].__module__ = __name__
