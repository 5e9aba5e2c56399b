"""Turning what a dataset gives into a `Sample`. This checks structure, not coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lit_collate.core.classes import (
    BACKGROUND,
    UNUSED,
    Classes,
    is_background,
    labels_of_names,
    relabel,
)
from lit_collate.core.errors import SampleRef
from lit_collate.core.exif import apply_exif_rule, open_file
from lit_collate.core.fields import BOX_FIELDS
from lit_collate.core.geometry import Size
from lit_collate.core.numbers import as_names
from lit_collate.core.origin import ORIGIN_KEY, Origin, plain_id
from lit_collate.core.parse_options import ParseOptions
from lit_collate.core.parse_values import parse_boxes, parse_field, parse_labels
from lit_collate.core.pixels import as_chw
from lit_collate.core.problems import Problem, batch_error, make_problem
from lit_collate.core.sample import Sample
from lit_collate.core.sample_forms import split_sample
from lit_collate.core.sample_forms.base import ImageFile, SampleParts
from lit_collate.core.sample_forms.keys import describe_keys, split_by_keys
from lit_collate.core.unread_boxes import find_box_like
from lit_collate.core.wording import plural

_NEED_PARSING = frozenset((*BOX_FIELDS, ORIGIN_KEY))
_READY_TYPES = (np.dtype(np.float32), np.dtype(np.int64), 1)
_MISNAMED_BOXES = ("bbox", "bboxes", "box", "bounding_boxes", "gt_boxes")
_CLASSES_ATTRIBUTE = "lit_collate_classes"


@dataclass(slots=True)
class DatasetSample:
    """A raw sample, with what its dataset knows of it and the sample does not say."""

    raw: object
    classes: Classes | None = None
    """What its labels count in, if they are to be matched by name to the classes in use."""
    counts_from_zero: bool = False
    id: object = None
    declared_size: Size | None = None


def mark_classes(labels: Tensor, classes: Classes) -> None:
    """Let labels say what they mean, to a collate that never sees their dataset. The mark holds
    only while they keep these values."""
    setattr(labels, _CLASSES_ATTRIBUTE, (classes, labels.tolist()))


def parse_sample(raw: object, options: ParseOptions, position: int | None = None) -> Sample:
    """Read a sample in any form of the table of forms, or where ``options.keys`` say."""
    if isinstance(raw, Sample):
        return raw
    if isinstance(raw, DatasetSample):
        return _parse_dataset_sample(raw, options, position)
    sample = _parse_ready(raw) if options.is_plain else None
    if sample is None:
        sample = parse_parts(split_parts(raw, options.keys, position), options, position)
    own, classes = sample.origin.classes, options.classes
    if own is None or classes is None:
        _check_labels_have_names(sample, options, position)
    elif own != classes and (options.classes_are_strict or set(own[1:]) <= set(classes)):
        _match_classes(sample, own, tuple(classes), position)
    return sample


def split_parts(raw: object, keys: Mapping[str, str] | None, position: int | None) -> SampleParts:
    if raw is None:
        raise batch_error("unreadable-sample", "none", SampleRef(position))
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
        if given.counts_from_zero and ORIGIN_KEY not in parts.target:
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
            ref, facts = sample.ref(position), {"label": label, "top": top}
            if options.classes_are_strict:
                raise batch_error("classes-differ", "outside classes=", ref, **facts)
            sample.origin.warn(make_problem("classes-differ", "outside the names", ref, **facts))
            return
        if options.classes_are_strict and options.classes[label].startswith(UNUSED):
            ref, name = sample.ref(position), options.classes[label]
            raise batch_error("classes-differ", "unused", ref, label=label, name=name)


def _match_classes(sample: Sample, own: Classes, classes: Classes, position: int | None) -> None:
    origin, ref = sample.origin, sample.ref(position)
    sample.labels = relabel(sample.labels, own, classes, ref)
    origin.classes = None
    if (truth := origin.ground_truth) is not None:  # a SquareResize in the dataset has kept it
        origin.ground_truth = {**truth, "labels": relabel(truth["labels"], own, classes, ref)}


def _parse_ready(raw: Any) -> Sample | None:
    """A sample that needs no conversion, read in a third of the time. None for any other."""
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
        origin = Origin(plain_id(meta.get("image_id")))
        origin.classes = _marked_classes(labels)
        return Sample(image, (height, width), box_rows, label_rows, {}, meta, origin)
    return None


def parse_parts(parts: SampleParts, options: ParseOptions, position: int | None = None) -> Sample:
    """Convert and check the parts of a sample."""
    meta = dict(parts.target)
    ref = SampleRef(position, plain_id(meta.get("image_id")))
    image, image_warning = _parse_image(parts, options, ref)
    size = image.shape[1], image.shape[2]
    earlier: Origin | None = meta.pop(ORIGIN_KEY, None)
    origin = _continue_origin(earlier, size)
    origin.id, origin.labelled = ref.id, parts.labelled
    if isinstance(parts.image, ImageFile) and not isinstance(parts.image.file, bytes):
        origin.path = str(parts.image.file)
    origin.warn(image_warning)
    origin.keys_without_boxes = None
    if "boxes" not in meta:
        _note_unread(meta, origin, ref)

    box_format = parts.box_format if parts.states_format else options.box_format or parts.box_format
    if earlier is not None:  # a SquareResize has made corners of them
        box_format = "xyxy"
    boxes = parse_boxes(meta.pop("boxes", None), box_format, size, ref)
    origin.classes = _marked_classes(meta.get("labels"))
    labels = _parse_labels(meta.pop("labels", None), parts, options, ref)
    if len(labels) != len(boxes):
        counts = {"boxes": plural(len(boxes), "box"), "labels": plural(len(labels), "label")}
        raise batch_error("count-mismatch", "labels" if len(labels) else "no labels", ref, **counts)

    sample = Sample(image, size, boxes, labels, {}, meta, origin, box_format=box_format)
    kept_rows = earlier.kept_rows if earlier else None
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
        warning = make_problem("wrong-size", "sample", ref, declared=parts.declared_size, size=size)
    return pixels, warning


def _continue_origin(earlier: Origin | None, size: Size) -> Origin:
    """A transform's record, unless a later transform has changed the size and so outdated it."""
    if earlier is not None and earlier.geometry is not None and earlier.geometry.canvas == size:
        return earlier.copy()
    return Origin()


