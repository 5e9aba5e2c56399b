"""Reading text files as people save them."""

import codecs
import os
import re

from lit_collate.core.errors import DatasetError
from lit_collate.data.limits import MAX_TEXT_BYTES

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.:-]+)""")
_HEAD = 2**16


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


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, if the first bytes say so."""
    for mark, name in _BOMS:
        if data.startswith(mark):
            return name
    if data[:4].count(0) == 2:
        return "utf-16-le" if data[0] else "utf-16-be"
    return None


def decode(data: bytes, path: str, encoding: str | None) -> str:
    """Unicode first; then the encoding that an XML file declares, or the one the user named."""
    declared = _DECLARED.match(data[:200])
    for name in (wide_encoding(data) or "utf-8", declared and declared[1].decode(), encoding):
        try:
            if name:
                return data.decode(name).lstrip("\ufeff").rstrip("\x1a")
        except (UnicodeError, LookupError) as error:
            position = getattr(error, "start", 0)
    line = data.count(b"\n", 0, position) + 1
    raise DatasetError(
        f"{path}, line {line}: the text is not {encoding or 'UTF-8'}. Pass the encoding that it "
        'was saved in, such as encoding="cp1252" (Western Windows) or "gbk" (Chinese).'
    )


def read_text(path: str, encoding: str | None, limit: int = MAX_TEXT_BYTES) -> str:
    return decode(read_bytes(path, limit), path, encoding)


def read_lines(path: str, encoding: str | None) -> list[tuple[int, str]]:
    """The numbered, stripped lines of a file, without blank ones and ``#`` comments."""
    lines = enumerate(map(str.strip, read_text(path, encoding).splitlines()), 1)
    return [(number, line) for number, line in lines if line and not re.match(r"#(\s|$)", line)]


def peek(path: str) -> str:
    """The start of a file, decoded loosely: enough to tell its format. Never raises."""
    try:
        with open(path, "rb") as file:
            data = file.read(_HEAD)
    except OSError:
        return ""
    return data.decode(wide_encoding(data) or "utf-8", "replace").lstrip("\ufeff")
