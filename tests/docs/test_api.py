"""The docstrings, from which the reference is made."""

import doctest
import importlib
import inspect
import re

import pytest

from docs.conf import NOT_BUILT_BY_USERS
from tests.support.pages import ROOT

PUBLIC = {
    f"{package}.{name}": getattr(importlib.import_module(package), name)
    for package in ("lit_collate", "fastai_ext")
    for name in importlib.import_module(package).__all__
    if (package, name) != ("fastai_ext", "Augment")  # it is lit_collate's
}
each_name = pytest.mark.parametrize("name", PUBLIC)


def is_ours(function):
    module = getattr(function, "__module__", None) or ""
    return module.startswith(("lit_collate", "fastai_ext"))


def documented(value):
    """The function, or a class's constructor and the methods that the reference shows."""
    if not inspect.isclass(value):
        yield value, value.__doc__
        return
    if is_ours(value.__init__) and value.__name__ not in NOT_BUILT_BY_USERS:
        yield value.__init__, value.__doc__
    for name, method in inspect.getmembers(value, inspect.isroutine):
        is_shown = is_ours(method) and method.__doc__ and ":meta private:" not in method.__doc__
        if is_shown and not name.startswith("_"):
            yield method, method.__doc__


@each_name
def test_it_has_an_example_that_runs_as_it_stands(name):
    tests = doctest.DocTestFinder().find(PUBLIC[name], globs={"__name__": "example"})
    assert ">>>" in PUBLIC[name].__doc__
    assert not any(example.options for test in tests for example in test.examples)  # no skips
    results = [doctest.DocTestRunner().run(test) for test in tests]
    assert sum(one.attempted for one in results) > 0
    assert sum(one.failed for one in results) == 0


@each_name
def test_each_argument_has_its_own_entry(name):
    missing = [
        f"{function.__qualname__}: {argument}"
        for function, text in documented(PUBLIC[name])
        for argument in inspect.signature(function).parameters.keys() - {"self", "cls"}
        if not re.search(rf"^ +{argument}: \S", text, re.MULTILINE)
    ]
    assert missing == []


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/reference/api.md").read_text("utf-8")
    assert sorted(re.findall(r"^   (\w+\.\w+)$", text, re.MULTILINE)) == sorted(PUBLIC)
