"""Sphinx's settings for the manual. Building it runs the notebooks."""

import os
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
napoleon_use_param = False
napoleon_custom_sections = ["Returns"]  # Ours are prose, not a list of types.
smartquotes = False  # Quoted values must survive copying.
myst_heading_anchors = 3

nb_execution_mode, nb_execution_timeout = "force", 600
nb_execution_raise_on_error = nb_execution_show_tb = True
nb_output_stderr = "remove"
os.environ["XCHM_PROGRESS"] = "0"  # A page would show each bar as it began.
