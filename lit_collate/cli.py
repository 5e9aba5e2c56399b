"""The ``lit-collate`` command. torch is imported only after the arguments are parsed."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_collate.core.errors import BatchError, DatasetError
from lit_collate.core.wording import printable
from lit_collate.data.formats import FORMATS

_READING = ("format", "origin", "encoding", "exif")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 if all is well and 1 on errors in the data; wrong usage exits with 2."""
    parser = _parser()
    args = parser.parse_args(argv)
    if not args.path.exists():
        parser.error(f"{printable(str(args.path))} does not exist")
    if args.command == "show" and (
        args.out.suffix.lower() not in (".png", ".jpg", ".jpeg") or not args.out.parent.is_dir()
    ):
        parser.error("--out must be a .png or .jpg file in a folder that exists")
    handler, log = _NoteHandler(), logging.getLogger("lit_collate")
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_to_stderr(f"warning: {message}")
            return args.run(args, {name: getattr(args, name) for name in _READING})
    except (BatchError, DatasetError, OSError) as error:
        _print_to_stderr(f"error: {error}")
        return 1
    finally:
        log.removeHandler(handler)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-collate",
        description="Check and look at detection data in the format that a labelling tool wrote.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser(
        "check", help="decode every image and report what is wrong; exit 1 on errors"
    )
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    check.set_defaults(run=_check)
    show = commands.add_parser("show", help="write a picture of a batch as the model will see it")
    show.add_argument("--split", help="default: all images")
    show.add_argument("--mode", choices=("letterbox", "stretch", "crop"), default="letterbox")
    show.add_argument("--batch-size", type=_positive, default=16)
    show.add_argument(
        "-o", "--out", type=Path, default=Path("batch.png"), help="default: batch.png"
    )
    show.set_defaults(run=_show)
    for command in (check, show):
        command.add_argument("path", type=Path, help="a dataset's folder or annotation file")
        command.add_argument(
            "--size", type=_positive, default=320, help="the training size (default: 320)"
        )
        command.add_argument("--format", choices=list(FORMATS), help="default: found by looking")
        command.add_argument(
            "--origin", type=int, choices=(0, 1), help="the number of the first pixel"
        )
        command.add_argument(
            "--encoding", type=_encoding, help="of text files that are not in Unicode"
        )
        command.add_argument("--exif", choices=("auto", "apply", "ignore"), default="auto")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a known encoding") from None
    return name


def _check(args: argparse.Namespace, options: dict[str, Any]) -> int:
    from lit_collate import audit

    report = audit(args.path, args.size, **options)
    text = report.to_json() if args.json else str(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0 if report.ok else 1


def _show(args: argparse.Namespace, options: dict[str, Any]) -> int:
    from lit_collate import read_dataset
    from lit_collate.loading.options import PipelineOptions
    from lit_collate.loading.pipeline import SamplePipeline

    dataset = read_dataset(args.path, args.split, **options)
    paths = (Path(dataset.path(i)).resolve() for i in range(len(dataset)))
    if args.out.exists() and args.out.resolve() in paths:
        raise DatasetError(f"{args.out} is one of the dataset's images. Pass another --out.")
    count = min(args.batch_size, len(dataset))
    samples = [dataset[i * len(dataset) // count] for i in range(count)]
    batch = SamplePipeline(PipelineOptions(args.size, args.mode))(samples)
    batch.show(classes=dataset.classes).save(args.out)
    print(printable(f"Wrote {args.out}"))
    return 0


def _print_to_stderr(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_to_stderr(f"note: {record.getMessage()}")
