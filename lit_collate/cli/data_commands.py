"""The commands for a dataset: ``check``, ``show`` and ``pack``."""

import argparse
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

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
from lit_collate.io.output import check_output, writing
from lit_collate.problems import printable

if TYPE_CHECKING:
    from lit_collate.io.dataset import DetectionDataset
    from lit_collate.loading.pipeline import PipelineOptions
    from lit_collate.structures.batch import DetectionBatch

_SIZE = 320
_REPORT_MARK = b"lc-report"
"""The start of every HTML report has this."""
_DRAWING_MARK = "Drawn by lit-collate show"
"""The comment in every image that ``show`` writes."""


def add_check(add_parser: AddParser) -> None:
    summary = "decode every image and report what is wrong; exit 1 on errors"
    command = Command(add_parser, run_check, "check my_dataset --size 640", summary)
    command.add_dataset(nargs="+")
    command.add(
        "--size",
        f"the image size of training (default: the checkpoint's, or else {_SIZE})",
        type=positive,
    )
    command.add_tile()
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
        check_output(args.html, is_own=_is_report)
    model = load_module(args.checkpoint, args.device) if args.checkpoint else None
    size = args.size or (model and model.training_record.size) or _SIZE
    report = audit(args.path, size, tile=args.tile, model=model, **console.reading_options(args))
    print_to_stdout(report.to_json() if args.json else str(report))
    if args.html:
        with writing(args.html, is_own=_is_report) as partial:
            partial.write_text(report.to_html(), "utf-8")
        print_to_stderr(f"Wrote {args.html}")
    return 0 if report.ok else 1


def _html_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
        raise console.usage_error("must be an .html file in a folder that exists")
    return path


def _is_report(path: Path) -> bool:
    return _REPORT_MARK in _start_of(path)


def _is_drawing(path: Path) -> bool:
    return _DRAWING_MARK.encode() in _start_of(path)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def add_show(add_parser: AddParser) -> None:
    summary = "draw a batch as the model will see it"
    command = Command(add_parser, run_show, "show my_dataset --split val -o val.png", summary)
    command.add_dataset()
    command.add("--size", "the image size of training", type=positive, default=_SIZE)
    command.add_tile()
    command.add("--split", "the split to show (default: all images)")
    modes = ("letterbox", "stretch", "crop")
    command.add("--mode", "how images are fitted to the square", choices=modes, default="letterbox")
    command.add("--batch-size", "how many images to show", type=positive, default=16)
    command.add("-o --out", "the file to write", type=_image_file, default="batch.png")


def run_show(args: argparse.Namespace) -> int:
    import numpy as np
    from PIL.PngImagePlugin import PngInfo

    from lit_collate.checks.audit_files import needed_side
    from lit_collate.io.dataset import refuse_unused_group_by, select_split
    from lit_collate.io.read import ReadOptions, read_index
    from lit_collate.loading.pipeline import PipelineOptions
    from lit_collate.structures.tiling import check_tile

    check_tile(args.tile)
    check_output(args.out, is_own=_is_drawing)
    index = read_index(args.path, ReadOptions(**console.reading_options(args)))
    refuse_unused_group_by(index, args.group_by)
    dataset = select_split(index, args.split)
    side = args.tile or None
    if side == "auto":
        side = needed_side(index, np.arange(len(index)), (args.size, args.size))
    options = PipelineOptions(args.size, args.mode, tile_side=side)
    batch = _spread_batch(dataset, options, args.batch_size)
    png_text = PngInfo()
    png_text.add_text("Comment", _DRAWING_MARK)
    with writing(args.out, is_own=_is_drawing) as partial:  # each format takes its own comment
        batch.show(classes=dataset.classes).save(partial, pnginfo=png_text, comment=_DRAWING_MARK)
    print_to_stdout(printable(f"Wrote {args.out}"))
    return 0


def _spread_batch(
    dataset: "DetectionDataset", options: "PipelineOptions", count: int
) -> "DetectionBatch":
    """Make a batch from all over a dataset: of training windows if it is tiled, or of images."""
    from lit_collate.loading.pipeline import SamplePipeline
    from lit_collate.structures.geometry import resize_geometry
    from lit_collate.structures.resampling import resample
    from lit_collate.structures.sample import Sample

    pipeline = SamplePipeline(options, training=options.tiling is not None)
    count = count if pipeline.training else min(count, len(dataset))
    load, samples = lru_cache(maxsize=1)(dataset.__getitem__), []
    for i in range(count):
        sample = pipeline.prepare(load(i * len(dataset) // count), i, seed=i)
        if isinstance(sample, Sample) and options.canvas:  # many large images would fill the memory
            needed = resize_geometry(sample.size, options.canvas, options.mode).scaled
            sample.image = resample(sample.image, needed)
        samples.append(sample)
    return pipeline.collate(samples)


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
