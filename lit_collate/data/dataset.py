"""A split of an index as a torch data set."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_collate.core.errors import DatasetError, DataWarning
from lit_collate.core.geometry import Size
from lit_collate.core.sample import Sample
from lit_collate.data.findings import wrong_size
from lit_collate.data.images import decode
from lit_collate.data.index import Index


class DetectionDataset(Dataset[Any]):
    """Images with their annotations, as `read_dataset` returns them.

    ``ds[i]`` is ``(image, target)``, with a uint8 RGB tensor of ``(3, H, W)``.

    Attributes:
        classes: the name of each label, from ``"__background__"`` on. The same for every split.
        category_ids: the id that the files give each label.
        skipped: the message of each file that ``on_bad_file="skip"`` left out.
    """

    def __init__(self, index: Index, rows: np.ndarray, skipped: list[str]) -> None:
        self._index, self._rows, self.skipped = index, rows, skipped
        self.classes, self.category_ids = list(index.classes), list(index.category_ids)

    @property
    def num_classes(self) -> int:
        """The number of classes, with the background."""
        return len(self.classes)

    @property
    def splits(self) -> list[str]:
        """The splits that can be read from the same path."""
        return self._index.split_names

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        index = self._index
        return f"DetectionDataset({index.root!r}, {index.format}, {len(self)} images)"

    def __getitem__(self, i: int) -> Any:
        image = self._decode(i)[0].contiguous()
        return (image, self.target(i)) if self._index.labelled else image

    def path(self, i: int) -> str:
        """The file of image ``i``."""
        return self._index.path(self._rows[i])

    def target(self, i: int) -> dict[str, Any]:
        """``boxes``, ``labels``, ``image_id`` and the format's flags. Nothing is decoded."""
        index, row = self._index, self._rows[i]
        rows = slice(index.offsets[row], index.offsets[row + 1])
        arrays = {"boxes": index.boxes, "labels": index.labels, **index.fields}
        target = {name: torch.from_numpy(values[rows].copy()) for name, values in arrays.items()}
        return {**target, "image_id": index.ids[row]}

    def _decode(self, i: int, destined: tuple[Size, str] | None = None) -> tuple[Tensor, Size]:
        if not self._index.paths.text(row := self._rows[i]):
            where = f"The image with the id {self._index.ids[row]!r} is not in {self._index.root}"
            raise DatasetError(f"{where}. Put the images beside their annotations.")
        declared = self._index.size(row)
        image, size = decode(self.path(i), self._index.exif, declared, destined)
        if size != declared:
            message = f"{wrong_size(self.path(i), declared, size)}. Its boxes may be misplaced."
            warnings.warn(message, DataWarning, stacklevel=1)
        return image, size

    def _sample(self, i: int, image: Tensor, size: Size) -> Sample:
        """The annotations of image ``i`` around given pixels, with no detour through tensors."""
        index, row = self._index, int(self._rows[i])
        rows = slice(*index.offsets[row : row + 2].tolist())
        fields = {name: values[rows] for name, values in index.fields.items()}
        meta = {"image_id": index.ids[row]}
        return Sample(
            image, size, index.boxes[rows], index.labels[rows], fields, meta, index.labelled
        )
