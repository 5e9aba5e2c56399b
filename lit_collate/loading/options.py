"""The options of the pipeline, which the collate and the hosts' loaders all take."""

from dataclasses import dataclass
from typing import get_args

from lit_collate.core.arguments import check_choice, check_count
from lit_collate.core.geometry import MODES, Mode, Size, SizeLike, as_size
from lit_collate.core.normalisation import Normalisation
from lit_collate.core.parse_options import ParseOptions
from lit_collate.core.types import OnBadBox
from lit_collate.transforms.augment import Augment


@dataclass(eq=False)
class PipelineOptions(ParseOptions):
    """`DetectionCollate` describes each of them."""

    size: SizeLike | None = None
    mode: Mode = "letterbox"
    max_boxes: int | None = None
    on_bad_box: OnBadBox = "raise"
    min_box_size: float = 0.0
    skip_none: bool = False
    normalisation: Normalisation | None = None
    batch_augment: Augment | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("mode", self.mode, MODES)
        check_count("max_boxes", self.max_boxes)
        check_choice("on_bad_box", self.on_bad_box, get_args(OnBadBox))
        self.size = self.canvas

    @property
    def canvas(self) -> Size | None:
        """``size`` as a height and a width."""
        return None if self.size is None else as_size(self.size)
