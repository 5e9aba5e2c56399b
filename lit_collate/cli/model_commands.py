"""The commands for a trained detector: ``predict`` and ``evaluate``."""

import argparse
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_collate.cli import console
from lit_collate.cli.console import AddParser, Command, new_folder, print_to_stderr, print_to_stdout
from lit_collate.cli.convert import WRITTEN_FORMATS
from lit_collate.io.output import writing
from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError, plural, printable

if TYPE_CHECKING:
    from lit_collate import DetectionDataset, DetectionModule, Evaluation
    from lit_collate.io.index.index import Index
    from lit_collate.models.training_record import TrainingRecord
    from lit_collate.structures.targets import Detections

UNREADABLE_CHECKPOINT = Code(
    "unreadable-checkpoint",
    "error",
    meaning="The command cannot load a checkpoint: it is damaged, could run code, or does not "
    "describe its model.",
    fix="If you trust the file, load it in Python with `DetectionModule.load_from_checkpoint`.",
    raises=DatasetError,
)

_JSON_VERSION = 1
_READ_FOR = {"bbox": None, "segm": "masks", "keypoints": "keypoints", "rotated": "rotated"}
"""The reading option that each ``--iou-type`` needs."""
_SETTINGS = ("num_classes", "first_label", "max_detections", "sigmas")
_IN_PYTHON = "If you trust it, use DetectionModule.load_from_checkpoint in Python"
_TO_SCORE_ANYWAY = "To score images whether or not they were trained on, pass --split trainval."


def add_predict(add_parser: AddParser) -> None:
    summary = "find the objects in an image or a folder"
    usage = "predict last.ckpt images --pictures results"
    command = Command(add_parser, run_predict, usage, summary)
    command.add_model()
    command.add("path", "an image, or a folder of them", type=console.existing)
    command.add("--min-score", "the lowest score to keep", type=console.share, default=0.5)
    command.add("--json", "print the detections as JSON", action="store_true")
    command.add("--pictures", "draw the detections into this new folder", type=new_folder)
    command.add("--to", "write the detections as labels in this format", choices=WRITTEN_FORMATS)
    command.add("-o --out", "the new folder for those labels and their images", type=new_folder)


def run_predict(args: argparse.Namespace) -> int:
    if bool(args.to) != bool(args.out):
        args.refuse_usage("--to and --out go together. Pass both")
    if args.out and args.pictures and args.pictures.resolve().is_relative_to(args.out.resolve()):
        args.refuse_usage("--pictures would mix drawings into --out. Pass another folder")

    from lit_collate import write_dataset
    from lit_collate.io.image_inputs import FolderImages

    module = load_module(args.checkpoint, args.device, args.max_detections)
    folder = FolderImages(str(args.path)) if args.path.is_dir() else None
    given = [args.path] if folder is None else folder
    images = module.predict(
        given, args.min_score, args.size, batch_size=args.batch_size, tile=args.tile, rect=args.rect
    )
    if args.json:
        skipped = {} if folder is None else folder.skipped
        document: dict[str, object] = {
            "version": _JSON_VERSION,
            "classes": module.classes,
            "images": list(map(_as_json, images)),
        }
        if skipped:
            document["skipped"] = [{"path": path, "reason": why} for path, why in skipped.items()]
        print_to_stdout(json.dumps(document))
    elif not args.to:
        print_to_stdout("\n".join(line for image in images for line in _lines(image)))
    if args.pictures:
        with writing(args.pictures, folder=True) as partial:
            draw_all(images, args.path.parent if folder is None else args.path, partial)
        print_to_stderr(f"Wrote {plural(len(images), 'image')} to {args.pictures}")
    if args.to:
        print_to_stderr(f"Wrote {write_dataset(images, args.out, args.to)}")
    return 0


def draw_all(images: list["Detections"], root: Path, out: Path) -> None:
    """Draw each image's detections into ``out``, under its path from ``root``."""
    from lit_collate import draw

    for image in images:  # the suffix stays, so that a.jpg and a.png remain two files
        path = Path(str(image["path"]))
        file = out / f"{path.relative_to(root)}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        draw(path, image).save(file, quality=90)