def _note_unread(meta: Mapping[str, Any], origin: Origin, ref: SampleRef) -> None:
    """No form found boxes. That is right for a sample that is not for detection."""
    if misnamed := [key for key in _MISNAMED_BOXES if key in meta]:
        raise batch_error("unreadable-sample", "misnamed boxes", ref, key=misnamed[0])
    origin.keys_without_boxes = describe_keys(meta)
    if path := next(find_box_like(meta), None):
        origin.warn(make_problem("boxes-not-read", "looks like boxes", ref, path=path))


def _parse_labels(
    values: object, parts: SampleParts, options: ParseOptions, ref: SampleRef
) -> np.ndarray:
    classes = None if options.classes is None else tuple(options.classes)
    if (names := as_names(values)) is not None:
        if (classes := classes or parts.classes) is None:
            raise batch_error("unreadable-sample", "names", ref, example=names[0])
        if not is_background(classes[0]):
            classes = (BACKGROUND, *classes)
        return labels_of_names(names, classes, ref)
    labels = parse_labels(values, ref)
    return labels + 1 if parts.counts_from_zero else labels


def _marked_classes(labels: Any) -> Classes | None:
    mark = getattr(labels, _CLASSES_ATTRIBUTE, None)
    return mark[0] if mark is not None and mark[1] == labels.tolist() else None
