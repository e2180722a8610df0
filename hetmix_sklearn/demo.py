"""Fit real measurements and print the summary: ``python -m hetmix_sklearn.demo``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

from . import HeteroscedasticGaussianMixture, Measurements, select_n_components

_INTRODUCTION = """\
Wisconsin breast-cancer data: 569 samples. Each value is the average area of the cell nuclei
in one image, and comes with its standard error. We fit its logarithm, let the populations
follow the size of the errors, and choose their number by BIC. The fit sees no diagnoses.
"""


def _load() -> tuple[Measurements, np.ndarray]:
    """The logarithms of the areas (n, 1), and which samples (n,) are malignant."""
    data = load_breast_cancer()
    columns = dict(zip(data.feature_names, data.data.T, strict=True))
    area = columns["mean area"]
    # A structured array carries the name without pandas.
    values = np.rec.fromarrays([np.log(area)], [("log area", float)])
    X = Measurements.from_std(values, columns["area error"] / area)
    return X, data.target_names[data.target] == "malignant"


def _save_figure(model: HeteroscedasticGaussianMixture, X: Measurements, path: Path) -> None:
    # The plots come first: without matplotlib, their error names the extra to install.
    from .plot import BootstrapDisplay, DensityDisplay  # isort: skip
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    DensityDisplay.from_estimator(model, X, ax=left)
    BootstrapDisplay.from_estimator(model, parameters=("mean[log area]", "weight"), ax=right)
    figure.savefig(path, dpi=100)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the demo with these command-line arguments, by default those of the process."""
    parser = argparse.ArgumentParser(
        prog="python -m hetmix_sklearn.demo",
        description="Find the populations in breast-cancer measurements with known errors.",
    )
    parser.add_argument(
        "--figure", type=Path, metavar="PATH", help="save a figure here (needs the plot extra)"
    )
    path = parser.parse_args(arguments).figure

    X, malignant = _load()
    mixture = HeteroscedasticGaussianMixture(
        covariance_type="tied", error_trend=True, n_bootstrap=100, random_state=0
    )
    choice = select_n_components(mixture, X, n_components=[1, 2, 3])
    model = choice.best_estimator
    print(_INTRODUCTION, choice, "", model.summary(X), sep="\n")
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