def _as_json(found: "Detections") -> dict[str, object]:
    return {
        "path": found["path"],
        "boxes": found["boxes"].double().round(decimals=2).tolist(),
        "labels": found["labels"].tolist(),
        "names": found["names"],
        "scores": found["scores"].double().round(decimals=5).tolist(),
        **_shapes_as_json(found),
    }


def _shapes_as_json(found: Mapping[str, Any]) -> dict[str, object]:
    """Masks are COCO's uncompressed RLE."""
    from lit_collate.structures.masks import Patch

    points = (name for name in ("keypoints", "corners") if name in found)
    shapes = {name: found[name].double().round(decimals=2).tolist() for name in points}
    if "masks" in found:
        runs = (Patch.of(mask).run_lengths() for mask in found["masks"].numpy())
        shapes["masks"] = [{"size": one.size, "counts": one.counts.tolist()} for one in runs]
    return shapes


def _lines(found: "Detections") -> list[str]:
    lines = [f"{found['path']}: {plural(len(found['boxes']), 'object')}"]
    for name, score, box in zip(found["names"], found["scores"].tolist(), found["boxes"].tolist()):
        lines.append(f"  {name} {score:.2f} at {', '.join(f'{side:.0f}' for side in box)}")
    return [printable(line) for line in lines]


def add_evaluate(add_parser: AddParser) -> None:
    summary = "score a checkpoint on a labelled dataset, class by class"
    usage = "evaluate last.ckpt my_dataset --split val --pictures report"
    command = Command(add_parser, run_evaluate, usage, summary)
    command.add_model()
    command.add_dataset(val_share=None)
    command.add("--split", "the split to score (default: test, or else the val split of training)")
    command.add(
        "--metric",
        "the kind of mAP (default: voc07 for boxes, or else coco)",
        choices=("voc07", "area", "coco"),
    )
    command.add("--iou-type", "what is compared", choices=tuple(_READ_FOR), default="bbox")
    command.add("--json", "print the evaluation as JSON", action="store_true")
    command.add("--pictures", "draw the plots into this new folder", type=new_folder)


def run_evaluate(args: argparse.Namespace) -> int:
    from lit_collate import evaluate

    module = load_module(args.checkpoint, args.device, args.max_detections)
    dataset = labelled_split(args, module.training_record)
    if module.classes is None:
        check_class_count(module, dataset)
    found = module.predict(
        dataset, None, args.size, batch_size=args.batch_size, tile=args.tile, rect=args.rect
    )
    sigmas = module.hparams.get("sigmas") if args.iou_type == "keypoints" else None
    evaluation = evaluate(
        found, dataset, dataset.classes, args.metric, iou_type=args.iou_type, sigmas=sigmas
    )
    print_to_stdout(evaluation.to_json() if args.json else str(evaluation))
    if args.pictures:
        with writing(args.pictures, folder=True) as partial:
            save_plots(evaluation, partial)
        print_to_stderr(f"Wrote 3 images to {args.pictures}")
    return 0


def save_plots(evaluation: "Evaluation", out: Path) -> None:
    evaluation.plot_curves().save(out / "curves.png")
    evaluation.plot_confusion().save(out / "confusion.png")
    evaluation.plot_worst().save(out / "worst.png")


def labelled_split(args: argparse.Namespace, record: "TrainingRecord") -> "DetectionDataset":
    """Read the split to score. Options that were not given are those of training."""
    from lit_collate import FolderDataModule
    from lit_collate.evaluation.pairing import NOT_SCORABLE
    from lit_collate.io.dataset import select_split
    from lit_collate.io.index.subset import IndexSubset
    from lit_collate.io.split_names import canonical_split
    from lit_collate.models.kept_split import check_unseen, seen_in

    given = {k: one for k, one in console.reading_options(args).items() if one != "auto"}
    if option := _READ_FOR[args.iou_type]:
        given[option] = True
    data = FolderDataModule(args.path, **given)
    index, splits = data.index_for(record), {"train": "train", "val": "val", "test": "test"}
    splits |= {loader: canonical_split(name or "") for loader, name in (data.splits or {}).items()}
    held_out = [splits[loader] for loader in ("test", "val")]
    held_out = [name for name in held_out if index.has_labelled_split(name)]
    split = canonical_split(args.split or next(iter(held_out), "trainval"))
    dataset = select_split(index, split, record.reading.get("on_bad_file") or "raise")
    if not index.has_labelled_split(split):
        message = "These images have no labels to score against. Pass another --split."
        raise NOT_SCORABLE.exception(message, kind=DatasetError)
    if split in ("val", "test") or not args.split:
        if not record.seen:
            _check_split_is_known(index, split, splits["train"], record.reading, args.val_share)
        images = IndexSubset(index, index.splits[split])
        check_unseen(images, seen_in(index, record).trained, _TO_SCORE_ANYWAY)
    print_to_stderr(f"note: Scoring the {split} split ({plural(len(dataset), 'image')}).")
    return dataset


