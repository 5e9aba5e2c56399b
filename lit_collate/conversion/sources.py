"""Turn a dataset or predictions into one plain form: images, each with named boxes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from lit_collate.conversion.shapes import predicted_shapes
from lit_collate.evaluation.pairing import flatten_predictions
from lit_collate.inputs.class_matching import match_classes
from lit_collate.inputs.datasets import is_stream, parts_of, places_of
from lit_collate.inputs.labels import SeenLabels
from lit_collate.io.dataset import index_subset
from lit_collate.io.formats.base import FLAGS
from lit_collate.io.images import read_size
from lit_collate.io.index.class_list import OTHER_CLASS
from lit_collate.io.index.findings import NOT_WRITTEN, Finding, Findings
from lit_collate.io.index.shapes import SHAPE_BITS, SHAPE_OPTIONS
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.locate.path_resolver import MISSING_IMAGE
from lit_collate.io.locate.paths import distinct_ids, stem_of
from lit_collate.io.similarity.series import natural_key
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.sources import open_source
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, plural
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.arrays import as_array
from lit_collate.structures.boxes import BoxStatus, classify_boxes, clip_boxes
from lit_collate.structures.carrier import SIZE, SOURCE, path_of
from lit_collate.structures.classes import ClassMap, Rename, check_renamed_exist, normalise_name
from lit_collate.structures.geometry import Size
from lit_collate.structures.results import labels_of, noted_classes, own_names
from lit_collate.structures.sample import COUNT_MISMATCH, Sample
from lit_collate.structures.types import BoxDict, ExifRule

_UNLABELLED = Finding(
    NOT_WRITTEN, "Unlabelled images left out, since they would become background", "Copy them."
)
_NO_AREA = Finding(
    NOT_WRITTEN, "Detections left out for having no area in their image", "There is nothing to fix."
)

_NO_SPLIT = "unassigned"


@dataclass(slots=True)
class SourceImage:
    stem: str
    """The name that its file should get, if that is free. It has folders if stems repeat."""
    content: str | Tensor
    """The absolute path of its file, or its pixels."""
    size: Size
    boxes: np.ndarray
    names: list[str]
    fields: dict[str, np.ndarray]
    exif: ExifRule = "auto"
    splits: tuple[str, ...] = ()
    """The splits that it is in. Its file goes with the first."""
    id: object = None

    def keep_boxes(self, kept: np.ndarray) -> None:
        self.boxes, self.names = self.boxes[kept], list(compress(self.names, kept))
        self.fields = {name: values[kept] for name, values in self.fields.items()}


@dataclass
class Source:
    """What is to be written. A box may have a name that ``classes`` lacks, which then follows."""

    classes: list[str]
    images: Iterable[SourceImage]
    """They are loaded one at a time."""
    count: int | None
    roots: Sequence[str] = ()
    """The folders that a dataset was read from."""
    category_ids: dict[str, int | str | None] = field(default_factory=dict)
    splits: Sequence[str] = ()
    keypoint_names: list[str] | None = None
    flip_pairs: FlipPairs | None = None


def source_of(
    data: object, classes: ClassMap | None, rename: Rename | None, findings: Findings
) -> Source:
    """Open what `write_dataset` is given, with the classes that the options ask for."""
    if all(index_subset(part) is not None for part in parts_of(data)):
        source = _joined([_from_index(subset, findings) for subset in _index_subsets(data)])
        return _with_classes(source, classes, rename)
    if _are_predictions(data):
        nested: Any = [data] if isinstance(data, Mapping) else data
        source = _from_predictions(list(flatten_predictions(nested)), classes, rename, findings)
        return _with_classes(source, classes, rename)
    return _from_dataset(data, classes, rename, findings)


def _with_classes(source: Source, classes: ClassMap | None, rename: Rename | None) -> Source:
    if classes is None and not rename:
        return source
    own, new_names = ClassMap(tuple(source.classes), 0), rename or {}
    check_renamed_exist(rename, own, " and ".join(source.roots) or "the predictions")

    def renamed(image: SourceImage) -> SourceImage:
        image.names = [new_names.get(name, name) or "" for name in image.names]
        image.keep_boxes(np.array([bool(name) for name in image.names], bool))
        for name in image.names:
            if classes is not None and name not in classes:
                unknown = classes.describe_unknown(name)
                raise OTHER_CLASS.exception(f"{image.content} has the class {unknown}")
        return image

    final = own.renamed(rename) if classes is None else classes
    return replace(source, classes=final.classes, images=map(renamed, source.images))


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
                    image.splits = (_NO_SPLIT,)
                yield image

    classes = dict.fromkeys(name for source in sources for name in source.classes)
    count = sum(source.count or 0 for source in sources)
    roots = sorted({root for source in sources for root in source.roots})
    joined = Source(list(classes), images(), count, roots, splits=sorted({*splits, _NO_SPLIT}))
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


def _from_index(subset: IndexSubset, findings: Findings) -> Source:
    index, is_labelled = subset.index, subset.index.labelled[subset.rows]
    left_out = subset.rows[~is_labelled].tolist()
    findings.add_many(_UNLABELLED, left_out, map(index.path, left_out))
    labelled = IndexSubset(index, subset.rows[is_labelled])
    rows, splits = labelled.rows.tolist(), _splits(labelled)
    if missing := [row for row in rows if not index.paths.text(row)]:
        raise MISSING_IMAGE.exception(
            f"The image with the id {index.ids[missing[0]]!r} is not in {index.root}. Read the "
            "dataset with images=, so that its images can be written too."
        )
    paths = list(map(index.path, rows))
    _count_unread_shapes(labelled, findings)

    def images() -> Iterator[SourceImage]:
        for row, path, stem, split in zip(rows, paths, distinct_ids(paths), splits):
            own = index.boxes_of(row)
            names = [index.classes[label] for label in index.labels[own].tolist()]
            fields = index.fields_of(row, own)
            size, boxes = index.size(row), index.boxes[own]
            yield SourceImage(
                stem, path, size, boxes, names, fields, index.exif, split, index.ids[row]
            )

    category_ids = zip(index.classes, index.category_ids_of(labelled.rows))
    own_ids = dict(category_ids) if index.format == "coco" else {}
    all_splits = sorted({split for own in splits for split in own})
    roots = [folder.root for folder in index.folders]
    source = Source(index.classes[1:], images(), len(rows), roots, own_ids, all_splits)
    return replace(source, keypoint_names=index.keypoint_names, flip_pairs=index.flip_pairs)


def _count_unread_shapes(subset: IndexSubset, findings: Findings) -> None:
    """Count the shapes that the files have, and that the dataset was read without."""
    index = subset.index
    owners = np.repeat(np.arange(len(index)), np.diff(index.offsets))
    kinds = index.shape_kinds * np.isin(owners, subset.rows)
    for name, option in SHAPE_OPTIONS.items():
        if name not in index.fields and (name != "masks" or index.masks is None):
            fix = f"Read the dataset with {option}=True, or pass --{option}, to keep them."
            finding = Finding(NOT_WRITTEN, f"Boxes written without their {name}", fix)
            rows = owners[kinds & SHAPE_BITS[name] != 0].tolist()
            findings.add_many(finding, rows, map(index.path, dict.fromkeys(rows)))


def _splits(subset: IndexSubset) -> list[tuple[str, ...]]:
    """Give each image the splits that the files state. An automatic split is not stated."""
    index, rows, given = subset.index, subset.rows, subset.index.splits.given
    is_part_of_pool = np.isin(rows, given.pool).all() and not np.isin(given.pool, rows).all()
    if is_part_of_pool or not any(folder.declared for folder in index.folders):
        return [()] * len(rows)
    # Beside another folder's val, a reader would not make the automatic part again.
    stated = index.splits if "val" in given.rows else given.rows
    names = dict.fromkeys(("val", "test", "train", *stated))
    members = {name: stated[name] for name in names if name in stated and name != "trainval"}
    if len(rows) < np.count_nonzero(index.labelled):
        for name, own in members.items():
            if np.array_equal(rows, own):  # the user read this split, and wants no other
                return [(name,)] * len(rows)
    left_out = {one.row for one in given.left_out}
    sets = {name: set(own.tolist()) for name, own in members.items()}
    return [
        tuple(name for name, own in sets.items() if row in own)
        or ("train" if row in left_out else _NO_SPLIT,)
        for row in rows.tolist()
    ]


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
            fields |= predicted_shapes(one, size, path)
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
                findings.add(_UNLABELLED, f"sample {position}")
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
            yield SourceImage(
                stem, sample.image, sample.size, sample.boxes, names, sample.fields, id=record.id
            )

    source.images = images()
    return source
