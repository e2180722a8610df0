"""Run benchmarks, and print their tables."""

import argparse
import os
import platform
from importlib import import_module
from importlib.metadata import version

SPEED = (
    "compiled",
    "surveys",
    "peers",
    "error_free",
    "flexmix",
    "scale",
    "parallel",
    "limits",
    "uncertainty",
)
SPEED += ("selection", "line_speed")
SIMULATIONS = ("thamerus", "gruen_leisch", "calibration", "coverage", "concerns")
SIMULATIONS += ("populations", "search", "catalogues", "published_limits", "background")
SIMULATIONS += ("errors_in_variables", "small_populations", "minimum_age", "few_rows")
SIMULATIONS += ("covariates", "true_y", "laws")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "names", nargs="+", choices=("speed", *SPEED, *SIMULATIONS), help="speed is the next eleven"
)
parser.add_argument("--samples", type=int, default=1000, help="for each setting of a simulation")
arguments = parser.parse_args()

libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn"))
print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
for choice in arguments.names:
    for name in SPEED if choice == "speed" else [choice]:
        import_module(f"benchmarks.{name}").run(*[arguments.samples] * (name in SIMULATIONS))
