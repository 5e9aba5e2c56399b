"""Prepare images for ``learn.predict``: whole, and with the pixel values of validation.

The shared ``predict`` does the resizing. So the validation transforms that move pixels only tell
it the size and the mode, and all others run. A trial on a flat image tells which is which.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from fastai.data.core import TfmdDL, TfmdLists
from fastai.torch_core import TensorImage, TensorImageBase, to_device
from fastai.vision import augment
from fastai.vision.core import PILBase, PILImage, PILImageBW, PointScaler
from fasttransform import Transform
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.batches import AnyImage, Item, own_loader, plain, size_of, transforms_of
from fastai_ext.pipeline import PIXELS_ONLY, apply_with_boxes
from fastai_ext.records import Record, to_pil
from fastai_ext.transforms import SquareResize
from fastai_ext.trials import (
    Run,
    copy_of,
    flat_like,
    frame_of_trial,
    is_recoloured,
    keeps_boxes,
    with_trial_boxes,
)
from lit_collate.inputs.seeding import seeded
from lit_collate.io.image_inputs import (
    FolderImages,
    ImageLike,
    InputImage,
    open_image_input,
    several_images,
)
from lit_collate.problems import Code
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.pixels import as_chw, as_float
from lit_collate.structures.targets import Detections

UNSUPPORTED_TOOL = Code(
    "unsupported-tool",
    "error",
    meaning="One of fastai's tools does not suit a detector. `tta`, `MixUp` and `Interpretation` "
    "need one label per image. `predict` cannot split a transform that moves and recolours, and "
    "detections cannot be mapped back through one that flips or rotates validation images.",
    fix="Use the replacement that the message names.",
    raises=NotImplementedError,
)

_TRIAL_SIZES = ((300, 400), (480, 360))
_FLAT_SIZES = ((150, 400), (400, 150))
_CUT = "SquareResize with rect=True"
_MOVING = (SquareResize, augment.Resize, augment.AffineCoordTfm, augment.RandomResizedCropGPU)
_OPENERS = ("PILBase.create", "open_image")
_STANDARD = ("ToTensor", "IntToFloatTensor", "Normalize")


class _Step(NamedTuple):
    name: str
    run: Run
    is_for_batches: bool = False
    moves: bool = False
    """Whether it is known to be a resize, crop or warp, also where it changes nothing."""
    stays: bool = False
    """Whether it is known to leave the pixels in place. A trial would wait for the device."""


class _Trial(NamedTuple):
    """What the validation transforms did to one image."""

    size: Size
    scale: tuple[float, float]
    ahead: list[_Step]
    """The steps that leave the pixels in place, and get the image before anything resizes it."""
    behind: list[_Step]
    """The other steps that may change pixel values. They get the resized image, and are refused
    if they move it further."""
    resizes: list[str]
    """The names of the steps that changed its size, other than the resize that was cut."""


class ValidationSteps:
    """The transforms of a validation loader, arranged around the shared resize.

    Attributes:
        size: that of validation. None if it does not rescale, or its size depends on the image.
        mode: how to bring a whole image to that size, with objects of the same shape.
    """

    def __init__(self, loader: TfmdDL) -> None:
        self.loader = loader = own_loader(loader)
        self._column: TfmdLists = next(iter(getattr(loader.dataset, "tls", ())), None)
        self._device = getattr(loader, "device", None) or "cpu"
        opened = (getattr(self._column, "types", None) or [None])[-1]
        is_known = isinstance(opened, type) and issubclass(opened, PILBase | TensorImageBase)
        self._image_type: type[PILBase] = opened if is_known else PILImage
        self.is_grey = issubclass(self._image_type, PILImageBW)
        with seeded(0):
            one, other = map(self._try, _TRIAL_SIZES)
        self._ahead, self._behind = one.ahead, one.behind
        keeps_scale = all(math.isclose(scale, 1, rel_tol=0.01) for scale in one.scale + other.scale)
        self.rescales = not keeps_scale
        self.size: Size | None = one.size if one.size == other.size and self.rescales else None
        keeps_shape = all(math.isclose(*trial.scale, rel_tol=0.03) for trial in (one, other))
        self.mode: Mode = "letterbox" if keeps_shape else "stretch"

    def images(self, given: object, first_step: int | None) -> object:
        """One image or several, for the shared ``predict``. Entries go through their getters."""
        if self._column is None:
            return given
        if isinstance(given, Dataset) and self._column.tfms.fs[-1].name in _OPENERS:
            return given
        is_entry = type(given) is self._column.types[0] and not isinstance(given, str | os.PathLike)
        if is_entry or hasattr(given, "iloc") or (several := several_images(given)) is None:
            return self._open(given, first_step)
        if isinstance(several, FolderImages):
            several.prepare = partial(self._open, first_step=first_step)
            return several
        return (self._open(entry, first_step) for entry in several)

    @property
    def transform(self) -> Callable[[Tensor, object], tuple[Tensor, object]] | None:
        """The steps ahead of the resize, for the shared ``predict``."""

        def run(pixels: Tensor, target: object) -> tuple[Tensor, object]:
            image = _run(self._ahead, self._as_opened(pixels))
            return as_chw(image)[: len(pixels)], target

        # With a transform, predict also takes a block's own tensors in any range.
        return run if self._ahead or issubclass(self._image_type, Tensor) else None

    @property
    def own_steps(self) -> list[str]:
        """The names of the steps that may change pixel values, other than by a mean and std."""
        names = [step.name for step in self._column.tfms.fs] if self._column is not None else []
        opener = next((i for i, name in enumerate(names) if name in _OPENERS), len(names))
        names = [*names[opener + 1 :], *(step.name for step in self._ahead + self._behind)]
        short = (name.partition(" -- ")[0] for name in names)  # fastai adds a step's arguments
        return [name for name in short if name not in _STANDARD]

    def rect_obstacle(self) -> str | None:
        """Say what keeps these transforms from giving each image a canvas that fits it."""
        resize = square_resize_of(self.loader)
        with seeded(0):
            names = [name for size in _FLAT_SIZES for name in self._try(size, resize).resizes]
        if names:
            return f"{names[0].partition(' -- ')[0]} sets the size of the images"
        if resize is None:
            return "item_tfms has no SquareResize"
        return None if resize.mode == "letterbox" else f"mode={resize.mode!r} has no padding"

    def finish(self, images: Tensor) -> Tensor:
        """Run the steps behind the resize on a batch."""
        for_items = [step for step in self._behind if not step.is_for_batches]
        if issubclass(self._image_type, Tensor) or any(s.name != "ToTensor" for s in for_items):
            done = [cast(Tensor, _run(for_items, self._as_opened(image))) for image in images]
            images = type(done[0])(torch.stack(list(map(plain, done))))
        else:  # IntToFloatTensor divides any dtype by 255
            images = TensorImage(images if images.dtype == torch.uint8 else as_float(images) * 255)
        images = to_device(images, self._device)
        return cast(Tensor, _run([step for step in self._behind if step.is_for_batches], images))

    def _open(self, entry: object, first_step: int | None) -> ImageLike | InputImage:
        """Run the block's own steps. A plain opening is left to ``predict``, which obeys EXIF."""
        entry = entry.path if isinstance(entry, InputImage) else entry
        steps, path = list(self._column.tfms.fs), None
        if first_step is None:
            first_step = len(steps)
            with suppress(AssertionError):  # no step takes this type
                first_step = self._column.infer_idx(entry)
        for step in steps[first_step:]:
            is_plain = step is steps[-1] and step.name in _OPENERS and not self.is_grey
            if is_plain and not isinstance(entry, Record):
                return cast(ImageLike, entry)
            path = os.fspath(entry) if isinstance(entry, str | os.PathLike) else path
            entry = step(entry, split_idx=1)
        return open_image_input(cast(ImageLike, entry))._replace(path=path)

    def _as_opened(self, pixels: Tensor) -> AnyImage:
        if issubclass(self._image_type, Tensor):
            return self._image_type(plain(pixels))
        return self._image_type(to_pil(plain(pixels)).convert("L" if self.is_grey else "RGB"))

    def _steps(self, size: Size, to_cut: SquareResize | None) -> Iterator[_Step]:
        for tfm in filter(_may_change_image, transforms_of(self.loader, "after_item")):
            if to_cut is not None and tfm is to_cut:
                yield _Step(_CUT, partial(_call, to_cut.cut_to(size)), moves=True)
            else:
                yield _Step(tfm.name, partial(_call, tfm), False, isinstance(tfm, _MOVING))
        if any(map(_may_change_image, transforms_of(self.loader, "before_batch"))):
            yield _Step("before_batch", lambda item: self.loader.before_batch([item])[0])
        for tfm in filter(_may_change_image, transforms_of(self.loader, "after_batch")):
            moves, stays = isinstance(tfm, _MOVING), isinstance(tfm, PIXELS_ONLY)
            yield _Step(tfm.name, partial(_call, tfm), True, moves, stays)

    def _try(self, size: Size, to_cut: SquareResize | None = None) -> _Trial:
        """Run the steps on a flat image. ``to_cut`` resizes as it does with ``rect=True``."""
        image = flat_like(self._as_opened(torch.zeros((3, *size), dtype=torch.uint8)))
        scale, has_moved = torch.ones(2), False
        ahead: list[_Step] = []
        behind: list[_Step] = []
        resizes: list[str] = []
        for step in self._steps(size, to_cut):
            if step.is_for_batches and (isinstance(image, Image.Image) or image.ndim == 3):
                image = to_device(TensorImage(as_chw(image)[None]), self._device)
            item = result = with_trial_boxes(image)
            with suppress(Exception):  # it may need other channels, and is judged when it runs
                result = step.run(copy_of(item))
            if step.stays or (not step.moves and _is_in_place(item, result)):
                is_ahead = isinstance(result[0], Image.Image) and not has_moved
                (ahead if is_ahead else behind).append(step)
            else:
                has_moved = True
                behind += [step] if is_recoloured(image, result[0]) else []
                if (frame := frame_of_trial(result)) is not None:
                    growth = torch.tensor(size_of(result[0])) / torch.tensor(size_of(image))
                    scale *= (frame[2:] - frame[:2]) / 2 * growth.flip(0)
            if step.name != _CUT and size_of(result[0]) != size_of(image):
                resizes.append(step.name)
            image = result[0]
        return _Trial(size_of(image), (float(scale[0]), float(scale[1])), ahead, behind, resizes)


