"""Select one split of an index, as a torch dataset."""

import copy
import logging
import warnings
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset

from lit_collate.io.index.build import OTHER_CLASSES
from lit_collate.io.index.builder import DAMAGED_IMAGES, OnBadFile
from lit_collate.io.index.findings import Fault, Finding, wrong_size
from lit_collate.io.index.index import Index
from lit_collate.io.parallel import map_with_progress
from lit_collate.io.splits import canonical_split
from lit_collate.problems.codes import Code
from lit_collate.problems.errors import DatasetError, DataWarning
from lit_collate.problems.messages import plural, printable
from lit_collate.structures.carrier import attach_records
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import Target

MISSING_SPLIT = Code(
    "missing-split",
    "error",
    meaning="A split is named, and its files are not there.",
    fix="Correct their paths.",
    raises=DatasetError,
)
MISSING_SPLITS = Finding(
    MISSING_SPLIT, "Splits that are named but do not exist", "Correct their paths.", "error"
)

log = logging.getLogger("lit_collate")


@dataclass(frozen=True, eq=False)
class IndexSubset:
    """Some rows of an index, numbered from 0: what the fast path, the cache and the audit read."""

    index: Index
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, i: int) -> str:
        return self.index.path(self.rows[i])

    def decode(
        self,
        i: int,
        target_size: Size | None = None,
        mode: Mode = "letterbox",
        strict: bool = False,
    ) -> tuple[Tensor, Size]:
        """As `Index.decode`, with a warning if the image is not of the size that was declared."""
        index, row = self.index, self.rows[i]
        if not index.paths.text(row):
            raise DatasetError(
                f"The image with the id {index.ids[row]!r} is not in {index.root}. "
                "Put the images beside their annotations.",
                code="missing-image",
            )
        image, size = index.decode(row, target_size, mode, strict)
        self.check_size(i, size)
        return image, size

    def check_size(self, i: int, size: Size) -> None:
        if size != (declared := self.index.size(self.rows.item(i))):
            message = f"{wrong_size(self.path(i), declared, size)}. Its boxes may be misplaced."
            warnings.warn(message, DataWarning, stacklevel=1)

    def target(self, i: int) -> Target:
        index, row = self.index, self.rows[i]
        own = slice(index.offsets[row], index.offsets[row + 1])
        arrays = {"boxes": index.boxes, "labels": index.labels, **index.fields}
        tensors = {name: torch.from_numpy(values[own].copy()) for name, values in arrays.items()}
        return cast(Target, {**tensors, "image_id": index.ids[row]})

    def sample(self, i: int, image: Tensor, size: Size) -> Sample:
        """The annotations of image ``i`` around given pixels, with no detour through tensors."""
        index, row = self.index, self.rows.item(i)
        own = slice(index.offsets.item(row), index.offsets.item(row + 1))
        fields = {name: values[own] for name, values in index.fields.items()}
        record = SampleRecord(index.ids[row], index.path(row), index.labelled.item(row))
        meta: dict[str, object] = {"image_id": record.id}
        return Sample(image, size, index.boxes[own], index.labels[own], fields, meta, record)


