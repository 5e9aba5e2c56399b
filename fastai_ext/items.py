"""Turn an item of fastai's ``Datasets`` into a sample of the pipeline, and back.

An *entry* is what the ``Datasets`` lists for an image: a path, a row, a `Record` or anything else.
An *item* is the tuple that the blocks make of it. With a position of None, fastai asks for any one
item, to learn its types.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from fastai.data.core import Datasets
from fastai.data.load import SkipItemException
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import TensorBBox
from fastcore.imports import noop
from fasttransform import retain_type
from PIL import Image
from torch import Tensor

from fastai_ext.batches import AnyImage, Item, plain, size_of, to_pixels
from fastai_ext.fields import attach_fields, checked_fields, fields_of, find_fields
from fastai_ext.records import Record, target_of, to_pil
from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.seeding import seeded
from lit_collate.io.images import apply_exif_rule
from lit_collate.io.locate.paths import distinct_ids, stem_of
from lit_collate.io.parallel import progress_bar
from lit_collate.io.splits import LEFT_OUT_OF_TRAINING
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.loading.sources import read_labels
from lit_collate.loading.tiles import image_sizes
from lit_collate.models.kept_split import find_twins, warn_of_twins
from lit_collate.problems import BatchError, Problem, SampleRef
from lit_collate.structures.arrays import UNREADABLE_SAMPLE
from lit_collate.structures.carrier import RECORD_KEY, attach_records, find_records
from lit_collate.structures.geometry import Size, resize_geometry
from lit_collate.structures.pixels import CHANNEL_COUNTS, as_chw, as_float
from lit_collate.structures.record import BatchRecords, plain_id
from lit_collate.structures.sample import Sample
from lit_collate.structures.types import ExifRule
from lit_collate.structures.warping import move_onto


def prepare_item(
    dataset: Datasets,
    position: int | None,
    seed: int | None,
    run_blocks: Callable[[], Item],
    pipeline: SamplePipeline,
    repeated_ids: Mapping[str, str],
    is_renamed: bool,
) -> Item:
    """Make an item with the blocks, and put it through the box rules and ``augment=``."""
    entries = entries_of(dataset)
    if not _is_data_frame(entries):
        entry = _entry_at(dataset, position)
        ref = SampleRef(position or 0, _id_of(entry, repeated_ids))
        path = os.fspath(entry) if _is_path(entry) else None
        return _prepare(run_blocks(), pipeline, ref, seed, path, is_renamed)
    try:
        ref = SampleRef(id=plain_id(entries.index[position or 0]))
        return _prepare(run_blocks(), pipeline, ref, seed, None, is_renamed)
    except BatchError as error:
        message = f"{_describe_row(dataset, position or 0)}: {error.reason}"
        code = error.code or UNREADABLE_SAMPLE.name
        raise Problem(code, "error", message, sample=error.sample).exception() from None


def _prepare(
    item: Item,
    pipeline: SamplePipeline,
    ref: SampleRef,
    seed: int | None,
    path: str | None,
    is_renamed: bool,
) -> Item:
    target, image = _target_from_blocks(item, ref.id), item[0]
    if isinstance(image, Image.Image):
        upright = apply_exif_rule(image, pipeline.options.exif, None, ref, target.get("boxes"))
        image = image if upright is image else retain_type(upright, image)
    if len(item) == 1:  # there is no getter of boxes for keys to look into
        pipeline.options.keys = None
    # Often only the size matters, and a placeholder saves converting the pixels.
    is_transformed = pipeline.transform is not None or pipeline.options.tiling is not None
    pixels = as_chw(image) if is_transformed else torch.empty(()).expand(1, *size_of(image))
    parsed = parse_sample((pixels, target), pipeline.options, ref.position)
    if is_renamed:  # the vocab gives a dropped class the label 0
        parsed.drop_boxes(parsed.labels == 0, "renamed")
    sample = pipeline.prepare(parsed, ref.position, seed)
    assert isinstance(sample, Sample)
    if is_transformed:
        image = _image_like(image, sample)
    sample.record.path = path
    return sample_to_item(sample, image)[: len(item)] + item[3:]


def _target_from_blocks(item: Item, image_id: object) -> dict[str, object]:
    """The item's target, with the boxes as the getter gave them."""
    boxes_follow = len(item) == 1 or isinstance(item[1], TensorBBox)
    if not isinstance(item[0], AnyImage) or not boxes_follow:
        kinds = [type(part).__name__ for part in item]
        raise UNREADABLE_SAMPLE.exception(
            f"An item is made of {kinds}. Order the blocks as (ImageBlock, SafeBBoxBlock, "
            "BBoxLblBlock)."
        )
    if len(item) == 1:
        return {"image_id": image_id}
    from_getter = getattr(item[1], "target", {})  # `CreateBoxes` keeps it there
    return {"image_id": image_id, "boxes": plain(item[1]), **from_getter, "labels": _labels(item)}


