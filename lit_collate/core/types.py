"""The types of the public surface."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypedDict, get_args

from torch import Tensor

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn"]
OnBadBox = Literal["raise", "drop"]
ExifRule = Literal["auto", "apply", "ignore"]
OnProblem = Literal["raise", "warn"]
Output = Literal["padded", "torchvision"]
Frame = Literal["content", "canvas"]
MetricName = Literal["voc07", "area", "coco"]

BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)


class Target(TypedDict):
    """One image's annotations, with one row per box. Keys of your own may stand beside these."""

    boxes: Tensor
    labels: Tensor
    image_id: NotRequired[object]
    area: NotRequired[Tensor]
    iscrowd: NotRequired[Tensor]
    difficult: NotRequired[Tensor]
    truncated: NotRequired[Tensor]
    masks: NotRequired[Tensor]
    keypoints: NotRequired[Tensor]


class Prediction(TypedDict):
    """One image's detections, with one row per box."""

    boxes: Tensor
    labels: Tensor
    scores: Tensor
    image_id: NotRequired[object]
    masks: NotRequired[Tensor]
    keypoints: NotRequired[Tensor]


class Detections(Prediction):
    """What ``predict`` finds in one photograph, best first, in its own pixels."""

    names: list[str]
    path: str | None


BoxDict = Mapping[str, Any]
"""A `Target` or a `Prediction` as an argument: its values may be tensors, arrays or lists."""


class MapDataset(Protocol):
    """A dataset with a length and an index: a torch Dataset, or a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


AnyDataset = MapDataset | Iterable[object]


class SampleTransform(Protocol):
    """An augmentation that takes and returns ``(image, target)``, as torchvision's v2 ones do."""

    def __call__(self, image: Tensor, target: dict[str, Any], /) -> Sequence[object]: ...