def _check_split_is_known(
    index: "Index", split: str, trained_on: str, reading: Mapping[str, Any], share: float | None
) -> None:
    """Refuse what may have been trained on, for a checkpoint that does not list its images."""
    import numpy as np

    from lit_collate.io.splits import SEEN_IN_TRAINING

    is_automatic = index.has_automatic_val and split == "val"
    if np.isin(index.splits[split], index.splits.get(trained_on, ())).any():
        cause = f"The model was trained on the {trained_on} split, and {split} is not held out"
    elif is_automatic and share is None and "split_seed" not in reading:
        cause = (
            "The dataset has no val split, and the checkpoint does not say how training made one. "
            "If it used split_seed=0, pass its --val-share"
        )
    else:
        return
    raise SEEN_IN_TRAINING.exception(f"{cause}. {_TO_SCORE_ANYWAY}")


def check_class_count(module: "DetectionModule", dataset: "DetectionDataset") -> None:
    """A checkpoint without class names takes the dataset's, if there are as many."""
    from lit_collate.structures.classes import CLASSES_DIFFER

    if (count := module.class_matcher.num_classes) != dataset.num_classes:
        raise CLASSES_DIFFER.exception(
            f"The checkpoint has no class names, and its {count} labels are not the dataset's "
            f"{dataset.num_classes}. Name them in Python: load_from_checkpoint takes classes=.",
            kind=DatasetError,
        )
    print_to_stderr("note: The checkpoint has no class names, so its labels are the dataset's.")
    module.classes = dataset.classes


def _read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint without running any code from it."""
    import torch

    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UNREADABLE_CHECKPOINT.exception(
            f"{path} is not a checkpoint, or holds objects that could run code when loaded, which "
            f"weights_only=True refuses. {_IN_PYTHON}."
        ) from None
    except Exception as error:  # torch raises many types on damaged files
        raise UNREADABLE_CHECKPOINT.exception(
            f"{path} cannot be read as a checkpoint: {error!r}."
        ) from None
    saved = checkpoint.get("hyper_parameters", {}) if isinstance(checkpoint, Mapping) else {}
    if not isinstance(saved.get("model"), Mapping):
        raise UNREADABLE_CHECKPOINT.exception(
            f"{path} does not say how to build its model. That needs a DetectionModule with a "
            f"model from build_detector or Hugging Face. {_IN_PYTHON}, with model=."
        )
    return checkpoint


def load_module(path: Path, device: str, max_detections: int | None = None) -> "DetectionModule":
    from lit_collate.lightning.module import DetectionModule
    from lit_collate.models.detectors import build_model

    checkpoint = _read_checkpoint(path)
    saved = checkpoint["hyper_parameters"]
    settings = {name: saved[name] for name in _SETTINGS if name in saved}
    if max_detections:
        settings["max_detections"] = max_detections
    try:
        module = DetectionModule(build_model(saved["model"], download=False), **settings)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())[:300]
        message = f"{path} does not fit its model: {reason}. {_IN_PYTHON}."
        raise UNREADABLE_CHECKPOINT.exception(message) from None
    try:
        return module.to(device)
    except (RuntimeError, AssertionError) as error:
        message = f"--device {device} cannot be used: {error}"
        raise INVALID_ARGUMENT.exception(message, kind=OSError) from None
