"""Converting what a dataset gives to a `Sample`. This checks structure, not coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch import Tensor

from lit_collate.inputs.annotations import (
    other_canvas_problem,
    parse_boxes,
    parse_field,
    parse_labels,
)
from lit_collate.inputs.key_paths import split_by_keys
from lit_collate.inputs.labels import LabelOptions, drop_renamed, labels_of_names, match_numbers
from lit_collate.inputs.sample_forms import ImageFile, SampleParts, split_sample
from lit_collate.inputs.shapes import are_rotated, boxes_of_shapes, rotated_corners
from lit_collate.inputs.unread import note_unread_boxes
from lit_collate.io.images import apply_exif_rule, open_file
from lit_collate.io.index.findings import WRONG_SIZE
from lit_collate.io.index.sizes import is_nearly
from lit_collate.problems import BatchError, SampleRef, check_choice, plural
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_array, as_names
from lit_collate.structures.carrier import (
    CLASSES,
    PATH,
    RECORD_KEY,
    SOURCE,
    STRAY_SPECK,
    find_record,
)
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.fields import BOX_FIELDS
from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import as_chw
from lit_collate.structures.record import SampleRecord, plain_id
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.types import BOX_FORMATS, BoxFormat, ExifRule

_NEED_PARSING = frozenset((*BOX_FIELDS, RECORD_KEY))
_OVERHANG = 1.05
"""How far a box may reach, in sides of its image, and still be taken for that image's."""
_READY_TYPES = (np.dtype(np.float32), np.dtype(np.int64), 1)


@dataclass(eq=False, kw_only=True)
class ParseOptions(LabelOptions):
    """The options for reading a sample. `DetectionCollate` describes each."""

    box_format: BoxFormat | None = None
    per_box: Sequence[str] = ()
    keys: Mapping[str, str] | None = None
    exif: ExifRule = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("box_format", self.box_format, (None, *BOX_FORMATS))
        check_choice("exif", self.exif, get_args(ExifRule))
        self.per_box = (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box)
        if self.keys is not None:
            self.keys = {name: str(path) for name, path in self.keys.items()}
            parts = ("image", "boxes", "labels", "image_id", *BOX_FIELDS, *self.per_box)
            for name in self.keys:
                check_choice("A key of keys", name, parts)

    @property
    def is_plain(self) -> bool:
        """Whether tensors of corners and labels are taken as they are."""
        return self.box_format in (None, "xyxy") and not (self.per_box or self.keys)


@dataclass(slots=True)
class DatasetSample:
    """A raw sample, with the facts about it that only its dataset knows."""

    raw: object
    classes: ClassMap | None = None
    """Its dataset's classes, if its labels are to be matched by name to the classes in use."""
    counts_from_zero: bool = False
    id: object = None
    declared_size: Size | None = None
    unnamed: str | None = None
    """Why its labels are refused if they are bare numbers."""
    listed: tuple[str, ...] | None = None
    """The classes for labels that are names, if no classes are in use."""


def parse_sample(raw: object, options: ParseOptions, position: int | None = None) -> Sample:
    """Read a sample in any known form, or by the paths of ``options.keys``."""
    if isinstance(raw, Sample):
        return raw
    given = raw if isinstance(raw, DatasetSample) else DatasetSample(raw)
    sample = given.raw if isinstance(given.raw, Sample) else None
    if sample is None and options.is_plain and given.id is None and not given.counts_from_zero:
        sample = _parse_ready(given.raw)
    if sample is None:
        sample = parse_and_match(
            _described_parts(given, options, position), options, position, given
        )
    elif given.classes is not None or sample is not given.raw:
        match_numbers(sample, options, sample.ref(position), given.classes, given.unnamed)
    drop_renamed(sample, options)
    return sample


