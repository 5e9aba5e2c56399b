"""Give a dataset the split that a model was trained with, and refuse to score training images."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lit_collate.io.index.index import Index
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.parallel import spread_positions
from lit_collate.io.seen_images import SeenImages, file_key, file_keys
from lit_collate.io.similarity.identical import first_identical, shows_something
from lit_collate.io.split_names import canonical_split
from lit_collate.io.splits import LEFT_OUT_OF_TRAINING, NO_ROWS, SEEN_IN_TRAINING
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import plural, printable

SPLIT_OPTIONS = ("split_seed", "val_share", "group_by")
"""The options that choose an automatic split."""
_FILES_TO_COMPARE = 200


def paths_of(index: Index, rows: np.ndarray) -> Iterator[str]:
    return map(index.path, rows.tolist())


def with_kept_split(index: Index, record: TrainingRecord) -> Index:
    """Keep each image of the model's training on its side. New images follow their groups.

    The result is ``index`` itself where nothing would change.
    """
    if record.has_old_split:
        options = {
            name: record.reading[name] for name in SPLIT_OPTIONS[:2] if name in record.reading
        }
        return replace(index, **options).split_as_in_training(None)
    if not record.seen or not index.has_automatic_val:
        return index
    trained, held_out = record.seen.trained, record.seen.held_out
    keys = file_keys(paths_of(index, index.splits.possible_rows("val")))
    seen = SeenImages(keys & (trained - held_out), keys & (held_out - trained))
    is_divided = "automatic_split" in vars(index)
    if not seen or (
        is_divided and file_keys(paths_of(index, index.splits["val"])) == seen.held_out
    ):
        return index
    return index.split_as_in_training(seen)


def is_dataset_of(record: TrainingRecord, index: Index, if_unknown: bool) -> bool:
    """Whether a model of an earlier release, which stored only paths, was trained on a dataset."""
    paths = record.reading.get("paths") or ()
    if not paths or not all(map(os.path.exists, paths)):
        return if_unknown or os.path.basename(index.root) in map(os.path.basename, paths)
    folders = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    for row in spread_positions(len(index), _FILES_TO_COMPARE):
        then = (os.path.join(folder, index.own_paths.text(row)) for folder in folders)
        if file_key(index.path(row)) in file_keys(then):
            return True
    return False


def seen_in(index: Index, record: TrainingRecord, if_unknown: bool = True) -> SeenImages:
    """The images that a model has seen. For one of an earlier release, they are worked out."""
    if not record.has_old_split or not is_dataset_of(record, index, if_unknown):
        return record.seen
    old = with_kept_split(index, record)
    name = canonical_split((record.reading.get("splits") or {}).get("train") or "train")
    if (
        name == "train"
        and old.has_automatic_val
        and all("val" in one.declared for one in old.folders)
    ):
        name = "trainval"  # its val is its train, and those releases used both
    return SeenImages(file_keys(paths_of(old, old.splits.get(name, NO_ROWS))))


def check_unseen(images: IndexSubset, trained: frozenset[int], advice: str) -> None:
    """Refuse to score as held out the images that were trained on."""
    paths = paths_of(images.index, images.rows) if trained else ()
    seen = [path for path in paths if file_key(path) in trained]
    if example := next(filter(shows_something, seen), None):
        raise SEEN_IN_TRAINING.exception(
            f"The model was trained on {len(seen):,} of the {len(images):,} images to score, such "
            f"as {example}, so their score would be too high. {advice}"
        )


def find_twins(files: Sequence[str], others: Sequence[str]) -> dict[int, str]:
    """Find the positions of the files that are among the others, or have the bytes of one."""
    if not any(files) or not any(others):
        return {}
    paths = [*files, *others]
    same = [paths[first] for first in first_identical(paths)]
    twins = dict(zip(same[len(files) :], others))
    return {i: twins[key] for i, key in enumerate(same[: len(files)]) if key and key in twins}


def warn_of_twins(files: Sequence[str], twins: dict[int, str]) -> None:
    position, twin = next(iter(twins.items()))
    LEFT_OUT_OF_TRAINING.code.warn(
        f"{plural(len(twins), 'image')} left out of training, since the same file or bytes are "
        f"held out, e.g. {printable(files[position])} = {printable(twin)}. Keep each image in "
        "one split."
    )
