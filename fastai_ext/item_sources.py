"""What stands behind an item of fastai's ``Datasets``: a record, a file, an id and its labels.

A position of None is how fastai asks for any one item.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastai_ext.items import ids_of_repeated_stems, is_path
from fastai_ext.records import Record, target_of
from lit_collate.loading.pipeline import SamplePipeline
from lit_collate.loading.sources import read_labels


def record_at(dataset: Any, position: int | None) -> Record | None:
    item = _item_at(dataset, position)
    return item if isinstance(item, Record) and len(dataset.tls) == 3 else None


def path_at(dataset: Any, position: int | None) -> str | None:
    item = _item_at(dataset, position)
    return os.fspath(item) if is_path(item) else None


def id_at(dataset: Any, position: int | None, repeated: Mapping[str, str]) -> object:
    if isinstance(item := _item_at(dataset, position), Record):
        return target_of(item)["image_id"]
    path = path_at(dataset, position)
    return None if path is None else repeated.get(path, Path(path).stem)


def repeated_ids(dataset: Any) -> dict[str, str]:
    """Among all of a DataBlock's items, which its getter of boxes has seen; else among these."""
    own = getattr(dataset, "items", ())
    ids = ids_of_repeated_stems(own)
    for column in getattr(dataset, "tls", ())[1:2]:
        for tfm in column.tfms.fs:
            if known := getattr(tfm, "repeated_ids", None):
                paths = (os.fspath(item) for item in own if is_path(item))
                ids |= {path: known[path] for path in paths if path in known}
    return ids


def labels_per_item(dataset: Any) -> list[list[int]]:
    if (record := record_at(dataset, 0)) is not None:
        source = record.source
        pipeline = SamplePipeline(source.options, training=True)
        return read_labels(source.source if source.is_indexed else source, pipeline)
    if len(dataset.tls) < 3:  # with no block for labels, there is one class
        return [[]] * len(dataset)
    return [labels.tolist() for labels in dataset.tls[2]]


def _item_at(dataset: Any, position: int | None) -> Any:
    listed: Any = getattr(dataset, "items", None)
    is_sequence = hasattr(listed, "__len__") and not hasattr(listed, "iloc")
    return listed[position or 0] if is_sequence and len(listed) else None
