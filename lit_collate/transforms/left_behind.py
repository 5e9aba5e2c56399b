"""Refusing arrays in a target that should have followed the image or the boxes."""

from collections.abc import Iterator, Sequence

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
_KEEP = "To keep it as it is, wrap it in a list."


def image_sized(sample: Sample) -> Iterator[str]:
    """The names in ``meta`` of arrays that have a value for each pixel."""
    for name, value in sample.meta.items():
        shape = tuple(getattr(value, "shape", ()))
        is_read = name in _READ_BY_FORMS or (name == "mask" and "masks" in sample.fields)
        if sample.size in (shape[-2:], shape[:2]) and not is_read:
            yield name


def unmoved_error(sample: Sample, name: str) -> Exception:
    ref = sample.ref()
    return FIELDS_MISALIGNED.exception(
        f"{ref} has {name!r}, an array of its image's size, which would stay behind when the "
        'augmentation moves the image. Give masks under "masks", one per box; or pass it as a '
        f"tv_tensors.Mask through v2 transforms; or pass augment=Augment(flip=0). {_KEEP}",
        ref,
    )


def refuse_unfiltered_rows(samples: Sequence[Sample]) -> None:
    """Refuse an array with a row for each box, if boxes were dropped and its rows were not."""
    for sample in samples:
        if sample.record.changes and _given_boxes(sample) != len(sample.boxes):
            refuse_rows_in_meta(sample, samples)


def refuse_rows_in_meta(sample: Sample, batch: Sequence[Sample]) -> None:
    """Refuse an array in ``meta`` that has a row for each box, in every sample that has it."""
    for name in sample.meta if _given_boxes(sample) > 1 else ():
        if name in _READ_BY_FORMS or "size" in str(name) or "shape" in str(name):
            continue
        if name == "mask" and "masks" in sample.fields:
            continue
        if all(_has_row_per_box(one, name) for one in batch if name in one.meta):
            ref = sample.ref()
            raise FIELDS_MISALIGNED.exception(
                f"{ref} has {name!r}, with a row for each box, which would not follow when boxes "
                f"are dropped or added. Pass per_box=[{name!r}]. {_KEEP}",
                ref,
            )


def _has_row_per_box(sample: Sample, name: str) -> bool:
    return tuple(getattr(sample.meta[name], "shape", ()))[:1] == (_given_boxes(sample),)


def _given_boxes(sample: Sample) -> int:
    changes = sample.record.changes
    return len(sample.boxes) + sum(changes.values()) - changes.get("clipped", 0)
