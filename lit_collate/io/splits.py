"""Make a validation split where there is none."""

import hashlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lit_collate.io.locate.paths import folder_of, stem_of
from lit_collate.problems import Code, DatasetError

SEEN_IN_TRAINING = Code(
    "seen-in-training",
    "error",
    meaning="The images to score as held out were, or may have been, trained on.",
    fix="Split the images as in training. The command scores any that you name with `--split`.",
    raises=DatasetError,
)

VAL_SHARE = 0.2


class Splits(NamedTuple):
    rows: dict[str, np.ndarray]
    has_automatic_val: bool
    """Whether ``val`` was taken out of the training images, because the files declare none."""


def complete_splits(
    declared: dict[str, np.ndarray],
    labelled: np.ndarray,
    path_of: Callable[[int], str],
    share: float,
    seed: int,
) -> Splits:
    """Fill in ``train``, ``val`` and ``trainval`` from the rows that are ``labelled``.

    No row of ``train`` is in ``val`` or ``test``.
    """
    splits = {name: rows for name, rows in declared.items() if len(rows)}
    none = np.zeros(0, np.int64)
    for name in ("val", "test") if "train" in splits else ():
        train, held_out = splits["train"], splits.get(name, none)
        if np.isin(train, held_out).all():  # as in a YAML whose val is its train
            splits[name] = held_out[~np.isin(held_out, train)]
        else:
            splits["train"] = train[~np.isin(train, held_out)]
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    if "train" not in splits:
        held_out = np.concatenate([splits.get("val", none), splits.get("test", none)])
        pool = splits.get("trainval", labelled)
        splits["train"] = pool[~np.isin(pool, held_out)]
    if "val" not in splits and "trainval" in splits:
        rest = splits["trainval"][~np.isin(splits["trainval"], splits["train"])]
        if len(rest):
            splits["val"] = rest
    has_automatic_val = "val" not in splits and len(splits["train"]) > 1 and share > 0
    if has_automatic_val:
        pool = splits["train"]
        draws = np.array([_draw(name, seed) for name in _names(list(map(path_of, pool.tolist())))])
        chosen = draws < share
        if chosen.all() and share > 0.5:
            chosen[draws.argmax()] = False
        elif chosen.all() or not chosen.any():
            chosen = np.arange(len(pool)) == draws.argmin()
        splits["train"], splits["val"] = pool[~chosen], pool[chosen]
    if "trainval" not in splits:
        splits["trainval"] = np.union1d(splits["train"], splits.get("val", none))
    return Splits({name: rows for name, rows in splits.items() if len(rows)}, has_automatic_val)


def _names(paths: list[str]) -> list[str]:
    """Name each file by its stem, with its folder if that stem repeats."""
    stems = list(map(stem_of, paths))
    counts = Counter(stems)
    return [s if counts[s] == 1 else f"{folder_of(path)}/{s}" for s, path in zip(stems, paths)]


def _draw(name: str, seed: int) -> float:
    """Hash a name to a number in 0..1, so that adding files moves no image to another split.

    Roboflow's augmented copies of an image share the part before ``.rf.``, and stay together.
    """
    key = f"{seed}:{name.partition('.rf.')[0]}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()) / 2**64
