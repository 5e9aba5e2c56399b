"""The public interface as plain data, and the rules for what may change in it."""

import contextlib
import importlib
import inspect
import io
import re
import runpy
import sys
from functools import cached_property
from unittest import mock

MODULES = ("lit_collate", "fastai_ext", "fastai_ext.all")
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")
NOW_CHOSEN_BY_THE_INPUT = [("box_format", "'xyxy'"), ("lr", "0.002")]
LEARNER = "detection_learner()"
"""Stands for the class of what that function returns, which has no public name."""


def find(name):
    """The object behind a name such as ``lit_collate.audit``."""
    if name == LEARNER:
        return _learner_class()
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _learner_class():
    from fastai_ext.all import DetectionDataLoaders, build_detector, detection_learner
    from lit_collate import generate_shapes

    path = generate_shapes("few", train=2, val=2, test=0)
    dls = DetectionDataLoaders.from_path(path, size=64, bs=2, num_workers=0)
    return type(detection_learner(dls, build_detector("fcos_tiny", len(dls.vocab), 64)))


def describe_all():
    names = [f"{m}.{name}" for m in MODULES for name in importlib.import_module(m).__all__]
    return {name: describe(find(name)) for name in [*names, LEARNER]}


def describe(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    ours = [base for base in thing.__mro__ if _is_ours(base)]
    names = {
        name
        for base in ours
        for name, value in vars(base).items()
        if (name == "__init__" or name in PROTOCOLS or not name.startswith("_"))
        and (inspect.isroutine(value) or isinstance(value, property))
    }
    return {"members": {name: member(thing, name) for name in sorted(names)}}


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in MODULES


def member(cls, name):
    """A method or a property of a class, its own or inherited."""
    value = inspect.getattr_static(cls, name)
    if isinstance(value, property | cached_property):
        return {"kind": "property", "writable": getattr(value, "fset", True) is not None}
    if isinstance(value, classmethod | staticmethod):
        return {"kind": "class method", "parameters": parameters(getattr(cls, name))}
    return {"kind": "method", "parameters": parameters(value)[1:]}


def parameters(function):
    """``[name, kind, default]`` for each; the default is its repr, or None if there is none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def breaks(old, new):
    """Why a call that suited the old parameters may not suit the new ones."""
    old_names = [name for name, *_ in old]
    kept = [parameter for parameter in new if parameter[0] in old_names]
    if [name for name, *_ in kept] != old_names:
        return [f"{old_names} became {[name for name, *_ in new]}"]
    reasons = []
    for (name, kind, default), (_, new_kind, new_default) in zip(old, kept):
        if kind != new_kind:
            reasons.append(f"{name} was {kind} and is {new_kind}")
        # None means the sample form's own convention, and otherwise "xyxy".
        planned = new_default == "None" and (name, default) in NOW_CHOSEN_BY_THE_INPUT
        was_required = default is None
        if default != new_default and not planned and not was_required:
            reasons.append(f"the default of {name} was {default} and is {new_default}")
    for name, kind, default in new:
        optional = kind == "VAR_KEYWORD" or (kind == "KEYWORD_ONLY" and default is not None)
        if name not in old_names and not optional:
            reasons.append(f"the new {name} must be keyword-only, with a default")
    return reasons


def run_command(*arguments):
    """The exit status and the output of ``python -m lit_collate``."""
    output, status = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["lit-collate", *arguments]),
        mock.patch.dict("os.environ", COLUMNS="1000", NO_COLOR="1"),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_module("lit_collate", run_name="__main__")
        except SystemExit as stop:
            status = stop.code or 0
    return status, output.getvalue()


def commands():
    return re.search(r"\{(.*?)\}", run_command("--help")[1])[1].split(",")


def describe_command(command):
    """From ``--help``: the positional arguments, and each flag with what it takes.

    That is None for a switch, a list for a choice, and otherwise ``"value"``.
    """
    text = run_command(command, "--help")[1]
    flags = {}
    for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE):
        spellings = [spelling.split(" ", 1) for spelling in line.split(", ")]
        takes = spellings[-1][1] if len(spellings[-1]) > 1 else None
        takes = takes and (takes[1:-1].split(",") if takes.startswith("{") else "value")
        flags.update({spelling[0]: takes for spelling in spellings})
    usage = text.splitlines()[0].partition(f" {command} ")[2]
    return {"required": re.sub(r"\[.*?\]+", "", usage).split(), "flags": flags}
