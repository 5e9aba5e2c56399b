"""Which of an index's images make a split, and what is said when it is taken."""

import logging
import warnings

import numpy as np

from lit_collate.io.dataset import DetectionDataset
from lit_collate.io.index.index import Index
from lit_collate.io.options import OnBadFile
from lit_collate.io.parallel import map_with_progress
from lit_collate.io.splits import canonical_split
from lit_collate.problems.codes import Code
from lit_collate.problems.errors import DatasetError, DataWarning
from lit_collate.problems.messages import plural, printable

MISSING_SPLIT = Code(
    "missing-split",
    "error",
    meaning="A split is named, and its files are not there.",
    fix="Correct their paths.",
    raises=DatasetError,
)

log = logging.getLogger("lit_collate")


def select_split(
    index: Index, split: str | None, on_bad_file: OnBadFile = "raise"
) -> DetectionDataset:
    """One split as a dataset. Its faults raise or are skipped, and its findings warn, once."""
    rows = _rows_of(index, split, on_bad_file)
    faults = {row: index.faults[row] for row in rows[np.isin(rows, list(index.faults))].tolist()}
    for code, message in faults.values():
        if code == "other-class":  # that has an option of its own
            raise DatasetError(message, code=code)
    if on_bad_file == "skip":
        faults |= _decoding_faults(index, [row for row in rows.tolist() if row not in faults])
    skipped = [message for _, message in faults.values()]
    if skipped and (on_bad_file == "raise" or len(skipped) == len(rows)):
        code, message = next(iter(faults.values()))
        if len(skipped) > 1:
            message += f" It is one of {len(skipped):,} files at fault."
        if len(skipped) < len(rows):
            message += ' Pass on_bad_file="skip" to leave such files out.'
        raise DatasetError(message, code=code)
    rows = rows[~np.isin(rows, list(faults))]
    lines = index.findings.concerning(rows).summary()
    if skipped:
        lines.insert(0, f"{plural(len(skipped), 'file')} skipped, e.g. {skipped[0]}")
    if lines:
        found = "".join(f"\n  - {printable(line)}" for line in lines)
        message = f"While reading {printable(index.root)}:{found}\n`lit-collate check` lists more."
        warnings.warn(message, DataWarning, stacklevel=3)
    return DetectionDataset(index, rows, skipped)


def log_made_val(index: Index) -> None:
    log.warning(
        "%s has no validation split: %s (about %d%%) are set aside as one, by their names. "
        'val_share= sets how many, and split="trainval" reads both parts.',
        printable(index.root),
        plural(len(index.splits["val"]), "image"),
        round(index.val_share * 100),
    )


def _rows_of(index: Index, split: str | None, on_bad_file: OnBadFile) -> np.ndarray:
    name = None if split is None else canonical_split(split)
    for part in ("train", "val", name) if name in (None, "trainval") else (name,):
        if part in index.split_faults and (on_bad_file == "raise" or part == name):
            raise DatasetError(index.split_faults[part], code="missing-split")
    if not len(index):
        raise DatasetError(f"The annotations in {index.root} name no images. Export them again.")
    if name is None:
        return np.flatnonzero(index.labelled) if index.labelled.any() else np.arange(len(index))
    if name not in index.splits:
        raise DatasetError(
            f"{index.root} has no split {split!r}. "
            f"It has {', '.join(index.split_names)}; split=None reads every image."
        )
    if index.is_test_only and name != "test":
        warnings.warn(
            f"{printable(index.root)} has only a test split, and {name} is taken from it. A model "
            "that is trained on it must not be tested on it.",
            DataWarning,
            stacklevel=4,
        )
    if index.has_automatic_val and name == "train":
        log_made_val(index)
    return index.splits[name]


def _decoding_faults(index: Index, rows: list[int]) -> dict[int, tuple[str, str]]:
    def error_of(row: int) -> str | None:
        try:
            index.decode(row, strict=True)
        except DatasetError as error:
            return str(error)
        return None

    errors = map_with_progress(error_of, rows, "Checking images")
    return {row: ("unreadable-image", error) for error, row in zip(errors, rows) if error}
