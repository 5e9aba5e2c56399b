"""The arguments that the commands share, and their printing to the console."""

import argparse
import logging
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lit_collate.io.output import check_output
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, printable

AddParser = Callable[..., argparse.ArgumentParser]
"""The ``add_parser`` method of argparse's subcommands."""

_BOX_FORMATS = ("xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn")
_READING = (
    *("format", "rename", "origin", "encoding", "exif"),
    *("images", "box_format", "on_wrong_size", "val_share", "group_by"),
)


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


class _CollectRenames(argparse.Action):
    """Gathers the pairs of every ``--rename`` into one dict."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        rename = namespace.rename = namespace.rename or {}
        for pair in values or ():
            old, _, new = pair.rpartition("=")
            if not old or old in rename:
                error = usage_error(f"{pair!r} must be OLD=NEW, with each OLD given once")
                raise argparse.ArgumentError(self, str(error))
            rename[old] = new or None


class Command:
    """One subcommand, to which arguments are added."""

    def __init__(
        self,
        add_parser: AddParser,
        run: Callable[[argparse.Namespace], int],
        usage: str,
        summary: str,
    ) -> None:
        """``usage`` is an example, which starts with the command's name."""
        self._parser = add_parser(
            usage.split()[0],
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=example(usage),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._parser.set_defaults(run=run, refuse_usage=self._parser.error)

    def add(self, names: str, help: str, **options: Any) -> None:
        """Add an argument. Its help ends with its default, unless it describes that itself."""
        if options.get("default") is not None and "(default" not in help:
            help += f" (default: {options['default']})"
        self._parser.add_argument(*names.split(), help=help, **options)

    def add_dataset(self, val_share: float | None = 0.2, nargs: str | None = None) -> None:
        self.add("path", "a dataset's folder or annotation file", type=existing, nargs=nargs)
        self.add_reading(val_share)

    def add_reading(self, val_share: float | None) -> None:
        self.add(
            "--format", "the annotations' format, such as coco (default: detected)", type=_format
        )
        self.add(
            "--rename",
            "rename or merge classes of the files; an empty NEW drops the class",
            nargs="+",
            action=_CollectRenames,
            metavar="OLD=NEW",
        )
        self.add("--masks", "read the objects' masks too", action="store_true")
        self.add("--keypoints", "read the objects' keypoints too", action="store_true")
        self.add("--rotated", "read the corners of rotated boxes too", action="store_true")
        self.add("--images", "the images' folder, if it is not found", type=existing)
        self.add(
            "--box-format",
            "what a box's numbers mean, if the file does not say",
            choices=_BOX_FORMATS,
        )
        self.add(
            "--on-wrong-size",
            "whether to scale the boxes of an image that is not of its declared size "
            "(default: auto, which decides by the boxes)",
            choices=("auto", "scale", "keep"),
            default="auto",
        )
        self.add(
            "--val-share",
            "the share of images to validate on, if there is no val split "
            f"(default: {val_share or 'that of training'})",
            type=_under_one,
            default=val_share,
        )
        self.add(
            "--group-by",
            "the images that this split keeps on one side: auto (copies, overlapping views and "
            "videos), folder, none, or a regular expression whose first group names them",
            type=_group_by,
            default="auto",
            metavar="auto|folder|none|REGEX",
        )
        self.add("--origin", "the number of the first pixel", type=int, choices=(0, 1))
        self.add("--encoding", "the encoding of text files that are not in Unicode", type=_encoding)
        self.add(
            "--exif",
            "whether to apply rotation tags (default: auto, which decides by the declared size)",
            choices=("auto", "apply", "ignore"),
            default="auto",
        )

    def add_tile(self) -> None:
        self.add(
            "--tile",
            "the side of the tiles that large images are cut into, in their own pixels",
            type=_tile,
            default="auto",
            metavar="auto|off|SIDE",
        )

    def add_rect(self, default: str = "as in training") -> None:
        self.add(
            "--rect",
            f"give each image a canvas that fits it, with less padding (default: {default})",
            action=argparse.BooleanOptionalAction,
        )

    def add_model(self) -> None:
        self.add("checkpoint", "a DetectionModule's checkpoint", type=existing)
        self.add(
            "--size", "the image size for the model (default: that of training)", type=positive
        )
        self.add(
            "--tile",
            "the side of the tiles of a large image, in its pixels; auto is as in training",
            type=_tile,
            default="auto",
            metavar="auto|off|SIDE",
        )
        self.add_rect()
        self.add("--batch-size", "images per batch", type=positive, default=8)
        self.add(
            "--max-detections",
            "how many detections to keep per image, for dense images",
            type=positive,
        )
        self.add("--device", "where the model runs, such as cuda", default="cpu")


def reading_options(args: argparse.Namespace) -> dict[str, Any]:
    shapes = {name: True for name in ("masks", "keypoints", "rotated") if getattr(args, name)}
    return {name: getattr(args, name) for name in _READING} | shapes


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise usage_error(f"{printable(text)} does not exist")
    return Path(text)


def new_folder(text: str) -> Path:
    """Accept only a new or empty folder, so that no file is overwritten."""
    try:
        check_output(text, folder=True)
    except (DatasetError, OSError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise usage_error(f"{text!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise usage_error(f"{text!r} is not between 0 and 1")
    return float(text)


def _format(name: str) -> str:
    from lit_collate.io.formats.detect import FORMATS, format_name

    if (name := format_name(name)) not in FORMATS:
        raise usage_error(f"{name!r} is not one of {', '.join(FORMATS)}")
    return name


def _group_by(text: str) -> str | None:
    try:
        re.compile(text)
    except re.error as error:
        raise usage_error(f"{text!r} is no regular expression: {error}") from None
    return None if text.lower() == "none" else text


def _tile(text: str) -> str | int:
    if text.lower() in ("off", "false", "none"):
        return False
    if text != "auto" and not text.isdecimal():
        raise usage_error(f"{text!r} is not auto, off or a number of pixels")
    return text if text == "auto" else positive(text)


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
