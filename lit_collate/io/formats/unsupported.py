"""Recognise the formats that are not supported, so that the error can name them."""

import re

from lit_collate.io import text
from lit_collate.io.formats import dota, kitti, visdrone
from lit_collate.io.locate.file_index import FileIndex

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_END = r"[ \t]*(?:[\r\n]|$)"
_TEXT_SIGNS = {  # each is matched at the start of a file
    "KITTI tracking": rf"\d+ -?\d+ [A-Za-z_]+(?: +{_NUMBER}){{14,15}}{_END}",
    "MOT": rf"\d+, ?-?\d+(?:, ?{_NUMBER}){{7,8}}(?<=[-\d]){_END}",
    "ICDAR": r"(?:-?\d+,){8}[^\d\s]",
    "Keras YOLO text": r"[^\r\n]{1,300}\.(?:jpe?g|png|bmp)(?: +(?:-?[\d.]+,){4}\d+)+",
    "WIDER FACE": r"[^\r\n]{1,300}\.jpg\s+\d+\s+(?:\d+ ){9}\d",
}
_JSON_SIGNS = {  # all of them must be in the start of a file
    "Supervisely": ('"classTitle"',),
    "BDD100K": ('"box2d"',),
    "Cityscapes": ('"imgHeight"', '"polygon"'),
    "VoTT's own JSON": ('"asset"', '"regions"'),
}
_SUFFIXES = {
    "tfrecord": "TFRecord",
    "record": "TFRecord",
    "parquet": "Parquet",
    "odgt": "CrowdHuman",
}
_SAMPLED = 50


def among_yolo_files(name: str, path: str) -> str:
    return (
        f"{path} is in the format {name}, not YOLO. Convert or remove it. If the whole set is "
        "in that format, pass its folder, with format=."
    )


def text_format(head: str) -> str | None:
    """Name the format of a text file that is not YOLO's, whether it is supported or not."""
    titles = (one.ROWS.title for one in (dota, kitti, visdrone) if one.ROWS.fits(head))
    return _unsupported_text_format(head) or next(titles, None)


def _unsupported_text_format(head: str) -> str | None:
    head = head.lstrip()[:2000]
    found = next(
        (n for n, sign in _TEXT_SIGNS.items() if re.match(sign, head, re.IGNORECASE)), None
    )
    # YOLO's rows may have commas too. Theirs stay within 0..1.
    is_in_pixels = re.search(r"[, ]\d{2,}", head.partition("\n")[0]) is not None
    return found if is_in_pixels or found != "MOT" else None


def format_of_file(path: str) -> str | None:
    suffix = path.lower().rpartition(".")[2]
    if suffix == "txt":
        return _unsupported_text_format(text.peek(path))
    if suffix == "json":
        head = text.peek(path)
        return next((n for n, signs in _JSON_SIGNS.items() if all(s in head for s in signs)), None)
    return _SUFFIXES.get(suffix)


def find(file_index: FileIndex) -> tuple[str, str] | None:
    """Find a file in an unsupported format. Gives the format's name and the file's path."""
    for suffix in ("txt", "json", *_SUFFIXES):
        files = file_index.with_suffix(suffix)
        for file in files[:: max(1, len(files) // _SAMPLED)]:
            if name := format_of_file(file_index.full_path(file)):
                return name, file_index.full_path(file)
    return None
