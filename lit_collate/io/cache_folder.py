"""The folder that all caches share, and the bound on its size.

Past the bound, the files that were used longest ago are removed. A file is ours only if its name
is, since the folder may also hold the user's files.
"""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import platformdirs
from filelock import FileLock

from lit_collate.io.dependencies import recording
from lit_collate.io.output import remove_partial, writing
from lit_collate.problems import INVALID_ARGUMENT, DatasetError

if sys.platform != "win32":
    import fcntl

DEFAULT_GB = 50
CHUNK_SECONDS = 10
"""A chunk stays this long after it was asked for, so that its reader can open it."""

_RESULTS_SHARE = 0.1
"""Results have a share of their own, or they and a large image cache would remove each other."""
_KEY = "[0-9a-f]{32}"
_RESULT = rf"(?:\d+-)?{_KEY}\.(?:links|result)\.npz"
_IMAGES = rf"{_KEY}\.images"
_CHUNK = r"chunk-.+\.bin"
_CHUNK_LIST = r"index\.json"


def cache_folder() -> Path:
    folder = os.environ.get("LIT_COLLATE_CACHE") or platformdirs.user_cache_dir("lit-collate")
    return Path(os.path.expanduser(folder)).absolute()


def chunks_folder() -> Path:
    """Give the folder that has a folder for each split that is streamed."""
    return cache_folder() / "chunks"


def lock_of(path: Path, timeout: float = -1) -> FileLock:
    """Give the lock that is held while a file is written or removed."""
    is_own_name = path.suffix in (".images", ".npz")  # LitData has locks of its own
    return FileLock(
        path.with_suffix(".lock") if is_own_name else f"{path}.lit-collate-lock", timeout
    )


def open_in_use(path: Path) -> BinaryIO:
    """Open a file and note its use. It is not removed while it is open, or mapped into memory."""
    file = path.open("rb")
    with suppress(OSError):  # it may be another user's
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
    with suppress(OSError):
        if sys.platform != "win32":  # Windows removes no open file
            fcntl.flock(file, fcntl.LOCK_SH)
    return file


def was_used(path: Path, seconds: float) -> bool:
    """Whether a chunk was asked for in the last seconds."""
    try:
        return time.time() - path.stat().st_mtime < seconds
    except FileNotFoundError:
        return False


def make_room(path: Path, size: int = 0) -> None:
    """Keep the folder within its bound. ``path`` stays, and is about to grow by ``size`` bytes."""
    if re.fullmatch(_RESULT, path.name):
        share, files = _RESULTS_SHARE, _own_files(cache_folder(), _RESULT)
    else:
        share, files = 1 - _RESULTS_SHARE, _own_files(cache_folder(), _IMAGES)
        for folder in _stream_folders():  # a list of chunks goes only after all of its chunks
            files += chunks_in(folder) or _own_files(folder, _CHUNK_LIST)
    remove_oldest(files, share * _bound() - size, path)


def _bound() -> float:
    stated = os.environ.get("LIT_COLLATE_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 1e9
    raise INVALID_ARGUMENT.exception(
        f"LIT_COLLATE_CACHE_GB={stated} must be a number of gigabytes, such as {DEFAULT_GB}."
    )


def _stream_folders() -> list[Path]:
    return [one for one in chunks_folder().glob("*") if re.fullmatch(_KEY, one.name)]


def all_chunks() -> list[tuple[Path, Path]]:
    return [file for folder in _stream_folders() for file in chunks_in(folder)]


def chunks_in(folder: Path) -> list[tuple[Path, Path]]:
    return _own_files(folder, _CHUNK)


def _own_files(folder: Path, name: str) -> list[tuple[Path, Path]]:
    """List the files of such a name, and those that are partly written. Each has its final path."""
    whole = re.compile(rf"({name})(?:\.partial)?")
    hidden = re.compile(rf"\.({name})\.\w+\.lit-collate-partial")
    files = []
    for path in folder.glob("*"):
        if found := whole.fullmatch(path.name):
            files.append((path, folder / found[1]))
        elif found := hidden.fullmatch(path.name):
            files.append((path / found[1], folder / found[1]))
    return files


def remove_oldest(files: Iterable[tuple[Path, Path]], max_bytes: float, kept: Path) -> None:
    """Remove the files that were used longest ago, until the rest fit or are all in use."""
    sizes, used = defaultdict[Path, int](int), dict[Path, float]()
    for file, path in files:
        with suppress(OSError):  # another process has removed it
            stat = file.lstat()
            used[path] = max(stat.st_atime, stat.st_mtime)
            sizes[path] += stat.st_size
    excess = sum(sizes.values()) - max_bytes
    for path in sorted(used, key=used.__getitem__):
        if excess > 0 and path.absolute() != kept.absolute() and _remove(path):
            excess -= sizes[path]


def _remove(path: Path) -> bool:
    """Remove a file with its lock and its leftovers, unless it is being written or read."""
    with suppress(OSError), lock_of(path, timeout=0), ExitStack() as stack:
        if re.fullmatch(_CHUNK, path.name) and was_used(path, CHUNK_SECONDS):
            return False
        if sys.platform != "win32" and path.exists():
            fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_partial(path)
        for file in (path, Path(f"{path}.partial"), path.with_suffix(".damaged")):
            file.unlink(missing_ok=True)
        with suppress(OSError):  # Windows removes it when it is released
            os.unlink(lock_of(path).lock_file)
        return True
    return False


def cached_array(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Load an array, or compute and store it. Of several ranks, one computes and the others wait.

    A cache that is damaged or cannot be written only costs time.
    """
    path = cache_folder() / f"{name}.npz"
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_of(path))
        if "array" in (stored := load_arrays(path)):
            return stored["array"]
        with recording() as dependencies:
            array = compute()
        if not dependencies.had_passing_error:
            save_arrays(path, {"array": array})
        return array


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Load a result. It has no arrays if its file is missing or damaged."""
    # A damaged zip file raises errors of many types.
    with suppress(Exception), open_in_use(path) as file, np.load(file) as stored:
        if stored.zip.testzip() is None:  # NumPy reads only as far as an array's header says
            return dict(stored)
    return {}


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Store a result, if the folder can be written to."""
    with suppress(OSError, DatasetError), writing(path, is_own=Path.is_file) as partial:
        np.savez(partial, **arrays)  # type: ignore[arg-type]
    with suppress(OSError):
        make_room(path)
