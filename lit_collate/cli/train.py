"""The command ``train``."""

import argparse
import math
import shlex
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lit_collate.cli import console
from lit_collate.cli.console import AddParser, Command, positive, print_to_stderr, print_to_stdout
from lit_collate.cli.model_commands import load_module
from lit_collate.cli.train_folder import RunFolder, hash_of
from lit_collate.problems import Code, DatasetError, DataWarning, plural, printable

if TYPE_CHECKING:
    from torch import nn

    from lit_collate import DetectionDataset, FolderDataModule, Report
    from lit_collate.lightning.training_run import Epoch
    from lit_collate.structures.types import BoxDict

WEIGHTS_UNAVAILABLE = Code(
    "weights-unavailable",
    "error",
    meaning="The `train` command cannot download or read a model's pretrained weights.",
    fix="Connect to the network for the first run, or pass `--no-pretrained`.",
    raises=OSError,
)

_DEFAULT_MODELS = {
    None: "fcos_resnet18",
    "masks": "maskrcnn_resnet18",
    "keypoints": "keypointrcnn_resnet18",
}
_SMALL_MODELS_LR = {"fcos_tiny": 2e-3, **dict.fromkeys(_DEFAULT_MODELS.values(), 1e-3)}
_LARGE_MODELS_LR = 1e-4
_PRETRAINED_BACKBONE_SHARE = 0.2
_STEPS, _STEPS_FROM_SCRATCH = 400, 1600
_FEWEST_EPOCHS, _MOST_EPOCHS = 8, 100

_HARMLESS = ("box-not-finite", "box-outside", "missing-split")
"""The audit's errors that spoil no training: such boxes are dropped, and such a split is unused."""
_OF_BAD_FILES = ("unreadable-image", "missing-image", "unreadable-annotation", "wrong-size")


