"""Refusing arrays in a target that should have followed the image or the boxes."""

import re
from collections.abc import Iterator

from lit_collate.inputs.key_names import BOX_KEYS, LABEL_KEYS
from lit_collate.problems import Code
from lit_collate.structures.sample import Sample

FIELDS_MISALIGNED = Code(
    "fields-misaligned",
    "error",
    meaning="The image or the boxes are moved, reordered or filtered, and an array of the target "
    "that belongs to them is not.",
    fix="Name per-box fields in `per_box=`, and move and index them with the boxes.",
)

_READ_BY_FORMS = (*BOX_KEYS, *LABEL_KEYS)
"""A sample's form may have read these, and left the originals in the target."""
_OF_THE_IMAGE = re.compile("size|shape|scale|ratio|pad|hw|wh|image|img|im_|cam", re.IGNORECASE)
"""Words in the names of arrays that describe a whole image, such as ``orig_size``."""
_KEEP = "To keep it as it is, wrap it in a list."


def image_sized(sample: Sample) -> Iterator[str]:
    """The names in ``meta`` of arrays that have a value for each pixel."""
    return (name for name, shape in _arrays(sample) if sample.size in (shape[-2:], shape[:2]))


def unmoved_error(sample: Sample, name: str) -> Exception:
    ref = sample.ref()
    return FIELDS_MISALIGNED.exception(
        f"{ref} has {name!r}, an array of its image's size, which would stay behind when the "
        'augmentation moves the image. Give masks under "masks", one per box; or pass it as a '
        f"tv_tensors.Mask through v2 transforms; or pass augment=Augment(flip=0). {_KEEP}",
        ref,
    )


class RowWatch:
    """Finds the arrays in ``meta`` that have a row for each box, over all batches of a loader.

    Such an array is as long as the boxes in every sample. But so is a size in all images with two
    boxes, and an id in those with one. Those count only once they have had two different lengths.
    """

    def __init__(self) -> None:
        self._lengths: dict[str, set[int]] = {}
        self._per_image: set[str] = set()

    def add(self, sample: Sample) -> None:
        for name, shape in _arrays(sample):
            if shape[0] == _given_boxes(sample):
                self._lengths.setdefault(name, set()).add(shape[0])
            else:
                self._per_image.add(name)

    def check(self, sample: Sample) -> None:
        """Refuse such an array if boxes were dropped or added, and its rows were not."""
        if not self._lengths:
            return
        for name, shape in _arrays(sample):
            if self._is_per_box(name) and shape[0] != len(sample.boxes):
                ref = sample.ref()
                raise FIELDS_MISALIGNED.exception(
                    f"{ref} has {name!r}, with a row for each box, which does not follow when "
                    f"boxes are dropped or added. Pass per_box=[{name!r}]. {_KEEP}",
                    ref,
                )

    def _is_per_box(self, name: str) -> bool:
        if name in self._per_image or not (lengths := self._lengths.get(name)):
            return False
        return len(lengths) > 1 or (lengths != {1} and not _OF_THE_IMAGE.search(name))


def _arrays(sample: Sample) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each array in ``meta`` that the sample's form has not read."""
    for name, value in sample.meta.items():
        if not (shape := getattr(value, "shape", ())):
            continue
        if name not in _READ_BY_FORMS and not (name == "mask" and "masks" in sample.fields):
            yield name, tuple(shape)


def _given_boxes(sample: Sample) -> int:
    changes = sample.record.changes
    return len(sample.boxes) + sum(changes.values()) - changes.get("clipped", 0)
