"""The types of the public surface that hold tensors."""

from collections.abc import Sequence
from typing import Any, NotRequired, Protocol, TypedDict

from torch import Tensor


class Target(TypedDict):
    """One image's annotations, with one row per box. Keys of your own may stand beside these.

    Attributes:
        boxes: ``(N, 4)`` corners in pixels: ``x1, y1, x2, y2``.
        labels: ``(N,)`` int64, from 1.
        image_id: optional, like those below. It names the image in messages and results.
        area: ``(N,)``, which decides a box's size range in COCO's mAP.
        iscrowd: ``(N,)``. mAP ignores a crowd region. The training loaders of the data modules and
            of fastai leave it out; a collate keeps it.
        difficult: ``(N,)``. Such a box is trained on, and ignored by VOC's mAP.
        truncated: ``(N,)``, VOC's flag for an object that is partly out of view.
        masks: ``(N, H, W)``, at the size of the image.
        keypoints: ``(N, K, 3)`` or ``(N, K, 2)``, in pixels.
        corners: ``(N, 4, 2)``, in order round each rotated box.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> target = lc.Target(boxes=torch.tensor([[8.0, 8, 40, 30]]), labels=torch.tensor([1]))
        >>> lc.detection_collate([(torch.zeros(3, 60, 80), target)]).labels
        tensor([[1]])
    """

    boxes: Tensor
    labels: Tensor
    image_id: NotRequired[object]
    area: NotRequired[Tensor]
    iscrowd: NotRequired[Tensor]
    difficult: NotRequired[Tensor]
    truncated: NotRequired[Tensor]
    masks: NotRequired[Tensor]
    keypoints: NotRequired[Tensor]
    corners: NotRequired[Tensor]


class Prediction(TypedDict):
    """One image's detections, with one row per box.

    Attributes:
        boxes: ``(N, 4)`` corners in pixels: ``x1, y1, x2, y2``.
        labels: ``(N,)`` int64, from 1.
        scores: ``(N,)``, in 0..1.
        image_id: optional, like those below. It pairs the prediction with its target.
        masks: ``(N, H, W)`` bool from ``predict``. A model may also give values in 0..1, and the
            shape ``(N, 1, H, W)``.
        keypoints: ``(N, K, 3)``, in pixels.
        corners: ``(N, 4, 2)``, in order round each rotated box.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> boxes, labels = torch.tensor([[8.0, 8, 40, 30]]), torch.tensor([1])
        >>> found = lc.Prediction(boxes=boxes, labels=labels, scores=torch.tensor([0.9]))
        >>> lc.evaluate([found], [lc.Target(boxes=boxes, labels=labels)], ["apple"]).map
        1.0
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    image_id: NotRequired[object]
    masks: NotRequired[Tensor]
    keypoints: NotRequired[Tensor]
    corners: NotRequired[Tensor]


class Detections(Prediction):
    """What ``predict`` finds in one image, best first, in its own pixels."""

    names: list[str]
    path: str | None


class SampleTransform(Protocol):
    """An augmentation that takes and returns ``(image, target)``, as torchvision's v2 ones do."""

    def __call__(self, image: Tensor, target: dict[str, Any], /) -> Sequence[object]: ...
