"""Fit real measurements and print the summary: ``python -m hetmix_sklearn.demo``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

from . import HeteroscedasticGaussianMixture, Measurements

_FEATURES = ("radius", "concave points")
_INTRODUCTION = """\
Wisconsin breast-cancer data: 569 samples. Each value is an average over the cell nuclei
in one image, and comes with its standard error. The fit does not see the diagnoses.
"""


def _load() -> tuple[Measurements, np.ndarray]:
    """The measurements (n, 2), and which samples (n,) are malignant."""
    data = load_breast_cancer()
    columns = dict(zip(data.feature_names, data.data.T, strict=True))
    # A structured array carries the names without pandas.
    values = np.rec.fromarrays(
        [columns[f"mean {name}"] for name in _FEATURES], [(name, float) for name in _FEATURES]
    )
    errors = np.column_stack([columns[f"{name} error"] for name in _FEATURES])
    return Measurements.from_std(values, errors), data.target_names[data.target] == "malignant"


def _save_figure(model: HeteroscedasticGaussianMixture, X: Measurements, path: Path) -> None:
    # The plots come first: without matplotlib, their error names the extra to install.
    from .plot import DensityDisplay, EllipseDisplay  # isort: skip
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    DensityDisplay.from_estimator(model, X, feature="concave points", ax=left)
    EllipseDisplay.from_estimator(model, X, ax=right)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demo with these command-line arguments, by default those of the process."""
    parser = argparse.ArgumentParser(
        prog="python -m hetmix_sklearn.demo",
        description="Fit two populations to breast-cancer measurements with known errors.",
    )
    parser.add_argument(
        "--figure", type=Path, metavar="PATH", help="save a figure here (needs the plot extra)"
    )
    path = parser.parse_args(arguments).figure

    X, malignant = _load()
    model = HeteroscedasticGaussianMixture(2, n_bootstrap=100, random_state=0).fit(X)
    print(_INTRODUCTION, model.summary(), sep="\n")
    agreement = np.mean((model.predict(X) == 1) == malignant)
    print(f"\nTaking component 1 as malignant matches {agreement:.0%} of the diagnoses.")
    if path is not None:
        try:
            _save_figure(model, X, path)
        except (ImportError, OSError, ValueError) as error:
            parser.error(f"--figure: {error}")
        print(f"Saved {path}")


if __name__ == "__main__":
    main()
