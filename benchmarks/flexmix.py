"""The parametric bootstrap of the seizure fit, beside flexmix::boot. Both are warm-started."""

import subprocess
from pathlib import Path

from hetmix_sklearn import RegressionMixture

from .gruen_leisch import SEIZURES, seizures
from .report import duration, seconds, table

REPLICATES = 200


def run():
    if not SEIZURES.exists():
        print(f"\nThe comparison with flexmix is skipped: {SEIZURES} is absent.")
        return
    X, y, offset = seizures()
    model = RegressionMixture(2, family="poisson", compute_standard_errors=False, random_state=0)
    model.fit(X, y, offset=offset).set_params(
        warm_start=True, n_bootstrap=REPLICATES, bootstrap="parametric", bootstrap_n_init=0
    )
    ours = seconds(lambda: model.fit(X, y, offset=offset))
    command = ["Rscript", Path(__file__).with_name("flexmix.R"), SEIZURES, str(REPLICATES)]
    height, theirs = map(float, subprocess.check_output(command, text=True).split())
    assert abs(height - model.log_likelihood_) < 0.01
    row = duration(ours), duration(theirs), f"{theirs / ours:.0f}×"
    table(
        f"{REPLICATES} parametric replicates of the seizure fit",
        ["Ours", "flexmix", "Ratio"],
        [row],
    )
