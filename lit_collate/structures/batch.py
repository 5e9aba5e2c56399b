"""The padded batch, and its conversions for each family of models."""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, Self, TypedDict, cast, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from lit_collate.problems import INVALID_ARGUMENT, BatchError, SampleRef, check_choice, plural
from lit_collate.structures.carrier import attach_records, find_record
from lit_collate.structures.changes import warn_once
from lit_collate.structures.classes import LABEL_RANGE, ClassMap
from lit_collate.structures.devices import (
    constant,
    cpu_values,
    keep_cpu_values,
    pinned,
    to_cpu,
    to_device,
)
from lit_collate.structures.fields import box_field
from lit_collate.structures.geometry import Size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.pixels import as_float
from lit_collate.structures.record import BatchRecords
from lit_collate.structures.results import note_classes, original_targets
from lit_collate.structures.targets import Prediction, Target
from lit_collate.structures.tile_detection import Detect, detect_in_tiles, one_for_each
from lit_collate.structures.tiling import Tiles
from lit_collate.structures.torch_private import tree_map_only
from lit_collate.structures.transport import dumps_by_value
from lit_collate.structures.types import BOX_FORMATS, MIN_SCORE, BoxDict, BoxFormat, Frame

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_State = tuple[Tensor, dict[str, Tensor], bytes, dict[int, Tiles]]


class DetrInputs(TypedDict):
    pixel_values: Tensor
    pixel_mask: Tensor
    labels: NotRequired[list[dict[str, Tensor]]]


class YoloInputs(TypedDict):
    img: Tensor
    batch_idx: Tensor
    cls: Tensor
    bboxes: Tensor