def _labels(item: Item) -> object:
    """With no block for labels, every box is of class 1."""
    return item[2] if len(item) > 2 else [1] * len(item[1])


def _image_like(original: AnyImage, sample: Sample) -> AnyImage:
    """The sample's transformed image, in the type that its block gave."""
    if isinstance(original, Tensor):
        return type(original)(sample.image)
    check_fits_pil(sample)
    return retain_type(to_pil(sample.image).convert(original.mode), original)


def check_fits_pil(sample: Sample, position: int | None = None) -> None:
    """Refuse an image that would lose channels or values as a PIL image."""
    if sample.image.dtype == torch.uint8 and len(sample.image) in CHANNEL_COUNTS:
        return
    low, high = (float(value) for value in as_float(sample.image).aminmax())
    if not (len(sample.image) in CHANNEL_COUNTS and low > -0.01 and high < 1.01):
        ref = sample.ref(position)
        raise UNREADABLE_SAMPLE.exception(
            f"{ref} has an image of {len(sample.image)} channels from {low:.3g} to {high:.3g}, and "
            "fastai's item transforms take only grey or RGB images, as integers or in 0..1. "
            "Rescale it in the dataset, or use batch_tfms in place of item_tfms.",
            ref,
        )


def sample_to_item(sample: Sample, image: AnyImage) -> Item:
    """Make the item that fastai's item transforms get. Its parts carry the sample's record."""
    # A cached image is smaller than the frame of its boxes.
    move_onto(sample, resize_geometry(sample.size, size_of(sample.image), "stretch"))
    sample.drop_crowds()  # an item has no flags. The record has kept them, for mAP
    boxes = TensorBBox(torch.tensor(sample.boxes))
    labels = TensorMultiCategory(torch.tensor(sample.labels))
    attach_records(BatchRecords([sample.record]), image, boxes, labels)
    attach_fields(fields_of([sample], (boxes, labels)), image, boxes, labels)
    return image, boxes, labels


def item_to_sample(item: Item, options: PipelineOptions) -> Sample:
    """Make a sample of an item that has been through the item transforms."""
    image, size = item[0], size_of(item[0])
    target: dict[str, object] = {"image_id": None}
    if len(item) > 1:
        target |= {"boxes": to_pixels(item[1], size), "labels": _labels(item)}
    if records := find_records(*item):
        record, canvas = records[0], records.geometries[0].canvas
        if size != canvas:  # a user's before_batch has resized it
            record.add_geometry(resize_geometry(canvas, size, "stretch"))
        target |= {"image_id": record.id, RECORD_KEY: record}
    sample = parse_sample((image, target), options)
    if len(item) > 1 and (fields := find_fields(*item)):
        (own,) = checked_fields(fields, item[1:3], size, "A step of before_batch")
        sample.fields, sample.flip_pairs = dict(own.rows), own.flip_pairs
    return sample


def entries_of(dataset: Datasets) -> Any:
    """A list or a DataFrame. It is empty for a dataset that is not fastai's."""
    entries = getattr(dataset, "items", ())
    return entries if hasattr(entries, "__len__") else ()


def record_at(dataset: Datasets, position: int | None = 0) -> Record | None:
    """The entry at a position, if it is a `Record` and the dataset is labelled."""
    entry = _entry_at(dataset, position)
    return entry if isinstance(entry, Record) and len(dataset.tls) == 3 else None


def labels_per_item(dataset: Datasets) -> list[list[int]]:
    if (entry := record_at(dataset)) is not None:
        source = entry.source
        pipeline = SamplePipeline(source.options, training=True)
        return read_labels(source.source if source.is_indexed else source, pipeline)
    if len(dataset.tls) < 3:  # with no block for labels, there is one class
        return [[]] * len(dataset)
    return [list(filter(None, labels.tolist())) for labels in dataset.tls[2]]


