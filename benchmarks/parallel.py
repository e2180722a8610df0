"""What a second core gives. Workers are started beforehand, as they are after a first use."""

from functools import partial

from hetmix_sklearn import HeteroscedasticGaussianMixture

from .report import duration, in_turns, table
from .workloads import WORKLOADS, Shape, simulate

CASES = {
    "4,000 replicates, n = 200": (Shape(200, 1, 3, 0.3, 5), {"n_bootstrap": 4000}),
    "200 starts, workload B with n = 5,000": (WORKLOADS["B"]._replace(n=5000), {"n_init": 200}),
    "Default fit, workload B with n = 4,000,000": (WORKLOADS["B"]._replace(n=4_000_000), {}),
    "Default fit, n = 100": (Shape(100, 1, 3, 0.3, 5), {}),
}


def _rows():
    for name, (shape, settings) in CASES.items():
        X, errors = simulate(shape)
        models = (
            HeteroscedasticGaussianMixture(shape.k, n_jobs=n_jobs, random_state=0, **settings)
            for n_jobs in (1, 2)
        )
        one, two = in_turns([partial(model.fit, X, sample_error_var=errors) for model in models])
        yield name, duration(one), duration(two), f"{one / two:.2f}×"


def run():
    table("Two cores", ["Work", "n_jobs=1", "n_jobs=2", "Ratio"], _rows())
