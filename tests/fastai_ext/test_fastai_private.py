"""The private names of fastai that we depend on."""

import ast
import pkgutil

import pytest

from fastai_ext.fastai_private import PRIVATE_NAMES
from tests.test_packages import SOURCES


@pytest.mark.parametrize("path", PRIVATE_NAMES)
def test_fastai_still_has_them(path):
    owner = pkgutil.resolve_name(path)
    missing = [name for name in PRIVATE_NAMES[path] if not hasattr(owner, name)]
    assert not missing, f"This version of {path} lacks {missing}. See fastai_private.py."


def test_all_that_the_learner_uses_are_listed():
    nodes = list(ast.walk(SOURCES["fastai_ext.learner"]))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    learner = pkgutil.resolve_name("fastai.learner.Learner")
    private = {name for name in used & set(dir(learner)) if name[0] == "_" != name[1]}
    assert private == set(PRIVATE_NAMES["fastai.learner.Learner"])