def parse_and_match(
    parts: SampleParts,
    options: ParseOptions,
    position: int | None = None,
    given: DatasetSample | None = None,
) -> Sample:
    """`parse_parts`, with labels of the classes in use. `drop_renamed` is still to run."""
    sample = parse_parts(parts, options, position)
    if as_names(parts.target.get("labels")) is None:
        stated, unnamed = (given.classes, given.unnamed) if given else (None, None)
        match_numbers(sample, options, sample.ref(position), stated, unnamed)
    elif (classes := options.class_map) is not None and classes.first_label == 1:
        sample.record.classes = classes.names
    return sample


def split_parts(raw: object, keys: Mapping[str, str] | None, position: int | None) -> SampleParts:
    """Split a sample by ``keys``, or by its own form if there are none."""
    if raw is None:
        raise UNREADABLE_SAMPLE.exception(
            f"{SampleRef(position)} is None. To leave such samples out, pass skip_none=True.",
            SampleRef(position),
        )
    return split_by_keys(raw, keys, position) if keys else split_sample(raw, position)


def _described_parts(
    given: DatasetSample, options: ParseOptions, position: int | None
) -> SampleParts:
    parts = split_parts(given.raw, options.keys, position)
    if given.id is not None:
        parts.target.setdefault("image_id", given.id)
    if given.declared_size is not None:
        parts.declared_size, parts.has_boxes_as_labelled = given.declared_size, True
    parts.classes = parts.classes or given.listed
    if given.counts_from_zero and RECORD_KEY not in parts.target:
        parts.counts_from_zero = True
    return parts


def _parse_ready(raw: Any) -> Sample | None:
    """Read a sample that needs no conversion, in a third of the time. None for any other."""
    if type(raw) is not tuple:
        return None
    try:
        image, target = raw
        meta = target.copy()
        boxes, labels = meta.pop("boxes"), meta.pop("labels")
        if (type(image), type(boxes), type(labels)) != (Tensor, Tensor, Tensor):
            return None
        channels, height, width = image.shape
        box_rows, label_rows = boxes.numpy(), labels.numpy()
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError):
        return None
    if (
        channels == 3
        and height * width > 0
        and (box_rows.dtype, label_rows.dtype, label_rows.ndim) == _READY_TYPES
        and box_rows.shape == (len(label_rows), 4)
        and _NEED_PARSING.isdisjoint(meta)
    ):
        record = SampleRecord(plain_id(meta.get("image_id")))
        record.classes, record.has_stray_speck = noted_facts(labels)
        return Sample(image, (height, width), box_rows, label_rows, {}, meta, record)
    return None


def parse_parts(parts: SampleParts, options: ParseOptions, position: int | None = None) -> Sample:
    """Convert and check the parts of a sample."""
    meta = dict(parts.target)
    ref = SampleRef(position, plain_id(meta.get("image_id")))
    image = _parse_image(parts, options, ref)
    size = image.shape[1], image.shape[2]
    earlier = find_record(meta.pop(RECORD_KEY, None))
    kept_rows = earlier.kept_rows if earlier else None
    facts = noted_facts(meta.get("labels"), earlier)
    record = _continue_record(earlier, size)
    record.classes, record.has_stray_speck = facts
    record.id, record.labelled = ref.id, parts.labelled
    if isinstance(parts.image, ImageFile) and not isinstance(parts.image.file, bytes):
        record.path = str(parts.image.file)
    record.path = record.path or PATH.find(parts.image, meta.get("boxes"))
    record.source = record.source or SOURCE.find(parts.image, meta.get("boxes"), meta.get("labels"))
    record.keys_without_boxes = None
    rotated: Any = meta.get("boxes")
    if are_rotated(rotated):
        if len(rotated) and tuple(rotated.canvas_size) != size:
            raise other_canvas_problem(ref, tuple(rotated.canvas_size), size).exception()
        meta["corners"] = rotated_corners(meta.pop("boxes"))

    box_format = parts.box_format if parts.states_format else options.box_format or parts.box_format
    if "boxes" not in meta:
        if (extents := boxes_of_shapes(meta, size, ref)) is not None:
            meta["boxes"], box_format = extents, "xyxy"
        else:
            note_unread_boxes(meta, record, ref)
    if earlier is not None:  # a SquareResize has converted them to corners
        box_format = "xyxy"
    boxes = parse_boxes(meta.pop("boxes", None), box_format, size, ref)
    if earlier is None:
        _check_declared_size(parts, boxes, size, ref)
    labels = _parse_labels(meta.pop("labels", None), parts, options, ref)
    if len(labels) != len(boxes):
        by_keys = 'or say where they are with keys={"boxes": ..., "labels": ...}'
        fix = "and filter both with the same mask" if len(labels) else by_keys
        raise COUNT_MISMATCH.exception(
            f"{ref} has {plural(len(boxes), 'box')} and {plural(len(labels), 'label')}. Give one "
            f'label per box, under "boxes" and "labels", {fix}.',
            ref,
        )

    sample = Sample(image, size, boxes, labels, {}, meta, record, box_format=box_format)
    for name in dict.fromkeys((*BOX_FIELDS, *options.per_box)):
        given = meta.pop(name, None)
        if given is None and name in options.per_box:
            given = parts.columns.get(name)
        values = None if given is None else parse_field(name, given, sample, kept_rows, ref)
        if values is not None:
            sample.fields[name] = values
    return sample


