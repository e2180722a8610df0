"""Imports run one way, and reach only what the package may depend on; nothing else leaks."""

import ast
import inspect
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hetmix_sklearn
from hetmix_sklearn._models.glm.families import FAMILIES

PACKAGE = Path(hetmix_sklearn.__file__).parent
# Each may import from those before it, so nothing shared knows a particular model.
LAYERS = ["_typing", "_memory_maps", "_saving", "_data"]
LAYERS += ["_engine.core", "_engine.execution", "_engine.optimize", "_engine.search"]
LAYERS += ["_inference", "_estimator"]
LAYERS += ["_models.gaussian", "_models.glm", "_models.line", "_models.minimum_age"]
LAYERS += ["_wrappers", "datasets", "__init__", "plot", "demo"]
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


def dotted(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {dotted(path): path for path in PACKAGE.rglob("*.py")}


def layer_of(name):
    """The number of the layer of a module, or of a name in it."""
    found = [layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")]
    return LAYERS.index(found[0] if found else "__init__")


def test_every_folder_and_module_has_a_layer():
    others = {name for name in MODULES if LAYERS[layer_of(name)] == "__init__"}
    assert others == {"__init__", "_engine.__init__", "_models.__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports(layer):
    paths = [path for name, path in MODULES.items() if LAYERS[layer_of(name)] == layer]
    assert paths
    for path in paths:
        for top, *rest in imports(path):
            if top == "hetmix_sklearn":
                assert layer_of(".".join(rest)) <= LAYERS.index(layer), (path, rest)
            else:
                assert top in OUTSIDE | sys.stdlib_module_names, (path, top)
                assert top != "sklearn" or not any(part[0] == "_" for part in rest), (path, rest)


def test_no_import_runs_in_a_circle():
    """Imports inside functions, and those for type checkers, count too."""
    graph = TopologicalSorter()
    for name, path in MODULES.items():
        for top, *rest in imports(path):
            candidates = [rest, rest[:-1], [*rest[:-1], "__init__"]]
            if top == "hetmix_sklearn":
                graph.add(name, next(filter(MODULES.get, map(".".join, candidates))))
    assert set(graph.static_order()) > {"_estimator.base", "_engine.core.mixture"}


def nodes(*folders):
    for path in (path for folder in folders for path in (PACKAGE / folder).rglob("*.py")):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_summaries_and_plots_read_nothing_private():
    for name, node in nodes("_estimator/report", "plot"):
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            assert ast.unparse(node.value) == "self" or node.attr == "_replace", (name, node.attr)


def test_only_a_family_knows_its_name():
    found = {name for name, node in nodes(".") if getattr(node, "value", 0) in list(FAMILIES)}
    assert found == {"families.py", "__init__.py"}  # where the default is named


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
