"""Write a file or a folder whole or not at all, and never over the user's work."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lit_collate.problems import Code, DatasetError, printable

OUTPUT_EXISTS = Code(
    "output-exists",
    "error",
    meaning="The output would overwrite something. A folder must be new or empty. A file is "
    "replaced only if it is empty or an earlier output of the same kind.",
    fix="Choose another path, or remove what is there.",
    raises=DatasetError,
)
WRITE_FAILED = Code(
    "write-failed",
    "error",
    meaning="The output cannot be written, for example on a full disk. Nothing was changed.",
    fix="Make room, or choose a path that you may write to.",
    raises=OSError,
)

IsOwn = Callable[[Path], bool]
"""Tells whether a file is an earlier output of the kind that is being written."""

RUN_FILE = "lit-collate-run.json"
"""Describes a training run. The readers pass over a folder that holds one."""

_PARTIAL = ".lit-collate-partial"


@contextmanager
def writing(
    path: str | os.PathLike[str], *, folder: bool = False, is_own: IsOwn | None = None
) -> Iterator[Path]:
    """Give a hidden path to write to, which becomes ``path`` only if the block ends well.

    With ``folder``, the hidden path is an empty folder. Otherwise it is a file to create, with the
    name of ``path``. Links are followed, and missing parent folders are made.
    """
    target = _real(path)
    try:
        check_output(path, folder=folder, is_own=is_own)
        with tempfile.TemporaryDirectory(_PARTIAL, _prefix(target), _near(target)) as hidden:
            partial = Path(hidden, "folder" if folder else Path(path).name)
            if folder:
                partial.mkdir()
            yield partial
            check_output(path, folder=folder, is_own=is_own)  # another program may have written it
            _move(partial, target)
    except OSError as error:
        message = f"{path} was not written: {error}. Make room, or choose another path."
        failure = WRITE_FAILED.exception(printable(message))
        if isinstance(failure, OSError):
            failure.errno = error.errno
        raise failure from error


def check_output(
    path: str | os.PathLike[str], *, folder: bool = False, is_own: IsOwn | None = None
) -> None:
    """Refuse a path that `writing` would refuse. Call it before slow work."""
    target = _real(path)
    if not os.path.lexists(target):
        return
    if folder:
        if not target.is_dir() or any(not name.endswith(_PARTIAL) for name in os.listdir(target)):
            raise OUTPUT_EXISTS.exception(f"{path} must be a new or an empty folder.")
        return
    if not target.is_file():
        cause = "is not a regular file"
    elif not os.access(target, os.W_OK):
        cause = "is read-only"
    elif target.stat().st_size and not (is_own and is_own(target)):
        cause = "is not an earlier output of this kind"
    else:
        return
    raise OUTPUT_EXISTS.exception(f"{path} exists and {cause}. Choose another path, or remove it.")


def remove_partial(path: Path) -> None:
    """Remove what a killed process left of ``path``. The caller must hold a lock on it."""
    target = _real(path)
    for hidden in _near(target).glob(f"{glob.escape(_prefix(target))}*{_PARTIAL}"):
        shutil.rmtree(hidden, ignore_errors=True)


def _real(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _near(target: Path) -> Path:
    """Find the nearest folder that exists. It is on the target's disk, so a move is a rename."""
    return next((one for one in (target, *target.parents) if one.is_dir()), target.parent)


def _prefix(target: Path) -> str:
    return f".{target.name[:48]}."  # a name has a limited length


def _move(partial: Path, target: Path) -> None:
    if target.is_dir():  # it is filled, not replaced: it may be a mount point or the working folder
        with ExitStack() as undo:
            for entry in sorted(partial.iterdir()):
                undo.callback(_move_back, target / entry.name, entry)
                entry.rename(target / entry.name)
            undo.pop_all()
        return
    if target.exists():
        shutil.copymode(target, partial)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.replace(target)


def _move_back(moved: Path, origin: Path) -> None:
    if not os.path.lexists(origin):
        moved.rename(origin)
