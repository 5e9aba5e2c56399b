"""Auditing a dataset: choosing between the audit of files, of a Dataset and of a loader.

Only the last two, and a model, need torch. It is imported once the choice is made.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lit_collate.checks.audit_files import audit_index
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.report import Report
from lit_collate.io.dataset import index_subset, refuse_unused_group_by, without_subset
from lit_collate.io.index.builder import MAX_CLASSES
from lit_collate.io.index.index import Index
from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.io.read import ReadOptions, read_index
from lit_collate.io.split_names import split_of_file, split_of_folder
from lit_collate.problems import INVALID_ARGUMENT, DatasetError
from lit_collate.structures.classes import CLASSES_DIFFER
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.tiling import Tile, check_tile
from lit_collate.structures.types import AnyDataset

if TYPE_CHECKING:
    from lit_collate.checks.label_review import Predictor
    from lit_collate.models.adapters import Detector


def audit(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | AnyDataset,
    size: SizeLike | None = None,
    *,
    tile: Tile = "auto",
    model: "Predictor | Detector | None" = None,
    ignore: Collection[str] = (),
    **options: Any,
) -> Report:
    """Decode every image and check every box. It only reads, and reports instead of raising.

    Args:
        source: a path or a list of paths as for `read_dataset`, a Dataset or a DataLoader.
        size: count the boxes that fall under 2 px when letterboxed to this size.
        tile: as in training. Where images will be cut into tiles, the report says so, and counts
            the boxes at the tiles' scale. "auto" needs ``size``; with ``model``, it means the tiles
            that the model was trained on.
        model: rank the images by how strongly this model contradicts their labels. It is a
            `DetectionModule`, a Learner from ``detection_learner`` or a detector. ``source`` must
            then be paths, or a dataset from `read_dataset`.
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
    check_tile(tile)
    if model is not None:
        from lit_collate.checks.label_review import as_predictor

        model = as_predictor(model)
    report = _audit(source, model, checks, tile, options)
    return replace(report, problems=[p for p in report.problems if p.code not in checks.ignore])


def _audit(
    source: object,
    model: "Predictor | None",
    checks: CheckOptions,
    tile: Tile,
    options: dict[str, Any],
) -> Report:
    if paths := _as_paths(source):
        try:
            index = _read(paths, ReadOptions(**{**options, "on_bad_file": "skip"}))
        except DatasetError as error:
            code = CLASSES_DIFFER if error.code == CLASSES_DIFFER.name else UNREADABLE_DATASET
            return Report(", ".join(paths), problems=[code.error(error.reason)])
        return audit_index(index, np.arange(len(index)), checks.size, tile, model)
    if (images := index_subset(source if model is None else without_subset(source))) is not None:
        _refuse(options, source)
        return audit_index(images.index, images.rows, checks.size, tile, model)
    if model is not None:
        raise INVALID_ARGUMENT.exception(
            f"model= reviews the labels in files, and this is a {type(source).__name__}. Pass its "
            "path, or a dataset from read_dataset. evaluate(...).plot_worst() takes any other.",
            kind=TypeError,
        )
    from torch.utils.data import DataLoader

    from lit_collate.checks.audit_samples import audit_dataset, audit_loader

    first_label, box_format = options.pop("first_label", 1), options.pop("box_format", None)
    checks = CheckOptions.of(None, checks.size, first_label, box_format, checks.ignore)
    side = None if tile == "auto" else int(tile) or None  # "auto" never tiles a user's Dataset
    if isinstance(source, DataLoader) or hasattr(source, "one_batch"):
        _refuse([*options, "tile"] if side else options, source)
        return audit_loader(source, checks)
    _refuse(options.keys() - {"keys", "classes", "rename", "exif", "per_box", "skip_none"}, source)
    return audit_dataset(source, checks, side, options)


def _as_paths(source: object) -> list[str]:
    """Give the paths in a source. There are none in a list of samples."""
    # A subclass of list is a Dataset, whose items may be costly or may raise.
    items = cast(Sequence[object], source) if type(source) in (list, tuple) else [source]
    paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return paths if len(paths) == len(items) else []


def _read(paths: list[str], options: ReadOptions) -> Index:
    """Read the paths together. Where their names tell splits apart, each path is that split."""
    splits = _named_splits(paths)
    index = _join_splits(paths, options) if any(splits) else read_index(paths, options)
    folders = [
        folder._replace(declared={split: folder.rows}) if split and not folder.declared else folder
        for folder, split in zip(index.folders, splits)
    ]
    index = replace(index, folders=folders, val_share=0 if "val" in splits else index.val_share)
    refuse_unused_group_by(index, options.group_by)
    return index


def _named_splits(paths: list[str]) -> list[str | None]:
    """Give the split that each path names, apart from the folders that all the paths have."""
    places = [Path(os.path.abspath(os.path.expanduser(path))) for path in paths]
    shared = len(set.intersection(*({place, *place.parents} for place in places)))
    return [
        (split_of_folder if place.is_dir() else split_of_file)("/".join(place.parts[shared:]))
        for place in places
    ]


def _join_splits(paths: list[str], options: ReadOptions) -> Index:
    """Read the splits of one dataset. Classes that are bare numbers mean the same in each."""
    try:
        return read_index(paths, options)
    except DatasetError as error:
        if error.code != CLASSES_DIFFER.name or options.classes or options.rename:
            raise
        alone = replace(options, group_by="auto")
        names = {name for path in paths for name in read_index(path, alone).classes[1:]}
        if not all(name.isdecimal() and int(name) < MAX_CLASSES for name in names):
            raise
    numbers = range(max(map(int, names)) + 1)
    return read_index(paths, replace(options, classes=list(map(str, numbers))))


def _refuse(options: Collection[str], source: object) -> None:
    if options:
        raise INVALID_ARGUMENT.exception(
            f"The audit of a {type(source).__name__} does not take {sorted(options)}. "
            "Leave them out, or audit a DataLoader whose collate has them.",
            kind=TypeError,
        )