def square_resize_of(loader: TfmdDL) -> SquareResize | None:
    """The last one among a loader's item transforms."""
    steps = reversed(transforms_of(loader, "after_item"))
    return next((tfm for tfm in steps if isinstance(tfm, SquareResize)), None)


class _Names(list[str]):
    """A list whose rows a tensor can select, like those of the boxes beside it."""

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, Tensor | np.ndarray) and rows.ndim:
            return [self[row] for row in torch.arange(len(self))[rows].tolist()]
        return super().__getitem__(rows)

    def __reduce__(self) -> tuple[object, ...]:
        return list, (list(self),)


def as_columns(found: Detections) -> dict[str, object]:
    """One image's result with one row per detection in every value, as fastai's users filter it.

    Its file has no key, and travels with its tensors, as in ``get_preds``.
    """
    columns = {key: values for key, values in found.items() if key not in ("path", "image_id")}
    return columns | {"names": _Names(found["names"])}


def _may_change_image(tfm: Transform) -> bool:
    is_for_boxes = isinstance(tfm, PointScaler) or tfm.name in ("noop", "bb_pad", "BBoxLabeler")
    return not is_for_boxes and getattr(tfm, "moves_boxes", True) and tfm.split_idx != 0


def _call(tfm: Transform, item: Item) -> Item:
    if isinstance(tfm, PIXELS_ONLY):
        return *tfm(item[:1], split_idx=1), *item[1:]
    return apply_with_boxes(tfm, item, 1)[0]


def _is_in_place(item: Item, result: Item) -> bool:
    return size_of(item[0]) == size_of(result[0]) and keeps_boxes(item, result)


def _run(steps: Iterable[_Step], image: AnyImage) -> AnyImage:
    for step in steps:
        result = step.run(with_trial_boxes(image))
        if not (step.stays or _is_in_place(with_trial_boxes(image), result)):
            raise UNSUPPORTED_TOOL.exception(
                f"The transform {step.name} moves pixels and may change their values, so predict "
                "cannot show the model the whole image with the values of validation. Make two "
                "transforms of it, or, if it is an augmentation, set split_idx = 0 in its class."
            )
        image = result[0]
    return image
