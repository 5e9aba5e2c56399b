"""The ``lit-collate`` command. torch is imported only after the arguments are parsed."""

import argparse
import logging
import warnings
from collections.abc import Sequence

import lit_collate
from lit_collate.cli import arguments, check, evaluate, pack, predict, show
from lit_collate.cli.output import NoteHandler, print_to_stderr
from lit_collate.problems.errors import BatchError, DatasetError

_COMMANDS = (check, show, pack, predict, evaluate)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-collate",
        description="Check and look at detection data, and use a trained detector.",
        epilog=f"{arguments.example('check my_dataset')}\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {lit_collate.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well and 1 on errors in the data; wrong usage exits with 2."""
    args = build_parser().parse_args(argv)
    handler, log = NoteHandler(), logging.getLogger("lit_collate")
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_to_stderr(f"warning: {message}")
            return args.run(args)
    except (BatchError, DatasetError, OSError, ModuleNotFoundError) as error:
        print_to_stderr(f"error: {error}")
        return 1
    finally:
        log.removeHandler(handler)
