"""The documented examples of 480aec8 still run, and raise where they showed an error.

tests/docs runs today's examples, so a stored one is run here only once today's differs from it.
Set LIT_COLLATE_ALL_EXAMPLES=1 to run them all.
"""

import ast
import contextlib
import io
import os
import re
import shlex
import socket
from functools import partial
from pathlib import Path

import pytest

import lit_collate
from tests.release import examples
from tests.release.stored import FIXTURES
from tests.support.pages import SCRIPT, run_command

STORED = examples.from_text((FIXTURES / "480aec8" / "examples.txt").read_text("utf-8"))


def facts_of(output):
    """The type of the error that an output shows, or None, and its problem codes."""
    error = re.match(r"\w+Error(?=:)", output)
    return error and error[0], set(re.findall(r"\[([a-z]+(?:-[a-z]+)*)\]", output))


def meaning_of(blocks):
    """An example without its comments, its layout and the wording of its output."""
    readers = {"python": lambda code: ast.dump(ast.parse(code)), "text": facts_of, "sh": str.split}
    return [readers[language](code) for language, code in blocks]


def names_to_run():
    if os.environ.get("LIT_COLLATE_ALL_EXAMPLES"):
        return list(STORED)
    today = [meaning_of(blocks) for blocks in examples.of_this_checkout().values()]
    return [name for name, blocks in STORED.items() if meaning_of(blocks) not in today]


def run_example(blocks):
    variables = {"__name__": "snippet"}
    for (language, code), (next_language, output) in zip(blocks, [*blocks[1:], ("", "")]):
        if language == "python" and (script := SCRIPT.match(code)):
            Path(script[1]).write_text(code, "utf-8")
        elif language == "python":
            run_python(code, variables, output if next_language == "text" else "")
        elif language == "sh":
            for line in code.splitlines():
                run_command(*shlex.split(line, comments=True))


def run_python(code, variables, shown):
    error_type, codes = facts_of(shown)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(code, variables)
        except Exception as error:
            if type(error).__name__ != error_type:
                raise
            print(error)
        else:
            assert error_type is None, f"No {error_type} was raised by:\n{code}"
    assert codes <= facts_of(printed.getvalue())[1], printed.getvalue()


@pytest.mark.parametrize("name", names_to_run())
def test_it_still_runs(name, monkeypatch):
    small = partial(lit_collate.generate_shapes, train=16, val=4, test=4)
    monkeypatch.setattr(lit_collate, "generate_shapes", small)
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: pytest.fail("It downloads."))
    code = "".join(code for _, code in STORED[name])
    if "VOC" in code or "download_voc" in code:  # examples find Pascal VOC in this folder
        small("data/VOCdevkit/VOC2007")
    if "from_pretrained" in code:  # transformers takes a folder of that name before the hub's
        from tests.support.detr import tiny_detr  # transformers is slow to import

        tiny_detr(["N/A", "kite", "frisbee", "book"]).save_pretrained("facebook/detr-resnet-50")
    run_example(STORED[name])


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("pass", "ValueError: no"),
        ("raise ValueError('[box-outside]')", "ValueError: [box-inverted]"),
        ("print('fine')", "[box-inverted] sample 0"),
    ],
)
def test_a_missing_error_or_code_fails(code, shown):
    with pytest.raises(AssertionError):
        run_example([("python", code), ("text", shown)])
