"""Running a Markdown page as a reader would: every block, from the top down."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

from lit_collate.cli import main

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(\S*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCRIPT = re.compile(r"# (\w+\.py)\n")


def run_page(text):
    """A ``text`` block holds what the Python before it prints, or else what it raises.

    Python that starts with a file's name as a comment is saved as that file.
    """
    blocks, variables = BLOCK.findall(text), {"__name__": "snippet"}
    assert text.count("```") == 2 * len(blocks), "a block would not be run"
    for (language, code), (next_language, output) in zip(blocks, [*blocks[1:], ("", "")]):
        assert next_language != "text" or language == "python", "an output would not be compared"
        if language == "python" and (script := SCRIPT.match(code)):
            launch = rf"^(python|torchrun .*) {re.escape(script[1])}$"
            assert re.search(launch, text, re.MULTILINE), "a script would not be run"
            Path(script[1]).write_text(code, "utf-8")
        elif language == "python":
            run_python(code, variables, output if next_language == "text" else None)
        elif language == "sh" and code.startswith("#!"):  # for a cluster's scheduler
            subprocess.run(["bash", "-n"], input=code, text=True, check=True)
        elif language == "sh":
            for line in code.splitlines():
                run_command(*shlex.split(line, comments=True))
        else:
            only_shown = "text", "console", "{toctree}", "{eval-rst}"  # console needs real data
            assert language in only_shown, f"{language!r} would not be run"


def run_python(code, variables, expected):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(code, variables)
        except Exception as error:
            if expected is None or not expected.startswith(type(error).__name__):
                raise
            printed = io.StringIO(f"{type(error).__name__}: {error}\n")
    if expected is not None:
        assert printed.getvalue() == expected, printed.getvalue()


def run_command(program, *arguments):
    """What would install packages, or run these tests again, is only checked to be there."""
    if program == "lit-collate":
        assert status_of_command(arguments) == 0, arguments
    elif program == "python" and arguments[0].startswith("examples/"):  # test_examples runs them
        source = (ROOT / arguments[0]).read_text("utf-8")
        assert all(f'"{flag}"' in source for flag in arguments if flag.startswith("--"))
    elif program == "python":
        subprocess.run([sys.executable, *arguments], check=True, timeout=300)
    elif program == "torchrun":
        run_command("python", "-m", "torch.distributed.run", *arguments)
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
    elif (program, *arguments[:1]) == ("pip", "install"):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        extras = re.findall(r"\w+", arguments[-1].partition("[")[2])
        assert set(extras) <= set(project["optional-dependencies"])
    else:
        assert (ROOT / program).is_file(), f"{program} would not be run"


def status_of_command(arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code
