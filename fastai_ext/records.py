"""The items behind `DetectionDataLoaders.from_path`, and their getters."""

import os
from dataclasses import dataclass

from fastai.vision.core import PILImage
from PIL import Image
from torch import Tensor

from lit_collate.core.pixels import as_chw, rgb_array
from lit_collate.data.images import decode
from lit_collate.loading.sources import IndexSource


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """One image of a dataset."""

    source: IndexSource
    index: int
    threads: int
    """How many threads load its batches, when there are no workers."""

    def __repr__(self) -> str:
        return f"Record({self.source.images.path(self.index)!r})"


def to_pil(image: Tensor) -> PILImage:
    pixels = image.expand(3, -1, -1) if len(image) == 1 else image[:3]
    if pixels.is_floating_point():
        pixels = (pixels * 255).round().clamp(0, 255).byte()
    return PILImage(Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy()))


def open_image(item: object) -> PILImage:
    """A record, a path or an image in any form, read as the training images were."""
    if isinstance(item, Record):
        return to_pil(item.source.images.decode(item.index)[0])
    if isinstance(item, str | os.PathLike):
        return to_pil(decode(os.fspath(item))[0])
    if isinstance(item, Image.Image):
        return PILImage(Image.fromarray(rgb_array(item)))
    return PILImage.create(item) if isinstance(item, bytes) else to_pil(as_chw(item))


# fastai casts a getter's result to its annotation, which must therefore be a plain class.
def target_of(record: Record) -> dict:
    return dict(record.source.images.target(record.index))


def names_of(record: Record) -> list:
    classes = record.source.images.index.classes
    return [classes[label] for label in target_of(record)["labels"].tolist()]
