"""``lit-collate show``."""

import argparse
from pathlib import Path
from typing import Any

from lit_collate.cli import arguments
from lit_collate.cli.output import print_to_stdout
from lit_collate.problems.errors import DatasetError
from lit_collate.problems.messages import printable


def add_to(commands: Any) -> None:
    summary = "write a picture of a batch as the model will see it"
    command = arguments.add_command(commands, "show", summary, "my_dataset --split val -o val.png")
    arguments.add_dataset(command)
    arguments.add_training_size(command)
    command.add_argument("--split", help="the split to show (default: all images)")
    command.add_argument(
        "--mode",
        choices=("letterbox", "stretch", "crop"),
        default="letterbox",
        help="how images are fitted to the square (default: letterbox)",
    )
    command.add_argument(
        "--batch-size",
        type=arguments.positive,
        default=16,
        help="how many images to show (default: 16)",
    )
    command.add_argument(
        "-o",
        "--out",
        type=_picture,
        default="batch.png",
        help="the file to write (default: batch.png)",
    )
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lit_collate import read_dataset
    from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline

    dataset = read_dataset(args.path, args.split, **arguments.reading_options(args))
    paths = (Path(dataset.path(i)).resolve() for i in range(len(dataset)))
    if args.out.exists() and args.out.resolve() in paths:
        raise DatasetError(f"{args.out} is one of the dataset's images. Pass another --out.")
    count = min(args.batch_size, len(dataset))
    samples = [dataset[i * len(dataset) // count] for i in range(count)]
    batch = SamplePipeline(PipelineOptions(args.size, args.mode))(samples)
    batch.show(classes=dataset.classes).save(args.out)
    print_to_stdout(printable(f"Wrote {args.out}"))
    return 0


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError("must be a .png or .jpg file in a folder that exists")
    return path
