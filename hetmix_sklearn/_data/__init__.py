"""The input layer: conversion, shapes, validity, and errors that travel with the data."""

from hetmix_sklearn._data.attach import AttachErrors
from hetmix_sklearn._data.lost_keywords import refuse_lost_keywords
from hetmix_sklearn._data.measurements import Measurements
from hetmix_sklearn._data.numeric import as_numeric, is_dask
from hetmix_sklearn._data.observations import (
    Observations,
    check_features,
    read_observations,
    refuse_errors_as_y,
)
from hetmix_sklearn._data.propagate import PropagateErrors
from hetmix_sklearn._data.rows import read_groups, read_row_vector
from hetmix_sklearn._data.shapes import in_feature_order
from hetmix_sklearn._data.validity import check_observations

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
