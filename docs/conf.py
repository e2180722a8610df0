"""Build with `sphinx-build docs docs/_build`."""

# Builds the font cache now, so that no notebook reports it as a warning.
import matplotlib.font_manager  # noqa: F401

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
