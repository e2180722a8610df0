"""The simulations of Thamerus (1996), with the coverage of each method's intervals.

thamerus_1996.csv holds the figures printed in his Tables 1, 2 and 4 to 7.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.optimize import minimize
from scipy.special import ndtri, softmax

from hetmix_sklearn import HeteroscedasticGaussianMixture

from .report import table
from .workloads import ours_from

PAPER = np.genfromtxt(
    Path(__file__).with_name("thamerus_1996.csv"),
    delimiter=",",
    names=True,
    dtype=None,
    encoding="utf-8",
)
FIGURES = PAPER.dtype.names[4:]
METHODS = ("plain Wald", "wald", "bootstrap", "profile", "profile, default search")
# Of the 594 figures compared, chance puts 0.6 beyond this many Monte Carlo errors.
DISAGREEMENT = 3.3


class Setting(NamedTuple):
    weights: tuple
    means: tuple
    stds: tuple
    n: int
    c: float | None

    @property
    def label(self):
        return f"K = {len(self.weights)}, n = {self.n}, " + (f"c = {self.c}" if self.c else "radon")

    @property
    def truth(self):
        return np.r_[self.weights, self.means, self.stds]

    @property
    def names(self):
        return [
            f"{name}{k + 1}" for name in ("alpha", "mu", "sigma") for k in range(len(self.stds))
        ]


SETTINGS = [
    *(Setting((0.7, 0.3), (0, 5), (1, 1), n, c) for n in (50, 100, 500) for c in (0.1, 0.3, 0.5)),
    *(
        Setting((0.7, 0.2, 0.1), (0, 5, 10), (1, 1, 1), n, c)
        for n in (100, 500)
        for c in (0.1, 0.3, 0.5)
    ),
    Setting(
        (0.6225, 0.2905, 0.087), (49.7573, 94.2082, 254.5958), (8.4732, 15.5282, 25.3031), 46, None
    ),
]


def simulate(setting, rng):
    """The paper gives only the range of its radon error variances; here they are log-uniform."""
    weights, means, stds, n, c = setting
    errors = rng.uniform(0, c, n) if c else np.exp(rng.uniform(*np.log([0.769, 426.983]), n))
    labels = rng.choice(len(weights), n, p=weights)
    return rng.normal(np.take(means, labels), np.sqrt(np.take(stds, labels) ** 2 + errors)), errors


def _flat(arrays):
    return np.concatenate([arrays["weights"], arrays["means"][:, 0], arrays["stds"][:, 0]])


def _one_sample(setting, seed):
    """Estimates, standard errors, what covers, if the search went higher, and the widening."""
    warnings.simplefilter("ignore")
    X, errors = simulate(setting, np.random.default_rng(seed))
    start = setting.weights, setting.means, np.square(setting.stds)
    model = ours_from(
        start,
        compute_standard_errors=True,
        n_bootstrap=199,
        bootstrap_n_init=0,
        random_state=seed[-1],
    ).fit(X, sample_error_var=errors)
    searched = HeteroscedasticGaussianMixture(len(setting.stds), random_state=seed[-1])
    searched.fit(X, sample_error_var=errors)
    higher = searched.log_likelihood_ > model.log_likelihood_ + 0.01
    estimates = np.r_[model.weights_, model.means_.ravel(), np.sqrt(model.covariances_.ravel())]
    standard_errors = _flat(model.standard_errors_)
    intervals = [estimates[:, None] + ndtri([0.025, 0.975]) * standard_errors[:, None]]
    for method in METHODS[1:4]:
        intervals.append(
            _flat(model.confidence_intervals(X, sample_error_var=errors, method=method))
        )
    intervals.append(_flat(searched.confidence_intervals(X, sample_error_var=errors)))
    low, high = np.moveaxis(intervals, -1, 0)
    covered, widening = (low <= setting.truth) & (setting.truth <= high), np.ones(len(estimates))
    if searched.summary().widening:
        plain = _flat(searched.confidence_intervals(X, sample_error_var=errors, robust=False))
        widening = np.nan_to_num((high - low)[-1] / np.diff(plain).ravel(), nan=1, posinf=np.inf)
    return estimates, standard_errors, covered, higher, widening


def _figures(estimates, errors, truth):
    """The paper's six figures for one parameter, and the Monte Carlo error of each."""
    covered = [
        np.abs(estimates - truth) <= ndtri(0.5 + level / 2) * errors for level in (0.5, 0.9, 0.95)
    ]
    terms = [
        estimates,
        errors[~np.isnan(errors)] ** 2,
        (estimates - estimates.mean()) ** 2,
        *covered,
    ]
    return np.array([[term.mean(), term.std() / np.sqrt(len(term))] for term in terms]).T


