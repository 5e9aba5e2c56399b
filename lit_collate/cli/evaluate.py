"""``lit-collate evaluate``."""

import argparse
import warnings
from collections.abc import Mapping
from typing import Any

from lit_collate.cli import arguments
from lit_collate.cli.checkpoints import load_module, read_checkpoint
from lit_collate.cli.output import print_to_stderr, print_to_stdout
from lit_collate.problems.errors import DatasetError, DataWarning
from lit_collate.problems.messages import plural

_MAX_LISTED = 10


def add_to(commands: Any) -> None:
    summary = "score a checkpoint on a labelled dataset, class by class"
    example = "last.ckpt my_dataset --split val --pictures report"
    command = arguments.add_command(commands, "evaluate", summary, example)
    arguments.add_model(command)
    arguments.add_dataset(command, val_share=None)
    command.add_argument(
        "--split", help="the split to score (default: test, or else val, or else all images)"
    )
    command.add_argument(
        "--metric",
        choices=("voc07", "area", "coco"),
        default="voc07",
        help="the kind of mAP (default: voc07)",
    )
    command.add_argument("--json", action="store_true", help="print the evaluation as JSON")
    command.add_argument(
        "--pictures", type=arguments.new_folder, help="draw the charts into this new folder"
    )
    command.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from lit_collate import evaluate

    checkpoint = read_checkpoint(args.checkpoint)
    dataset = _labelled_split(args, checkpoint.get("datamodule_hyper_parameters", {}))
    module = load_module(checkpoint, args)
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
        print_to_stderr(f"Wrote 3 pictures to {args.pictures}")
    return 0


def _labelled_split(args: argparse.Namespace, of_training: Mapping[str, Any]) -> Any:
    """``of_training`` holds the options of the checkpoint's data module."""
    from lit_collate.io.dataset import select_split
    from lit_collate.io.read import ReadOptions, read_index
    from lit_collate.io.splits import VAL_SHARE, canonical_split

    held_share = of_training.get("val_share", VAL_SHARE)
    share = held_share if args.val_share is None else args.val_share
    made = {"val_share": share, "split_seed": of_training.get("split_seed", 0)}
    index = read_index(args.path, ReadOptions(**arguments.reading_options(args) | made))
    held_out = [name for name in ("test", "val") if index.has_labelled_split(name)]
    if index.has_automatic_val and "val" in held_out:
        held_out.remove("val")
    split = args.split or next(iter(held_out), None)
    dataset = select_split(index, split)
    if not index.has_labelled_split(canonical_split(split or "train")):
        raise DatasetError("These images have no labels to score against. Pass another --split.")
    if canonical_split(split or "") == "val":
        is_made_otherwise = "split_seed" not in of_training or share > held_share
        _warn_of_training_images(of_training, index.has_automatic_val and is_made_otherwise)
    which = f"the split {split}" if split else "all images, with any of training; see --split"
    print_to_stderr(f"note: scoring {plural(len(dataset), 'image')}: {which}.")
    return dataset


def _warn_of_training_images(of_training: Mapping[str, Any], is_made_otherwise: bool) -> None:
    if (of_training.get("splits") or {}).get("train") == "trainval":
        cause = "The model was trained on a split trainval"
    elif is_made_otherwise:
        cause = "The dataset has no split val, and the one made here may not be that of training"
    else:
        return
    message = f"{cause}. If it has seen these images, the score is too high."
    warnings.warn(message, DataWarning, stacklevel=1)


def _compare_classes(of_data: list[str], of_model: list[str] | None) -> None:
    if of_model is None:
        message = "The checkpoint names no classes, so its labels are taken to be the dataset's."
        warnings.warn(message, DataWarning, stacklevel=1)
        return
    unknown = [name for name in of_data[1:] if name not in of_model]
    if len(unknown) == len(of_data) - 1:
        raise DatasetError(
            f"The model knows {of_model[1 : _MAX_LISTED + 1]}, and the dataset has "
            f"{unknown[:_MAX_LISTED]}: no class is in both. Pass the dataset that it is for."
        )
    if unknown:
        message = f"The model has no class named {unknown[:_MAX_LISTED]}, so these score 0."
        warnings.warn(message, DataWarning, stacklevel=1)
