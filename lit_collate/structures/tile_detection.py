"""Run a detector on the tiles of a large image, and give one prediction for the image."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from lit_collate.problems import INVALID_ARGUMENT, BatchError, Code, SampleRef
from lit_collate.structures.affine import Warp
from lit_collate.structures.devices import to_cpu, to_device
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.pixels import as_float
from lit_collate.structures.record import BatchRecords, SampleRecord
from lit_collate.structures.resampling import draw, warp_image
from lit_collate.structures.targets import Prediction
from lit_collate.structures.tiling import Tiles
from lit_collate.structures.torch_private import tree_leaves
from lit_collate.structures.types import BoxDict
from lit_collate.structures.view_detections import (
    POINT_FIELDS,
    in_original,
    merge_views,
    windows_of,
)

CANNOT_RUN_TILES = Code(
    "cannot-run-tiles",
    "error",
    meaning="A batch has tiles, and its images were changed after the collate, or its model is "
    "sharded over ranks.",
    fix="Change images by `val_transforms`, `mean` and `std`, and use DDP. Or pass `tile=False`.",
)

Detect = Callable[[Tensor, BatchRecords], Sequence[BoxDict]]
"""Takes the images and the records of some tiles."""

_PIXELS_AT_ONCE, _TILES_AT_ONCE = 2**21, 32
_MOST_HELD = 2**27
"""The bytes of detections that wait on a device. Only masks reach this."""
_SPOT = 32
_MOST_DIFFERENCE = 0.04
"""In 0..1, between a whole view and its image. Half precision alone makes up to 0.01."""


class _Run(NamedTuple):
    """The detections of one image's whole view, or of some of its tiles."""

    position: int
    geometries: Sequence[Geometry]
    found: Sequence[BoxDict]


def detect_in_tiles(
    detects: Mapping[int, Detect],
    records: BatchRecords,
    views: Tensor | Sequence[Tensor],
    wholes: Sequence[BoxDict],
    given: Normalisation | None,
    check: Callable[[Sequence[BoxDict]], Sequence[BoxDict]] = list,
) -> list[Prediction]:
    """Add the detections of tiles to those of a batch's whole views, in those views' pixels.

    ``detects`` has the function for each tiled position. ``views`` are as the model got them, with
    the normalisation ``given``. ``check`` gets the detections of tiles once they are on the CPU.
    The masks of a tiled image come back as rows of `Patch`, at the original image's size.
    """
    raw = [i for i in detects if cast(Tiles, records[i].tiles).finish is None]
    for i, corner in zip(raw, to_cpu([views[i][:, :_SPOT, :_SPOT] for i in raw])):
        _check_unchanged(records[i], views[i], corner, given)

    def runs() -> Iterator[_Run]:
        for i, detect in detects.items():
            yield _Run(i, [cast(Geometry, records[i].geometry)], [wholes[i]])
            for images, own in _batches(records[i], views[i], given):
                yield _Run(i, own.geometries, one_for_each(detect(images, own), len(own)))

    results = cast(list[Prediction], list(wholes))
    for i, own_runs in groupby(_on_cpu(runs()), key=lambda run: run.position):
        geometries: list[Geometry] = []
        found: list[dict[str, np.ndarray]] = []
        for run in own_runs:
            found += map(in_original, check(run.found) if found else run.found, run.geometries)
            geometries += run.geometries
        cast(Tiles, records[i].tiles).were_run = True
        results[i] = _merged(wholes[i], found, geometries, views[i].device)
    return results


def _on_cpu(runs: Iterable[_Run]) -> Iterator[_Run]:
    """Leave the detections on their device until they are large, and then read them together."""
    held: list[_Run] = []
    size = 0
    for run in runs:
        away = [one for one in tree_leaves(run.found) if isinstance(one, Tensor) and not one.is_cpu]
        held.append(run)
        size += sum(tensor.nbytes for tensor in away)
        if not away or size > _MOST_HELD:
            yield from to_cpu(held)
            held, size = [], 0
    yield from to_cpu(held)


