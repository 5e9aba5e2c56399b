"""Give the images and annotations of an index as tensors. Reading the index needs none."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from lit_collate.io.index.subset import IndexSubset
from lit_collate.structures.boxes import starts_as_speck
from lit_collate.structures.carrier import CLASSES, PATH, SOURCE, STRAY_SPECK
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Mode, Size, TargetSize
from lit_collate.structures.reads import note_read
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.results import note_classes
from lit_collate.structures.sample import Sample
from lit_collate.structures.targets import Target


def image_tensor(pixels: np.ndarray) -> Tensor:
    """View decoded pixels as ``(3, H, W)``."""
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def load_image(
    images: IndexSubset, i: int, target_size: TargetSize | None = None, mode: Mode = "letterbox"
) -> tuple[Tensor, Size]:
    """Decode image ``i``, and give its full size."""
    pixels, size = images.decode(i, target_size, mode)
    return image_tensor(pixels), size


def load_target(
    images: IndexSubset, i: int, with_ignored_regions: bool = True, size: Size | None = None
) -> Target:
    """Give the annotations of image ``i``. ``size`` is that of the decoded image."""
    index, row = images.index, images.rows[i]
    own = index.boxes_of(row) if with_ignored_regions else index.objects_of(row)
    arrays = {"boxes": index.boxes[own], "labels": index.labels[own]}
    for name, rows in index.fields_of(row, own).items():
        arrays[name] = box_field(name).decode(rows, size or index.size(row))
    tensors = {
        name: torch.from_numpy(values if name == "masks" else values.copy())
        for name, values in arrays.items()
    }
    return cast(Target, {**tensors, "image_id": index.ids[row]})


def build_sample(images: IndexSubset, i: int, image: Tensor, size: Size) -> Sample:
    """Build the sample of image ``i`` from its decoded pixels and the index's arrays."""
    index, row = images.index, images.rows.item(i)
    own = index.boxes_of(row)
    fields = index.fields_of(row, own)
    record = SampleRecord(index.ids[row], index.path(row), index.labelled.item(row))
    record.source = images.source
    meta: dict[str, object] = {"image_id": record.id}
    if starts_as_speck(boxes := index.boxes[own]):
        record.has_stray_speck = images.has_ordinary_neighbours(i)
    labels = index.labels[own]
    return Sample(image, size, boxes, labels, fields, meta, record, flip_pairs=index.flip_pairs)


def dataset_item(
    images: IndexSubset,
    i: int,
    classes: Sequence[str],
    own_target: Callable[[int], Target] | None,
) -> tuple[Tensor, Target] | Tensor:
    """Give ``dataset[i]``. ``own_target`` is the ``target`` method of a user's subclass."""
    image, size = load_image(images, i)
    image = image.contiguous()
    PATH.attach(images.path(i), image)
    SOURCE.attach(images.source, image)
    if not images.index.labelled[images.rows[i]]:
        return image
    if own_target is not None:  # it may have given the labels another meaning
        CLASSES.put(None, target := own_target(i))
        return image, target
    # A loop with the user's own collate would train on ignored regions.
    target = dataset_target(images, i, classes, not images.is_for_training, size)
    note_read(classes)
    if starts_as_speck(target["boxes"].numpy()):
        STRAY_SPECK.put(images.has_ordinary_neighbours(i), target)
    return image, target


def dataset_target(
    images: IndexSubset,
    i: int,
    classes: Sequence[str],
    with_ignored_regions: bool = True,
    size: Size | None = None,
) -> Target:
    """Give a target that knows its file, its dataset and its classes."""
    target = load_target(images, i, with_ignored_regions, size)
    PATH.put(images.path(i), target)
    SOURCE.put(images.source, target)
    note_classes(target, classes)
    return target
