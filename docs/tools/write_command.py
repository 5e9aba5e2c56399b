"""Write the page of the command from its own parser."""

from argparse import Action, ArgumentParser
from pathlib import Path

from lit_collate.cli import build_parser

PAGE = Path(__file__).parents[1] / "reference" / "command.md"
INTRODUCTION = """\
<!-- Written by `make reference` from lit_collate/cli. Do not edit. -->

# The command

`lit-collate` exits with 0 on success, 1 on errors in the data, and 2 on wrong usage.
Errors and warnings start with their [code](codes.md).

```sh
lit-collate --version
lit-collate check --help
```"""


def page() -> str:
    (commands,) = (one.choices for one in arguments_of(build_parser()) if one.dest == "command")
    assert isinstance(commands, dict)
    lines = [INTRODUCTION]
    for name, command in commands.items():
        example = command.epilog.splitlines()[-1].strip()
        lines += ["", f"## {name}", "", f"{command.description} For example: `{example}`", ""]
        lines += ["| Argument | Meaning |", "| --- | --- |"]
        lines += map(table_row, arguments_of(command))
    return "\n".join(lines) + "\n"


def arguments_of(parser: ArgumentParser) -> list[Action]:
    """The positional ones first."""
    arguments = [one for one in parser._actions if one.dest != "help"]  # noqa: SLF001
    return sorted(arguments, key=lambda one: bool(one.option_strings))


def table_row(argument: Action) -> str:
    names = ", ".join(f"`{name}`" for name in argument.option_strings or [argument.dest])
    meaning = argument.help or ""
    if argument.choices:
        meaning += ". One of " + ", ".join(f"`{choice}`" for choice in argument.choices)
    return f"| {names} | {meaning[0].upper()}{meaning[1:]} |"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
