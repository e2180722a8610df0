"""Code that the pinned files name. scikit-learn's transformers load only in their own version."""

from scipy.special import expit
from sklearn.base import BaseEstimator, TransformerMixin


class Halve(TransformerMixin, BaseEstimator):
    """Takes a plain array, as the transformers of format 1 got for a structured one."""

    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X[:, :] / 2

    def __getstate__(self):
        return {}


class HalveTable(Halve):
    """Takes a table too."""

    def transform(self, X):
        return X / 2


def completeness(values):
    """The selection of some pinned rows, which name this function."""
    return expit(values[:, 0] + 1)
