"""The summary of a fit. It reads an estimator's public attributes and its `Description`."""

from .summary import Summary, summarise

__all__ = ["Summary", "summarise"]
