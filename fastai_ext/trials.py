"""Find out what a user's transform does, by running it on boxes and images made for that.

A *frame* is where a transform has put the whole image, as a box in -1..1 of its result.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from fastai.torch_core import TensorMultiCategory
from fastai.vision.core import TensorBBox
from fasttransform import retain_type
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from fastai_ext.batches import AnyImage, Item, in_order, plain, size_of, to_pixels, to_unit
from lit_collate.inputs.seeding import seeded
from lit_collate.structures.pixels import as_chw, as_float

Run = Callable[[Item], Item]

WHOLE = torch.tensor([-1.0, -1, 1, 1])
_BOXES = torch.tensor([[-0.2, -0.2, -0.1, 0.0], [0.0, 0.1, 0.2, 0.2]])
"""Small enough to outlast a crop, and uneven, so that any flip or rotation shows."""
_PAINTED_BOX = (0.15, 0.3, 0.55, 0.85)
_LEAST_OVERLAP = 0.8
_COLOUR = (0.3, 0.5, 0.7)
_COLOUR_TOLERANCE = 0.01
_PIXEL_TOLERANCE = 2


def with_trial_boxes(image: AnyImage) -> Item:
    """Make an item of an image, or a batch of several."""
    boxes = _BOXES.clone()
    if isinstance(image, Tensor) and image.ndim == 4:
        boxes = boxes.to(image.device).repeat(len(image), 1, 1)
    labels = TensorMultiCategory(torch.ones_like(boxes[..., 0], dtype=torch.int64))
    return image, TensorBBox(boxes, img_size=size_of(image)[::-1]), labels


def copy_of(item: Item) -> Item:
    """A transform may change its input in place."""
    image = item[0] if isinstance(item[0], Tensor) else retain_type(item[0].copy(), item[0])
    return tuple(part.clone() if isinstance(part, Tensor) else part for part in (image, *item[1:]))


def keeps_boxes(item: Item, result: Item) -> bool:
    before, after = _boxes(item), _boxes(result)
    return before.shape == after.shape and torch.allclose(before, after, atol=1e-3)


def frame_of_trial(result: Item) -> Tensor | None:
    """The frame that the trial boxes show. None unless both were only scaled and shifted."""
    if len(boxes := _boxes(result)) < len(_BOXES):
        return None
    low, high = boxes[:, :2].amin(dim=0), boxes[:, 2:].amax(dim=0)
    centre, half = (low + high) / 2, (high - low) / (2 * _BOXES.max())
    frame = torch.cat([centre - half, centre + half])
    return frame if _explains(frame, _BOXES, result) else None


def find_frame(run: Run, item: Item, result: Item, claimed: Tensor) -> Tensor | None:
    """Find the frame of a transform. None if it has done more than to scale and shift the image.

    Args:
        run: does again what has made ``result`` of ``item``.
        item: a copy of what the transform was given.
        result: what it gave.
        claimed: where it moved a box around the image. It may have clipped that, or never got it.
    """
    is_resized = size_of(item[0]) != size_of(result[0])
    has_kept_boxes = len(_boxes(item)) > 0 and keeps_boxes(item, result)
    if not is_resized and (has_kept_boxes or torch.equal(_pixels(item[0]), _pixels(result[0]))):
        return WHOLE
    trial = result[:1]
    with suppress(Exception):  # it may need other labels, or none
        trial = run(copy_of((*with_trial_boxes(item[0]), *item[3:])))

    def fits(frame: Tensor | None) -> bool:
        return _explains(frame, _boxes(item), result) and _explains(frame, _BOXES, trial)

    painted = _frame_of_pixels(run, item)
    if fits(WHOLE):  # the boxes have not moved, so only the pixels can tell a crop from a resize
        claimed = claimed if fits(claimed) else WHOLE
        is_near = painted is None or _distances(painted, claimed, result).max() < 1
        return claimed if is_near else painted
    return next(filter(fits, (claimed, frame_of_trial(trial), painted)), None)


def follows_paint(run: Run, item: Item, seed: int) -> bool:
    """Whether a box stays on a painted rectangle. False if the transform fails, or leaves none."""
    height, width = size = size_of(item[0])
    box = (torch.tensor([_PAINTED_BOX]) * torch.tensor([width, height] * 2)).round()
    x1, y1, x2, y2 = box[0].int().tolist()
    pixels = torch.zeros(3, height, width)
    pixels[0, y1:y2, x1:x2] = 1
    labels = [TensorMultiCategory([1]) for _ in item[2:3]]
    with suppress(Exception), seeded(seed):
        result = run((_image_like(pixels, item[0]), to_unit(box, size), *labels, *item[3:]))
        red, green = _pixels(result[0])[:2]
        ys, xs = (red - green > (red - green).max() / 2).nonzero().T
        paint = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1])
        boxes = to_pixels(_boxes(result), size_of(result[0]))
        return bool(box_iou(paint[None].float(), boxes).max() > _LEAST_OVERLAP)
    return False


def flat_like(image: AnyImage) -> AnyImage:
    return _image_like(torch.tensor(_COLOUR)[:, None, None].repeat(1, *size_of(image)), image)


def is_recoloured(flat: AnyImage, result: AnyImage) -> bool:
    """Whether the colour of a flat image is nowhere in what a transform made of it."""
    before, after = _pixels(flat), _pixels(result)
    if len(before) != len(after):
        return True
    colour = before[:, before.shape[1] // 2, before.shape[2] // 2, None, None]
    has_padding_only = not colour.any()  # an earlier step has padded past the centre
    return not (has_padding_only or ((after - colour).abs() < _COLOUR_TOLERANCE).all(dim=0).any())


def _explains(frame: Tensor | None, given: Tensor, result: Item) -> bool:
    """Whether each box of a result lies where the frame puts one of the given boxes."""
    if frame is None or not (frame[2:] > frame[:2]).all():
        return False
    if not len(given):
        return True
    low, high = frame[:2].repeat(2), frame[2:].repeat(2)
    expected = (low + (given + 1) / 2 * (high - low)).clamp(-1, 1)
    distances = _distances(_boxes(result)[:, None], expected, result).amax(dim=2)
    return bool((distances.amin(dim=1) < _PIXEL_TOLERANCE).all())


def _distances(one: Tensor, other: Tensor, result: Item) -> Tensor:
    """How far apart the sides of boxes are, in the result's pixels."""
    return (one - other).abs() * torch.tensor(size_of(result[0])[::-1] * 2) / 2


