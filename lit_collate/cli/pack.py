"""``lit-collate pack``."""

import argparse
from typing import Any

from lit_collate.cli import arguments
from lit_collate.cli.output import print_to_stdout
from lit_collate.problems.messages import printable


def add_to(commands: Any) -> None:
    summary = "pack a dataset into large files, to stream it through LitData"
    command = arguments.add_command(commands, "pack", summary, "my_dataset packed")
    arguments.add_dataset(command)
    command.add_argument("out", type=arguments.new_folder, help="a new folder")
    command.add_argument("--skip-bad-files", action="store_true", help="leave damaged files out")
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lit_collate.io.pack import pack
    from lit_collate.io.read import ReadOptions, read_index

    on_bad_file: Any = "skip" if args.skip_bad_files else "raise"
    options = ReadOptions(**arguments.reading_options(args), on_bad_file=on_bad_file)
    manifest = pack(read_index(args.path, options), args.out, on_bad_file)
    counts = ", ".join(f"{name} {split.images:,}" for name, split in manifest.splits.items())
    print_to_stdout(printable(f"Wrote {args.out}: {counts}"))
    return 0
