"""Parsing XML within the limits."""

import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lit_collate.io import text
from lit_collate.io.limits import MAX_DEPTH, MAX_TAGS
from lit_collate.problems.errors import DatasetError

_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_FIRST_TAG = re.compile(r"<!--.*?-->|<(?:[\w.-]+:)?([^\W\d][\w.-]*)", re.DOTALL)


def root_tag(path: str) -> str | None:
    """From the start of the file alone; None if no tag is there."""
    return next((m[1].lower() for m in _FIRST_TAG.finditer(text.peek(path)[:4096]) if m[1]), None)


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
