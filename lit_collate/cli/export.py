"""The command ``export``."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lit_collate.cli import console
from lit_collate.cli.console import AddParser, Command, print_to_stdout
from lit_collate.cli.model_commands import check_class_count, labelled_split, load_module

if TYPE_CHECKING:
    from lit_collate import DetectionDataset
    from lit_collate.exporting.comparison import Finder, Found
    from lit_collate.structures.classes import ClassMap

_MAP_TOLERANCE = 0.005
_COMPARED_IMAGES = 8
"""How many of the scored images are also compared box by box."""


def add_export(add_parser: AddParser) -> None:
    summary = "write a checkpoint as one file that runs without this library"
    usage = "export best.ckpt detector.onnx --check my_dataset"
    command = Command(add_parser, run_export, usage, summary)
    command.add("checkpoint", "a DetectionModule's checkpoint", type=console.existing)
    command.add("out", "the file to write, which ends in .onnx or .pt2", type=Path)
    command.add("--min-score", "the lowest score to keep", type=console.share, default=0.5)
    command.add(
        "--size", "the image size for the model (default: that of training)", type=console.positive
    )
    command.add_tile()
    command.add_rect()
    command.add(
        "--max-detections",
        "how many detections to keep per image, for dense images",
        type=console.positive,
    )
    command.add(
        "--check",
        "a labelled dataset, on which the file must reach the checkpoint's mAP",
        type=console.existing,
        dest="path",
    )
    command.add("--split", "the split to score (default: test, or else the val split of training)")
    command.add_reading(val_share=None)


def run_export(args: argparse.Namespace) -> int:
    if args.out.suffix.lower() not in (".onnx", ".pt2"):
        args.refuse_usage(f"{args.out} must end in .onnx or .pt2, which chooses the format")
    if args.split and not args.path:
        args.refuse_usage("--split chooses the images of --check. Pass both")

    from lit_collate.exporting.export import check_path, exporting
    from lit_collate.io.image_inputs import several_images

    check_path(args.out)
    module, dataset, images = load_module(args.checkpoint, "cpu", args.max_detections), None, None
    if args.path:
        args.iou_type = "bbox"
        dataset = labelled_split(args, module.training_record)
        if module.classes is None:
            check_class_count(module, dataset)
        images = itertools.islice(several_images(dataset) or (), _COMPARED_IMAGES)
    with exporting(
        module, args.out, images, args.min_score, args.size, args.tile, args.rect
    ) as finders:
        if dataset is not None:
            _check_map(finders, dataset, module.training_record.classes, args)
    print_to_stdout(f"Wrote {args.out}")
    return 0


def _check_map(
    finders: Sequence["Finder"],
    dataset: "DetectionDataset",
    classes: "ClassMap | None",
    args: argparse.Namespace,
) -> None:
    """Score ``predict`` and the file on the same pixels, and refuse the file if they differ."""
    from lit_collate import evaluate
    from lit_collate.exporting.checking import EXPORT_DIFFERS, open_as_rgb
    from lit_collate.io.parallel import progress_bar
    from lit_collate.structures.carrier import COLUMNS
    from lit_collate.structures.results import note_classes

    assert classes is not None
    results: list[list[Found]] = [[] for _ in finders]
    with progress_bar("Scoring", total=len(dataset)) as bar:
        for image in open_as_rgb(dataset):
            for find, found in zip(finders, results):
                columns = {name: rows for name, rows in find(image).items() if name in COLUMNS}
                note_classes(columns, classes.names, classes.first_label)
                found.append(columns)
            bar.update()
    own, of_file = (evaluate(found, dataset, dataset.classes).map for found in results)
    print_to_stdout(
        f"mAP (voc07) of the detections with a score of {args.min_score:g} or more:\n"
        f"  predict  {own:.4f}\n  {args.out.suffix[1:].lower():<7}  {of_file:.4f}"
    )
    if abs(own - of_file) > _MAP_TOLERANCE:
        raise EXPORT_DIFFERS.exception(
            f"The two mAPs differ by more than {_MAP_TOLERANCE}, so {args.out} was not written. "
            "Keep the checkpoint, and use predict."
        )
