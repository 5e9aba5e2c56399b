"""The options of `read_dataset`, checked in one place."""

import codecs
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from lit_collate.io.formats import FORMATS
from lit_collate.io.splits import VAL_SHARE
from lit_collate.problems.arguments import check_choice
from lit_collate.structures.types import BOX_FORMATS, BoxFormat, ExifRule

OnBadFile = Literal["raise", "skip"]
OnOtherClass = Literal["raise", "drop"]


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    format: str | None = None
    classes: Sequence[str] | None = None
    origin: int | None = None
    encoding: str | None = None
    exif: ExifRule = "auto"
    on_bad_file: OnBadFile = "raise"
    on_other_class: OnOtherClass = "raise"
    split_seed: int = 0
    images: str | os.PathLike[str] | None = None
    box_format: BoxFormat | None = None
    val_share: float = VAL_SHARE

    def __post_init__(self) -> None:
        check_choice("format", self.format and self.format.lower(), (None, *FORMATS))
        check_choice("origin", self.origin, (None, 0, 1))
        check_choice("exif", self.exif, get_args(ExifRule))
        check_choice("on_bad_file", self.on_bad_file, get_args(OnBadFile))
        check_choice("on_other_class", self.on_other_class, get_args(OnOtherClass))
        check_choice("box_format", self.box_format, (None, *BOX_FORMATS))
        if not isinstance(self.val_share, int | float) or not 0 <= self.val_share < 1:
            raise ValueError(f"val_share={self.val_share!r} must be from 0 to under 1.")
        if self.classes is not None:
            names = list(self.classes)
            if isinstance(self.classes, str) or not names or len(set(names)) != len(names):
                raise ValueError(f"classes={self.classes!r} must be a list of different names.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is not known to Python.") from None

    @property
    def names(self) -> list[str] | None:
        """The classes asked for, without a leading background in either host's spelling."""
        if self.classes is None:
            return None
        names = [str(name).strip() for name in self.classes]
        return names[1:] if names[0] in ("__background__", "#na#") else names
