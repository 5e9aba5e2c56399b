"""The square resize as a transform."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lit_collate.core.boxes import BOX_FORMATS
from lit_collate.core.errors import check_choice
from lit_collate.core.forms import RECORD_KEY, ResizeRecord, as_sample, split_sample
from lit_collate.core.geometry import MODES, Mode, SizeLike, as_size, fit
from lit_collate.core.pixels import paint
from lit_collate.core.sample import Sample


class SquareResize(nn.Module):
    """Resize an image to one size, with its boxes, masks and keypoints.

    It takes any sample that the collate takes and returns the same form, with boxes as float32
    corners. Its geometry is recorded in the target, so `DetectionBatch.restore` can undo it.

    Args:
        size: an int for a square, or ``(height, width)``.
        mode: ``"letterbox"`` keeps the whole picture and its proportions, ``"stretch"`` fills the
            square, and ``"crop"`` keeps the proportions and the centre.
        box_format: how plain boxes are given; ``BoundingBoxes`` know their own format.
        on_bad_box: ``"raise"`` or ``"drop"``, for non-finite, inverted or outside boxes.

    Example:
        >>> image, target = SquareResize(100)(
        ...     torch.zeros(3, 100, 200), {"boxes": [[20, 20, 60, 80]], "labels": [1]}
        ... )
        >>> target["boxes"]
        tensor([[10., 10., 30., 40.]])
    """

    def __init__(
        self,
        size: SizeLike,
        mode: Mode = "letterbox",
        *,
        box_format: str = "xyxy",
        on_bad_box: str = "raise",
    ) -> None:
        super().__init__()
        check_choice("mode", mode, MODES)
        check_choice("box_format", box_format, BOX_FORMATS)
        check_choice("on_bad_box", on_bad_box, ("raise", "drop"))
        self.size, self.mode = as_size(size), mode
        self.box_format, self.on_bad_box = box_format, on_bad_box

    def extra_repr(self) -> str:
        return f"size={self.size}, mode={self.mode!r}"

    def forward(self, *inputs: Any) -> Any:
        raw = inputs if len(inputs) > 1 else inputs[0]
        sample = as_sample(raw, self.box_format)
        image, target, _ = split_sample(raw)
        earlier = target.get(RECORD_KEY)
        in_step = earlier is not None and len(earlier.rows) == len(sample.boxes)
        sample.fields["_rows"] = (
            earlier.rows if earlier and in_step else np.arange(len(sample.boxes))
        )
        sample.clean(self.on_bad_box)
        resize_sample(sample, self.size, self.mode)

        record = ResizeRecord(sample, sample.fields.pop("_rows"))
        image = _image_like(image, sample.image)
        for name, values in {
            "boxes": sample.boxes,
            "labels": sample.labels,
            **sample.fields,
        }.items():
            if name in target:
                target[name] = _field_like(target[name], torch.tensor(values), self.size)
        target[RECORD_KEY] = record
        if isinstance(raw, Mapping):
            return {"image": image, **target}
        listed = isinstance(raw, tuple | list)
        if listed and len(raw) == 2 and isinstance(raw[1], Mapping):
            return image, target
        # With no dict to hold it, the record rides as an attribute.
        carrier = target.get("boxes", image)
        if not isinstance(carrier, np.ndarray):
            setattr(carrier, RECORD_KEY, record)
        if "boxes" in target:
            return image, target["boxes"], target["labels"]
        return (image, *raw[1:]) if listed else image


def resize_sample(sample: Sample, size: tuple[int, int], mode: str) -> None:
    """Give a sample a canvas of its own, outside a batch."""
    geometry = fit(sample.size, size, mode)
    canvas = sample.image.new_empty((len(sample.image), *size))
    paint(canvas, sample.image, geometry, sample.mirrored)
    sample.image, sample.mirrored = canvas, False
    sample.move(geometry)


def _image_like(given: Any, image: Tensor) -> Any:
    """The image in the type it came in, so that later transforms still take it."""
    if isinstance(given, Tensor):
        return (image if given.ndim == 3 else image[0]).as_subclass(type(given))
    array = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
    if isinstance(given, Image.Image):
        return Image.fromarray(array)
    return array if given.ndim == 3 else array[..., 0]


def _field_like(given: Any, values: Tensor, size: tuple[int, int]) -> Tensor:
    from torchvision import tv_tensors  # slow to import, and the collate has no need of it

    if isinstance(given, tv_tensors.BoundingBoxes):
        return tv_tensors.BoundingBoxes(
            values, format="XYXY", canvas_size=size, clamping_mode=given.clamping_mode
        )
    if isinstance(given, tv_tensors.KeyPoints):
        return tv_tensors.KeyPoints(values, canvas_size=size)
    return tv_tensors.Mask(values) if isinstance(given, tv_tensors.Mask) else values
