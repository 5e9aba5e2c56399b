"""Converting what a dataset gives to a `Sample`. This checks structure, not coordinates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from PIL import Image
from torch import Tensor

from lit_collate.inputs.annotations import parse_boxes, parse_field, parse_labels
from lit_collate.inputs.key_paths import split_by_keys
from lit_collate.inputs.sample_forms import ImageFile, SampleParts, split_sample
from lit_collate.inputs.unread import note_unread_boxes
from lit_collate.io.images import apply_exif_rule, open_file
from lit_collate.io.index.findings import WRONG_SIZE
from lit_collate.problems import Problem, SampleRef, check_choice, plural
from lit_collate.structures.arrays import UNREADABLE_SAMPLE, as_names
from lit_collate.structures.carrier import RECORD_KEY, find_record
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    UNUSED,
    Classes,
    is_background,
    labels_of_names,
    relabel,
    with_background,
)
from lit_collate.structures.fields import BOX_FIELDS
from lit_collate.structures.geometry import Size
from lit_collate.structures.notes import find_note
from lit_collate.structures.pixels import as_chw
from lit_collate.structures.record import SampleRecord, plain_id
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.types import BOX_FORMATS, BoxFormat, ExifRule

_NEED_PARSING = frozenset((*BOX_FIELDS, RECORD_KEY))
_READY_TYPES = (np.dtype(np.float32), np.dtype(np.int64), 1)


@dataclass(eq=False, kw_only=True)
class ParseOptions:
    """The options for reading a sample. `DetectionCollate` describes each."""

    box_format: BoxFormat | None = None
    per_box: Sequence[str] = ()
    keys: Mapping[str, str] | None = None
    classes: Sequence[str] | None = None
    exif: ExifRule = "auto"
    classes_are_strict: bool = True
    """False for names that were not given as ``classes=``, and may only rename the labels."""

    def __post_init__(self) -> None:
        check_choice("box_format", self.box_format, (None, *BOX_FORMATS))
        check_choice("exif", self.exif, get_args(ExifRule))
        self.per_box = (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box)
        if self.classes is not None and self.classes_are_strict:
            self.classes = with_background(self.classes)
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
    classes: Classes | None = None
    """Its dataset's classes, if its labels are to be matched by name to the classes in use."""
    counts_from_zero: bool = False
    id: object = None
    declared_size: Size | None = None


def parse_sample(raw: object, options: ParseOptions, position: int | None = None) -> Sample:
    """Read a sample in any known form, or by the paths of ``options.keys``."""
    if isinstance(raw, Sample):
        return raw
    if isinstance(raw, DatasetSample):
        return _parse_dataset_sample(raw, options, position)
    sample = _parse_ready(raw) if options.is_plain else None
    if sample is None:
        sample = parse_parts(split_parts(raw, options.keys, position), options, position)
    own, classes = sample.record.classes, options.classes
    if own is None or classes is None:
        _check_labels_have_names(sample, options, position)
    elif own != classes and (options.classes_are_strict or set(own[1:]) <= set(classes)):
        _match_classes(sample, own, tuple(classes), position)
    return sample


def split_parts(raw: object, keys: Mapping[str, str] | None, position: int | None) -> SampleParts:
    """Split a sample by ``keys``, or by its own form if there are none."""
    if raw is None:
        raise UNREADABLE_SAMPLE.exception(
            f"{SampleRef(position)} is None. To leave such samples out, pass skip_none=True.",
            SampleRef(position),
        )
    return split_by_keys(raw, keys, position) if keys else split_sample(raw, position)


def _parse_dataset_sample(
    given: DatasetSample, options: ParseOptions, position: int | None
) -> Sample:
    if isinstance(given.raw, Sample):
        sample, is_matched = given.raw, False
    else:
        parts = split_parts(given.raw, options.keys, position)
        if given.id is not None:
            parts.target.setdefault("image_id", given.id)
        parts.declared_size = parts.declared_size or given.declared_size
        labels = parts.target.get("labels")
        is_matched = as_names(labels) is not None
        if given.counts_from_zero and RECORD_KEY not in parts.target:
            parts.counts_from_zero = True
        sample = parse_parts(parts, options, position)
    if given.classes is not None and options.classes is not None and not is_matched:
        _match_classes(sample, given.classes, tuple(options.classes), position)
    elif not isinstance(given.raw, Sample):
        _check_labels_have_names(sample, options, position)
    return sample


