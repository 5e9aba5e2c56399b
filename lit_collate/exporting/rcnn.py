"""The steps of Faster, Mask and Keypoint R-CNN that torch cannot trace, written so that it can.

torchvision's own count the boxes in Python, or loop over them. Each function here gives the
values of the one whose place it takes.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection import roi_heads, transform
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import MultiScaleRoIAlign, roi_align

from lit_collate.exporting.shapes import linear_weights, resample
from lit_collate.models.torchvision_private import BoxCoder
from lit_collate.structures.geometry import Size
from lit_collate.structures.torch_private import tree_map_only

_CUBIC = -0.75
"""The parameter of torch's bicubic filter."""
_SPARE_BOXES = 2
"""A head always gets these too. Its layers may fail on no rows, and a trace sets one row apart."""


@contextmanager
def traceable_rcnn(model: nn.Module) -> Iterator[None]:
    """Let each R-CNN in a model call this module's steps. It must have run once before."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(MultiScaleRoIAlign, "forward", pool))
        stack.enter_context(patch.object(transform, "paste_masks_in_image", paste_masks))
        stack.enter_context(patch.object(roi_heads, "heatmaps_to_keypoints", heatmaps_to_keypoints))
        stack.enter_context(patch.object(BoxCoder, "decode", decode))
        branches = list(_branches(model))
        for pooler in {pooler for pooler, _ in branches}:  # two branches may share one
            stack.enter_context(pooler.register_forward_pre_hook(_add_spare_boxes))
        for predictor in {predictor for _, predictor in branches}:
            stack.enter_context(predictor.register_forward_hook(_drop_spare_rows))
        yield


def decode(coder: BoxCoder, rel_codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """Move the boxes by their offsets. Give them as ``(N, classes, 4)``."""
    moved = coder.decode_single(rel_codes.flatten(1), torch.cat(list(boxes)))
    return moved.unflatten(1, (moved.shape[1] // 4, 4))


def pool(
    pooler: MultiScaleRoIAlign,
    features: dict[str, Tensor],
    boxes: list[Tensor],
    image_shapes: list[Size],
) -> Tensor:
    """Pool each box of one image from the level of the pyramid that suits its size."""
    maps = [values for name, values in features.items() if name in pooler.featmap_names]
    rois = torch.cat([torch.zeros_like(boxes[0][:, :1]), boxes[0]], dim=1)
    levels = pooler.map_levels(boxes)
    rows = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
    pooled = [
        roi_align(values, rois[own], pooler.output_size, scale, pooler.sampling_ratio)
        for values, own, scale in zip(maps, rows, pooler.scales)
    ]
    blank = maps[0].new_zeros(1, *pooled[0].shape[1:])  # for a box whose level the pyramid lacks
    order = torch.cat(rows)
    places = torch.zeros_like(levels).index_put((order,), torch.arange(order.shape[0]) + 1)
    return torch.cat([blank, *pooled]).index_select(0, places)


def roi_align_in_torch(
    features: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    """RoIAlign from torch's own operations, so that a ``.pt2`` file loads without torchvision."""
    if ratio < 1 or features.shape[0] != 1:  # the number of samples would depend on each box
        return NotImplemented
    corners = rois[:, 1:] * scale - (0.5 if aligned else 0)
    sides = corners[:, 2:] - corners[:, :2]
    sides = sides if aligned else sides.clamp(min=1)

    def samples(axis: int, cells: int) -> tuple[Tensor, Tensor]:
        """Give each box's places along x or y in -1..1, and mark those that are on the map."""
        steps, length = (
            (torch.arange(cells * ratio) + 0.5) / (cells * ratio),
            features.shape[3 - axis],
        )
        places = corners[:, axis, None] + sides[:, axis, None] * steps
        return (2 * places + 1) / length - 1, (places >= -1) & (places <= length)

    (x, has_x), (y, has_y) = samples(0, width), samples(1, height)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=3).flatten(0, 1)
    values = F.grid_sample(features, grid[None], padding_mode="border", align_corners=False)[0]
    values = values * (has_x[:, None] & has_y[:, :, None]).flatten(0, 1)
    cells = values.reshape(features.shape[1], rois.shape[0], height * ratio, width * ratio)
    return F.avg_pool2d(cells.transpose(0, 1), ratio).contiguous()


