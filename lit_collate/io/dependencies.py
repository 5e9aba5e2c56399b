"""Tell whether files have changed, and record the files that a result depends on.

The rule: a path goes through `watch` before the disk is asked anything about it, even whether it
exists. `FileIndex.full_path` and the functions that read text and images do that for every format.
A path's state is taken before it is read, so a change during the reading shows afterwards.
"""

import filecmp
import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

WORKING_FOLDER = ""
"""Watch this if a relative path is resolved."""

_TICK_NS = 20_000_000
"""Two changes within this time may get the same time stamp."""
_COARSE_TICK_NS = 2_000_000_000
"""It is added for a time stamp in whole seconds, as Lustre and FAT have."""


class Dependencies:
    """Some paths, and a hash of the state in which each was first seen."""

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}
        self.had_passing_error = False
        self._hash = hashlib.sha256()
        self._started = time.time_ns()

    @property
    def key(self) -> str:
        return self._hash.hexdigest()[:32]

    def add(self, path: str) -> None:
        self.paths[path] = None
        try:
            state = self._state(path)
        except (OSError, ValueError) as error:
            state = type(error).__name__.encode()
        self._hash.update(b"%b\0%b\0\0" % (path.encode(errors="surrogatepass"), state))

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
        self._wait_out_tick(changed)
        return state

    def _wait_out_tick(self, changed: int) -> None:
        """Wait until another change of a file would get another time stamp."""
        now = time.time_ns()
        tick = _TICK_NS if changed % 10**9 else _TICK_NS + _COARSE_TICK_NS
        if changed > now:  # a server's clock is ahead. One wait serves all of its files.
            changed = self._started
        if now < changed + tick:
            time.sleep((changed + tick - now) / 1e9)


def files_key(paths: Iterable[str]) -> str:
    """Give a key that changes when one of the files is changed, moved or removed from now on."""
    dependencies = Dependencies()
    for path in paths:
        dependencies.add(path)
    return dependencies.key


_current = ContextVar[Dependencies | None]("dependencies", default=None)


@contextmanager
def recording() -> Iterator[Dependencies]:
    """Collect the paths that are watched, also in the threads of `map_with_progress`."""
    token = _current.set(dependencies := Dependencies())
    try:
        yield dependencies
    finally:
        _current.reset(token)


def watch(path: str) -> str:
    """Note that the result depends on a file, on a folder's list of names, or on their absence."""
    if (dependencies := _current.get()) is not None and path not in dependencies.paths:
        dependencies.add(path)
    return path


def note_error(error: Exception) -> None:
    """Keep a result out of the cache after a failure that may pass, such as a network's."""
    is_passing = isinstance(error, OSError) and error.errno is not None
    if is_passing and not isinstance(error, FileNotFoundError) and (found := _current.get()):
        found.had_passing_error = True


def have_same_bytes(one: str, other: str) -> bool:
    filecmp.clear_cache()  # it trusts the time of modification
    return filecmp.cmp(watch(one), watch(other), shallow=False)
