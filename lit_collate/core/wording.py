"""Small helpers for the text of messages."""

import unicodedata


def plural(count: int, noun: str) -> str:
    """``1 box``, ``2 boxes``, ``1,200 images``."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("x", "s", "ch")) else "s"
    return f"{count:,} {noun}{ending}"


def printable(text: str) -> str:
    """Escape what a terminal would obey: names come from files that anyone may have written."""
    if text.isprintable():
        return text
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)
