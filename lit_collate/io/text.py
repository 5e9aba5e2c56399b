"""Read annotation files: text, numbers, JSON and XML.

Each limit here lies far above real use.
"""

import json
import math
import os
import re
from itertools import islice
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from bs4.dammit import EncodingDetector, UnicodeDammit

from lit_collate.problems.codes import Code
from lit_collate.problems.errors import DatasetError

MAX_TABLE_BYTES = 4 * 2**30
"""A COCO or CSV file. Open Images' largest has 2.2 GB."""
MAX_TEXT_BYTES = 32 * 2**20
"""One image's XML or label file, or a list of images or classes."""
MAX_EMBEDDING_BYTES = 256 * 2**20
"""A LabelMe file, which holds its image, or a CVAT file, which may hold masks."""
MAX_YAML_BYTES = 2**20
MAX_DEPTH = 64
"""Nesting in XML and YAML."""
MAX_TAGS = 2_000_000
"""Opening and closing tags in one XML file."""
UNREADABLE_ANNOTATION = Code(
    "unreadable-annotation",
    "error",
    meaning="An annotation file is damaged.",
    fix="Fix or remove them.",
    raises=DatasetError,
)

_HEAD = 2**16
_LINE_WITH_CONTENT = re.compile(r"[\r\n][ \t]*(?!#\s)\S")

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'\u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_FIRST_TAG = re.compile(r"<!--.*?-->|<(?:[\w.-]+:)?([^\W\d][\w.-]*)", re.DOTALL)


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


def parse_json(content: str, where: str) -> Any:
    try:
        return json.loads(content)
    except RecursionError:
        raise DatasetError(
            f"{where} is nested over the limit of the parser. Check what wrote it."
        ) from None
    except ValueError as error:
        raise DatasetError(f"{where} is not valid JSON: {error}. Export it again.") from None


def as_record(value: Any, what: str) -> dict[str, Any]:
    """An object, with its keys in lower case. These all raise ValueError."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is {_short(value)}, not an object")
    return {key.strip().lower(): part for key, part in value.items()}


def as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{what} is {_short(value)}, not a list")
    return value


def as_name(value: Any, what: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not str(value).strip():
        raise ValueError(f"{what} is {_short(value)}, not a name")
    return str(value).strip()


def as_number(value: Any, what: str) -> float:
    try:
        return parse_number(str(value) if type(value) in (str, int, float) else "")
    except ValueError:
        raise ValueError(f"{what} is {_short(value)}, not a number") from None


def _short(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return "missing" if value is None else repr(value)[:80]


def root_tag(path: str) -> str | None:
    """From the start of the file alone; None if no tag is there."""
    return next((m[1].lower() for m in _FIRST_TAG.finditer(peek(path)[:4096]) if m[1]), None)


def parse_xml(content: str, path: str) -> Element:
    content = _DECLARATION.sub("", content, count=1)
    if "<!ENTITY" in content:
        raise DatasetError(f"{path} defines XML entities, which are refused. Remove its DOCTYPE.")
    if content.count("<") > MAX_TAGS:
        raise DatasetError(f"{path} is over the limit of {MAX_TAGS:,} tags. Check what wrote it.")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError) as error:
        raise DatasetError(f"{path} is not well-formed XML: {error}. Fix or remove it.") from None
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise DatasetError(
        f"{path} is nested over the limit of {MAX_DEPTH} levels. Check what wrote it."
    )


def tag_of(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()
