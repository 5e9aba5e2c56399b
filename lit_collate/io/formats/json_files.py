"""Parsing JSON, and taking values out of it with errors that name them."""

import json
from typing import Any

from lit_collate.io.text import parse_number
from lit_collate.problems.errors import DatasetError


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
