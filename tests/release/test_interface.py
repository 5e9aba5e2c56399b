"""Every call and every command line that suited release 0.1.0 still suits."""

import importlib

import pytest

from tests.release import interface, stored

SIGNATURES = stored.read_json("signatures.json")
COMMANDS = stored.read_json("commands.json")


@pytest.mark.parametrize("module", interface.MODULES)
def test_no_name_has_left_all(module):
    now = {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    assert {name for name in SIGNATURES if name.rpartition(".")[0] == module} - now == set()


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_only_grow(name):
    old, thing = SIGNATURES[name], interface.find(name)
    if "parameters" in old:
        assert interface.breaks(old["parameters"], interface.parameters(thing)) == []
        return
    assert isinstance(thing, type)
    reasons = [
        f"{member}: {reason}"
        for member, before in old["members"].items()
        for reason in member_breaks(thing, member, before)
    ]
    assert reasons == []


def member_breaks(cls, name, old):
    try:
        new = interface.member(cls, name)
    except AttributeError:
        return ["it is gone"]
    if new["kind"] != old["kind"]:
        return [f"it was a {old['kind']} and is a {new['kind']}"]
    if old["kind"] == "property":
        return ["it cannot be set any more"] if old["writable"] > new["writable"] else []
    return interface.breaks(old["parameters"], new["parameters"])


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_keep_their_flags(command):
    assert command in interface.commands()
    old, new = COMMANDS[command], interface.describe_command(command)
    assert new["required"] == old["required"]
    assert old["flags"].keys() - new["flags"].keys() == set()
    for flag, takes in old["flags"].items():
        now = new["flags"][flag]
        if isinstance(takes, list) and isinstance(now, list):
            assert set(takes) <= set(now), flag
        else:
            assert now == (takes and "value"), flag


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (lambda a, b=1, *, box_format="xyxy": None, True),
        (lambda a, b=1, *, c=0, box_format="xyxy": None, True),
        (lambda a, b=1, *, box_format=None: None, True),
        (lambda a, b=1, *, box_format="xywh": None, False),
        (lambda a, b=1, *, box_format="xyxy", c: None, False),
        (lambda a, c=0, b=1, *, box_format="xyxy": None, False),
        (lambda a, b=None, *, box_format="xyxy": None, False),
        (lambda a, c=1, *, box_format="xyxy": None, False),
        (lambda b, a=1, *, box_format="xyxy": None, False),
        (lambda a, *, b=1, box_format="xyxy": None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_the_comparison_tells_growth_from_breakage(new, allowed):
    old = interface.parameters(lambda a, b=1, *, box_format="xyxy": None)
    assert (interface.breaks(old, interface.parameters(new)) == []) is allowed
