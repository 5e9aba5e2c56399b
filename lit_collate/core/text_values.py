"""Numbers and flags as people write them in annotation files."""

import math
import re

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([ ,.'\u00a0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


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
