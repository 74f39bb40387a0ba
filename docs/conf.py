"""The settings of the manual's site, which `sphinx-build -W docs build/site` builds."""

import os

from sphinx import addnodes

import knn_xp

PUBLIC_MODULES = {
    "knn_xp",
    "knn_xp.estimators",
    "knn_xp.models",
    "knn_xp.plots",
    "knn_xp.problems",
    "knn_xp.theory",
}

project = "knn_xp"
release = knn_xp.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"knn_xp {release}"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["notebooks.css"]

# Links to headings are spelled as on a code host, where the same pages are read as Markdown.
myst_heading_anchors = 4
# Docstrings mark code with single backticks.
default_role = "literal"
smartquotes = False

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
# Most inputs are annotated as Any, since they take arrays of several libraries.
autodoc_typehints = "none"
napoleon_google_docstring = False
# A group such as "memory_mb, threads, engine" is one entry, not three with the same text.
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

# The tutorials are scripts, which the build runs as notebooks.
nb_custom_formats = {".nb.py": ["jupytext.reads", {"fmt": "py:percent"}]}
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 300
nb_merge_streams = True
nb_output_stderr = "remove"  # progress bars
# A caller's MPLBACKEND, such as Agg, would leave the tutorials without their figures.
os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"


def hide_internal_modules(app, doctree):
    """Show a class that is only returned, never imported, without the module that defines it."""
    for node in list(doctree.findall(addnodes.desc_addname)):
        if node.astext().rstrip(".") not in PUBLIC_MODULES:
            node.parent.remove(node)


def setup(app):
    app.connect("doctree-read", hide_internal_modules)
