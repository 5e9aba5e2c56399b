"""The options for reading a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from lit_collate.core.arguments import check_choice
from lit_collate.core.classes import with_background
from lit_collate.core.fields import BOX_FIELDS
from lit_collate.core.types import BOX_FORMATS, BoxFormat, ExifRule


@dataclass(eq=False, kw_only=True)
class ParseOptions:
    """`DetectionCollate` describes them."""

    box_format: BoxFormat | None = None
    per_box: Sequence[str] = ()
    keys: Mapping[str, str] | None = None
    classes: Sequence[str] | None = None
    exif: ExifRule = "auto"
    classes_are_strict: bool = True
    """False for names that were not given as ``classes=``, and may only rename the labels."""

    def __post_init__(self) -> None:
        check_choice("box_format", self.box_format, (None, *BOX_FORMATS))
        check_choice("exif", self.exif, get_args(ExifRule))
        self.per_box = (self.per_box,) if isinstance(self.per_box, str) else tuple(self.per_box)
        if self.classes is not None and self.classes_are_strict:
            self.classes = with_background(self.classes)
        if self.keys is not None:
            self.keys = {name: str(path) for name, path in self.keys.items()}
            parts = ("image", "boxes", "labels", "image_id", *BOX_FIELDS, *self.per_box)
            for name in self.keys:
                check_choice("A key of keys", name, parts)

    @property
    def is_plain(self) -> bool:
        """Whether tensors of corners and labels are taken as they are."""
        return self.box_format in (None, "xyxy") and not (self.per_box or self.keys)
