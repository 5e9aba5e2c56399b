"""Auditing a dataset: choosing between the audit of files, of a Dataset and of a loader."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lit_collate.checks.audit_files import audit_index
from lit_collate.checks.audit_samples import audit_dataset, audit_loader
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.report import Report
from lit_collate.io.dataset import index_subset
from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.io.read import ReadOptions, read_index
from lit_collate.problems import INVALID_ARGUMENT, DatasetError
from lit_collate.structures.classes import CLASSES_DIFFER
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import AnyDataset


def audit(
    source: str | os.PathLike[str] | AnyDataset,
    size: SizeLike | None = None,
    *,
    ignore: Collection[str] = (),
    **options: Any,
) -> Report:
    """Decode every image and check every box. It only reads, and reports instead of raising.

    Args:
        source: a path as for `read_dataset`, a Dataset or a DataLoader.
        size: count the boxes that fall under 2 px when letterboxed to this size.
        ignore: the codes to leave out of the report.
        options: for a path, those of `read_dataset`. For a Dataset, ``box_format``, ``keys``,
            ``classes``, ``rename``, ``exif``, ``per_box`` and ``skip_none``, as in the collate.
            For a DataLoader, ``box_format``. Both also take ``first_label``.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> report = lc.audit(path, size=320)
        >>> report.ok, report.images
        (True, 16)
    """
    checks = CheckOptions.of(size=size, ignore=ignore)
    report = _audit(source, checks, options)
    return replace(report, problems=[p for p in report.problems if p.code not in checks.ignore])


def _audit(source: object, checks: CheckOptions, options: dict[str, Any]) -> Report:
    if isinstance(source, str | os.PathLike):
        try:
            index = read_index(source, ReadOptions(**{**options, "on_bad_file": "skip"}))
        except DatasetError as error:
            code = CLASSES_DIFFER if error.code == CLASSES_DIFFER.name else UNREADABLE_DATASET
            return Report(os.fspath(source), problems=[code.error(error.reason)])
        return audit_index(index, np.arange(len(index)), checks.size)
    if (images := index_subset(source)) is not None:
        _refuse(options, source)
        return audit_index(images.index, images.rows, checks.size)
    first_label, box_format = options.pop("first_label", 1), options.pop("box_format", None)
    checks = CheckOptions.of(None, checks.size, first_label, box_format, checks.ignore)
    if isinstance(source, DataLoader) or hasattr(source, "one_batch"):
        _refuse(options, source)
        return audit_loader(source, checks)
    _refuse(options.keys() - {"keys", "classes", "rename", "exif", "per_box", "skip_none"}, source)
    return audit_dataset(source, checks, options)


def _refuse(options: Collection[str], source: object) -> None:
    if options:
        raise INVALID_ARGUMENT.exception(
            f"The audit of a {type(source).__name__} does not take {sorted(options)}. "
            "Leave them out, or audit a DataLoader whose collate has them.",
            kind=TypeError,
        )
