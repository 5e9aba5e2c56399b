"""``boxes-left-behind``: loading samples more than once, to see that boxes follow the picture."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_collate.checks.motion import Evidence, left_boxes_behind
from lit_collate.checks.reloading import Reloader
from lit_collate.inputs.batch_view import SampleView
from lit_collate.problems.codes import Code, Problem
from lit_collate.problems.messages import SampleRef
from lit_collate.structures.pixels import is_channels_last

MAX_LOADS = 48
_LOADS_PER_SAMPLE = 4

BOXES_LEFT_BEHIND = Code(
    "boxes-left-behind",
    "warning",
    meaning="A random transform moves the picture and not its boxes.",
    fix="Pass the boxes through with it: image, target = transforms(image, target), with the "
    "boxes as tv_tensors.BoundingBoxes.",
)


class ProbeResult(NamedTuple):
    problems: list[Problem]
    images: int
    """How many different images were loaded more than once."""


class _Load(NamedTuple):
    ref: SampleRef
    image: Tensor
    boxes: np.ndarray


def probe(reloader: Reloader) -> ProbeResult:
    evidence = 0
    repeated: set[int] = set()
    seeds = iter(range(MAX_LOADS))
    for position in itertools.islice(itertools.cycle(reloader.spread(MAX_LOADS)), MAX_LOADS):
        earlier: list[_Load] = []
        for load in _loads(reloader, position, seeds):
            if earlier:
                repeated.add(position)
            twin = next((one for one in reversed(earlier) if _have_same_boxes(one, load)), None)
            if twin is not None and not torch.equal(twin.image, load.image):
                evidence += left_boxes_behind(twin.image, load.image, torch.from_numpy(load.boxes))
            if evidence >= Evidence.CLEAR:
                return ProbeResult(
                    [
                        BOXES_LEFT_BEHIND.warning(
                            f"{load.ref} of the dataset was loaded more than once, and its picture moved "
                            "while its boxes did not. A random flip, crop or rotation is applied to the "
                            "image alone.\n"
                            "Pass the boxes through with it: image, target = transforms(image, target), "
                            "with the boxes as tv_tensors.BoundingBoxes.",
                            load.ref,
                        )
                    ],
                    0,
                )
            earlier.append(load)
    return ProbeResult([], len(repeated))


def _loads(reloader: Reloader, position: int, seeds: Iterator[int]) -> Iterator[_Load]:
    """A sample with no boxes is left after one load."""
    for seed in itertools.islice(seeds, _LOADS_PER_SAMPLE):
        samples = reloader.load(position, seed) if reloader.has_time else []
        if not samples or (load := _as_load(samples[0])) is None:
            return
        yield load


def _as_load(sample: SampleView) -> _Load | None:
    image, boxes = sample.image, sample.corners()
    if boxes is None or not len(boxes) or image.ndim != 3 or not image.numel():
        return None
    if is_channels_last(tuple(image.shape)):
        image = image.permute(2, 0, 1)
    return _Load(sample.ref, image.clone(), boxes.copy())  # the next load may write into them


def _have_same_boxes(one: _Load, other: _Load) -> bool:
    return one.boxes.shape == other.boxes.shape and np.allclose(one.boxes, other.boxes, atol=1e-3)