class DetectionDataset(Dataset[Any]):
    """Images with their annotations, as `read_dataset` returns them.

    ``ds[i]`` is ``(image, target)``, with a uint8 RGB tensor of ``(3, H, W)``.

    Attributes:
        classes: the name of each label, from ``"__background__"`` on. The same for every split.
        category_ids: the id that this split's files give each label.
        skipped: the message of each file that ``on_bad_file="skip"`` left out.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dataset = lc.read_dataset(path, "val")
        >>> image, target = dataset[0]
        >>> len(image), target["image_id"]
        (3, 'val_0000')
    """

    def __init__(self, index: Index, rows: np.ndarray, skipped: list[str]) -> None:
        self._images = IndexSubset(index, rows)
        self.skipped = skipped
        self.classes, self.category_ids = list(index.classes), index.category_ids_of(rows)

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

    def __getitem__(self, i: int) -> tuple[Tensor, Target] | Tensor:
        image = self._images.decode(i)[0].contiguous()
        if not self._images.index.labelled[self._images.rows[i]]:
            return image
        target = self.target(i)
        if type(self).target is DetectionDataset.target:
            # A collate never sees the dataset, so the labels themselves say what they mean.
            record, labels = SampleRecord(), target["labels"]
            record.classes, record.handed_out = tuple(self.classes), {"labels": labels.clone()}
            attach_records(BatchRecords([record]), labels)
        return image, target

    def path(self, i: int) -> str:
        """An image's file.

        Args:
            i: the image's position in this split.
        """
        return self._images.path(i)

    def target(self, i: int) -> Target:
        """``boxes``, ``labels``, ``image_id`` and the format's flags. Nothing is decoded.

        Args:
            i: the image's position in this split.
        """
        return self._images.target(i)


def index_subset(dataset: object) -> IndexSubset | None:
    """The rows behind a dataset from `read_dataset`. None for any other dataset, and for a
    subclass that gives other samples than those rows hold."""
    if not isinstance(dataset, DetectionDataset):
        return None
    for method in ("__getitem__", "__len__", "target"):
        if getattr(type(dataset), method) is not getattr(DetectionDataset, method):
            return None
    return dataset._images  # noqa: SLF001  (the class is this module's)


def without_subset(dataset: Any) -> Any:
    """A ``Subset`` of a dataset from `read_dataset` as such a dataset. Any other stays as it is."""
    if type(dataset) is not Subset:
        return dataset
    whole = without_subset(dataset.dataset)
    if (images := index_subset(whole)) is None:
        return dataset
    part, positions = copy.copy(whole), [int(i) for i in dataset.indices]
    part._images = IndexSubset(images.index, images.rows[positions])  # noqa: SLF001
    return part


def select_split(
    index: Index, split: str | None, on_bad_file: OnBadFile = "raise"
) -> DetectionDataset:
    """One split as a dataset. Its faults raise or are skipped, and its findings warn, once."""
    rows = _rows_of(index, split, on_bad_file)
    faults = {row: index.faults[row] for row in rows[np.isin(rows, list(index.faults))].tolist()}
    for finding, message in faults.values():
        if finding == OTHER_CLASSES:  # that has an option of its own
            raise finding.code.exception(message)
    if on_bad_file == "skip":
        faults |= _decoding_faults(index, [row for row in rows.tolist() if row not in faults])
    skipped = [message for _, message in faults.values()]
    if skipped and (on_bad_file == "raise" or len(skipped) == len(rows)):
        finding, message = next(iter(faults.values()))
        if len(skipped) > 1:
            message += f" It is one of {len(skipped):,} files at fault."
        if len(skipped) < len(rows):
            message += ' Pass on_bad_file="skip" to leave such files out.'
        raise finding.code.exception(message)
    rows = rows[~np.isin(rows, list(faults))]
    lines = index.findings.concerning(rows).summary()
    if skipped:
        finding, message = next(iter(faults.values()))
        lines.insert(
            0, finding.code.warning(f"{plural(len(skipped), 'file')} skipped, e.g. {message}")
        )
    if lines:
        found = "".join(f"\n  - {printable(str(line))}" for line in lines)
        message = f"While reading {printable(index.root)}:{found}\n`lit-collate check` lists more."
        warnings.warn(DataWarning(message, code=lines[0].code), stacklevel=3)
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


def _decoding_faults(index: Index, rows: list[int]) -> dict[int, Fault]:
    def error_of(row: int) -> str | None:
        try:
            index.decode(row, strict=True)
        except DatasetError as error:
            return error.reason
        return None

    errors = map_with_progress(error_of, rows, "Checking images")
    return {row: Fault(DAMAGED_IMAGES, error) for error, row in zip(errors, rows) if error}
