"""The commands for a trained detector: ``predict`` and ``evaluate``."""

import argparse
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_collate.cli import console
from lit_collate.cli.console import AddParser, Command, new_folder, print_to_stderr, print_to_stdout
from lit_collate.problems import INVALID_ARGUMENT, Code, DatasetError, plural, printable

if TYPE_CHECKING:
    from lit_collate import DetectionDataset, DetectionModule
    from lit_collate.structures.types import Detections

UNREADABLE_CHECKPOINT = Code(
    "unreadable-checkpoint",
    "error",
    meaning="The command cannot load a checkpoint: it is damaged, could run code, or does not "
    "describe its model.",
    fix="If you trust the file, load it in Python with `DetectionModule.load_from_checkpoint`.",
    raises=DatasetError,
)
SEEN_IN_TRAINING = Code(
    "seen-in-training",
    "warning",
    meaning="The model may have been trained on the images that are scored.",
    fix="Score the test split, or use the `--val-share` of training.",
)

_JSON_VERSION = 1
_MAX_LISTED = 10
_SETTINGS = ("num_classes", "first_label", "max_detections")
_IN_PYTHON = "If you trust it, use DetectionModule.load_from_checkpoint in Python"


def add_predict(add_parser: AddParser) -> None:
    summary = "find the objects in an image or a folder"
    usage = "predict last.ckpt photos --pictures results"
    command = Command(add_parser, run_predict, usage, summary)
    command.add_model()
    command.add("path", "an image, or a folder of them", type=console.existing)
    command.add("--min-score", "the lowest score to keep", type=console.share, default=0.5)
    command.add("--json", "print the detections as JSON", action="store_true")
    command.add("--pictures", "draw the detections into this new folder", type=new_folder)


def run_predict(args: argparse.Namespace) -> int:
    from lit_collate import draw

    module = _load_module(_read_checkpoint(args.checkpoint), args)
    found = module.predict(args.path, args.min_score, args.size, batch_size=args.batch_size)
    images = found if args.path.is_dir() else [found]
    if args.json:
        document = {"version": _JSON_VERSION, "classes": module.classes}
        print_to_stdout(json.dumps({**document, "images": list(map(_as_json, images))}))
    else:
        print_to_stdout("\n".join(line for image in images for line in _lines(image)))
    if args.pictures:
        root = args.path if args.path.is_dir() else args.path.parent
        for image in images:  # the suffix stays, so that a.jpg and a.png remain two files
            out = args.pictures / f"{Path(image['path']).relative_to(root)}.jpg"
            out.parent.mkdir(parents=True, exist_ok=True)
            draw(image["path"], image).save(out, quality=90)
        print_to_stderr(f"Wrote {plural(len(images), 'image')} to {args.pictures}")
    return 0


def _as_json(found: "Detections") -> dict[str, object]:
    return {
        "path": found["path"],
        "boxes": found["boxes"].double().round(decimals=2).tolist(),
        "labels": found["labels"].tolist(),
        "names": found["names"],
        "scores": found["scores"].double().round(decimals=5).tolist(),
    }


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
    command.add("--split", "the split to score (default: test, or else val, or else all images)")
    command.add("--metric", "the kind of mAP", choices=("voc07", "area", "coco"), default="voc07")
    command.add("--json", "print the evaluation as JSON", action="store_true")
    command.add("--pictures", "draw the plots into this new folder", type=new_folder)


def run_evaluate(args: argparse.Namespace) -> int:
    from lit_collate import evaluate

    checkpoint = _read_checkpoint(args.checkpoint)
    dataset = _labelled_split(args, checkpoint.get("datamodule_hyper_parameters", {}))
    module = _load_module(checkpoint, args)
    _compare_classes(dataset.classes, module.classes)
    found = module.predict(dataset, 0, args.size, batch_size=args.batch_size)
    if module.classes is not None:
        label_of = {name: label for label, name in enumerate(dataset.classes)}
        for one in found:
            one["labels"] = [label_of.get(name, -1) for name in one.pop("names")]
    cap = module.hparams.get("max_detections")
    evaluation = evaluate(found, dataset, dataset.classes, args.metric, max_detections=cap)
    print_to_stdout(evaluation.to_json() if args.json else str(evaluation))
    if args.pictures:
        args.pictures.mkdir(parents=True, exist_ok=True)
        evaluation.plot_curves().save(args.pictures / "curves.png")
        evaluation.plot_confusion().save(args.pictures / "confusion.png")
        evaluation.plot_worst().save(args.pictures / "worst.png")
        print_to_stderr(f"Wrote 3 images to {args.pictures}")
    return 0


