"""The ``lit-collate`` command. torch is imported only after the arguments are parsed."""

import argparse
import logging
import warnings
from collections.abc import Sequence

from lit_collate.cli import check, evaluate, pack, predict, show
from lit_collate.cli.output import NoteHandler, print_to_stderr
from lit_collate.core.errors import BatchError, DatasetError

_COMMANDS = (check, show, pack, predict, evaluate)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well and 1 on errors in the data; wrong usage exits with 2."""
    parser = argparse.ArgumentParser(
        prog="lit-collate",
        description="Check and look at detection data, and use a trained detector.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    args = parser.parse_args(argv)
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
