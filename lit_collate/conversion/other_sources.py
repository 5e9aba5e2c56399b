"""Turn predictions, torch's wrappers and users' own datasets into a `Source`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from lit_collate.conversion.shapes import cannot_write
from lit_collate.conversion.sources import (
    NO_SPLIT,
    UNLABELLED,
    Source,
    SourceImage,
    from_index,
    with_classes,
)
from lit_collate.evaluation.pairing import flatten_predictions
from lit_collate.inputs.class_matching import match_classes
from lit_collate.inputs.datasets import is_stream, parts_of, places_of
from lit_collate.inputs.labels import SeenLabels
from lit_collate.io.dataset import index_subset
from lit_collate.io.formats.base import FLAGS
from lit_collate.io.images import read_size
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.io.index.sizes import is_nearly
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.locate.path_resolver import MISSING_IMAGE
from lit_collate.io.locate.paths import distinct_ids, stem_of
from lit_collate.io.similarity.series import natural_key
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.sources import open_source
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, plural
from lit_collate.structures.arrays import as_array
from lit_collate.structures.boxes import BoxStatus, classify_boxes, clip_boxes
from lit_collate.structures.carrier import SIZE, SOURCE, path_of
from lit_collate.structures.classes import ClassMap, Rename, normalise_name
from lit_collate.structures.geometry import Size
from lit_collate.structures.masks import Patch, mask_rows
from lit_collate.structures.normalisation import IMAGE_RANGE
from lit_collate.structures.pixels import as_float
from lit_collate.structures.results import labels_of, noted_classes, own_names
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.types import BoxDict

_NO_AREA = Finding(
    NOT_WRITTEN, "Detections left out for having no area in their image", "There is nothing to fix."
)


def other_source(
    data: object, classes: ClassMap | None, rename: Rename | None, findings: Findings
) -> Source:
    """Open anything but a dataset from `read_dataset`, with the classes that are asked for."""
    if all(index_subset(part) is not None for part in parts_of(data)):
        source = _joined([from_index(subset, findings) for subset in _index_subsets(data)])
        return with_classes(source, classes, rename)
    if _are_predictions(data):
        nested: Any = [data] if isinstance(data, Mapping) else data
        source = _from_predictions(list(flatten_predictions(nested)), classes, rename, findings)
        return with_classes(source, classes, rename)
    return _from_dataset(data, classes, rename, findings)


def _index_subsets(data: object) -> list[IndexSubset]:
    """Give the images that a Subset or a ConcatDataset takes from each dataset that was read."""
    wholes = {id(part): index_subset(part) for part in parts_of(data)}
    positions: dict[int, list[int]] = {key: [] for key in wholes}
    for part, position in places_of(data):
        positions[id(part)].append(position)
    return [
        replace(whole, rows=whole.rows[positions[key]])
        for key, whole in wholes.items()
        if whole is not None
    ]


def _joined(sources: list[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    splits = {split for source in sources for split in source.splits}

    def images() -> Iterator[SourceImage]:
        for source in sources:
            for image in source.images:
                if splits and not image.splits:
                    image.splits = (NO_SPLIT,)
                yield image

    classes = dict.fromkeys(name for source in sources for name in source.classes)
    count = sum(source.count or 0 for source in sources)
    roots = sorted({root for source in sources for root in source.roots})
    joined = Source(list(classes), images(), count, roots, splits=sorted({*splits, NO_SPLIT}))
    for source in sources:
        joined.keypoint_names = joined.keypoint_names or source.keypoint_names
        joined.flip_pairs = joined.flip_pairs or source.flip_pairs
        if source.keypoint_names not in (None, joined.keypoint_names):
            raise INVALID_ARGUMENT.exception(
                f"The datasets have different keypoints: {joined.keypoint_names} and "
                f"{source.keypoint_names}. Read them together as a list of paths, or write them "
                "apart.",
                kind=DatasetError,
            )
    return joined


def _are_predictions(data: object) -> bool:
    """Whether it is a dict of boxes without its pixels, or lists of those."""
    while isinstance(data, list) and data:
        data = data[0]
    if not isinstance(data, Mapping) or "boxes" not in data or "image" in data:
        return False
    return "scores" in data or path_of(data) is not None


def _from_predictions(
    found: list[BoxDict], classes: ClassMap | None, rename: Rename | None, findings: Findings
) -> Source:
    paths = []
    for position, one in enumerate(found):
        if (path := path_of(one)) is None:
            raise MISSING_IMAGE.exception(
                f"Prediction {position} is not of a file. Predict on paths, or save the image and "
                'give the prediction its file as "path".',
                kind=DatasetError,
            )
        paths.append(os.path.abspath(path))
    names = [_names(one, classes, rename) for one in found]
    maps = dict.fromkeys(filter(None, map(noted_classes, found)))
    known = [name for own in maps for name in own.classes]
    used = sorted({name for own in names for name in own}, key=natural_key)

    def images() -> Iterator[SourceImage]:
        for one, path, stem, own in zip(found, paths, distinct_ids(paths), names):
            source = SOURCE.of(one)
            exif = source.get("exif", "auto") if source else "auto"
            size = read_size(path, exif, SIZE.of(one))
            boxes = clip_boxes(as_array(one["boxes"]).reshape(-1, 4).astype(np.float32), size)
            fields = {name: as_array(one[name]) for name in ("scores", *FLAGS) if name in one}
            fields |= _predicted_shapes(one, size, path)
            lengths = {"labels": len(own)} | {name: len(rows) for name, rows in fields.items()}
            for name, length in lengths.items():
                if length != len(boxes):
                    raise COUNT_MISMATCH.exception(
                        f"The prediction of {path} has {plural(len(boxes), 'box')}, and its "
                        f"{name} has the length {length}. Filter both with the same mask."
                    )
            kept = classify_boxes(boxes, size) == BoxStatus.VALID
            for box in boxes[~kept].tolist():
                findings.add(_NO_AREA, f"{path}: {box}")
            image = SourceImage(stem, path, size, boxes, own, fields, exif)
            image.keep_boxes(kept)
            yield image

    pairs = next((read.get("flip_pairs") for read in map(SOURCE.of, found) if read), None)
    return Source(list(dict.fromkeys([*known, *used])), images(), len(found), flip_pairs=pairs)


def _predicted_shapes(found: Mapping[str, object], size: Size, path: str) -> dict[str, np.ndarray]:
    """Give a prediction's shapes as a sample has them. Masks may also be ``(N, 1, H, W)``."""
    shapes = {name: as_array(found[name]) for name in ("keypoints", "corners") if name in found}
    if "masks" in found:
        masks = as_array(found["masks"])
        masks = masks[:, 0] if masks.ndim == 4 and masks.shape[1] == 1 else masks
        if len(masks) and (masks.ndim != 3 or not is_nearly(masks.shape[1:], size)):
            raise cannot_write(
                f"The prediction of {path} has masks of shape {masks.shape}, and the image is "
                f"{size[1]}x{size[0]}. Give them as (N, H, W), as predict does."
            )
        shapes["masks"] = mask_rows(Patch.of(mask > 0.5) for mask in masks)
    return shapes


