"""The arguments that the commands share, and their printing to the console."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_collate.problems import INVALID_ARGUMENT, printable

AddParser = Callable[..., argparse.ArgumentParser]
"""The ``add_parser`` method of argparse's subcommands."""

_BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn")
_READING = ("format", "origin", "encoding", "exif", "images", "box_format", "val_share")


def print_to_stdout(text: str) -> None:
    """Print text, escaping the characters that the console cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def print_to_stderr(message: str) -> None:
    """Print a message, escaping control characters that came from users' files."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_to_stderr(f"note: {record.getMessage()}")


def usage_error(message: str) -> Exception:
    """Make the error for a bad argument, which argparse prints before it exits with 2."""
    return INVALID_ARGUMENT.exception(message, kind=argparse.ArgumentTypeError)


def example(words: str) -> str:
    return f"example:\n  lit-collate {words}"


def add_command(
    add_parser: AddParser, name: str, summary: str, usage: str
) -> argparse.ArgumentParser:
    return add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=example(f"{name} {usage}"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_dataset(command: argparse.ArgumentParser, val_share: float | None = 0.2) -> None:
    command.add_argument("path", type=existing, help="a dataset's folder or annotation file")
    command.add_argument(
        "--format",
        type=_format,
        help="the annotations' format, such as coco (default: detected)",
    )
    command.add_argument("--images", type=existing, help="the images' folder, if it is not found")
    command.add_argument(
        "--box-format",
        choices=_BOX_FORMATS,
        help="what a box's numbers mean, if the file does not say",
    )
    command.add_argument(
        "--val-share",
        type=_under_one,
        default=val_share,
        help="the share of images to validate on, if there is no val split "
        f"(default: {val_share or 'that of training'})",
    )
    command.add_argument("--origin", type=int, choices=(0, 1), help="the number of the first pixel")
    command.add_argument(
        "--encoding", type=_encoding, help="the encoding of text files that are not in Unicode"
    )
    command.add_argument(
        "--exif",
        choices=("auto", "apply", "ignore"),
        default="auto",
        help="whether to apply rotation tags (default: auto, which decides by the declared size)",
    )


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _READING}


def add_training_size(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--size", type=positive, default=320, help="the image size of training (default: 320)"
    )


def add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("checkpoint", type=existing, help="a DetectionModule's checkpoint")
    command.add_argument(
        "--size",
        type=positive,
        help="the image size for the model (default: that of training)",
    )
    command.add_argument(
        "--batch-size", type=positive, default=8, help="images per batch (default: 8)"
    )
    command.add_argument(
        "--max-detections",
        type=positive,
        help="how many detections to keep per image, for dense images",
    )
    command.add_argument(
        "--device", default="cpu", help="where the model runs, such as cuda (default: cpu)"
    )


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise usage_error(f"{printable(text)} does not exist")
    return Path(text)


def new_folder(text: str) -> Path:
    """Accept only a new or empty folder, so that no file is overwritten."""
    path = Path(text)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise usage_error(f"{printable(text)} must be a new or an empty folder")
    return path


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise usage_error(f"{text!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise usage_error(f"{text!r} is not between 0 and 1")
    return float(text)


def _format(name: str) -> str:
    from lit_collate.io.formats.detect import FORMATS

    if name not in FORMATS:
        raise usage_error(f"{name!r} is not one of {', '.join(FORMATS)}")
    return name


def _under_one(text: str) -> float:
    if share(text) == 1:
        raise usage_error("1 would leave nothing to train on")
    return float(text)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise usage_error(f"{name!r} is not a known encoding") from None
    return name