def _merged(
    whole: BoxDict,
    views: list[dict[str, np.ndarray]],
    geometries: list[Geometry],
    device: torch.device,
) -> Prediction:
    geometry = geometries[0]
    merged = merge_views(views, geometries)
    merged["boxes"] = geometry.apply(merged["boxes"])
    for name in filter(merged.__contains__, POINT_FIELDS):
        merged[name][..., :2] = geometry.affine.apply(merged[name][..., :2])
    tensors = {k: rows if k == "masks" else torch.from_numpy(rows) for k, rows in merged.items()}
    tensors = to_device(tensors, device)
    return cast(Prediction, {k: v for k, v in whole.items() if k not in views[0]} | tensors)


def one_for_each(found: Sequence[BoxDict], images: int) -> Sequence[BoxDict]:
    if not isinstance(found, Sequence) or len(found) != images:
        raise INVALID_ARGUMENT.exception(
            f"detect's function got a batch of {images}, and gave a {type(found).__name__} that "
            "is not one dict per image. Run the model on the batch that the function is given.",
            kind=BatchError,
        )
    return found


def fullest_tile(record: SampleRecord) -> int:
    """Count the annotated objects of the fullest tile."""
    if not record.ground_truth:
        return 0
    boxes = record.ground_truth["boxes"]
    windows = windows_of(_from_original(cast(Tiles, record.tiles)))
    return max(
        int(((boxes[:, :2] < window[2:]) & (boxes[:, 2:] > window[:2])).all(axis=1).sum())
        for window in windows
    )


def _from_original(tiles: Tiles) -> list[Geometry]:
    return tiles.grid if tiles.earlier is None else list(map(tiles.earlier.then, tiles.grid))


def _batches(
    record: SampleRecord, view: Tensor, given: Normalisation | None
) -> Iterator[tuple[Tensor, BatchRecords]]:
    """Cut the tiles, a few at a time, as unlabelled images in the form of ``view``."""
    tiles = cast(Tiles, record.tiles)
    image, canvas, geometries = tiles.image, tiles.grid[0].canvas, _from_original(tiles)
    step = min(_TILES_AT_ONCE, max(1, _PIXELS_AT_ONCE // math.prod(canvas)))
    for start in range(0, len(geometries), step):
        records = BatchRecords(
            SampleRecord(record.id, record.path, False, geometry)
            for geometry in geometries[start : start + step]
        )
        count = len(records)
        pixels = torch.empty((count, len(image), *canvas), dtype=image.dtype)
        for slot, tile, own in zip(pixels, tiles.grid[start : start + step], records):
            draw(slot, [(image, tile.warp())])
            own.normalisation = given
        pixels = tiles.finish(pixels) if tiles.finish else pixels
        pixels = _with_channels(pixels.to(view.device), len(view))
        if view.is_floating_point() and tiles.finish is None:
            pixels = given.to_floats(pixels) if given else as_float(pixels)
        yield pixels.to(view.dtype), records


def _with_channels(images: Tensor, channels: int) -> Tensor:
    """Make grey or RGBA images RGB, if the collate has done so for the rest of their batch."""
    return images[:, :channels].expand(-1, channels, -1, -1).contiguous()


def _check_unchanged(
    record: SampleRecord, view: Tensor, corner: Tensor, given: Normalisation | None
) -> None:
    """Refuse a whole view that a hook has changed, since its tiles would lack that change."""
    tiles, geometry = cast(Tiles, record.tiles), cast(Geometry, record.geometry)
    if view.shape[1:] == geometry.canvas:
        spot = min(_SPOT, geometry.content[0]), min(_SPOT, geometry.content[1])
        affine = geometry.affine
        if tiles.earlier is not None:
            affine = tiles.earlier.affine.inverse().then(affine)
        frame = tiles.grid[0].original
        drawn = warp_image(tiles.image, Warp(affine, frame, spot, frame))
        expected = as_float(_with_channels(drawn[None], len(view))).float()
        actual = as_float(corner[None, :, : spot[0], : spot[1]]).float()
        actual = given.undo(actual) if given and view.is_floating_point() else actual
        white = max(1.0, float(expected.abs().max()))
        if not (actual - expected).abs().mean() > _MOST_DIFFERENCE * white:
            return
    raise changed_error(record)


def changed_error(record: SampleRecord) -> Exception:
    return CANNOT_RUN_TILES.exception(
        f"{SampleRef(None, record.id)} is cut into tiles, and was changed after the collate, which "
        "its tiles were not. Change it by val_transforms, or by mean= and std=. Or pass tile=False."
    )
