"""The types of the public surface that hold no tensor."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypedDict, get_args

BoxFormat = Literal["xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn"]
OnBadBox = Literal["raise", "drop"]
ExifRule = Literal["auto", "apply", "ignore"]
OnProblem = Literal["raise", "warn"]
Output = Literal["padded", "torchvision"]
Frame = Literal["content", "canvas"]
MetricName = Literal["voc07", "area", "coco"]

BOX_FORMATS: tuple[BoxFormat, ...] = get_args(BoxFormat)
MIN_SCORE = 0.5
"""The lowest score that is drawn or predicted, unless the user gives another."""


BoxDict = Mapping[str, Any]
"""A `Target` or a `Prediction` as an argument: its values may be tensors, arrays or lists."""
NestedPredictions = Iterable["BoxDict | NestedPredictions"]


class MapDataset(Protocol):
    """A dataset with a length and an index: a torch Dataset, or a list."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


AnyDataset = MapDataset | Iterable[object]


class Source(TypedDict):
    """The dataset from `read_dataset` that a sample is of."""

    root: str
    classes: list[str]
    automatic_split: dict[str, float]
    """The ``split_seed`` and ``val_share`` with which they were read."""
    has_own_ids: bool
    """Whether the files state the images' ids, as COCO's do."""
    exif: NotRequired[ExifRule]
    flip_pairs: NotRequired[Sequence[Sequence[int]] | None]
    is_for_training: bool
    """Whether it was read as the split ``train`` or ``trainval``."""
