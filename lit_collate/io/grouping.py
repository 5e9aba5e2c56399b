"""Find the files that belong together: the same file twice, and the groups of ``group_by=``."""

import os
import re
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from lit_collate.io.dependencies import have_same_bytes, note_error
from lit_collate.io.locate.paths import as_posix, stem_of
from lit_collate.io.similarity.identical import first_identical
from lit_collate.io.similarity.links import Links, Relation, link_files
from lit_collate.problems import INVALID_ARGUMENT, DatasetError

GroupBy = str | re.Pattern[str] | Callable[[Path], Hashable] | None


def check_group_by(group_by: object) -> None:
    if group_by is None or callable(group_by):
        return
    reason = "it is no text"
    if isinstance(group_by, str | re.Pattern):
        try:
            re.compile(group_by).search("")
            return
        except (re.error, TypeError) as error:
            reason = str(error)
    raise INVALID_ARGUMENT.exception(
        f"group_by={group_by!r} is no regular expression: {reason}. Pass one, or "
        '"auto", "folder", a function of the image\'s path, or None.'
    )


def named_groups(group_by: GroupBy, paths: Sequence[str], root: str = "") -> np.ndarray | None:
    """Give each file the position of the first one in its group. It is None for ``"auto"``.

    No file is opened. ``root`` is the dataset's folder; by default, the one that holds all files.
    """
    if group_by == "auto":
        return None
    first: dict[Hashable, int] = {}
    groups = np.arange(len(paths))
    for position, name in enumerate(_group_names(group_by, paths, root)):
        try:
            groups[position] = position if name is None else first.setdefault(name, position)
        except TypeError:
            raise INVALID_ARGUMENT.exception(
                f"group_by= gave {name!r} for {paths[position]}. Return the name of its group, "
                "such as a string, or None for an image that is alone."
            ) from None
    return groups


def _group_names(group_by: GroupBy, paths: Sequence[str], root: str) -> Sequence[Hashable]:
    if group_by is None or not paths:
        return []
    if callable(group_by):
        return [group_by(Path(path)) for path in paths]
    if group_by == "folder":
        return list(map(os.path.dirname, paths))
    pattern = re.compile(group_by)
    root = root or os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    # The folders above the dataset differ between machines, so they are searched last.
    for prefix in (as_posix(os.path.join(root, "")), ""):
        matches = [pattern.search(as_posix(path).removeprefix(prefix)) for path in paths]
        if any(matches):
            return [match and match[min(pattern.groups, 1)] for match in matches]
    raise INVALID_ARGUMENT.exception(
        f"group_by={group_by!r} matches no image's path, such as {paths[0]}. Correct the regular "
        'expression, or pass "auto", "folder", a function of the path, or None.',
        kind=DatasetError,
    )


def first_same(paths: Sequence[str], by_name_only: bool = False) -> np.ndarray:
    """Give each file the position of the first that is the same file, or has the same bytes.

    The copy of a blank image counts only if it also has its name, as all do with ``by_name_only``.
    """
    first = np.arange(len(paths)) if by_name_only else first_identical(paths)
    by_path: dict[str, int] = {}
    by_stem: dict[str, int] = {}
    for position, path in enumerate(paths):
        twin = by_stem.setdefault(stem_of(path), position)
        try:
            if twin != position and have_same_bytes(paths[twin], path):
                first[position] = first[twin]
        except OSError as error:  # a missing file is reported when its split is read
            note_error(error)
        first[position] = first[by_path.setdefault(path, position)]
    return first


def link_groups(paths: Sequence[str], groups: np.ndarray | None) -> Links:
    """Link the files of each of the `named_groups`, and identical files. None finds the groups."""
    if groups is None:
        return link_files(paths)
    _, first, number = np.unique(groups, return_index=True, return_inverse=True)
    ones = np.concatenate([first_identical(paths), first[number]])
    others = np.tile(np.arange(len(paths)), 2)
    relations = np.repeat([Relation.IDENTICAL, Relation.SERIES], len(paths))
    is_pair = ones != others
    return Links(len(paths), np.column_stack([ones, others])[is_pair], relations[is_pair])
