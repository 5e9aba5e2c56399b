"""Complete the splits that the files declare, so that no file is both trained on and scored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_collate.io.index.findings import Finding
from lit_collate.problems import Code, DatasetError

SEEN_IN_TRAINING = Code(
    "seen-in-training",
    "error",
    meaning="The images to score as held out were, or may have been, trained on.",
    fix="Split the images as in training. The command scores any that you name with `--split`.",
    raises=DatasetError,
)
LEFT_OUT_OF_TRAINING = Finding.with_own_code(
    "shared-id",
    "Images left out of training, since the same file or bytes are held out",
    "Keep each image in one split.",
)

VAL_SHARE = 0.2
NO_ROWS = np.zeros(0, np.int64)


class Folder(NamedTuple):
    """What the files of one of a dataset's paths say about its splits."""

    rows: np.ndarray
    declared: dict[str, np.ndarray]
    has_missing_val: bool
    """Whether they name a validation split that does not exist. No other takes its place."""
    root: str


class LeftOut(NamedTuple):
    """A row that ``split`` loses, since it is the same file or has the same bytes as ``twin``."""

    row: int
    split: str
    twin: int
    twin_split: str


class GivenSplits(NamedTuple):
    rows: dict[str, np.ndarray]
    """The rows of each split. Those of the pool are still in ``train``."""
    pool: np.ndarray
    """The rows to divide between ``train`` and an automatic ``val``."""
    left_out: list[LeftOut]
    """The rows that are left out of training."""


@dataclass(frozen=True, eq=False)
class Splits(Mapping[str, np.ndarray]):
    """The rows of each split. The pool is divided only when ``train`` or ``val`` is looked up."""

    given: GivenSplits
    automatic_val: Callable[[], np.ndarray]

    def __iter__(self) -> Iterator[str]:
        automatic = ["val"] if len(self.given.pool) else []
        return iter(dict.fromkeys([*self.given.rows, *automatic]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __getitem__(self, name: str) -> np.ndarray:
        rows = self.possible_rows(name)
        if name not in ("train", "val") or not len(self.given.pool):
            return rows
        if name == "train":
            return _without(rows, self.automatic_val())
        return _without(rows, _without(self.given.pool, self.automatic_val()))

    def possible_rows(self, name: str) -> np.ndarray:
        """Give the rows that may be in a split, without dividing the pool."""
        if name == "val" and len(self.given.pool):
            return np.concatenate([self.given.rows.get(name, NO_ROWS), self.given.pool])
        return self.given.rows[name]


def complete_splits(
    folders: Sequence[Folder],
    labelled: np.ndarray,
    identify: Callable[[], np.ndarray],
    share: float,
) -> GivenSplits:
    """Fill in each folder's ``train``, ``val`` and ``trainval``, and join the folders.

    ``identify`` numbers the rows, with one number for the same file or the same bytes. It is
    called only if the files hold out some images.
    """
    holds_out = any(len(one.declared.get(name, ())) for one in folders for name in ("val", "test"))
    same = identify() if holds_out else None
    parts, pools = defaultdict(list), [NO_ROWS]
    for folder in folders:
        own = _fill_in(folder.declared, folder.rows[labelled[folder.rows]], same)
        for name, rows in own.items():
            parts[name].append(rows)
        if "val" not in own and len(own.get("train", ())) > 1 and not folder.has_missing_val:
            pools.append(own["train"])
    splits = {name: np.concatenate(rows) for name, rows in parts.items()}
    left_out = [] if same is None else _leave_out_of_training(splits, same)
    train, pool = splits.get("train", NO_ROWS), np.concatenate(pools)
    pool = pool[np.isin(pool, train)] if share and len(train) > 1 else NO_ROWS
    return GivenSplits(_not_empty(splits), pool, left_out)


def _fill_in(
    declared: dict[str, np.ndarray], labelled: np.ndarray, same: np.ndarray | None
) -> dict[str, np.ndarray]:
    splits = _not_empty(declared)
    for name in ("val", "test"):
        if same is not None and "train" in splits and name in splits:
            train, held_out = same[splits["train"]], same[splits[name]]
            if np.isin(train, held_out).all():  # as in a YAML whose val is its train
                splits[name] = splits[name][~np.isin(held_out, train)]
    splits = _not_empty(splits)
    val, test = splits.get("val", NO_ROWS), splits.get("test", NO_ROWS)
    if "train" not in splits:
        splits["train"] = _without(splits.get("trainval", _without(labelled, test)), val)
    if "val" not in splits and "trainval" in splits:
        splits["val"] = _without(splits["trainval"], splits["train"])
    if "trainval" not in splits:
        splits["trainval"] = np.union1d(splits["train"], val)
    return _not_empty(splits)


def _leave_out_of_training(splits: dict[str, np.ndarray], same: np.ndarray) -> list[LeftOut]:
    """Remove from ``train`` and ``trainval`` the images that they would be scored on."""
    left_out = []
    for name, other in (("train", "val"), ("train", "test"), ("trainval", "test")):
        rows, held_out = splits.get(name, NO_ROWS), splits.get(other, NO_ROWS)
        is_held_out = np.isin(same[rows], same[held_out])
        twins = dict(zip(same[held_out].tolist(), held_out.tolist()))
        left_out += [
            LeftOut(row, name, twins[same[row]], other) for row in rows[is_held_out].tolist()
        ]
        splits[name] = rows[~is_held_out]
    return left_out


def _without(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    return rows[~np.isin(rows, others)]


def _not_empty(splits: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: rows for name, rows in splits.items() if len(rows)}
