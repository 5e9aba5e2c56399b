"""The command ``convert``."""

import argparse

from lit_collate.cli import console
from lit_collate.cli.console import AddParser, Command, print_to_stdout

WRITTEN_FORMATS = ("coco", "yolo", "voc", "labelme", "cvat", "csv")


def add_convert(add_parser: AddParser) -> None:
    summary = "write a dataset in another format"
    command = Command(add_parser, run_convert, "convert my_dataset as_yolo --to yolo", summary)
    command.add_dataset()
    command.add("out", "a new folder", type=console.new_folder)
    command.add("--to", "the format to write", choices=WRITTEN_FORMATS, required=True)
    command.add("--link", "link to the images instead of copying them", action="store_true")
    command.add("--skip-bad-files", "leave damaged files out", action="store_true")


def run_convert(args: argparse.Namespace) -> int:
    import numpy as np

    from lit_collate import DetectionDataset, write_dataset
    from lit_collate.io.dataset import index_subset, select_split
    from lit_collate.io.read import ReadOptions, read_index

    options = ReadOptions(
        **console.reading_options(args), on_bad_file="skip" if args.skip_bad_files else "raise"
    )
    index = read_index(args.path, options)
    labelled = index_subset(select_split(index, None, options.on_bad_file))
    assert labelled is not None
    rows = np.union1d(labelled.rows, np.flatnonzero(~index.labelled))  # the report counts these
    dataset = DetectionDataset(index, rows, [])
    report = write_dataset(dataset, args.out, args.to, images="link" if args.link else "copy")
    print_to_stdout(f"Wrote {report}")
    return 0
