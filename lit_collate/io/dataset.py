"""Select one split of an index, as a dataset. torch is imported with the first sample."""

import copy
import logging
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lit_collate.io.grouping import GroupBy
from lit_collate.io.index.builder import DAMAGED_IMAGES, OnBadFile
from lit_collate.io.index.class_list import (
    DROPPED_CLASSES,
    OTHER_CLASS,
    OTHER_CLASSES,
    TWO_SPELLINGS,
)
from lit_collate.io.index.findings import (
    NO_BOXES,
    Fault,
    Finding,
)
from lit_collate.io.index.given_splits import training_warnings
from lit_collate.io.index.index import Index
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.io.parallel import map_with_progress
from lit_collate.io.split_names import find_split
from lit_collate.io.splits import SEEN_IN_TRAINING
from lit_collate.io.torch_dataset import TorchDataset
from lit_collate.problems import (
    INVALID_ARGUMENT,
    Code,
    DatasetError,
    DataWarning,
    plural,
    printable,
)
from lit_collate.structures.classes import CLASSES_DIFFER

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.data import ConcatDataset, Dataset

    from lit_collate.structures.targets import Target

MISSING_SPLIT = Code(
    "missing-split",
    "error",
    meaning="A split that is asked for, or that the files name, does not exist.",
    fix="Ask for a split that the message lists, or correct the split's path in the YAML.",
    raises=DatasetError,
)
MISSING_SPLITS = Finding(
    MISSING_SPLIT, "Splits that are named but do not exist", "Correct their paths.", "error", 0
)

_TRAINING = ("train", "trainval")

log = logging.getLogger("lit_collate")


class CategoryIds(list[int | str | None]):
    """The id of each label. It also tells a writer their names, and the files' own image ids."""

    def __init__(self, ids: Iterable[int | str | None] = (), index: Index | None = None) -> None:
        super().__init__(ids)
        self.classes = None if index is None else index.classes
        self.image_ids = index.ids if index is not None and "coco" in index.format else ()


class DetectionDataset(TorchDataset):
    """Images with their annotations, as `read_dataset` returns them.

    ``ds[i]`` is ``(image, target)``, with a uint8 RGB tensor of ``(3, H, W)``. It works in
    torch's ``DataLoader``, ``Subset``, ``random_split`` and ``ConcatDataset``.

    Attributes:
        classes: the name of each label, from ``"__background__"`` on. The same for every split.
        category_ids: the id that this split's files give each label.
        skipped: the message of each file that ``on_bad_file="skip"`` left out.
        keypoint_names: the name of each keypoint, or None if the files give none.
        flip_pairs: the keypoints that swap in a mirror, or None if they are not known.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dataset = lc.read_dataset(path, "val")
        >>> image, target = dataset[0]
        >>> len(image), target["image_id"]
        (3, 'val_0000')
    """

    def __init__(
        self, index: Index, rows: np.ndarray, skipped: list[str], is_for_training: bool = False
    ) -> None:
        self._images = IndexSubset(index, rows, is_for_training)
        self.skipped = skipped
        self.keypoint_names, self.flip_pairs = index.keypoint_names, index.flip_pairs
        self.classes = list(index.classes)
        self.category_ids = CategoryIds(index.category_ids_of(rows), index)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        return len(self.classes)

    @property
    def splits(self) -> list[str]:
        """The splits that can be read from the same path."""
        return self._images.index.split_names

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        index = self._images.index
        return f"DetectionDataset({index.root!r}, {index.format}, {len(self)} images)"

    def __add__(self, other: "Dataset[Any]") -> "ConcatDataset[Any]":
        from torch.utils.data import ConcatDataset

        return ConcatDataset([self, other])

    def __getitem__(self, i: int) -> "tuple[Tensor, Target] | Tensor":
        from lit_collate.io.samples import dataset_item

        own_target = None if type(self).target is DetectionDataset.target else self.target
        return dataset_item(self._images, i, self.classes, own_target)

    def path(self, i: int) -> str:
        """Give the path of an image's file.

        Args:
            i: the image's position in this split.
        """
        return self._images.path(i)

    def target(self, i: int) -> "Target":
        """Give an image's ``boxes``, ``labels``, ``image_id`` and the rest, without decoding it.

        Args:
            i: the image's position in this split.
        """
        from lit_collate.io.samples import dataset_target

        return dataset_target(self._images, i, self.classes)


def index_subset(dataset: object) -> IndexSubset | None:
    """Give the rows behind a dataset from `read_dataset`.

    It is None for any other dataset, and for a subclass that overrides how samples are made.
    """
    if not isinstance(dataset, DetectionDataset):
        return None
    for method in ("__getitem__", "__len__", "target"):
        if getattr(type(dataset), method) is not getattr(DetectionDataset, method):
            return None
    return dataset._images  # noqa: SLF001  (the class is this module's)


def without_subset(dataset: Any) -> Any:
    """Turn a ``Subset`` of a `DetectionDataset` into a `DetectionDataset`. Others pass through."""
    from torch.utils.data import Subset

    if type(dataset) is not Subset:
        return dataset
    whole = without_subset(dataset.dataset)
    if (images := index_subset(whole)) is None:
        return dataset
    part, positions = copy.copy(whole), [int(i) for i in dataset.indices]
    part._images = replace(images, rows=images.rows[positions])  # noqa: SLF001
    return part