def add_train(add_parser: AddParser) -> None:
    summary = "train a detector on a dataset; the same command again resumes it"
    command = Command(add_parser, run_train, "train my_dataset -o run", summary)
    command.add("-o --out", "a new folder for the run", type=_folder, required=True)
    command.add(
        "--model",
        "a name that build_detector takes (default: fcos_resnet18; with --masks, "
        "maskrcnn_resnet18; with --keypoints, keypointrcnn_resnet18)",
    )
    command.add("--size", "the side to which images are resized", type=positive, default=320)
    command.add(
        "--epochs",
        f"passes over the data (default: {_FEWEST_EPOCHS}, or more for few images)",
        type=positive,
    )
    command.add("--batch-size", "images per batch", type=positive, default=4)
    command.add("--lr", "the peak learning rate (default: one that suits the model)", type=_rate)
    command.add(
        "--augment",
        "mirror half of the images; or also use mosaic, zoom and colour; or change none",
        choices=("flip", "strong", "none"),
        default="flip",
    )
    command.add("--no-pretrained", "start from random weights", action="store_true")
    command.add("--seed", "of the first weights and the order of the images", type=_seed, default=0)
    command.add(
        "--device", "such as cpu or cuda:1 (default: a GPU if there is one)", default="auto"
    )
    command.add_tile()
    command.add_rect("on for fcos_tiny and the ResNet-18 models")
    command.add("--skip-bad-files", "leave damaged files out", action="store_true")
    command.add_dataset()


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise console.usage_error(f"{text!r} is not a number above 0")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise console.usage_error(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def run_train(args: argparse.Namespace) -> int:
    folder = RunFolder(args.out)
    folder.check()

    from lit_collate.lightning.training_run import quiet_lightning

    try:
        with quiet_lightning():
            return _train(args, folder)
    except (KeyboardInterrupt, SystemExit) as stop:  # Lightning turns Ctrl-C into SystemExit
        is_ctrl_c = KeyboardInterrupt in (type(stop), type(stop.__context__))
        if folder.last.exists() and not folder.is_finished:
            print_to_stderr("note: Stopped. Run the same command again to resume.")
        if not is_ctrl_c:
            raise
        return 130


def _train(args: argparse.Namespace, folder: RunFolder) -> int:
    from lit_collate import DetectionModule, audit
    from lit_collate.evaluation.shape_scores import SHAPE_SCORES
    from lit_collate.inputs.seeding import seeded
    from lit_collate.lightning.training_run import RunSaver, build_trainer

    shape = _choose_model(args)
    score, iou_type = SHAPE_SCORES[shape] if shape else ("map", "bbox")
    report = audit(args.path, args.size, tile=args.tile, **console.reading_options(args))
    if not _may_train(report, args.skip_bad_files):
        return 1
    data = _read_data(args)
    train, val = data.get_dataset("train"), data.get_dataset("val")
    settings = _settings(args, data)
    folder.require_same_run(settings)
    next_commands = _next_commands(args.path, folder, val.path(0), iou_type, report.tile_side)
    if folder.is_finished:
        print_to_stderr(f"note: The run in {folder.path} is finished, so nothing was changed.")
        print_to_stdout(next_commands)
        return 0

    epochs, resumes = settings["--epochs"], folder.last.exists()
    saver = RunSaver(folder.best, folder.last, f"val_{score}", partial(_report, folder, epochs))
    trainer = build_trainer(epochs, args.device, saver)
    device = str(trainer.strategy.root_device)
    with seeded(args.seed):
        detector = _build_detector(args, train, download=not resumes)
        scale = _PRETRAINED_BACKBONE_SHARE if args.pretrained else 1.0
        module = DetectionModule(detector, lr=settings["--lr"], backbone_lr_scale=scale)
        with folder.claim(settings):
            print_to_stderr(
                f"note: {'Resuming' if resumes else 'Training'} {args.model} at {args.size} px on "
                f"{device}: {plural(len(train), 'image')}, up to epoch {epochs}."
            )
            trainer.fit(module, data, ckpt_path=folder.last if resumes else None)
            folder.write_table(saver.epochs)
            folder.write_plot(saver.epochs)
            evaluation = folder.write_evaluation(load_module(folder.best, device), val, iou_type)
    best = f"{folder.best} is from epoch {saver.best_epoch['epoch']}. On the val split:"
    print_to_stdout(f"\n{printable(best)}\n{evaluation}")
    print_to_stdout(printable(f"The curves and the drawn predictions are in {folder.path}."))
    print_to_stdout(next_commands)
    return 0


def _choose_model(args: argparse.Namespace) -> str | None:
    """Make the model and the shapes that are read agree. Give the shape that it learns, if any.

    The model is built once here, so that a wrong name or a missing package is told at once.
    """
    from lit_collate.models.adapters import find_adapter, find_inputs
    from lit_collate.models.adapters.base import check_takes_rect
    from lit_collate.models.detectors import assemble_detector

    asked = [name for name in ("masks", "keypoints", "rotated") if getattr(args, name)]
    if args.rotated or len(asked) > 1:
        args.refuse_usage(
            "No model of this command finds rotated boxes, or both masks and keypoints. Pass one "
            "of --masks and --keypoints, or neither"
        )
    wanted = next(iter(asked), None)
    args.model = args.model or _DEFAULT_MODELS[wanted]
    try:
        model = assemble_detector(args.model, 2, args.size, download=False)
        if args.rect:
            check_takes_rect(find_adapter(model))
    except ValueError as error:
        args.refuse_usage(f"argument --model: {error}")
    except ModuleNotFoundError as error:
        error.msg += " Or pass --model fcos_tiny, which needs no extra but is less accurate."
        raise
    inputs = find_inputs(model)
    assert inputs is not None
    shape = next((name for name in ("masks", "keypoints") if name in inputs.fields), None)
    if wanted not in (None, shape):
        args.refuse_usage(
            f"{args.model} finds no {wanted}. Pass --model {_DEFAULT_MODELS[wanted]}, or leave "
            f"--{wanted} out"
        )
    if shape and not wanted:
        print_to_stderr(f"note: {args.model} learns {shape}, so the data is read with --{shape}.")
    args.masks, args.keypoints = shape == "masks", shape == "keypoints"
    args.rect = args.model in _SMALL_MODELS_LR if args.rect is None else args.rect
    args.pretrained = not args.no_pretrained and args.model != "fcos_tiny"
    return shape


def _may_train(report: "Report", skips_bad_files: bool) -> bool:
    """Print an audit, and say which of its errors would spoil training."""
    print_to_stderr(str(report))
    errors = {problem.code for problem in report.problems if problem.severity == "error"}
    errors -= {*_HARMLESS, *(_OF_BAD_FILES if skips_bad_files else ())}
    if errors:
        other_way = ", or pass --skip-bad-files" if errors.issubset(_OF_BAD_FILES) else ""
        codes = ", ".join(f"[{code}]" for code in sorted(errors))
        print_to_stderr(f"error: Nothing was trained. Fix {codes} above{other_way}.")
    return not errors


def _read_data(args: argparse.Namespace) -> "FolderDataModule":
    from lit_collate import Augment, FolderDataModule
    from lit_collate.io.dataset import MISSING_SPLIT

    augments = {"flip": None, "strong": Augment.strong(), "none": Augment(flip=0)}
    data = FolderDataModule(
        args.path,
        args.size,
        args.batch_size,
        augment=augments[args.augment],
        tile=args.tile,
        rect=args.rect,
        seed=args.seed,
        on_bad_file="skip" if args.skip_bad_files else "raise",
        **console.reading_options(args),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # the audit has just listed those findings
        _, val = data.get_dataset("train"), data.get_dataset("val")
    if val is None or not any(_has_scored_object(val.target(i)) for i in range(len(val))):
        needed = "a keypoint" if args.keypoints else "a box"
        raise MISSING_SPLIT.exception(
            f"{args.path} has no validation image with {needed} that the mAP counts, so the best "
            "checkpoint cannot be chosen. Label its val split. If it has none, add images or pass "
            "a larger --val-share.",
            kind=DatasetError,
        )
    return data


def _has_scored_object(target: "BoxDict") -> bool:
    scored = target["labels"] >= 0
    for flag in target.keys() & {"difficult", "iscrowd"}:
        scored &= target[flag] == 0
    if "keypoints" in target:
        scored &= target["keypoints"][..., 2].any(1)
    return bool(scored.any())


def _settings(args: argparse.Namespace, data: "FolderDataModule") -> dict[str, Any]:
    """Fill in the defaults, and collect all that decides what a run gives."""
    steps = _STEPS if args.pretrained else _STEPS_FROM_SCRATCH
    enough = math.ceil(steps / len(data.train_dataloader()))
    return {
        "--model": args.model,
        "--size": args.size,
        "--epochs": args.epochs or min(max(enough, _FEWEST_EPOCHS), _MOST_EPOCHS),
        "--batch-size": args.batch_size,
        "--lr": args.lr or _SMALL_MODELS_LR.get(args.model, _LARGE_MODELS_LR),
        "--augment": args.augment,
        "--no-pretrained": not args.pretrained,
        "--seed": args.seed,
        "--tile": args.tile or "off",
        "--rect": args.rect,
        "data": hash_of(data.get_dataset("train"), data.get_dataset("val")),
    }


def _build_detector(
    args: argparse.Namespace, train: "DetectionDataset", download: bool
) -> "nn.Module":
    from lit_collate.models.detectors import assemble_detector

    points = train.target(0)["keypoints"].shape[1] if args.keypoints else None
    try:
        return assemble_detector(
            args.model, train.num_classes, args.size, args.pretrained, points, download=download
        )
    except Exception as error:  # the hubs' clients raise many types
        if not (args.pretrained and download):
            raise
        reason = " ".join(str(error).split())[:200]
        raise WEIGHTS_UNAVAILABLE.exception(
            f"The pretrained weights of {args.model} cannot be fetched. They are downloaded once, "
            "so connect to the network and run this again. --no-pretrained trains without them, "
            f"which needs far more images. The cause is {type(error).__name__}: {reason}"
        ) from None


def _report(folder: RunFolder, total: int, epochs: list["Epoch"]) -> None:
    folder.write_table(epochs)
    values = ", ".join(f"{name} {one:.3f}" for name, one in epochs[-1].items() if name != "epoch")
    print_to_stderr(f"Epoch {epochs[-1]['epoch']} of {total}: {values}")


def _next_commands(
    dataset: Path, folder: RunFolder, image: str, iou_type: str, tile_side: int | None
) -> str:
    from lit_collate.exporting.export import ONNX_PACKAGES

    def line(*words: str | Path) -> str:
        return printable(f"  {shlex.join(map(_as_word, words))}")

    shapes = () if iou_type == "bbox" else ("--iou-type", iou_type)
    lines = [
        "\nNext:",
        line("lit-collate", "evaluate", folder.best, dataset, *shapes),
        line("lit-collate", "predict", folder.best, Path(image)),
    ]
    if missing := [name for name in ONNX_PACKAGES if not find_spec(name)]:
        lines.append(line("pip", "install", *missing))
    export: list[str | Path] = ["lit-collate", "export", folder.best, folder.path / "model.onnx"]
    if tile_side:
        lines.append(f"  # The exported model takes one tile of {tile_side} px at a time.")
        export += ["--tile", "off"]
    return "\n".join([*lines, line(*export, "--check", dataset)])


def _as_word(word: str | Path) -> str:
    """Keep a path that starts with a hyphen from being read as an option."""
    return f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
