"""Plots of fitted mixtures, in scikit-learn's Display convention.

``from_estimator`` computes and draws. The display that it returns keeps the numbers, the axes
``ax_`` and the ``figure_``, and its ``plot`` draws them again on other axes.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        'hetmix_sklearn.plot needs matplotlib. Install the plot extra: pip install ".[plot]" in '
        "the source directory."
    ) from error

from ._density import DensityDisplay
from ._ellipses import CornerDisplay, EllipseDisplay
from ._fit_check import FitCheckDisplay
from ._forest import ForestDisplay
from ._radial import RadialDisplay
from ._regression import RegressionDisplay
from ._rows import DenoiseDisplay, ErrorDisplay
from ._stability import BootstrapDisplay, SelectionDisplay
from ._track import TrackDisplay

__all__ = [
    "BootstrapDisplay",
    "CornerDisplay",
    "DenoiseDisplay",
    "DensityDisplay",
    "EllipseDisplay",
    "ErrorDisplay",
    "FitCheckDisplay",
    "ForestDisplay",
    "RadialDisplay",
    "RegressionDisplay",
    "SelectionDisplay",
    "TrackDisplay",
]