def _beside_the_paper(setting, estimates, errors, disagreements):
    printed = PAPER[
        (PAPER["k"] == len(setting.stds)) & (PAPER["n"] == setting.n) & (PAPER["c"] == setting.c)
    ]
    for j, name in enumerate(setting.names):
        ours, noise = _figures(estimates[:, j], errors[:, j], setting.truth[j])
        cells = [f"{value:.4f}" for value in ours]
        for row in printed[printed["parameter"] == name]:
            for i, figure in enumerate(FIGURES):
                # The paper's figure has the error of 1,000 samples, and is rounded.
                error = noise[i] * np.sqrt(1 + len(estimates) / 1000)
                z = max(abs(ours[i] - row[figure]) - 0.00005, 0) / error
                cells[i] += f" ({row[figure]:g})" + " *" * int(z > DISAGREEMENT)
                if z > DISAGREEMENT:
                    disagreements.append(
                        (setting.label, name, figure, row[figure], f"{ours[i]:.4f}", f"{z:.1f}")
                    )
        yield name, *cells


def _by_scipy(setting, seed):
    """μ₁ and the σ of one sample: by a general optimiser, and by ours."""
    X, errors = simulate(setting, np.random.default_rng(seed))
    k = len(setting.stds)

    def cost(theta):
        logits, means, variances = theta.reshape(3, k, 1)
        densities = np.exp(-0.5 * (X - means) ** 2 / (variances + errors)) / np.sqrt(
            variances + errors
        )
        return -np.log((softmax(logits) * densities).sum(axis=0) + 1e-300).sum()

    start = setting.weights, setting.means, np.square(setting.stds)
    bounds = [(None, None)] * 2 * k + [(0, None)] * k
    theta = minimize(cost, np.r_[np.log(start[0]), *start[1:]], bounds=bounds, tol=1e-12).x
    ours = ours_from(start).fit(X, sample_error_var=errors)
    return [theta[k], *np.sqrt(theta[2 * k :])], [
        ours.means_[0, 0],
        *np.sqrt(ours.covariances_.ravel()),
    ]


def independent_check(n_samples):
    """For the settings with three components, where most differences from the paper are."""
    for number, setting in enumerate(SETTINGS):
        if len(setting.stds) == 3 and setting.c:
            tasks = (delayed(_by_scipy)(setting, (1996, number, i)) for i in range(n_samples))
            theirs, ours = np.mean(Parallel(-1)(tasks), axis=0)
            yield setting.label, *(f"{a:.4f} ({b:.4f})" for a, b in zip(ours, theirs, strict=True))


def run(n_samples=1000):
    summary, disagreements = [], []
    for number, setting in enumerate(SETTINGS):
        samples = Parallel(-1)(
            delayed(_one_sample)(setting, (1996, number, i)) for i in range(n_samples)
        )
        estimates, errors, covered, higher, widening = map(np.array, zip(*samples, strict=True))
        coverage = covered.mean(axis=0)
        rows = _beside_the_paper(setting, estimates, errors, disagreements)
        table(
            f"{setting.label}: ours (the paper's), then 95% coverage",
            ["Parameter", *FIGURES, *METHODS[1:]],
            ((*row, *(f"{share:.3f}" for share in coverage[1:, j])) for j, row in enumerate(rows)),
        )
        ranges = (f"{shares.min():.3f}–{shares.max():.3f}" for shares in coverage)
        longer = f"{widening[np.isfinite(widening)].mean() - 1:.1%}"
        print(f"Made infinite by widening: {np.isinf(widening).mean():.2%}")
        summary.append((setting.label, *ranges, f"{higher.mean():.1%}", longer))
    table(
        "95% coverage, over the parameters",
        ["Setting", *METHODS, "Search went higher", "Widened by"],
        summary,
    )
    header = ["Setting", "Parameter", "Figure", "Paper", "Ours", "Monte Carlo errors"]
    table("Figures that differ from the paper's", header, disagreements)
    header = ["Setting", "mu1", "sigma1", "sigma2", "sigma3"]
    table("Average estimates: ours (SciPy's L-BFGS-B)", header, independent_check(n_samples))
