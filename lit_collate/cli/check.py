"""``lit-collate check``."""

import argparse
from typing import Any

from lit_collate.cli import arguments
from lit_collate.cli.output import print_to_stdout


def add_to(commands: Any) -> None:
    summary = "decode every image and report what is wrong; exit 1 on errors"
    command = arguments.add_command(commands, "check", summary, "my_dataset --size 640")
    arguments.add_dataset(command)
    arguments.add_training_size(command)
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lit_collate import audit

    report = audit(args.path, args.size, **arguments.reading_options(args))
    print_to_stdout(report.to_json() if args.json else str(report))
    return 0 if report.ok else 1
