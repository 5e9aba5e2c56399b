import doctest
import importlib
import subprocess
import sys

import pytest

import lit_collate


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_each_host_is_imported_only_by_its_adapters():
    code = (
        "import sys, lit_collate as lc; lc.detection_collate, lc.read_dataset, lc.audit, "
        "lc.VOCMeanAP, lc.build_detector\n"
        "assert not {'lightning', 'fastai'} & set(sys.modules)\n"
        "import fastai_ext.all; assert 'lightning' not in sys.modules"
    )
    result = run(code)
    assert result.returncode == 0, result.stderr


def test_a_missing_fastai_is_explained():
    assert (
        "lit-collate[fastai]"
        in run("import sys; sys.modules['fastai'] = None; import fastai_ext").stderr
    )


@pytest.mark.parametrize("name", lit_collate.__all__)
def test_public_names_have_docstrings_whose_examples_run(name):
    value = getattr(lit_collate, name)
    assert value.__doc__
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(
        value, globs=dict(vars(importlib.import_module(value.__module__)))
    ):
        test.globs.setdefault("torch", importlib.import_module("torch"))
        runner.run(test)
    assert runner.failures == 0
