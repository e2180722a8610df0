"""Imports run one way, and reach only what the package may depend on; nothing else leaks."""

import ast
import inspect
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hetmix_sklearn
from hetmix_sklearn._glm.families import FAMILIES

PACKAGE = Path(hetmix_sklearn.__file__).parent
# Each may import from those before it.
LAYERS = ["_typing", "_memory_maps", "_saving", "_input", "_pipeline", "_linalg", "_core"]
LAYERS += ["_gaussian", "_glm", "_errors_in_variables", "_compiled"]
LAYERS += ["_execution", "_optimize", "_search", "_inference", "_report", "_estimators"]
LAYERS += ["_minimum_age", "datasets", "__init__", "plot", "demo"]
OUTSIDE = {"numpy", "scipy", "sklearn", "joblib", "narwhals", "threadpoolctl"}
OUTSIDE |= {"dask", "pandas", "matplotlib", "numba", "llvmlite", "skops", "astropy"}


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


def test_every_folder_and_module_has_a_layer():
    found = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {name.removesuffix(".py") for name in found} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        for top, *rest in imports(path):
            if top == "hetmix_sklearn":
                source = rest[0] if rest[0] in LAYERS else "__init__"
                assert LAYERS.index(source) <= LAYERS.index(layer), (path, rest)
            else:
                assert top in OUTSIDE | sys.stdlib_module_names, (path, top)
                assert top != "sklearn" or not any(part[0] == "_" for part in rest), (path, rest)


def nodes(*layers):
    for path in (path for layer in layers for path in (PACKAGE / layer).glob("*.py")):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_summaries_and_plots_read_nothing_private():
    for name, node in nodes("_report", "plot"):
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            assert ast.unparse(node.value) == "self" or node.attr == "_replace", (name, node.attr)


def test_only_a_family_knows_its_name():
    layers = [layer for layer in LAYERS if (PACKAGE / layer).is_dir()]
    found = {name for name, node in nodes(*layers) if getattr(node, "value", 0) in list(FAMILIES)}
    assert found == {"families.py"}


@pytest.mark.parametrize("name", hetmix_sklearn.__all__)
def test_the_source_of_everything_public_can_be_shown(name):
    public = getattr(hetmix_sklearn, name)
    assert public.__doc__.splitlines()[0] in inspect.getsource(public)


def test_importing_allocates_no_large_array():
    program = (
        "import narwhals, scipy.stats, sklearn.pipeline, tracemalloc; tracemalloc.start();"
        "import hetmix_sklearn; now, peak = tracemalloc.get_traced_memory(); print(peak - now)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 5e6
