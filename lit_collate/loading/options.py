"""The options of the pipeline, which the collate and the hosts' loaders all take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from lit_collate.core.arguments import check_choice, check_count
from lit_collate.core.geometry import MODES, Mode, Size, SizeLike, as_size
from lit_collate.core.types import BOX_FORMATS, BoxFormat, OnBadBox


@dataclass(eq=False)
class PipelineOptions:
    """`DetectionCollate` describes each of them."""

    size: SizeLike | None = None
    mode: Mode = "letterbox"
    max_boxes: int | None = None
    box_format: BoxFormat = "xyxy"
    on_bad_box: OnBadBox = "raise"
    per_box: Sequence[str] = ()
    min_box_size: float = 0.0

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        check_count("max_boxes", self.max_boxes)
        check_choice("box_format", self.box_format, BOX_FORMATS)
        check_choice("on_bad_box", self.on_bad_box, get_args(OnBadBox))
        self.size = self.canvas
        self.per_box = (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box)

    @property
    def canvas(self) -> Size | None:
        """``size`` as a height and a width."""
        return None if self.size is None else as_size(self.size)
