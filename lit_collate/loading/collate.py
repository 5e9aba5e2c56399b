"""The pipeline as a ``collate_fn``, for a plain DataLoader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, get_args

from torch import Tensor
from torch.utils.data import get_worker_info

from lit_collate.inputs.class_matching import check_numbers_agree
from lit_collate.inputs.datasets import (
    DatasetInfo,
    describe_dataset,
    is_stream,
    parts_of,
    places_of,
)
from lit_collate.inputs.labels import SeenLabels
from lit_collate.inputs.parse import parse_sample
from lit_collate.inputs.seeding import seeded
from lit_collate.io.dataset import index_subset
from lit_collate.io.parallel import spread_positions
from lit_collate.loading.pipeline import PipelineOptions, SamplePipeline
from lit_collate.problems import INVALID_ARGUMENT, check_choice
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.changes import new_warning_scope
from lit_collate.structures.classes import Rename
from lit_collate.structures.geometry import Mode, SizeLike
from lit_collate.structures.normalisation import PerChannel
from lit_collate.structures.targets import Target
from lit_collate.structures.types import BoxFormat, ExifRule, MapDataset, OnBadBox, Output
from lit_collate.transforms.augmentation import (
    AugmentLike,
    checked_augment,
    split_transforms,
)

ImagesAndTargets = tuple[list[Tensor], list[Target]]


@dataclass(eq=False)
class DetectionCollate:
    """A configurable, picklable ``collate_fn`` for images with any number of boxes.

    A sample is ``(image, target_dict)``, ``(image, boxes, labels)``, a dict with an ``image`` key,
    ``(image, anything_else)``, a bare image, or in the form of torchvision's, Hugging Face's,
    TorchGeo's, albumentations' or Detectron2's datasets.

    Each argument is also an attribute. A value that you assign holds from the next batch on.
    Workers that are already running keep their own copy of the collate.

    Args:
        size: resize every image to this; None pads them to the largest in the batch.
        mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
        max_boxes: pad to exactly this many rows, for fixed shapes. More boxes raise.
        box_format: ``xyxy``, ``xywh`` or ``cxcywh``, with a trailing ``n`` for 0..1. None is the
            sample form's own convention, and otherwise ``xyxy``.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or wholly outside boxes.
            Either way a box that exceeds the image is clipped, and one of zero area is dropped.
        per_box: the names of your own per-box fields.
        output: ``"padded"`` for a `DetectionBatch`, ``"torchvision"`` for ``(images, targets)``.
        min_box_size: drop boxes with a side under this many pixels after the resize.
        keys: where a sample in no known form keeps its parts, as dotted paths:
            ``{"image": "px", "boxes": "gt.rects", "labels": "gt.kind"}``.
        classes: the class names, in the order of the labels from 1. Labels that are names, and
            those of datasets that name their classes, are matched to them.
        exif: ``"apply"`` or ``"ignore"`` the EXIF rotation of PIL images. ``"auto"`` goes by the
            size that the sample declares, and otherwise warns and leaves the image as it is.
        skip_none: leave out, and count, samples that are None.
        mean: subtracted from each channel, after the images are made floats in 0..1. Not for
            torchvision's detectors, which normalise their input themselves.
        std: what they are then divided by.
        augment: an `Augment`, or a v2 or albumentations transform, for a training loader. It draws
            from the global generators.
        rename: each old class name's new one, or None to drop that class. Classes that get one
            name are merged. It applies before ``classes``.
        flip_pairs: the positions, from 0, of the keypoints that swap in a mirror, such as
            ``[(1, 2)]``; ``[]`` if none do. None takes those that `read_dataset` found. If they
            are not known, samples with keypoints are not mirrored.

    Example:
        >>> import torch
        >>> from torch.utils.data import DataLoader
        >>> import lit_collate as lc
        >>> dataset = [(torch.zeros(3, 40, 80), [[20, 0, 40, 20]], ["dog"])]
        >>> collate = lc.DetectionCollate(size=32, box_format="xywh", classes=["cat", "dog"])
        >>> batch = next(iter(DataLoader(dataset, collate_fn=collate)))
        >>> batch.boxes, batch.labels
        (tensor([[[ 8.,  0., 24.,  8.]]]), tensor([[2]]))
    """

    size: SizeLike | None = None
    mode: Mode = "letterbox"
    max_boxes: int | None = None
    box_format: BoxFormat | None = None
    on_bad_box: OnBadBox = "raise"
    per_box: Sequence[str] = ()
    output: Output = "padded"
    _: KW_ONLY
    min_box_size: float = 0.0
    keys: Mapping[str, str] | None = None
    classes: Sequence[str] | None = None
    exif: ExifRule = "auto"
    skip_none: bool = False
    mean: PerChannel | None = None
    std: PerChannel | None = None
    augment: AugmentLike | None = None
    rename: Rename | None = None
    flip_pairs: FlipPairs | None = None

    def __post_init__(self) -> None:
        self._warning_scope, self._has_seen_dataset = new_warning_scope(), False
        self._pipeline: SamplePipeline | None = self._build_pipeline()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _SETTINGS:  # checked when next used: mean and std are assigned one by one
            self._pipeline = None

    def __call__(self, samples: Sequence[object]) -> DetectionBatch | ImagesAndTargets:
        batch, options = self.pipeline(samples), self.pipeline.options
        if not self._has_seen_dataset and (worker := get_worker_info()) is not None:
            self._has_seen_dataset = _compare_parts(worker.dataset, worker.num_workers, options)
        if options.rename and options.seen and options.class_map is None:
            options.seen.check_rename(options.rename)  # classes= refuses what is not renamed
        if self.output == "padded":
            return batch
        if get_worker_info() is None:
            return batch.to_torchvision()
        return _ConvertsOnArrival(batch)  # type: ignore[return-value]

    @property
    def pipeline(self) -> SamplePipeline:
        """The pipeline for the current settings.

        :meta private:
        """
        if self._pipeline is None:
            self._pipeline = self._build_pipeline()
        return self._pipeline

    def _build_pipeline(self) -> SamplePipeline:
        check_choice("output", self.output, get_args(Output))
        self.augment = checked_augment(self.augment)
        transform, augment = split_transforms(self.augment)
        if augment is not None and augment.plain_epochs:
            raise INVALID_ARGUMENT.exception(
                "A collate does not know the epoch. For plain_epochs, use a data module."
            )
        options = PipelineOptions.of(
            self,
            classes=self.classes,
            rename=self.rename,
            augment=augment,
            seen=SeenLabels(),
        )
        # Keep the very tuples and dict that the pipeline reads. An edit in place, such as
        # classes.append(name), then raises or takes effect.
        self.size, self.per_box, self.flip_pairs = options.size, options.per_box, options.flip_pairs
        self.keys, self.classes, self.rename = options.keys, options.classes, options.rename
        if options.normalisation is not None:
            self.mean, self.std = options.normalisation.mean, options.normalisation.std
        return SamplePipeline(
            options, transform=transform, warning_scope=self._warning_scope, follows_split=True
        )


_SETTINGS = frozenset(field.name for field in fields(DetectionCollate))
_LOOKS = 4


def _compare_parts(dataset: Any, workers: int, options: PipelineOptions) -> bool:
    """In a worker, which sees the whole dataset, refuse parts whose labels disagree.

    It returns False while no sample has had numeric labels, so that there is nothing to compare.
    """
    seen, parts = options.seen, list(parts_of(dataset))
    if seen is None or not (seen.bare or seen.classes):
        return False
    if any(hasattr(part, "coco") for part in parts) and not is_stream(dataset):
        _check_labelled_sizes(dataset, options)
    if seen.bare:
        check_numbers_agree([part for part in parts if not index_subset(part)], options)
    # Each worker may get the batches of one folder only, so it loads a few of the others' samples.
    is_one_folder = len(parts) == 1 and index_subset(parts[0]) is not None
    has_positions = not is_stream(dataset) and hasattr(dataset, "__len__")
    if seen.classes and workers > 1 and has_positions and not is_one_folder:
        with seeded(0):
            for i in spread_positions(len(dataset), _LOOKS):
                if (raw := _sample_at(dataset, i)) is not None:
                    parse_sample(raw, options, i)
    return True


def _check_labelled_sizes(dataset: Any, options: PipelineOptions) -> None:
    """Refuse a ``CocoDetection`` whose ``transform`` resizes images. Its samples do not show it."""
    places = places_of(dataset) if hasattr(dataset, "__len__") else []
    with seeded(0):
        for i in spread_positions(len(places), _LOOKS) if places else ():
            part, position = places[i]
            if sizes := describe_dataset(part).sizes:
                raw = DatasetInfo().describe(part[position], size=sizes[position])
                parse_sample(raw, options, i)


def _sample_at(dataset: MapDataset, i: int) -> object:
    try:
        return dataset[i]
    except (LookupError, TypeError):  # its sampler gives other keys than positions
        return None


def detection_collate(samples: Sequence[object]) -> DetectionBatch:
    """A drop-in ``collate_fn``: it pads images to the largest, and boxes to the most.

    Args:
        samples: in any form that `DetectionCollate` takes.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> one_box = torch.zeros(3, 20, 25), {"boxes": [[1, 2, 9, 9]], "labels": [1]}
        >>> no_box = torch.zeros(3, 23, 27), {"boxes": [], "labels": []}
        >>> lc.detection_collate([one_box, no_box])
        DetectionBatch(images=(2, 3, 23, 27) torch.float32, 1 box, extras=[])
    """
    # Every loader shares this function, so it remembers nothing from one batch to the next.
    return SamplePipeline(PipelineOptions(seen=SeenLabels()), follows_split=True)(samples)


class _ConvertsOnArrival:
    """Stands for ``(images, targets)`` in a worker, and becomes that when it is unpickled.

    So the images cross to the main process as one uint8 tensor.
    """

    def __init__(self, batch: DetectionBatch) -> None:
        self.batch = batch

    def __reduce__(self) -> tuple[Callable[..., ImagesAndTargets], tuple[DetectionBatch]]:
        return DetectionBatch.to_torchvision, (self.batch,)

    def __iter__(self) -> Iterator[object]:
        return iter(self.batch.to_torchvision())

    def __getitem__(self, index: int) -> object:
        return self.batch.to_torchvision()[index]