def sizes_of(dataset: Datasets, exif: ExifRule) -> list[Size]:
    """The size of each image, as the loader rotates it. Those of a DataBlock have to be opened."""
    if record_at(dataset) is not None:
        sources = {entry.source for entry in dataset.items}
        sizes = {source: image_sizes(source.source, source.options) for source in sources}
        return [sizes[entry.source][entry.index] for entry in dataset.items]

    def size_at(position: int) -> Size:
        try:
            image = dataset.tls[0][position]
        except SkipItemException:
            return 1, 1
        is_pil = isinstance(image, Image.Image)
        return size_of(apply_exif_rule(image, exif, None, SampleRef(position)) if is_pil else image)

    with seeded(0):
        return list(map(size_at, progress_bar("Reading sizes", range(len(dataset)), delay=1)))


def identity_of(dataset: Datasets) -> object:
    """What all ranks must agree on: the dataset behind the records, or else the entries."""
    entries = entries_of(dataset)
    if _is_data_frame(entries):
        return list(map(str, entries.index))
    first = _entry_at(dataset, 0)
    return first.source.dataset if isinstance(first, Record) else list(entries)


def ids_of_repeated_stems(dataset: Datasets) -> dict[str, str]:
    """The id of each file whose stem does not tell it from the others, by its path."""
    paths = _paths_of(dataset)
    ids = zip(paths, distinct_ids(paths))
    return {path: key for path, key in ids if key != stem_of(path.replace("\\", "/"))}


def find_repeated_ids(dataset: Datasets) -> dict[str, str]:
    """`ids_of_repeated_stems` for one split. `CreateBoxes` has seen the files of all splits."""
    ids = ids_of_repeated_stems(dataset)
    for boxes_column in getattr(dataset, "tls", ())[1:2]:
        for tfm in boxes_column.tfms.fs:
            if known := getattr(tfm, "repeated_ids", None):
                ids |= {path: known[path] for path in _paths_of(dataset) if path in known}
    return ids


def _id_of(entry: object, repeated_ids: Mapping[str, str]) -> object:
    if isinstance(entry, Record):
        return target_of(entry)["image_id"]
    return repeated_ids.get(os.fspath(entry), Path(entry).stem) if _is_path(entry) else None


def _describe_row(dataset: Datasets, position: int) -> str:
    """Name a DataFrame's row by its index, and by the file that the image's getter gives."""
    where = f"Row {dataset.items.index.tolist()[position]!r} of the DataFrame"
    path = _file_of(dataset, dataset.items.iloc[position])
    return where if path is None else f"{where}, for {path}"


def files_of(dataset: Datasets) -> Iterator[str]:
    """The image files of a DataBlock, as far as its getters give files."""
    entries = entries_of(dataset) if isinstance(dataset, Datasets) else ()
    rows = getattr(entries, "iloc", entries)
    paths = (_file_of(dataset, rows[i]) for i in range(len(entries)))
    return cast(Iterator[str], takewhile(bool, paths))


def not_scored(train: Datasets, scored: Datasets) -> np.ndarray:
    """The positions of a DataBlock's training items whose files are not in another split."""
    files = list(files_of(train))
    twins = find_twins(files, list(files_of(scored)))
    if twins and len(twins) == len(train):
        LEFT_OUT_OF_TRAINING.code.warn(
            "Every training image is also scored, so the score will be too high. Give the "
            "DataBlock a splitter that holds out some images."
        )
        return np.arange(len(train))
    if twins:
        warn_of_twins(files, twins)
    return np.setdiff1d(np.arange(len(train)), list(twins))


def _file_of(dataset: Datasets, entry: object) -> str | None:
    """The last path that an entry becomes before its image is opened."""
    path = None
    for step in (noop, *dataset.tls[0].tfms.fs[:-1]):
        entry = step(entry)
        path = os.fspath(entry) if _is_path(entry) else path
    return path


def _entry_at(dataset: Datasets, position: int | None) -> object:
    entries = entries_of(dataset)
    return entries[position or 0] if len(entries) and not _is_data_frame(entries) else None


def _paths_of(dataset: Datasets) -> list[str]:
    entries = entries_of(dataset)
    return [] if _is_data_frame(entries) else [os.fspath(one) for one in entries if _is_path(one)]


def _is_data_frame(entries: object) -> bool:
    return hasattr(entries, "iloc")


def _is_path(entry: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(entry, str | os.PathLike)