def _names(found: BoxDict, classes: ClassMap | None, rename: Rename | None) -> list[str]:
    """Name a prediction's boxes. ``classes`` names the labels that have no names of their own."""
    if (names := own_names(found)) is not None:
        return list(map(normalise_name, names))
    labels = labels_of(found).tolist()
    if own := noted_classes(found):
        return list(map(own.name_of, labels))
    return [
        classes.name_of(label) if classes and str(label) not in (rename or ()) else str(label)
        for label in labels
    ]


def _from_dataset(
    dataset: Any, classes: ClassMap | None, rename: Rename | None, findings: Findings
) -> Source:
    """Load a user's own dataset as the collate would. Its pixels may differ from any file's."""
    match = match_classes({"the dataset": dataset}, None, classes, rename)
    options = PipelineOptions(class_map=match.classes, rename=rename, seen=SeenLabels())
    opened, pipeline = open_source(dataset, options, match=match), SamplePipeline(options)
    count = None if is_stream(opened) else len(opened)
    source = Source(match.classes.classes if match.classes else [], (), count)

    def images() -> Iterator[SourceImage]:
        numbers: set[int] = set()
        samples = opened if count is None else (opened[i] for i in range(count))
        for position, raw in enumerate(samples):
            sample = pipeline.prepare(raw, position)
            if not isinstance(sample, Sample) or not sample.record.labelled:
                findings.add(UNLABELLED, f"sample {position}")
                continue
            record, labels = sample.record, sample.labels.tolist()
            own = match.classes or ClassMap(tuple(record.classes or ()))
            numbers.update(() if own else labels)
            if not match.classes:  # only the samples tell the classes
                source.classes = own.classes or list(map(str, sorted(numbers)))
            stem = stem_of(str(f"{position:06d}" if record.id is None else record.id))
            names = list(map(own.name_of, labels))
            if sample.flip_pairs is not None:
                source.flip_pairs = sample.flip_pairs
            image = _as_pil(sample.image, stem)
            yield SourceImage(
                stem, image, sample.size, sample.boxes, names, sample.fields, id=record.id
            )

    source.images = images()
    return source


def _as_pil(pixels: Tensor, name: str) -> Image.Image:
    if pixels.dtype != torch.uint8:
        values = as_float(pixels).mul(255).round()
        if not 0 <= values.min() <= values.max() <= 255:
            raise IMAGE_RANGE.exception(
                f"The image {name!r} has pixels outside 0..1, which a file cannot hold. Write the "
                "dataset without the transform that normalises it."
            )
        pixels = values.to(torch.uint8)
    return to_pil_image(pixels)