def _frame_of_pixels(run: Run, item: Item) -> Tensor | None:
    """Measure the frame on an image whose red is each pixel's x, and whose green is its y."""
    like, *rest = item
    ys, xs = torch.meshgrid(*map(_centres, size_of(like)), indexing="ij")
    ramps = _image_like(torch.stack([xs, ys, torch.full_like(xs, 0.5)]), like)
    try:
        if is_recoloured(flat_like(like), run(copy_of((flat_like(like), *rest)))[0]):
            return None
        red, green, blue = _pixels(run(copy_of((ramps, *rest)))[0])
    except Exception:
        return None
    is_image = (blue - 0.5).abs() < _COLOUR_TOLERANCE / 2  # and not padding
    ys, xs = torch.meshgrid(*map(_centres, is_image.shape), indexing="ij")
    ends = []
    for axis, channel in ((xs, red), (ys, green)):
        place, source = axis[is_image].numpy(), channel[is_image].numpy()
        if len(place) < 4 or not np.ptp(place):
            return None
        slope, start = np.polyfit(place, source, 1)
        if slope <= 0 or np.abs(slope * place + start - source).mean() > _COLOUR_TOLERANCE:
            return None
        ends.append([-start / slope, (1 - start) / slope])
    return torch.tensor(ends).T.flatten().float() * 2 - 1


def _centres(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def _boxes(item: Item) -> Tensor:
    """The ``(N, 4)`` boxes of an item or a batch, clipped, and without padding."""
    boxes = plain(torch.as_tensor(item[1])).cpu().float() if len(item) > 1 else torch.zeros(0)
    boxes = in_order(boxes.reshape(-1, 4)).clamp(-1, 1)
    return boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]


def _pixels(image: AnyImage) -> Tensor:
    """``(C, H, W)`` floats of an image, or of the first of a batch."""
    if isinstance(image, Tensor):
        return as_float(plain(image)[0] if image.ndim == 4 else plain(image)).cpu()
    return as_float(as_chw(image))


def _image_like(pixels: Tensor, like: AnyImage) -> AnyImage:
    """RGB pixels in 0..1, as an image of another's type."""
    if isinstance(like, Tensor) and like.is_floating_point():
        return type(like)(pixels.to(like.dtype))
    pixels = (pixels * 255).round().byte()
    if isinstance(like, Tensor):
        return type(like)(pixels)
    image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy())
    return retain_type(image.convert(like.mode), like)
