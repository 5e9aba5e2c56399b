"""Reading text files as people save them."""

import json
import math
import os
import re
from itertools import islice

from bs4.dammit import EncodingDetector, UnicodeDammit

from lit_collate.io.limits import MAX_TEXT_BYTES
from lit_collate.problems.errors import DatasetError

_HEAD = 2**16
_LINE_WITH_CONTENT = re.compile(r"[\r\n][ \t]*(?!#\s)\S")

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'\u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


def read_bytes(path: str, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise DatasetError(
                    f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}. "
                    "Check that it is an annotation file, or split it."
                )
            if b"\0" * 8 in file.read(256):
                raise DatasetError(f"{path} holds binary data, not text. Export it again.")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise DatasetError(f"{path} cannot be read: {error.strerror}.") from None


def decode(data: bytes, path: str, encoding: str | None) -> str:
    """By its byte-order mark, its XML declaration, as Unicode, or in the user's ``encoding``.

    What the library would guess beyond those is refused: it could rename a class in silence.
    """
    declared = EncodingDetector.find_declared_encoding(data)
    if declared == "utf-16":  # untrue, since it was read as ASCII; many .NET programs write it
        declared = None
    known = [name for name in (declared, json.detect_encoding(data), encoding) if name]
    result = UnicodeDammit(data, user_encodings=known)
    names = [result.find_codec(name) for name in (*known, result.detector.sniffed_encoding or "")]
    text = result.unicode_markup or ""
    if text and (result.original_encoding not in names or result.contains_replacement_characters):
        line = data.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
        raise DatasetError(
            f"{path}, line {line}: the text is not {encoding or known[0]}. Pass the encoding that "
            'it was saved in, such as encoding="cp1252" (Western Windows) or "gbk" (Chinese).'
        )
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_text(path: str, encoding: str | None, limit: int = MAX_TEXT_BYTES) -> str:
    return decode(read_bytes(path, limit), path, encoding)


def read_lines(path: str, encoding: str | None) -> list[tuple[int, str]]:
    return numbered_lines(read_text(path, encoding))


def numbered_lines(content: str) -> list[tuple[int, str]]:
    """The stripped lines, without blank ones and ``#`` comments."""
    lines = enumerate(map(str.strip, content.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not re.match(r"#(\s|$)", line)]


def has_more_lines(content: str, limit: int) -> bool:
    """Whether `numbered_lines` would pass a limit, found without building them."""
    lines = _LINE_WITH_CONTENT.finditer(f"\n{content}") if len(content) > limit else ()
    return any(islice(lines, limit, limit + 1))


def peek(path: str) -> str:
    """The start of a file, decoded loosely: enough to tell its format. Never raises."""
    try:
        with open(path, "rb") as file:
            data = file.read(_HEAD)
    except OSError:
        return ""
    return data.decode(json.detect_encoding(data), "replace")


def may_be_thousands(text: str) -> bool:
    """Whether a number such as ``1,234`` reads differently in different countries."""
    return _THOUSANDS.fullmatch(text.strip()) is not None


def parse_number(text: str) -> float:
    """A finite number, with a decimal point or comma. Raises ValueError."""
    try:
        value = float(text)
    except ValueError:
        text = text.strip().removeprefix("=").strip("'\"").replace("\u2212", "-")
        if (grouped := _GROUPED.fullmatch(text)) and not may_be_thousands(text):
            text = text.replace(grouped[1], "")
        value = float(text.replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def parse_flag(text: str | None) -> bool:
    """A yes or no in any usual spelling; blank, "unspecified" and -1 are no. Raises ValueError."""
    word = (text or "").strip().lower()
    if word in ("", "0", "false", "no", "n", "unspecified", "unknown", "none"):
        return False
    return word in ("1", "true", "yes", "y") or parse_number(word) > 0
