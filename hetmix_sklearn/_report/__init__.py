"""The summary of a fit. It reads a fitted estimator's attributes, and imports no estimator."""

from .summary import Summary, summarise

__all__ = ["Summary", "summarise"]
