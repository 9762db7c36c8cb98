"""Sphinx's settings. `./run sphinx-build -W docs site` builds the manual and runs the notebooks."""

from importlib import metadata

project, author = "xchm", "The xchm developers"
copyright, release = author, metadata.version("xchm")

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinxarg.ext",
]
exclude_patterns = ["**/.ipynb_checkpoints"]
html_theme, html_title = "furo", "xchm"
html_show_sourcelink = html_copy_source = False

default_role = "py:obj"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
napoleon_use_rtype = napoleon_use_param = False
myst_heading_anchors = 3

nb_execution_mode, nb_execution_timeout = "force", 600
nb_execution_raise_on_error = nb_execution_show_tb = True
nb_output_stderr = "remove"
# Progress bars are widgets, for which a page would load a script from another site.
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]
nb_ipywidgets_js = {}