class DetectionBatch:
    """Images of one size with their boxes, padded to one length. Made by the collate.

    It is a plain class on purpose. Under ``bf16-true`` Lightning casts every float inside a
    dataclass, tuple or mapping before any hook runs, and ``301, 499, 302, 500.5`` would become a
    box of zero height.

    Attributes:
        images: ``(B, C, H, W)``, in the dtype given, except that float64 becomes float32.
        boxes: ``(B, M, 4)`` float32 corners, with ``M >= 1``. Real rows come first; padding is
            zeros.
        labels: ``(B, M)`` int64; padding is -1.
        mask: ``(B, M)`` bool, True for real rows.
        extras: the other per-box fields by name, padded with zeros.
        meta: every other key of the targets, as a list with one value (or None) per image.
        ids: each sample's ``image_id``, or None.
        original_sizes: ``(B, 2)`` heights and widths before the resize.
        labelled: ``(B,)`` bool; False for a bare image, True for one with no objects.
        changes: how many boxes were clipped or dropped on the way, by reason.
        origins: each sample's record, which `restore` reads. It has the sample's ``id``, its file
            as ``path``, and its own ``changes``.
        normalisation: the ``mean`` and ``std``, or None. Images have it once they are floats.
        classes: the name of each label, background first, from the collate or `read_dataset`.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> one_box = torch.zeros(3, 40, 80), [[0, 0, 40, 20]], [1]
        >>> no_box = torch.zeros(3, 9, 9), [], []
        >>> batch = lc.DetectionCollate(size=32)([one_box, no_box])
        >>> images, boxes, labels, mask = batch
        >>> labels.tolist(), mask.tolist()
        ([[1], [-1]], [[True], [False]])
        >>> images, targets = batch.to_torchvision()
        >>> batch.restore(targets)[0]["boxes"]
        tensor([[ 0.,  0., 40., 20.]])
    """

    normalisation: Normalisation | None = None
    classes: Sequence[str] | None = None

    def __init__(
        self,
        images: Tensor,
        boxes: Tensor,
        labels: Tensor,
        mask: Tensor,
        *,
        extras: Mapping[str, Tensor | np.ndarray],
        meta: dict[str, list[Any]],
        ids: list[object],
        original_sizes: Tensor,
        labelled: Tensor,
        changes: dict[str, int],
        origins: BatchRecords,
        warning_scope: str | None = None,
    ) -> None:
        self.images, self.boxes, self.labels, self.mask = images, boxes, labels, mask
        self._extras, self.meta, self.ids = dict(extras), meta, ids
        self.original_sizes, self.labelled, self.changes = original_sizes, labelled, changes
        self.origins, self._warning_scope = origins, warning_scope
        if get_worker_info() is None:
            self._pad_extras()

    @property
    def extras(self) -> dict[str, Tensor]:
        """:meta private:"""
        return self._pad_extras()

    @extras.setter
    def extras(self, extras: dict[str, Tensor]) -> None:
        self._extras = cast(dict[str, Tensor | np.ndarray], extras)

    def _pad_extras(self) -> dict[str, Tensor]:
        """An array holds the rows of all images. They leave a worker so, since masks are small
        until they are padded."""
        for name, rows in self._extras.items():
            if isinstance(rows, np.ndarray):
                size = self.images.shape[2], self.images.shape[3]
                padded = box_field(name).pad(rows, self.mask.numpy(), size)
                self._extras[name] = torch.from_numpy(padded)
        return cast(dict[str, Tensor], self._extras)

    def __len__(self) -> int:
        return self.images.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.images, self.boxes, self.labels, self.mask))

    def __repr__(self) -> str:
        return (
            f"DetectionBatch(images={tuple(self.images.shape)} {self.images.dtype}, "
            f"{plural(int(self.mask.sum()), 'box')}, extras={list(self._extras)})"
        )

    def to(
        self,
        *args: torch.device | torch.dtype | str | int | None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool | None = None,
    ) -> Self:
        """A batch on another device, or with float images (integers are rescaled to 0..1).

        A dtype touches the images only. Copies to a CUDA device are non-blocking unless told
        otherwise, since Lightning does not ask that of custom batches.

        Args:
            args: a device, a dtype or both, as for a tensor.
            device: where every tensor goes, also those in ``meta``.
            dtype: a float dtype for the images.
            non_blocking: whether the copy may run beside other work.
        """
        for value in args:
            if isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, bool):
                non_blocking = value
            elif value is not None:
                device = value
        moved = self._with_tensors(self._tensors())
        if device is not None:
            with torch.inference_mode(False):  # so that later edits of the copies are noticed
                moved = self._with_tensors(to_device(self._tensors(), device, non_blocking))
            for after, before in zip(moved._annotations(), self._annotations()):  # noqa: SLF001
                keep_cpu_values(after, before)
        if dtype is not None and dtype != moved.images.dtype:
            if not dtype.is_floating_point:
                raise INVALID_ARGUMENT.exception(
                    f"A batch's images can be cast to a float dtype, not to {dtype}."
                )
            moved.images = moved._float_images(dtype)  # noqa: SLF001
        return moved

    def pin_memory(self) -> Self:
        """The batch in page-locked memory; a DataLoader with ``pin_memory=True`` calls this."""
        return self._with_tensors(tree_map_only(Tensor, pinned, self._tensors()))

    def to_torchvision(self) -> tuple[list[Tensor], list[Target]]:
        """``(images, targets)`` for ``model(*batch.to_torchvision())``, with no padding."""
        real = cpu_values(self.mask)
        targets: list[dict[str, Any]] = self._unpadded(real)
        handed_out = _real_rows(
            {"boxes": cpu_values(self.boxes), "labels": cpu_values(self.labels)}, real
        )
        for name, values in self.meta.items():
            for target, value in zip(targets, values):
                target[name] = value
        for target, record, own in zip(targets, self.origins.copy(), handed_out):
            record.handed_out = {name: rows.clone() for name, rows in own.items()}
            record.field_names = tuple(self.extras)
            attach_records(BatchRecords([record]), target["labels"])
        return list(self._float_images()), cast(list[Target], targets)

    def to_detr(
        self,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        relative_to: Frame = "content",
        first_label: int = 1,
    ) -> DetrInputs:
        """The arguments of DETR: ``model(**batch.to_detr())``. `adapt` knows each family's own.

        Args:
            mean: subtracted from pixels in 0..1. Padding is zero afterwards, as in its processor.
            std: what they are then divided by.
            relative_to: the frame of the 0..1 boxes. ``"content"`` is the image without its
                padding, as in the original DETR; ``"canvas"`` suits models that take no mask.
            first_label: the label that becomes class 0.
        """
        check_choice("relative_to", relative_to, get_args(Frame))
        images = self._images_in_unit_range()
        pixel_mask = torch.zeros_like(images[:, 0], dtype=torch.int64)
        for content, geometry in zip(pixel_mask, self.origins.geometries):
            content[: geometry.content[0], : geometry.content[1]] = 1
        centred = images - constant(mean, images)[:, None, None]
        pixels = centred / constant(std, images)[:, None, None] * pixel_mask[:, None]
        inputs: DetrInputs = {"pixel_values": pixels, "pixel_mask": pixel_mask}
        if cpu_values(self.labelled).any():
            inputs["labels"] = self._detr_labels(relative_to, first_label)
        return inputs

    def to_yolo(self, first_label: int = 1) -> YoloInputs:
        """The batch as Ultralytics' losses take it, with one row per box and no crowd regions.

        ``img`` is in 0..1, ``batch_idx`` is ``(N,)``, ``cls`` is ``(N, 1)`` and counts from 0, and
        ``bboxes`` are centres and sizes in 0..1 of the canvas. All are floats.

        Args:
            first_label: the label that becomes class 0.
        """
        rows = to_device(self._trainable_rows(first_label).nonzero(), self.boxes.device)
        real, (height, width) = rows.unbind(dim=1), self.images.shape[2:]
        return {
            "img": self._images_in_unit_range(),
            "batch_idx": real[0].float(),
            "cls": (self.labels[real] - first_label).float()[:, None],
            "bboxes": _as_unit_centres(self.boxes[real], (height, width)),
        }

    def _detr_labels(self, relative_to: Frame, first_label: int) -> list[dict[str, Tensor]]:
        targets = self._unpadded(self._trainable_rows(first_label))
        return [
            {
                "class_labels": target["labels"] - first_label,
                "boxes": _as_unit_centres(target["boxes"], geometry.frame(relative_to)),
            }
            for target, geometry in zip(targets, self.origins.geometries)
        ]

    def _trainable_rows(self, first_label: int) -> Tensor:
        """Mark the rows that are neither padding nor crowds, on the CPU."""
        real, labels = cpu_values(self.mask), cpu_values(self.labels)
        if "iscrowd" in self.extras:
            real = real & (cpu_values(self.extras["iscrowd"]) == 0)
        for position, row in (real & (labels < first_label)).nonzero().tolist():
            ref, label = SampleRef(position, self.ids[position]), int(labels[position, row])
            raise LABEL_RANGE.exception(
                f"{ref} has the label {label}, below first_label={first_label}. If your classes "
                "start at 0, pass first_label=0.",
                ref,
            )
        return real

    def detect(self, function: Callable[["DetectionBatch"], Sequence[BoxDict]]) -> list[Prediction]:
        """Run a detector on the batch and on the tiles of its large images, and merge the results.

        It gives one dict per image, in the batch's pixels, for `restore` or `show`. Only those two
        can read the ``masks`` of a tiled image. With no tiles, this is ``function(batch)``.

        Args:
            function: takes a `DetectionBatch`, and gives one dict of ``boxes``, ``labels`` and
                ``scores`` per image, with corners in that batch's pixels. Tiles reach it as
                unlabelled batches, with this one's device, dtype and normalisation.

        Example:
            >>> import torch
            >>> import lit_collate as lc
            >>> model = lc.build_detector("fcos_tiny", num_classes=2, size=64).eval()
            >>> batch = lc.DetectionCollate(size=64)([torch.zeros(3, 60, 80)])
            >>> found = batch.detect(lambda part: model(part.to_torchvision()[0]))
            >>> sorted(batch.restore(found)[0])
            ['boxes', 'labels', 'scores']
        """
        found = one_for_each(function(self), len(self))
        tiled = [position for position, one in enumerate(self.origins) if one.tiles is not None]
        detects = dict.fromkeys(tiled, on_tiles(function))
        return detect_in_tiles(detects, self.origins, self.images, found, self.normalisation)

    def restore(
        self,
        predictions: Sequence[BoxDict],
        box_format: BoxFormat = "xyxy",
        relative_to: Frame = "content",
    ) -> list[Prediction]:
        """Map one dict per image back to the original image's pixels, as corners clipped to it.

        This undoes the square resize, not random augmentation. If the batch has tiles, the
        predictions must come from `detect`.

        Args:
            predictions: in the batch's pixels. ``boxes``, ``masks``, ``keypoints`` and ``corners``
                are moved; other keys are passed on.
            box_format: that of the predictions, such as ``"cxcywhn"`` for DETR's output.
            relative_to: the frame of boxes in 0..1, as `to_detr` was given it.
        """
        check_choice("box_format", box_format, BOX_FORMATS)
        check_choice("relative_to", relative_to, get_args(Frame))
        if len(predictions) != len(self) or isinstance(predictions, Mapping):
            raise INVALID_ARGUMENT.exception(
                f"restore needs a list of {len(self)} dicts, one per image, and got a "
                f"{type(predictions).__name__} of {len(predictions)}.",
                kind=BatchError,
            )
        return self.origins.restore(predictions, box_format, relative_to)

    def original_targets(self) -> list[Target]:
        """The annotations in original pixels, before any crop: the targets for a metric."""
        targets = original_targets(self.origins)
        for target, image_id in zip(targets, self.ids):
            target["image_id"] = image_id
            note_classes(target, self.classes)
        return targets

    def show(
        self,
        predictions: Sequence[BoxDict] | None = None,
        classes: Sequence[str] | None = None,
        *,
        min_score: float = MIN_SCORE,
    ) -> Image.Image:
        """A grid of the images with their boxes.

        Args:
            predictions: in the batch's pixels, as the model gives them. They are drawn in colour,
                over the true boxes in white.
            classes: the class names, for a batch that has none of its own. They start at the
                label 1, or at 0 if a box has that label.
            min_score: the lowest score to draw.
        """
        from lit_collate.viz.drawing import draw_grid  # drawing builds on this package

        images, targets, predictions = to_cpu(
            (self._images_in_unit_range(), self._unpadded(cpu_values(self.mask)), predictions)
        )
        return draw_grid(images, targets, predictions, self._names_to_show(classes), min_score)

    def _names_to_show(self, given: Sequence[str] | None) -> Sequence[str] | None:
        """The batch's own names, unless it has none or only numbers."""
        own = ClassMap.by_label(self.classes or ())
        if given is None or not all(map(str.isdecimal, own.classes)):
            return self.classes
        first_label = 0 if (self.labels == 0).any() else 1
        return ClassMap.of(given, first_label).names if len(given) else None

    def _float_images(self, dtype: torch.dtype | None = None) -> Tensor:
        if self.images.is_floating_point():
            return self.images.to(dtype or self.images.dtype)
        if self.normalisation is None:
            return as_float(self.images, dtype or torch.float32)
        return self.normalisation.to_floats(self.images).to(dtype or torch.float32)

    def _images_in_unit_range(self) -> Tensor:
        if not self.images.is_floating_point():
            return as_float(self.images)
        return self.normalisation.undo(self.images) if self.normalisation else self.images

    def _unpadded(self, real: Tensor) -> list[dict[str, Tensor]]:
        return _real_rows({"boxes": self.boxes, "labels": self.labels, **self.extras}, real)

    def _annotations(self) -> list[Tensor]:
        """The small tensors whose values a step reads."""
        crowds = [self.extras["iscrowd"]] if "iscrowd" in self.extras else []
        return [self.boxes, self.labels, self.mask, self.labelled, *crowds]

    def _tensors(self) -> dict[str, object]:
        """The attributes that are tensors or may hold some."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return {**tensors, "_extras": dict(self.extras), "meta": self.meta}

    def _with_tensors(self, tensors: Mapping[str, object]) -> Self:
        batch = copy.copy(self)
        vars(batch).update(tensors)
        return batch

    def __copy__(self) -> Self:
        batch = object.__new__(type(self))
        vars(batch).update(vars(self))
        return batch

    def __getstate__(self) -> _State:
        """Images, tiles and any field of the images' size go through shared memory."""
        large = {k: v for k, v in self._extras.items() if isinstance(v, Tensor) and k == "masks"}
        small = {**vars(self), "images": None, "_extras": self._extras | dict.fromkeys(large)}
        tiles = {i: record.tiles for i, record in enumerate(self.origins) if record.tiles}
        if tiles:
            small["origins"] = records = self.origins.copy()
            for i in tiles:
                records[i].tiles = None
        return self.images, large, dumps_by_value(small), tiles

    def __setstate__(self, state: _State) -> None:
        images, large, small, tiles = state
        vars(self).update(pickle.loads(small), images=images)
        for i, own in tiles.items():
            self.origins[i].tiles = own
        self._extras |= large
        self._pad_extras()
        warn_once(self.origins, self._warning_scope)


