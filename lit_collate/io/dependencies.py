"""Record the files and folders that a result depends on, while it is computed.

The rule: a path goes through `watch` before the disk is asked anything about it, even whether it
exists. `FileIndex.full_path` and the functions that read text and images do that for every format.
A path's state is taken before it is read, so a change during the reading shows afterwards.
"""

import filecmp
import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

WORKING_FOLDER = ""
"""Watch this if a relative path is resolved."""

_TICK_NS = 20_000_000
"""Two changes within this time may get the same time stamp."""
_COARSE_NS = 10_000_000
"""FAT and some network file systems round their times to this, and keep no true change time."""


class Dependencies:
    """Some paths, and a hash of the state in which each was first seen."""

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}
        self.may_miss_changes = sys.platform == "win32"  # its ctime is the time of creation
        self._hash = hashlib.sha256()
        self._devices: set[int] = set()
        self._with_fine_times: set[int] = set()

    @property
    def key(self) -> str | None:
        """The hash. It is None if the files could change and still give the same one."""
        is_sure = not self.may_miss_changes and self._devices == self._with_fine_times
        return self._hash.hexdigest() if is_sure else None

    def add(self, path: str) -> None:
        if path not in self.paths:
            self.paths[path] = None
            try:
                self._hash.update(self._state(path) + b"\0\0")
            except (OSError, ValueError) as error:
                self._hash.update(type(error).__name__.encode())

    def _state(self, path: str) -> bytes:
        if path == WORKING_FOLDER:
            return os.getcwdb()
        found = os.stat(path)
        changed = found.st_ctime_ns  # unlike the time of modification, no program can set it
        state = b"%d %d %d %d" % (found.st_ino, found.st_size, found.st_mtime_ns, changed)
        if stat.S_ISDIR(found.st_mode):
            names = [os.path.realpath(path)]
            with suppress(PermissionError):
                names += sorted(os.listdir(path))
            return state + os.fsencode("\0".join(names))
        self._devices.add(found.st_dev)
        if changed % _COARSE_NS:
            self._with_fine_times.add(found.st_dev)
        if time.time_ns() - changed < _TICK_NS:
            self.may_miss_changes = True
        return state


_current = ContextVar[Dependencies | None]("dependencies", default=None)


@contextmanager
def recording() -> Iterator[Dependencies]:
    """Collect the paths that this thread watches."""
    token = _current.set(dependencies := Dependencies())
    try:
        yield dependencies
    finally:
        _current.reset(token)


def watch(path: str) -> str:
    """Note that the result depends on a file, on a folder's list of names, or on their absence."""
    if (dependencies := _current.get()) is not None:
        dependencies.add(path)
    return path


def note_error(error: Exception) -> None:
    """Keep a result out of the cache after a failure that may pass, such as a network's."""
    is_passing = isinstance(error, OSError) and error.errno is not None
    if is_passing and not isinstance(error, FileNotFoundError) and (found := _current.get()):
        found.may_miss_changes = True


def have_same_bytes(one: str, other: str) -> bool:
    filecmp.clear_cache()  # it trusts the time of modification
    return filecmp.cmp(watch(one), watch(other), shallow=False)
