"""Keep an index, or a part of one, for as long as the files that it was made from stay the same.

A file holds arrays, and JSON for everything else. Loading it makes only objects of `_TYPES`.
"""

import hashlib
import json
import os
import sys
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import PIL

import lit_collate
from lit_collate.io.cache_folder import cache_folder, load_arrays, save_arrays
from lit_collate.io.dependencies import files_key, recording
from lit_collate.problems.codes import CODES, Code

Result = TypeVar("Result")

MIN_SECONDS = 0.2
"""A quicker result is not worth a file."""

_CODE = (
    lit_collate.__version__,
    files_key(sorted(map(str, Path(lit_collate.__file__).parent.rglob("*.py")))),
    sys.version,
    *(library.__version__ for library in (np, PIL, msgspec)),
)
"""It stands for the version of the file format too."""
_CONTAINERS = (list, tuple, dict, frozenset, str)


def cached(request: object, compute: Callable[[], Result], types: Sequence[type] = ()) -> Result:
    """Load a result, or compute it and store it with the paths that it has watched.

    Args:
        request: plain data that holds all that the result depends on, besides those paths.
        compute: gives the result. If it raises, nothing is stored.
        types: the classes in the result, besides arrays, codes and Python's own.
    """
    if sys.platform == "win32":  # its ctime is the time of creation, so an edit could be missed
        return compute()
    known = {kind.__name__: kind for kind in (*_CONTAINERS, *types)}
    try:
        text = json.dumps([_CODE, request], default=_plain)
    except TypeError:
        return compute()
    path = cache_folder() / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.result.npz"
    if "json" in (stored := load_arrays(path)):
        key, paths, tree = json.loads(stored["json"].tobytes())
        if key == files_key(paths):
            with suppress(KeyError):  # the zip file's list of arrays was damaged
                return _decode(tree, stored, known)

    start = time.perf_counter()
    with recording() as dependencies:
        result = compute()
    if not dependencies.had_passing_error and time.perf_counter() - start >= MIN_SECONDS:
        arrays: dict[str, np.ndarray] = {}
        try:
            tree = _encode(result, arrays, known)
        except TypeError:  # an option put an object of the user's into it
            return result
        text = json.dumps([dependencies.key, list(dependencies.paths), tree])
        save_arrays(path, arrays | {"json": np.frombuffer(text.encode(), np.uint8)})
    return result


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(value)


def _encode(value: object, arrays: dict[str, np.ndarray], known: dict[str, type]) -> object:
    """Give a JSON value. An object becomes its class's name, its content and its attributes."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic | array):
        arrays[name := str(len(arrays))] = np.asarray(value)
        return ["scalar" if isinstance(value, np.generic) else type(value).__name__, name, {}]
    if isinstance(value, Code):
        return ["Code", value.name, {}]
    if known.get(type(value).__name__) is not type(value):
        raise TypeError(value)
    content: object = None
    if isinstance(value, str):
        content = str(value)
    elif isinstance(value, list | tuple | dict | frozenset):
        items = value.items() if isinstance(value, dict) else value
        content = [_encode(item, arrays, known) for item in items]
    attributes = getattr(value, "__dict__", {}).items()
    return [type(value).__name__, content, {k: _encode(v, arrays, known) for k, v in attributes}]


def _decode(tree: object, arrays: Mapping[str, np.ndarray], known: dict[str, type]) -> Any:
    if not isinstance(tree, list):
        return tree
    name, content, attributes = tree
    match name:
        case "ndarray":
            return arrays[content]
        case "scalar":
            return arrays[content][()]
        case "array":
            return array("q", arrays[content].tolist())
        case "Code":
            return CODES[content]
    kind = known[name]
    if isinstance(content, list):
        content = [_decode(item, arrays, known) for item in content]
    if content is None:
        value: object = object.__new__(kind)
    else:  # a named tuple takes its items one by one
        value = kind(*content) if hasattr(kind, "_fields") else kind(content)
    for attribute, part in attributes.items():
        vars(value)[attribute] = _decode(part, arrays, known)
    return value
