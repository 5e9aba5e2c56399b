"""Read annotation files: text, numbers, JSON and XML. Each limit lies far above real use."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lit_collate.io.dependencies import note_error, watch
from lit_collate.problems import Code, DatasetError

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
    meaning="An annotation file is damaged, is over a limit, or has text that cannot be decoded.",
    fix='Correct the file that the message names, or pass `on_bad_file="skip"`. '
    "For text that is not UTF-8, pass `encoding=`.",
    raises=DatasetError,
)

_HEAD = 2**16
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_LINE_WITH_CONTENT = re.compile(r"[\r\n][ \t]*(?!#\s)\S")

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'\u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")

_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_DECLARED_ENCODING = re.compile(
    rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf-?(?:16|32))([\w.-]+)""", re.IGNORECASE
)
"""A declaration that can be read as ASCII is not in UTF-16, though .NET programs often say so."""
_FIRST_TAG = re.compile(r"<!--.*?-->|<(?:[\w.-]+:)?([^\W\d][\w.-]*)", re.DOTALL)


def read_bytes(path: str, limit: int) -> bytes:
    try:
        with open(watch(path), "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} has {size:,} bytes, and the limit for such a file is {limit:,}. "
                    "Check that it is an annotation file, or split it."
                )
            if b"\0" * 8 in file.read(256):
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} holds binary data, not text. Export it again."
                )
            file.seek(0)
            return file.read()
    except OSError as error:
        note_error(error)
        raise UNREADABLE_ANNOTATION.exception(f"{path} cannot be read: {error.strerror}.") from None


def decode(data: bytes, path: str, encoding: str | None) -> str:
    """Decode a file by its byte-order mark, or else in ``encoding``, or else as Unicode."""
    detected = json.detect_encoding(data)
    if not encoding or detected in _ENCODINGS_WITH_BOM:
        encoding = detected
    try:
        return data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")  # DOS ends a file with 1A
    except (UnicodeError, LookupError) as error:  # XML may declare an unknown encoding
        valid = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
        line = max(valid.count(b"\n"), valid.count(b"\r")) + 1
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}, line {line}: the text is not {encoding}. Save it as UTF-8, or pass its "
            'encoding, such as encoding="cp1252" (Western Windows) or "gbk" (Chinese).'
        ) from None


@contextmanager
def errors_at(where: str, fix: str) -> Iterator[None]:
    """Add the place and the fix to an error that only says which value is wrong."""
    try:
        yield
    except DatasetError as error:
        raise UNREADABLE_ANNOTATION.exception(f"{where}: {error.reason}. {fix}") from None


def nested_too_deeply(path: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(
        f"{path} is nested over {MAX_DEPTH} levels deep. Check what wrote it."
    )


def numbered_lines(content: str) -> list[tuple[int, str]]:
    """Split text into stripped lines with their numbers. Blank lines and comments are skipped."""
    lines = enumerate(map(str.strip, content.splitlines()), 1)
    return [(number, line) for number, line in lines if line and not re.match(r"#(\s|$)", line)]


def has_more_lines(content: str, limit: int) -> bool:
    """Whether `numbered_lines` would give more than ``limit`` lines. It builds no list."""
    lines = _LINE_WITH_CONTENT.finditer(f"\n{content}") if len(content) > limit else ()
    return any(islice(lines, limit, limit + 1))


def peek(path: str) -> str:
    """Read the start of a file, to tell its format. Bytes that cannot be decoded are replaced."""
    try:
        with open(watch(path), "rb") as file:
            data = file.read(_HEAD)
    except OSError as error:
        note_error(error)
        return ""
    return data.decode(json.detect_encoding(data), "replace")


def may_be_thousands(text: str) -> bool:
    """Whether a number such as ``1,234`` reads differently in different countries."""
    return _THOUSANDS.fullmatch(text.strip()) is not None


def parse_number(text: str) -> float:
    """Parse a finite number, with a decimal point or a decimal comma. Raises ValueError."""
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
    """Parse a yes or a no. Blank, "unspecified" and -1 mean no. Raises ValueError."""
    word = (text or "").strip().lower()
    if word in ("", "0", "false", "no", "n", "unspecified", "unknown", "none"):
        return False
    return word in ("1", "true", "yes", "y") or parse_number(word) > 0


def parse_json(content: str, where: str) -> object:
    try:
        return json.loads(content)
    except RecursionError:
        raise UNREADABLE_ANNOTATION.exception(
            f"{where} is nested over the limit of the parser. Check what wrote it."
        ) from None
    except ValueError as error:
        raise UNREADABLE_ANNOTATION.exception(
            f"{where} is not valid JSON: {error}. Export it again."
        ) from None


def as_record(value: object, what: str) -> dict[str, object]:
    """Take a JSON object, with its keys in lower case. ``what`` names it in the error."""
    if not isinstance(value, dict):
        raise _wrong_type(value, what, "an object")
    return {key.strip().lower(): part for key, part in value.items()}


def as_list(value: object, what: str) -> list[object]:
    if not isinstance(value, list):
        raise _wrong_type(value, what, "a list")
    return value


def as_name(value: object, what: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) not in (str, int) or not str(value).strip():
        raise _wrong_type(value, what, "a name")
    return str(value).strip()


def as_number(value: object, what: str) -> float:
    try:
        return parse_number(str(value) if type(value) in (str, int, float) else "")
    except ValueError:
        raise _wrong_type(value, what, "a number") from None


def _wrong_type(value: object, what: str, expected: str) -> Exception:
    in_words = {list: "a list", dict: "an object", type(None): "missing"}
    found = in_words.get(type(value)) or repr(value)[:80]
    return UNREADABLE_ANNOTATION.exception(f"{what} is {found}, not {expected}")


def root_tag(path: str) -> str | None:
    """Find the first tag in the start of an XML file, or None."""
    return next((m[1].lower() for m in _FIRST_TAG.finditer(peek(path)[:4096]) if m[1]), None)


def read_xml(path: str, encoding: str | None, limit: int = MAX_TEXT_BYTES) -> str:
    """Read an XML file's text. With no ``encoding``, the one that the file declares is used.

    The XML parser cannot do that itself: it knows no multi-byte encodings, such as GBK.
    """
    data = read_bytes(path, limit)
    declared = _DECLARED_ENCODING.match(data)
    return decode(data, path, encoding or (declared[1].decode() if declared else None))


def parse_xml(content: str, path: str) -> Element:
    """Parse XML, unless it defines entities or is over a limit."""
    content = _DECLARATION.sub("", content, count=1)
    if "<!ENTITY" in content:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} defines XML entities, which are refused. Remove its DOCTYPE."
        )
    if content.count("<") > MAX_TAGS:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} is over the limit of {MAX_TAGS:,} tags. Check what wrote it."
        )
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError) as error:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path} is not well-formed XML: {error}. Fix or remove it."
        ) from None
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise nested_too_deeply(path)


def tag_of(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()
