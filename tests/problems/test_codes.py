"""Every error and warning of the source has a code, and every code is fully defined."""

import ast
import re

from lit_collate.problems.codes import code_names, import_all_codes
from tests.test_packages import SOURCES

PROTOCOL = {
    *("AttributeError", "NotImplementedError", "SystemExit", "KeyError"),
    "Image.DecompressionBombError",
}
"""What Python itself asks to be raised, and control flow that users never see."""


def all_codes():
    import_all_codes("lit_collate")
    return import_all_codes("fastai_ext")


def calls():
    for module, tree in SOURCES.items():
        if module != "lit_collate.problems.codes":
            for node in ast.walk(tree):
                if isinstance(node, ast.Call):
                    yield f"{module}:{node.lineno}", ast.unparse(node.func), node


def test_nothing_is_raised_or_warned_of_without_a_code():
    uncoded = [
        f"{where} {name}"
        for where, name, call in calls()
        if (name.endswith(("Error", "Warning", "rank_zero_warn")) or name == "warnings.warn")
        and name not in PROTOCOL
        and any(isinstance(node, ast.JoinedStr | ast.Constant) for node in ast.walk(call))
        and not re.search(r"code=|errno\.", ast.unparse(call))
    ]
    assert uncoded == []


def test_each_code_has_the_severities_with_which_it_is_used():
    codes = {name.upper().replace("-", "_"): code for name, code in all_codes().items()}
    severities = {
        "error": "error",
        "exception": "error",
        "warning": "warning|audit",
        "warn": "warning",
    }
    for where, name, _ in calls():
        constant, _, method = name.partition(".")
        if constant in codes and method in severities:
            assert re.search(severities[method], codes[constant].severity), where


def test_each_code_has_a_meaning_and_a_fix_in_sentences():
    unfinished = [
        name
        for name, code in all_codes().items()
        if not (code.meaning.endswith(".") and code.fix.endswith("."))
    ]
    assert unfinished == []


def test_the_names_that_are_read_from_the_source_are_those_of_the_codes():
    own = set(all_codes()) - {
        "outdated-object",
        "option-unused",
        "unsupported-tool",
        "harmful-transform",
    }
    assert set(code_names()) == own