def _check_labels_have_names(sample: Sample, options: ParseOptions, position: int | None) -> None:
    if not options.classes:
        return
    first, top = int(is_background(options.classes[0])), len(options.classes) - 1
    for label in sample.labels.tolist():
        if not first <= label <= top:
            ref = sample.ref(position)
            if options.classes_are_strict:
                raise CLASSES_DIFFER.exception(
                    f"{ref} has the label {label}, and classes= names the labels from 1 to {top}. "
                    "Number them in that order, or give them as names. In fastai 0 is padding, and "
                    "elsewhere the background.",
                    ref,
                )
            sample.record.warn(
                CLASSES_DIFFER.warning(
                    f"{ref} has the label {label}, and the classes in use name the labels from 1 "
                    f"to {top}. List the background first, and number the labels of every split "
                    "from 1.",
                    ref,
                    cause="outside the names",
                )
            )
            return
        if options.classes_are_strict and options.classes[label].startswith(UNUSED):
            ref, name = sample.ref(position), options.classes[label]
            raise CLASSES_DIFFER.exception(
                f"{ref} has the label {label}, which classes= names {name!r}: no class has it. "
                "classes= seems to be a model's, and not the data's own. A Dataset of your own "
                "must then give its labels as names, or list their names in its attribute "
                "classes, background first.",
                ref,
            )


def _match_classes(sample: Sample, own: Classes, classes: Classes, position: int | None) -> None:
    record, ref = sample.record, sample.ref(position)
    sample.labels = relabel(sample.labels, own, classes, ref)
    record.classes = None
    if (truth := record.ground_truth) is not None:  # a SquareResize in the dataset has kept it
        record.ground_truth = {**truth, "labels": relabel(truth["labels"], own, classes, ref)}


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
        record.classes = _classes_of(labels)
        return Sample(image, (height, width), box_rows, label_rows, {}, meta, record)
    return None


def parse_parts(parts: SampleParts, options: ParseOptions, position: int | None = None) -> Sample:
    """Convert and check the parts of a sample."""
    meta = dict(parts.target)
    ref = SampleRef(position, plain_id(meta.get("image_id")))
    image, image_warning = _parse_image(parts, options, ref)
    size = image.shape[1], image.shape[2]
    earlier = find_record(meta.pop(RECORD_KEY, None))
    kept_rows = earlier.kept_rows if earlier else None
    own_classes = _classes_of(meta.get("labels"), earlier)
    record = _continue_record(earlier, size)
    record.classes = own_classes
    record.id, record.labelled = ref.id, parts.labelled
    if isinstance(parts.image, ImageFile) and not isinstance(parts.image.file, bytes):
        record.path = str(parts.image.file)
    record.path = record.path or find_note(parts.image, meta.get("boxes")).get("path")
    record.warn(image_warning)
    record.keys_without_boxes = None
    if "boxes" not in meta:
        note_unread_boxes(meta, record, ref)

    box_format = parts.box_format if parts.states_format else options.box_format or parts.box_format
    if earlier is not None:  # a SquareResize has converted them to corners
        box_format = "xyxy"
    boxes = parse_boxes(meta.pop("boxes", None), box_format, size, ref)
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
    for name in (*BOX_FIELDS, *options.per_box):
        given = meta.pop(name, None)
        if given is None and name in options.per_box:
            given = parts.columns.get(name)
        values = None if given is None else parse_field(name, given, sample, kept_rows, ref)
        if values is not None:
            sample.fields[name] = values
    return sample


def _parse_image(
    parts: SampleParts, options: ParseOptions, ref: SampleRef
) -> tuple[Tensor, Problem | None]:
    image, exif, warning = parts.image, options.exif, None
    if isinstance(image, ImageFile):
        exif = "apply" if image.upright and exif == "auto" else exif
        image = open_file(image.file, ref)
    if isinstance(image, Image.Image):
        image, warning = apply_exif_rule(image, exif, parts.declared_size, ref)
    pixels = as_chw(image, ref)
    size = pixels.shape[1], pixels.shape[2]
    if warning is None and parts.declared_size not in (None, size):
        warning = WRONG_SIZE.warning(
            f"{ref} was labelled at a height and width of {parts.declared_size}, and its image "
            f"has {size}. If the dataset's own transform resizes the image, its boxes stay "
            "behind: leave the resize to size=.",
            ref,
            cause="sample",
        )
    return pixels, warning


def _continue_record(earlier: SampleRecord | None, size: Size) -> SampleRecord:
    """Go on with the record of a `SquareResize`, unless the image was resized again after it."""
    if earlier is not None and earlier.geometry is not None and earlier.geometry.canvas == size:
        earlier.kept_rows = earlier.handed_out = None
        return earlier
    return SampleRecord()


def _parse_labels(
    values: object, parts: SampleParts, options: ParseOptions, ref: SampleRef
) -> np.ndarray:
    classes = None if options.classes is None else tuple(options.classes)
    if (names := as_names(values)) is not None:
        if (classes := classes or parts.classes) is None:
            raise UNREADABLE_SAMPLE.exception(
                f"{ref} has labels that are not numbers, e.g. {names[0]!r}. Pass classes=[...] "
                "with every name, in the order of the labels from 1.",
                ref,
            )
        if not is_background(classes[0]):
            classes = (BACKGROUND, *classes)
        return labels_of_names(names, classes, ref)
    labels = parse_labels(values, ref)
    return labels + 1 if parts.counts_from_zero else labels


def _classes_of(labels: object, earlier: SampleRecord | None = None) -> Classes | None:
    """The classes in the labels' record, unless the labels were edited after it was made."""
    record = earlier or find_record(labels)
    return record.classes if record and record.describes({"labels": labels}) else None
