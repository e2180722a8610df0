"""Run benchmarks, and print their tables."""

import argparse
import os
import platform
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from . import waits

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
    "names",
    nargs="+",
    choices=("waits", "speed", *SPEED, *SIMULATIONS),
    help="speed is the next eleven",
)
parser.add_argument("--samples", type=int, default=1000, help="for each setting of a simulation")
of_waits = parser.add_argument_group("waits")
of_waits.add_argument("--cases", nargs="+", default=["*"], help="names, or patterns like 'grid*'")
of_waits.add_argument("--sizes", nargs="+", default=list(waits.FACTORS), choices=waits.FACTORS)
of_waits.add_argument("--against", type=Path, help="another checkout in which to time them too")
arguments = parser.parse_args()
if arguments.against and not (arguments.against / "hetmix_sklearn").is_dir():
    parser.error(f"--against needs a folder that holds hetmix_sklearn, got {arguments.against}")

libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn"))
print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
for choice in arguments.names:
    if choice == "waits":
        waits.run(arguments.cases, arguments.sizes, arguments.against)
        continue
    for name in SPEED if choice == "speed" else [choice]:
        import_module(f"benchmarks.{name}").run(*[arguments.samples] * (name in SIMULATIONS))
