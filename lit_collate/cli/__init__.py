"""The ``lit-collate`` command. torch is imported only after the arguments are parsed."""

import argparse
import logging
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import lit_collate
from lit_collate.cli import convert, data_commands, export, model_commands, train
from lit_collate.cli.console import NoteHandler, example, print_to_stderr
from lit_collate.problems import BatchError, DatasetError

_COMMANDS = (
    data_commands.add_check,
    data_commands.add_show,
    convert.add_convert,
    data_commands.add_pack,
    train.add_train,
    model_commands.add_predict,
    model_commands.add_evaluate,
    export.add_export,
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-collate",
        description="Check and look at detection data, train a detector, and use it.",
        epilog=f"{example('check my_dataset')}\n\nEach command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {lit_collate.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for add_command in _COMMANDS:
        add_command(commands.add_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 on success and 1 on errors in the data. Wrong usage exits with 2."""
    args = build_parser().parse_args(argv)
    handler, log = NoteHandler(), logging.getLogger("lit_collate")
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _exit_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_to_stderr(f"warning: {message}")
            return args.run(args)
    except (BatchError, DatasetError, OSError, ModuleNotFoundError) as error:
        print_to_stderr(f"error: {error}")
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack, as Ctrl-C does, so that unfinished output is removed."""
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
