"""The input layer: conversion, shapes, validity, and errors that travel with the data."""

from .attach import AttachErrors
from .lost_keywords import refuse_lost_keywords
from .measurements import Measurements
from .numeric import as_numeric, is_dask
from .observations import (
    Observations,
    check_features,
    read_observations,
    refuse_errors_as_y,
)
from .propagate import PropagateErrors
from .rows import read_groups, read_row_vector
from .shapes import in_feature_order
from .validity import check_observations

__all__ = [
    "AttachErrors",
    "Measurements",
    "Observations",
    "PropagateErrors",
    "as_numeric",
    "check_features",
    "check_observations",
    "in_feature_order",
    "is_dask",
    "read_groups",
    "read_observations",
    "read_row_vector",
    "refuse_errors_as_y",
    "refuse_lost_keywords",
]
