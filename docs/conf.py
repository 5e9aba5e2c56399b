"""Sphinx's settings. Nothing here reaches the network, and neither does the site."""

from typing import Any

from sphinx.application import Sphinx

import lit_collate

project = "lit-collate"
release = lit_collate.__version__

extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
]
templates_path = ["_templates"]
html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
smartquotes_action = "D"  # quotes and dots stay as Python has them

myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks are saved with their output, and the tests run them

default_role = "py:obj"
nitpicky = True
nitpick_ignore_regex = [("py:(class|data)", ".*")]  # annotations name other libraries' types
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
maximum_signature_line_length = 100
napoleon_use_ivar = True

_PACKAGES = ("lit_collate", "fastai_ext")
NOT_BUILT_BY_USERS = (
    "DetectionBatch",
    "DetectionDataset",
    "DetectionInterpretation",
    "Evaluation",
)


def skip_foreign_members(
    app: Sphinx, what: str, name: str, member: Any, skip: bool, options: Any
) -> bool:
    """A class shows what it inherits from ours, and nothing of torch's, Lightning's or fastai's."""
    function = getattr(member, "fget", member)
    module = getattr(function, "__module__", None) or ""
    return skip or not module.startswith(_PACKAGES)


def hide_constructors(app: Sphinx, what: str, name: str, *_: Any) -> tuple[str, None] | None:
    return ("", None) if name.rpartition(".")[2] in NOT_BUILT_BY_USERS else None


def is_in_a_summary(app: Sphinx, domain: Any, node: Any) -> bool | None:
    """The list of names repeats first lines outside their module. Their own pages check them."""
    return str(node.source).endswith("<autosummary>") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-signature", hide_constructors)
    app.connect("warn-missing-reference", is_in_a_summary)
