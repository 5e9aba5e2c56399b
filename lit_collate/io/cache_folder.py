"""Keep results that are slow to compute from files, for as long as those files stay the same."""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import platformdirs
from filelock import FileLock

from lit_collate.io.output import writing
from lit_collate.problems import DatasetError


def cache_folder() -> Path:
    return Path(os.environ.get("LIT_COLLATE_CACHE") or platformdirs.user_cache_dir("lit-collate"))


def files_key(paths: Iterable[str]) -> str:
    """Give a key that changes when one of the files is changed, moved or removed."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path))
        try:
            stat = os.stat(path)
        except OSError:
            digest.update(b"\0")
        else:
            digest.update(b"\0%d %d %d\0" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest.hexdigest()[:32]


def cached_array(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Load an array, or compute and store it. Of several ranks, one computes and the others wait.

    A cache that is damaged or cannot be written only costs time. The zip file has a checksum.
    """
    path = cache_folder() / f"{name}.npz"
    with ExitStack() as stack:
        with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
            with path.open("rb") as file:
                return np.load(file)["array"]
        array = compute()
        with suppress(OSError, DatasetError), writing(path, is_own=Path.is_file) as partial:
            np.savez(partial, array=array)
        return array