def _labelled_split(args: argparse.Namespace, of_training: Mapping[str, Any]) -> "DetectionDataset":
    """Read the split to score. ``of_training`` has the options of the checkpoint's data module."""
    from lit_collate.evaluation.pairing import NOT_SCORABLE
    from lit_collate.io.dataset import select_split
    from lit_collate.io.read import ReadOptions, read_index
    from lit_collate.io.splits import VAL_SHARE, canonical_split

    held_share = of_training.get("val_share", VAL_SHARE)
    share = held_share if args.val_share is None else args.val_share
    automatic = {"val_share": share, "split_seed": of_training.get("split_seed", 0)}
    index = read_index(args.path, ReadOptions(**console.reading_options(args) | automatic))
    held_out = [name for name in ("test", "val") if index.has_labelled_split(name)]
    if index.has_automatic_val and "val" in held_out:
        held_out.remove("val")
    split = args.split or next(iter(held_out), None)
    dataset = select_split(index, split)
    if not index.has_labelled_split(canonical_split(split or "train")):
        message = "These images have no labels to score against. Pass another --split."
        raise NOT_SCORABLE.exception(message, kind=DatasetError)
    if canonical_split(split or "") == "val":
        may_differ = "split_seed" not in of_training or share > held_share
        _warn_of_training_images(of_training, index.has_automatic_val and may_differ)
    which = f"the {split} split" if split else "the whole dataset, with any training images"
    print_to_stderr(f"note: Scoring {which} ({plural(len(dataset), 'image')}).")
    return dataset


def _warn_of_training_images(of_training: Mapping[str, Any], may_differ: bool) -> None:
    if (of_training.get("splits") or {}).get("train") == "trainval":
        cause = "The model was trained on the trainval split"
    elif may_differ:
        cause = "The dataset has no val split, and the automatic split may differ from training's"
    else:
        return
    SEEN_IN_TRAINING.warn(f"{cause}. If the model has seen these images, the score is too high.")


def _compare_classes(of_data: list[str], of_model: list[str] | None) -> None:
    from lit_collate.structures.classes import CLASSES_DIFFER

    if of_model is None:
        CLASSES_DIFFER.warn("The checkpoint has no class names, so the dataset's are assumed.")
        return
    unknown = [name for name in of_data[1:] if name not in of_model]
    if len(unknown) == len(of_data) - 1:
        raise CLASSES_DIFFER.exception(
            f"The model knows {of_model[1 : _MAX_LISTED + 1]}, and the dataset has "
            f"{unknown[:_MAX_LISTED]}: no class is in both. Pass the dataset that it is for.",
            kind=DatasetError,
        )
    if unknown:
        CLASSES_DIFFER.warn(f"The model has no class named {unknown[:_MAX_LISTED]}. These score 0.")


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


def _load_module(checkpoint: dict[str, Any], args: argparse.Namespace) -> "DetectionModule":
    from lit_collate.lightning.module import DetectionModule
    from lit_collate.models.detectors import build_model

    path, saved = args.checkpoint, checkpoint["hyper_parameters"]
    settings = {name: saved[name] for name in _SETTINGS if name in saved}
    if args.max_detections:
        settings["max_detections"] = args.max_detections
    try:
        module = DetectionModule(build_model(saved["model"], download=False), **settings)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())[:300]
        message = f"{path} does not fit its model: {reason}. {_IN_PYTHON}."
        raise UNREADABLE_CHECKPOINT.exception(message) from None
    try:
        return module.to(args.device)
    except (RuntimeError, AssertionError) as error:
        message = f"--device {args.device} cannot be used: {error}"
        raise INVALID_ARGUMENT.exception(message, kind=OSError) from None