def select_split(
    index: Index,
    split: str | None,
    on_bad_file: OnBadFile = "raise",
    used: Iterable[str | None] = (),
) -> DetectionDataset:
    """Make a dataset of one split. Its faulty files are raised or skipped.

    ``used`` names the splits that other loaders read, so that they are not reported as unused.
    """
    if spellings := index.findings.get(TWO_SPELLINGS):
        raise CLASSES_DIFFER.exception(spellings.examples[0], kind=DatasetError)
    split = None if split is None else find_split(split, [*index.splits, *index.split_faults])
    rows = _rows_of(index, split, on_bad_file)
    faults = {row: index.faults[row] for row in rows[np.isin(rows, list(index.faults))].tolist()}
    for fault in faults.values():
        if fault.finding == OTHER_CLASSES:  # on_other_class= decides these, not on_bad_file=
            raise OTHER_CLASS.exception(fault.message)
    if on_bad_file == "skip":
        faults |= decoding_faults(index, [row for row in rows.tolist() if row not in faults])
    skipped, rows = list(faults.values()), rows[~np.isin(rows, list(faults))]
    if skipped and (on_bad_file == "raise" or not len(rows)):
        finding, message = skipped[0]
        if len(skipped) > 1:
            message += f" It is one of {len(skipped):,} files at fault."
        if len(rows):
            message += ' Pass on_bad_file="skip" to leave such files out.'
        raise finding.code.exception(message, kind=DatasetError)
    if split is None or split.startswith("train"):
        _refuse_if_no_boxes(index, rows, split)
    _warn_of_findings(index, split, rows, skipped, used)
    return DetectionDataset(index, rows, [fault.message for fault in skipped], split in _TRAINING)


def _refuse_if_no_boxes(index: Index, rows: np.ndarray, split: str | None) -> None:
    """Refuse training images with nothing to learn, whether the files or the options left none."""
    if np.diff(index.offsets)[rows].any():
        return
    if dropped := index.findings.concerning(rows).get(DROPPED_CLASSES):
        where = index.root if split is None else f"the split {split} of {index.root}"
        raise OTHER_CLASS.exception(
            f"Every box of {where} is dropped for its class ({len(dropped.images):,} in all). "
            "Check classes= and rename=. To use these images as background, read them together "
            "with another folder, as a list of paths."
        )
    if split in _TRAINING and index.labelled[rows].any():
        raise NO_BOXES.exception(
            f"The split {split} of {index.root} has {plural(len(rows), 'image')} and no box: its "
            "annotations are all empty, so there is nothing to train on. Export the labels again. "
            "To use these images as background, read them with another folder, or with split=None.",
            kind=DatasetError,
        )


def _warn_of_findings(
    index: Index,
    split: str | None,
    rows: np.ndarray,
    skipped: list[Fault],
    used: Iterable[str | None],
) -> None:
    """Give one warning, with a line for each finding. It has the code of its first line."""
    findings = index.findings.concerning(rows)
    if split is not None:
        index.note_left_out(findings, split)
    lines = findings.summary()
    if split in _TRAINING:
        lines += training_warnings(index, [split, *used])
    if skipped:
        line = f"{plural(len(skipped), 'file')} skipped, e.g. {skipped[0].message}"
        lines.insert(0, skipped[0].finding.code.warning(line))
    if lines:
        found = "".join(f"\n  - {printable(str(line))}" for line in lines)
        message = f"While reading {printable(index.root)}:{found}\n`lit-collate check` lists more."
        warnings.warn(DataWarning(message, code=lines[0].code), stacklevel=4)


def _log_automatic_val(index: Index) -> None:
    rows, note = index.automatic_split
    log.log(
        logging.WARNING if note else logging.INFO,
        "%s has no validation split%s: validating on %s (%d%%). %s",
        printable(index.root),
        " in some of its folders" if len(index.folders) > 1 else "",
        plural(len(rows), "image"),
        round(100 * len(rows) / (len(rows) + len(index.splits["train"]))),
        note or 'val_share= sets how many, and split="trainval" reads both parts.',
    )


def refuse_unused_group_by(index: Index, group_by: GroupBy) -> None:
    """Refuse groups that the user names for a dataset that is not split by them."""
    if group_by not in ("auto", None) and not index.has_automatic_val:
        raise INVALID_ARGUMENT.exception(
            f"group_by={group_by!r} cannot apply, since {index.root} gets no automatic validation "
            f"split. It has {', '.join(index.split_names)}. Leave it out.",
            kind=DatasetError,
        )


def _rows_of(index: Index, name: str | None, on_bad_file: OnBadFile) -> np.ndarray:
    for part in ("train", "val", name) if name in (None, "trainval") else (name,):
        if part in index.split_faults and (on_bad_file == "raise" or part == name):
            raise MISSING_SPLIT.exception(index.split_faults[part])
    if not len(index):
        raise UNREADABLE_DATASET.exception(
            f"The annotations in {index.root} name no images. Export them again."
        )
    if name is None:
        return np.flatnonzero(index.labelled) if index.labelled.any() else np.arange(len(index))
    if name not in index.splits:
        raise MISSING_SPLIT.exception(
            f"{index.root} has no split {name!r}. "
            f"It has {', '.join(index.split_names)}; split=None reads every image. A data module "
            'takes another split for a loader with splits=, as in {"train": "test"}.'
        )
    if index.has_automatic_val and name == "train":
        _log_automatic_val(index)
    if not len(rows := index.splits[name]):
        raise SEEN_IN_TRAINING.exception(
            f"The split {name} of {index.root} is empty, since each image keeps the side that it "
            "had when the model was trained. Read the folder of that training, or new images."
        )
    return rows


def decoding_faults(index: Index, rows: list[int]) -> dict[int, Fault]:
    checked = map_with_progress(index.check_image, rows, "Checking images")
    return {
        row: Fault(DAMAGED_IMAGES, found)
        for found, row in zip(checked, rows)
        if isinstance(found, str)
    }
