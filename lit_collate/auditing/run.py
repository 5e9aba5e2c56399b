"""The audit's entry point."""

import os
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lit_collate.auditing.files import audit_index
from lit_collate.auditing.report import Report
from lit_collate.auditing.samples import audit_dataset, audit_loader
from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import SizeLike, as_size
from lit_collate.core.problems import make_problem
from lit_collate.core.types import AnyDataset
from lit_collate.data.dataset import index_subset
from lit_collate.data.options import ReadOptions
from lit_collate.data.read import read_index


def audit(
    source: str | os.PathLike[str] | AnyDataset, size: SizeLike | None = None, **options: Any
) -> Report:
    """Decode every image and check every box. It only reads, and reports instead of raising.

    Args:
        source: a path as for `read_dataset`, a Dataset or a DataLoader.
        size: count the boxes that fall under 2 px when letterboxed to this size.
        options: those of `read_dataset`, for a path.

    Example:
        >>> print(audit("VOCdevkit/VOC2007", size=320))  # doctest: +SKIP
    """
    canvas = None if size is None else as_size(size)
    if isinstance(source, str | os.PathLike):
        try:
            index = read_index(source, ReadOptions(**{**options, "on_bad_file": "skip"}))
        except DatasetError as error:
            problem = make_problem("unreadable-dataset", "files", error=error)
            return Report(os.fspath(source), problems=[problem])
        return audit_index(index, np.arange(len(index)), canvas)
    if options:
        raise TypeError(
            f"The options {list(options)} apply to a path, not to a {type(source).__name__}."
        )
    if (images := index_subset(source)) is not None:
        return audit_index(images.index, images.rows, canvas)
    if isinstance(source, DataLoader) or hasattr(source, "one_batch"):
        return audit_loader(source, canvas)
    return audit_dataset(source, canvas)