def _parse_image(parts: SampleParts, options: ParseOptions, ref: SampleRef) -> Tensor:
    image, exif = parts.image, options.exif
    if isinstance(image, ImageFile):
        exif = "apply" if image.upright and exif == "auto" else exif
        image = open_file(image.file, ref)
    if isinstance(image, Image.Image):
        image = apply_exif_rule(image, exif, parts.declared_size, ref, parts.target.get("boxes"))
    return as_chw(image, ref)


def _check_declared_size(parts: SampleParts, boxes: np.ndarray, size: Size, ref: SampleRef) -> None:
    """Refuse boxes that stayed behind when the dataset resized the image.

    A dataset that moves its boxes too rarely updates the size, so the size alone proves nothing.
    """
    declared = parts.declared_size
    if declared is None or is_nearly(declared, size) or not len(boxes):
        return
    reach = boxes[:, [3, 2]].max(axis=0)
    fit_only_declared = (reach > np.multiply(size, _OVERHANG)).any() and (reach <= declared).all()
    if parts.has_boxes_as_labelled or fit_only_declared:
        raise WRONG_SIZE.exception(
            f"{ref} has boxes for a height and width of {declared}, and its image has {size}. If "
            "the dataset's own transform resizes the image, its boxes stay behind: leave the "
            "resize to size=. Otherwise correct or remove the sample's height and width.",
            ref,
            BatchError,
        )


def _continue_record(earlier: SampleRecord | None, size: Size) -> SampleRecord:
    """Go on with the record of a `SquareResize`, unless the image was resized again after it."""
    if earlier is not None and earlier.geometry is not None and earlier.geometry.canvas == size:
        earlier.kept_rows = earlier.handed_out = None
        return earlier
    return SampleRecord()


def _parse_labels(
    values: object, parts: SampleParts, options: ParseOptions, ref: SampleRef
) -> np.ndarray:
    if (names := as_names(values)) is not None:
        return labels_of_names(names, parts.classes, options, ref)
    labels = parse_labels(values, ref)
    return labels + 1 if parts.counts_from_zero else labels


def noted_facts(
    labels: object, earlier: SampleRecord | None = None
) -> tuple[tuple[str, ...] | None, bool]:
    """The class names and ``has_stray_speck`` that came with the labels, unless they were edited.

    ``earlier`` is the record of a `SquareResize`, which has replaced the labels.
    """
    if earlier is not None:
        if earlier.describes({"labels": labels}):
            return earlier.classes, earlier.has_stray_speck
    elif (noted := CLASSES.find(labels)) is not None:
        names, first_label, values = noted
        if first_label == 1 and values == as_array(labels).tolist():
            return tuple(names), bool(STRAY_SPECK.find(labels))
    return None, False