def paste_masks(masks: Tensor, boxes: Tensor, img_shape: Size, padding: int = 1) -> Tensor:
    """Resize each mask of ``(N, 1, M, M)`` to its box, and paste it into an empty image."""
    masks, scale = roi_heads.expand_masks(masks, padding)
    left, top, right, bottom = roi_heads.expand_boxes(boxes, scale).long().float().unbind(1)

    def weights(first: Tensor, last: Tensor, length: int) -> Tensor:
        side, count = masks.shape[-1], (last - first + 1).clamp(min=1)[:, None]
        pixels = torch.arange(length, dtype=torch.float32) - first[:, None]
        places = ((pixels + 0.5) * (side / count) - 0.5).clamp(0, side - 1)
        return linear_weights(places, side) * ((pixels >= 0) & (pixels < count)).float()[..., None]

    rows, columns = weights(top, bottom, img_shape[0]), weights(left, right, img_shape[1])
    return resample(masks[:, 0], rows, columns)[:, None]


def heatmaps_to_keypoints(maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Resize each heatmap to its box, and give the place and the value of its highest pixel."""
    sides = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    counts = sides.ceil()
    columns = _cubic_weights(counts[:, 0], maps.shape[3])
    rows = _cubic_weights(counts[:, 1], maps.shape[2])
    # One keypoint at a time: the resized maps of all may take gigabytes.
    peaks = [_peak(resample(planes, rows, columns)) for planes in maps.unbind(1)]
    pixels, scores = (torch.stack(values, dim=1) for values in zip(*peaks))
    pixels = torch.minimum(pixels.float(), counts[:, None] - 1)
    points = (pixels + 0.5) * (sides / counts)[:, None] + rois[:, None, :2]
    return torch.cat([points, torch.ones_like(points[..., :1])], dim=2), scores


def _peak(planes: Tensor) -> tuple[Tensor, Tensor]:
    """Give the x and y of each plane's first highest pixel, and its value.

    The row is found first, since onnxruntime's argmax is much slower than its maximum.
    """
    y = planes.amax(dim=2).argmax(dim=1)
    values, x = planes[torch.arange(planes.shape[0]), y].max(dim=1)
    return torch.stack([x, y], dim=1), values


def _cubic_weights(counts: Tensor, length: int) -> Tensor:
    """Weigh ``length`` pixels for a bicubic resize to each count. Short ones repeat their end."""
    most = torch.cat([counts, counts.new_full((1,), 2)]).max().long().item()
    pixels = torch.minimum(torch.arange(most).float(), counts[:, None] - 1)
    places = (pixels + 0.5) * (length / counts[:, None]) - 0.5
    taps = torch.arange(-2, length + 2)
    distance = (places[..., None] - taps.float()).abs().clamp(max=2)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _CUBIC
    is_source = taps.clamp(0, length - 1)[:, None] == torch.arange(length)  # the edge repeats
    return torch.where(distance <= 1, near, far) @ is_source.float()


def _branches(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Give the first and the last layer of each head for boxes, masks or keypoints."""
    for heads in (one for one in model.modules() if isinstance(one, RoIHeads)):
        yield heads.box_roi_pool, heads.box_predictor
        if heads.has_mask():
            yield heads.mask_roi_pool, heads.mask_predictor
        if heads.has_keypoint():
            yield heads.keypoint_roi_pool, heads.keypoint_predictor


def _add_spare_boxes(
    pooler: nn.Module, inputs: tuple[object, list[Tensor], object]
) -> tuple[object, list[Tensor], object]:
    features, (boxes,), image_shapes = inputs
    return features, [torch.cat([boxes, boxes.new_zeros(_SPARE_BOXES, 4)])], image_shapes


def _drop_spare_rows(predictor: nn.Module, inputs: object, output: object) -> object:
    return tree_map_only(Tensor, lambda rows: rows[: rows.shape[0] - _SPARE_BOXES], output)