def on_tiles(function: Callable[[DetectionBatch], Sequence[BoxDict]]) -> Detect:
    """Let a function of batches take tiles, as a batch of unlabelled images."""

    def detect(images: Tensor, records: BatchRecords) -> Sequence[BoxDict]:
        count = len(records)
        batch = DetectionBatch(
            images,
            torch.zeros(count, 1, 4, dtype=torch.float32),
            torch.full((count, 1), -1),
            torch.zeros(count, 1, dtype=torch.bool),
            extras={},
            meta={},
            ids=records.ids,
            original_sizes=torch.tensor([geometry.original for geometry in records.geometries]),
            labelled=torch.zeros(count, dtype=torch.bool),
            changes={},
            origins=records,
        )
        batch.normalisation = records.normalisation
        return function(batch.to(images.device))

    return detect


def targets_of(batch: object) -> Sequence[BoxDict] | None:
    """The targets of ``(images, targets)``. None for a batch in any other form."""
    targets = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if not isinstance(targets, tuple | list):
        return None
    return targets if all(isinstance(one, Mapping) and "labels" in one for one in targets) else None


def records_of(batch: object) -> BatchRecords | None:
    """The records of a `DetectionBatch`, or of the ``(images, targets)`` that one gave."""
    if isinstance(batch, DetectionBatch):
        return batch.origins
    if (targets := targets_of(batch)) is None:
        return None
    records = BatchRecords()
    for target in targets:
        record = find_record(target["labels"])
        if record is None or record.geometry is None:  # it has not been through our collate
            return None
        records.append(record)
    return records


def _real_rows(padded: Mapping[str, Tensor], real: Tensor) -> list[dict[str, Tensor]]:
    """Give each image's rows of the padded fields. ``real`` marks them, and is on the CPU."""
    counts = real.sum(dim=1).tolist()
    places = to_device(real.nonzero(), padded["boxes"].device).unbind(dim=1)
    rows = {name: values[places].split(counts) for name, values in padded.items() if counts}
    return [{name: rows[name][position] for name in rows} for position in range(len(counts))]


def _as_unit_centres(corners: Tensor, frame: Size) -> Tensor:
    low, high = corners.split(2, dim=1)
    return torch.cat([(low + high) / 2, high - low], dim=1) / constant(frame[::-1] * 2, corners)
