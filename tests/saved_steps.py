"""A transformer for the pinned pipelines. scikit-learn's own load only in their own version."""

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
