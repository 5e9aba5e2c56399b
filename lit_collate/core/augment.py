"""Running a torchvision v2 transform on a sample, with every per-box field kept in step."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from lit_collate.core.errors import BatchError
from lit_collate.core.forms import RECORD_KEY, as_sample, split_sample
from lit_collate.core.geometry import fit
from lit_collate.core.sample import Sample, sample_name


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's generators, and put them back afterwards."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


class _TrackedLabels(Tensor):
    """Labels that note which rows are selected: v2's sanitiser filters them, and not the flags."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rows: Tensor
    trail: list[Tensor]

    @staticmethod
    def of(labels: Tensor, rows: Tensor, trail: list[Tensor]) -> "_TrackedLabels":
        tracked = labels.as_subclass(_TrackedLabels)
        tracked.rows, tracked.trail = rows, trail
        trail.append(rows)
        return tracked

    def __getitem__(self, index: Any) -> Tensor:
        labels = super().__getitem__(index)
        return self.of(labels, self.rows[index], self.trail) if labels.ndim == 1 else labels


def augment(sample: Sample, transform: Callable[..., Any]) -> Sample:
    """Call ``transform(image, target)`` on a clean sample, and return what is left of it."""
    sample.unanchor()
    if (pixels := (sample.image.shape[1], sample.image.shape[2])) != sample.size:
        sample.move(fit(sample.size, pixels, "stretch"))
    trail: list[Tensor] = []
    result = transform(tv_tensors.Image(sample.image.clone()), _wrap(sample, trail))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise BatchError(
            f"The training transform returned a {type(result).__name__}. "
            "It must take and return (image, target), as torchvision's v2 transforms do."
        )
    image, target, _ = split_sample(result)
    count = len(target["boxes"])
    rows = _kept_rows(target, trail)
    _refilter(target, sample, rows)

    after = as_sample((image, target), per_box=tuple(sample.fields))
    if not np.isfinite(after.boxes).all() or (after.boxes[:, 2:] < after.boxes[:, :2]).any():
        after.clean()  # raises: no crop does this, so the transform is at fault
    if rows is not None and "area" in after.fields and after.geometry is None:
        moved, after.boxes = after.boxes, sample.boxes[rows]
        after.reshape(moved)
    if after.geometry is not None:  # the transform held a SquareResize, which counted its drops
        count += sum(n for kind, n in after.changes.items() if kind != "clipped")
    elif after.size == sample.size:
        after.geometry = sample.geometry
    after.labelled, after.truth = sample.labelled, sample.truth
    for kind, number in (*sample.changes.items(), ("cut", max(0, len(sample.boxes) - count))):
        after.count(kind, number)
    after.cut()
    return after


def _wrap(sample: Sample, trail: list[Tensor]) -> dict[str, Any]:
    """The target in the types that v2 moves; it leaves plain tensors behind."""
    target = {**sample.meta, **{name: torch.tensor(v) for name, v in sample.fields.items()}}
    target["boxes"] = tv_tensors.BoundingBoxes(
        torch.tensor(sample.boxes), format="XYXY", canvas_size=sample.size
    )
    labels = torch.tensor(sample.labels)
    target["labels"] = _TrackedLabels.of(labels, torch.arange(len(labels)), trail)
    if "masks" in target:
        target["masks"] = tv_tensors.Mask(target["masks"])
    if "keypoints" in target:
        points = target["keypoints"][..., :2].contiguous()
        target["keypoints"] = tv_tensors.KeyPoints(points, canvas_size=sample.size)
    return target


def _kept_rows(target: dict[str, Any], trail: list[Tensor]) -> np.ndarray | None:
    """The rows that the labels carry; or, if they were rebuilt, the last selection that fits."""
    own = [target["labels"].rows] if isinstance(target["labels"], _TrackedLabels) else []
    resized = [target[RECORD_KEY].rows] if RECORD_KEY in target else []
    fitting = (rows for rows in (*own, *trail[::-1], *resized) if len(rows) == len(target["boxes"]))
    return next(map(np.asarray, fitting), None)


def _refilter(target: dict[str, Any], before: Sample, rows: np.ndarray | None) -> None:
    """Cut the fields that the transform did not filter down to the rows that it kept."""
    count = len(target["boxes"])
    for name in before.fields.keys() & target.keys():
        has_visibility = name == "keypoints" and before.fields[name].shape[-1] == 3
        reordered = rows is not None and np.array_equal(target[name], before.fields[name])
        if len(target[name]) != count or has_visibility or reordered:
            if rows is None:
                raise BatchError(
                    f"The training transform changed the boxes of {sample_name(None, before.id)} "
                    f'but not its "{name}". Filter that field too, or select as labels[keep].'
                )
            if len(target[name]) != count or reordered:
                target[name] = target[name][torch.tensor(rows)]
            if has_visibility:
                visibility = before.fields[name][rows][..., 2:]
                target[name] = np.concatenate([np.asarray(target[name]), visibility], axis=-1)
