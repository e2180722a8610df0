"""Build with `sphinx-build docs docs/_build`."""

import atexit
import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

# Builds the font cache now, so that no notebook reports it as a warning.
import matplotlib.font_manager  # noqa: F401

from hetmix_sklearn import datasets

project = "hetmix_sklearn"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx-mathjax-offline"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
default_role = "literal"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

# The tutorial and the gallery are notebooks. An error in one stops the build, and a warning in one
# is a warning of the build.
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 300
nb_output_stderr = "warn"
nb_code_prompt_show = "Show the simulation"
nb_code_prompt_hide = "Hide the simulation"

# The build downloads nothing. The tutorial's table comes from the reference data beside the
# checkout, through a temporary cache. Without them, the tutorial is shown but not run.
_table = Path(__file__).resolve().parents[2] / "shared" / "data" / "dwarf_mw.csv"
if _table.exists() or os.environ.get("CI") == "true":
    _data_home = os.environ["SCIKIT_LEARN_DATA"] = mkdtemp()
    atexit.register(shutil.rmtree, _data_home)
    Path(_data_home, "hetmix_sklearn").mkdir()
    shutil.copy(_table, Path(_data_home, "hetmix_sklearn"))
    # A file with another checksum stops the build here, before the tutorial would replace it.
    datasets._URL = "offline://nowhere/table.csv"
    datasets.load_dwarf_galaxies()
else:
    print(f"The tutorial will have no outputs, because {_table} is absent.")
    nb_execution_excludepatterns = ["tutorial.md"]
    suppress_warnings = ["myst-nb.lexer"]
