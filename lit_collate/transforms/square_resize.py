"""The square resize as a transform."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lit_collate.inputs.labels import drop_renamed
from lit_collate.inputs.parse import ParseOptions, parse_and_match
from lit_collate.inputs.sample_forms import find_form, split_sample
from lit_collate.inputs.shapes import are_rotated
from lit_collate.problems import check_choice
from lit_collate.structures.carrier import RECORD_KEY
from lit_collate.structures.classes import Rename
from lit_collate.structures.geometry import MODES, Mode, Size, SizeLike, as_size, resize_geometry
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.resampling import warp_image
from lit_collate.structures.torch_private import register_collate
from lit_collate.structures.types import BoxFormat, ExifRule, OnBadBox
from lit_collate.structures.warping import move_onto

_ROWS = "rows given to SquareResize"

# A target that has been through SquareResize may still go to torch's default collate.
register_collate(SampleRecord, lambda records, **_: list(records))


class SquareResize(nn.Module):
    """Resize an image to one size, with its boxes, masks, keypoints and corners.

    It takes any sample that the collate takes and returns the same form, with boxes as float32
    corners. Its geometry is recorded in the target, so `DetectionBatch.restore` can undo it.

    Args:
        size: an int for a square, or ``(height, width)``.
        mode: ``"letterbox"`` keeps the whole image and its proportions, ``"stretch"`` fills the
            square, and ``"crop"`` keeps the proportions and the centre.
        box_format: how plain boxes are given; ``BoundingBoxes`` know their own format.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or outside boxes.
        classes: the class names, in the order of the labels from 1, as in the collate.
        exif: ``"apply"`` or ``"ignore"`` the EXIF rotation of PIL images, as in the collate.
        rename: each old class name's new one, or None to drop that class. It applies first.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> target = {"boxes": [[20, 20, 60, 80]], "labels": [1]}
        >>> image, target = lc.SquareResize(100)(torch.zeros(3, 100, 200), target)
        >>> target["boxes"]
        tensor([[10., 10., 30., 40.]])
    """

    classes: Sequence[str] | None = None  # a stored one of format 1 lacks these
    exif: ExifRule = "auto"
    rename: Rename | None = None

    def __init__(
        self,
        size: SizeLike,
        mode: Mode = "letterbox",
        *,
        box_format: BoxFormat | None = None,
        on_bad_box: OnBadBox = "raise",
        classes: Sequence[str] | None = None,
        exif: ExifRule = "auto",
        rename: Rename | None = None,
    ) -> None:
        super().__init__()
        check_choice("mode", mode, MODES)
        check_choice("on_bad_box", on_bad_box, get_args(OnBadBox))
        self.size, self.mode = as_size(size), mode
        self.box_format, self.on_bad_box = box_format, on_bad_box
        self.classes, self.exif, self.rename = classes, exif, rename
        self._options()  # checks them

    def _options(self) -> ParseOptions:
        return ParseOptions(
            box_format=self.box_format, classes=self.classes, exif=self.exif, rename=self.rename
        )

    def extra_repr(self) -> str:
        return f"size={self.size}, mode={self.mode!r}"

    def forward(self, *inputs: object) -> object:
        raw = inputs if len(inputs) > 1 else inputs[0]
        parts, options = split_sample(raw), self._options()
        sample = parse_and_match(parts, options)
        first_rows = _row_numbers(parts.target.get(RECORD_KEY), len(sample.boxes))
        sample.fields[_ROWS] = np.arange(len(sample.boxes))
        drop_renamed(sample, options)
        sample.apply_box_rules(self.on_bad_box)
        geometry = resize_geometry(sample.size, self.size, self.mode)
        image = warp_image(sample.image, geometry.warp())
        move_onto(sample, geometry)
        kept = sample.fields.pop(_ROWS)
        sample.record.kept_rows = first_rows[kept]

        target = parts.target
        moved = {"boxes": sample.boxes, "labels": sample.labels, **sample.arrays()}
        if are_rotated(target.get("boxes")):
            moved["boxes"] = moved["corners"].reshape(-1, 8)
        for name in moved.keys() & target.keys():
            target[name] = _field_like(target[name], torch.tensor(moved[name]), self.size)
        if sample.record.classes is not None:
            sample.record.handed_out = {"labels": torch.tensor(sample.labels)}
        target[RECORD_KEY] = sample.record
        return find_form(raw).join(raw, _image_like(parts.image, image), target)


def _row_numbers(earlier: SampleRecord | None, count: int) -> np.ndarray:
    """Each box's row in the dataset's own target, also after an earlier resize dropped some."""
    if earlier is not None and earlier.kept_rows is not None and len(earlier.kept_rows) == count:
        return earlier.kept_rows
    return np.arange(count)


def _image_like(given: Any, image: Tensor) -> object:
    """The image in the type it came in, so that later transforms still take it."""
    if isinstance(given, Tensor):
        return (image if given.ndim == 3 else image[0]).as_subclass(type(given))
    array = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
    if not isinstance(given, np.ndarray):
        return Image.fromarray(array)
    return array if given.ndim == 3 else array[..., 0]


def _field_like(given: object, values: Tensor, size: Size) -> Tensor:
    from torchvision import tv_tensors  # slow to import, and the collate has no need of it

    if isinstance(given, tv_tensors.BoundingBoxes):
        box_format = "XYXYXYXY" if are_rotated(given) else "XYXY"
        return tv_tensors.BoundingBoxes(
            values, format=box_format, canvas_size=size, clamping_mode=given.clamping_mode
        )
    if isinstance(given, tv_tensors.KeyPoints):
        return tv_tensors.KeyPoints(values, canvas_size=size)
    return tv_tensors.Mask(values) if isinstance(given, tv_tensors.Mask) else values
