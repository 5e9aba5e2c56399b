"""The commands for a dataset: ``check``, ``show`` and ``pack``."""

import argparse
import os
from pathlib import Path

from lit_collate.cli import console
from lit_collate.cli.console import (
    AddParser,
    Command,
    new_folder,
    positive,
    print_to_stderr,
    print_to_stdout,
)
from lit_collate.cli.model_commands import load_module
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, printable

_SIZE = 320
_REPORT_MARK = b"lc-report"
"""The start of every HTML report has this."""


def add_check(add_parser: AddParser) -> None:
    summary = "decode every image and report what is wrong; exit 1 on errors"
    command = Command(add_parser, run_check, "check my_dataset --size 640", summary)
    command.add_dataset(nargs="+")
    command.add(
        "--size",
        f"the image size of training (default: the checkpoint's, or else {_SIZE})",
        type=positive,
    )
    command.add("--json", "print the report as JSON", action="store_true")
    command.add("--html", "also write the report, with images, to this file", type=_html_file)
    command.add(
        "--checkpoint",
        "rank the images whose labels this DetectionModule contradicts",
        type=console.existing,
    )
    command.add("--device", "where that model runs, such as cuda", default="cpu")


def run_check(args: argparse.Namespace) -> int:
    from lit_collate import audit

    if args.html:
        _refuse_to_overwrite(args.html, [*args.path, *filter(None, [args.images])])
    model = load_module(args.checkpoint, args.device) if args.checkpoint else None
    size = args.size or (model and model.training_record.size) or _SIZE
    report = audit(args.path, size, model=model, **console.reading_options(args))
    print_to_stdout(report.to_json() if args.json else str(report))
    if args.html:
        _write_whole(args.html, report.to_html())
        print_to_stderr(f"Wrote {args.html}")
    return 0 if report.ok else 1


def _html_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise console.usage_error("must be an .html file in a folder that exists")
    return path


def _refuse_to_overwrite(out: Path, paths: list[Path]) -> None:
    """Inside a dataset, only an earlier report may be replaced."""
    folders = [path if path.is_dir() else path.parent for path in paths]
    if out.exists() and any(out.parent.resolve().is_relative_to(one.resolve()) for one in folders):
        with out.open("rb") as file:
            if _REPORT_MARK not in file.read(4096):
                message = f"{out} is one of the dataset's files. Pass another --html."
                raise INVALID_ARGUMENT.exception(message, kind=DatasetError)


def _write_whole(out: Path, text: str) -> None:
    """Write a file whole or not at all. A link is replaced, so that its target never changes."""
    partial = out.with_name(f".lit-collate-{os.getpid()}.partial")
    try:
        partial.write_text(text, "utf-8")
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def add_show(add_parser: AddParser) -> None:
    summary = "draw a batch as the model will see it"
    command = Command(add_parser, run_show, "show my_dataset --split val -o val.png", summary)
    command.add_dataset()
    command.add("--size", "the image size of training", type=positive, default=_SIZE)
    command.add("--split", "the split to show (default: all images)")
    modes = ("letterbox", "stretch", "crop")
    command.add("--mode", "how images are fitted to the square", choices=modes, default="letterbox")
    command.add("--batch-size", "how many images to show", type=positive, default=16)
    command.add("-o --out", "the file to write", type=_image_file, default="batch.png")


def run_show(args: argparse.Namespace) -> int:
    from lit_collate.io.dataset import refuse_unused_group_by, select_split
    from lit_collate.io.read import ReadOptions, read_index
    from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline

    index = read_index(args.path, ReadOptions(**console.reading_options(args)))
    refuse_unused_group_by(index, args.group_by)
    dataset = select_split(index, args.split)
    paths = (Path(index.path(row)).resolve() for row in range(len(index)))
    if args.out.exists() and args.out.resolve() in paths:
        message = f"{args.out} is one of the dataset's images. Pass another --out."
        raise INVALID_ARGUMENT.exception(message, kind=DatasetError)
    count = min(args.batch_size, len(dataset))
    samples = [dataset[i * len(dataset) // count] for i in range(count)]
    batch = SamplePipeline(PipelineOptions(args.size, args.mode))(samples)
    batch.show(classes=dataset.classes).save(args.out)
    print_to_stdout(printable(f"Wrote {args.out}"))
    return 0


def _image_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg") or not path.parent.is_dir():
        raise console.usage_error("must be a .png or .jpg file in a folder that exists")
    return path


def add_pack(add_parser: AddParser) -> None:
    summary = "pack a dataset into large files, to stream it through LitData"
    command = Command(add_parser, run_pack, "pack my_dataset packed", summary)
    command.add_dataset()
    command.add("out", "a new folder", type=new_folder)
    command.add("--skip-bad-files", "leave damaged files out", action="store_true")


def run_pack(args: argparse.Namespace) -> int:
    from lit_collate.io.dataset import refuse_unused_group_by
    from lit_collate.io.pack import pack
    from lit_collate.io.read import ReadOptions, read_index

    options = ReadOptions(
        **console.reading_options(args), on_bad_file="skip" if args.skip_bad_files else "raise"
    )
    index = read_index(args.path, options)
    refuse_unused_group_by(index, options.group_by)
    manifest = pack(index, args.out, options.on_bad_file)
    counts = ", ".join(f"{name} {split.images:,}" for name, split in manifest.splits.items())
    print_to_stdout(printable(f"Wrote {args.out}: {counts}"))
    return 0
