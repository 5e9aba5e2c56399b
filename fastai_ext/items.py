"""Between the items of a DataBlock and the pipeline's samples."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from fastai.vision.core import TensorBBox
from PIL import Image
from torch import Tensor

from fastai_ext.convert import plain, size_of, to_pixels
from lit_collate.io.locate.paths import distinct_ids, stem_of
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.carrier import RECORD_KEY, find_records
from lit_collate.structures.geometry import resize_geometry

RawSample = tuple[Tensor, dict[str, object]]


def sample_before_transforms(parts: Sequence[Any], image_id: object) -> RawSample:
    """What the blocks made: boxes are as the getter gave them."""
    image, *annotations = parts
    boxes_follow = not annotations or isinstance(annotations[0], TensorBBox)
    if not isinstance(image, Image.Image | Tensor) or not boxes_follow:
        kinds = [type(part).__name__ for part in parts]
        raise UNREADABLE_SAMPLE.exception(
            f"An item is made of {kinds}. Order the blocks as (ImageBlock, SafeBBoxBlock, "
            "BBoxLblBlock)."
        )
    target = {"image_id": image_id}
    if annotations:
        boxes = annotations[0]
        target |= {"boxes": plain(boxes), **getattr(boxes, "target", {})}
        target["labels"] = _labels(annotations)
    # Only the size counts here, so a stand-in saves converting the pixels.
    return torch.empty(()).expand(1, *size_of(image)), target


def sample_after_transforms(item: Sequence[Any]) -> RawSample:
    """Boxes are in -1..1 by now, and the item holds its origin."""
    image, *annotations = item
    target: dict[str, object] = {"image_id": None}
    if annotations:
        target["boxes"] = to_pixels(annotations[0], size_of(image))
        target["labels"] = _labels(annotations)
    if records := find_records(*item):
        record, canvas = records[0], records.geometries[0].canvas
        if size_of(image) != canvas:  # a user's before_batch has resized it
            record.add_geometry(resize_geometry(canvas, size_of(image), "stretch"))
        target |= {"image_id": record.id, RECORD_KEY: record}
    return image, target


def _labels(annotations: Sequence[Any]) -> object:
    """With no block for labels, every box is of class 1."""
    return annotations[1] if len(annotations) > 1 else [1] * len(annotations[0])


def is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def ids_of_repeated_stems(items: Any) -> dict[str, str]:
    """Ids for those files among the items that cannot be known by their stem."""
    if hasattr(items, "iloc") or not hasattr(items, "__len__"):
        return {}
    paths = [os.fspath(item) for item in items if is_path(item)]
    ids = zip(paths, distinct_ids(paths))
    return {path: key for path, key in ids if key != stem_of(path.replace("\\", "/"))}


def describe_row(dataset: Any, position: int) -> str:
    """A DataFrame's row by its index, and by the file that the getter of its image makes of it."""
    where, value = f"Row {dataset.items.index.tolist()[position]!r}", dataset.items.iloc[position]
    for step in dataset.tls[0].tfms.fs:
        if is_path(value := step(value)):
            return f"{where} of the DataFrame, for {value}"
    return f"{where} of the DataFrame"
