"""Prepare images for ``learn.predict``: whole, and with the pixel values of validation.

The shared ``predict`` does the resizing. So the validation transforms that move pixels only tell
it the size and the mode, and all others run. A trial on a flat image tells which is which.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, cast

import torch
from fastai.data.core import TfmdDL, TfmdLists
from fastai.torch_core import TensorImage, TensorImageBase, TensorMultiCategory, to_device
from fastai.vision import augment
from fastai.vision.core import PILBase, PILImage, PILImageBW, PointScaler, TensorBBox
from fasttransform import Transform
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from fastai_ext.batches import AnyImage, Item, own_loader, plain, size_of, transforms_of
from fastai_ext.pipeline import PIXELS_ONLY, apply_with_boxes
from fastai_ext.records import Record, to_pil
from fastai_ext.transforms import SquareResize
from fastai_ext.trials import flat_like, is_recoloured
from lit_collate.io.image_inputs import ImageLike, InputImage, open_image_input, several_images
from lit_collate.problems import Code
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.pixels import as_chw, as_float

UNSUPPORTED_TOOL = Code(
    "unsupported-tool",
    "error",
    meaning="One of fastai's tools does not suit a detector. `tta`, `MixUp` and `Interpretation` "
    "need one label per image, and `predict` cannot split a transform that moves and recolours.",
    fix="Use the replacement that the message names.",
    raises=NotImplementedError,
)

_TRIAL_SIZES = ((300, 400), (480, 360))
_TRIAL_BOX = 0.1
"""Half the side of the centred box with which a transform is tried, in -1..1."""
_MOVING = (SquareResize, augment.Resize, augment.AffineCoordTfm, augment.RandomResizedCropGPU)
_OPENERS = ("PILBase.create", "open_image")


class _Step(NamedTuple):
    name: str
    run: Callable[[Item], Item]
    is_for_batches: bool = False
    moves: bool = False
    """Whether it is known to be a resize, crop or warp, also where it changes nothing."""


class _Trial(NamedTuple):
    """What the validation transforms did to one image."""

    size: Size
    scale: tuple[float, float]
    ahead: list[_Step]
    """The steps that leave the pixels in place, and get the image before anything resizes it."""
    behind: list[_Step]
    """The other steps that leave the pixels in place."""


class ValidationSteps:
    """The transforms of a validation loader, arranged around the shared resize.

    Attributes:
        size: that of validation. None if it does not rescale, or its size depends on the image.
        mode: how to bring a whole image to that size, with objects of the same shape.
    """

    def __init__(self, loader: TfmdDL) -> None:
        self.loader = loader = own_loader(loader)
        self._column: TfmdLists = next(iter(getattr(loader.dataset, "tls", ())), None)
        opened = (getattr(self._column, "types", None) or [None])[-1]
        is_known = isinstance(opened, type) and issubclass(opened, PILBase | TensorImageBase)
        self._image_type: type[PILBase] = opened if is_known else PILImage
        self.is_grey = issubclass(self._image_type, PILImageBW)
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
        return (self._open(entry, first_step) for entry in several)

    @property
    def transform(self) -> Callable[[Tensor, object], tuple[Tensor, object]] | None:
        """The steps ahead of the resize, for the shared ``predict``."""

        def run(pixels: Tensor, target: object) -> tuple[Tensor, object]:
            image = _run(self._ahead, self._as_opened(pixels))
            return as_chw(image)[: len(pixels)], target

        # With a transform, predict also takes a block's own tensors in any range.
        return run if self._ahead or issubclass(self._image_type, Tensor) else None

    def finish(self, images: Tensor) -> Tensor:
        """Run the steps behind the resize on a batch."""
        for_items = [step for step in self._behind if not step.is_for_batches]
        if issubclass(self._image_type, Tensor) or any(s.name != "ToTensor" for s in for_items):
            done = [cast(Tensor, _run(for_items, self._as_opened(image))) for image in images]
            images = type(done[0])(torch.stack(list(map(plain, done))))
        else:  # IntToFloatTensor divides any dtype by 255
            images = TensorImage(images if images.dtype == torch.uint8 else as_float(images) * 255)
        images = to_device(images, getattr(self.loader, "device", None) or "cpu")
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

    def _steps(self) -> Iterator[_Step]:
        for tfm in filter(_may_change_image, transforms_of(self.loader, "after_item")):
            yield _Step(tfm.name, partial(_call, tfm), False, isinstance(tfm, _MOVING))
        if any(map(_may_change_image, transforms_of(self.loader, "before_batch"))):
            yield _Step("before_batch", lambda item: self.loader.before_batch([item])[0])
        for tfm in filter(_may_change_image, transforms_of(self.loader, "after_batch")):
            yield _Step(tfm.name, partial(_call, tfm), True, isinstance(tfm, _MOVING))

    def _try(self, size: Size) -> _Trial:
        image = flat_like(self._as_opened(torch.zeros((3, *size), dtype=torch.uint8)))
        scale, has_moved = torch.ones(2), False
        ahead: list[_Step] = []
        behind: list[_Step] = []
        for step in self._steps():
            if step.is_for_batches and (isinstance(image, Image.Image) or image.ndim == 3):
                image = TensorImage(as_chw(image)[None])
                image = to_device(image, getattr(self.loader, "device", None) or "cpu")
            before, after = _trial_item(image), _trial_item(image)
            with suppress(Exception):  # it may need other channels, and is judged when it runs
                after = step.run(_trial_item(image))
            old, new = (plain(item[1]).cpu().reshape(-1, 4) for item in (before, after))
            is_kept = old.shape == new.shape and torch.allclose(old, new, atol=1e-3)
            if is_kept and not step.moves and size_of(after[0]) == size_of(image):
                is_ahead = isinstance(after[0], Image.Image) and not has_moved
                (ahead if is_ahead else behind).append(step)
            elif is_recoloured(image, after[0]):
                raise _not_separable(step)
            else:
                has_moved = True
                if len(new) == 1 and new.abs().max() < 1:  # a crop has not cut the box
                    growth = torch.tensor(size_of(after[0])) / torch.tensor(size_of(image))
                    scale *= ((new[0, 2:] - new[0, :2]) / (2 * _TRIAL_BOX)).abs() * growth.flip(0)
            image = after[0]
        return _Trial(size_of(image), (float(scale[0]), float(scale[1])), ahead, behind)


def _may_change_image(tfm: Transform) -> bool:
    is_for_boxes = isinstance(tfm, PointScaler) or tfm.name in ("noop", "bb_pad", "BBoxLabeler")
    return not is_for_boxes and getattr(tfm, "moves_boxes", True) and tfm.split_idx != 0


def _call(tfm: Transform, item: Item) -> Item:
    if isinstance(tfm, PIXELS_ONLY):
        return *tfm(item[:1], split_idx=1), *item[1:]
    return apply_with_boxes(tfm, item, 1, getattr(tfm, "pixel_boxes", False))[0]


def _trial_item(image: AnyImage) -> Item:
    """The image with a box and a label, since a transform may unpack all three."""
    rows = (len(image), 1) if isinstance(image, Tensor) and image.ndim == 4 else (1,)
    device = image.device if isinstance(image, Tensor) else None
    box = torch.tensor([-1.0, -1, 1, 1], device=device).repeat(*rows, 1) * _TRIAL_BOX
    labels = torch.ones(rows, dtype=torch.int64, device=device)
    return image, TensorBBox(box, img_size=size_of(image)[::-1]), TensorMultiCategory(labels)


def _run(steps: Iterable[_Step], image: AnyImage) -> AnyImage:
    size = size_of(image)
    for step in steps:
        if size_of(image := step.run(_trial_item(image))[0]) != size:
            raise _not_separable(step)
    return image


def _not_separable(step: _Step) -> Exception:
    return UNSUPPORTED_TOOL.exception(
        f"The transform {step.name} moves pixels and may change their values, so predict cannot "
        "show the model the whole image with the values of validation. Make two transforms of it, "
        "or use learn.get_preds(dl=learn.dls.test_dl(images))."
    )
