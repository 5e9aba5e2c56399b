"""The options of `read_dataset`, checked in one place."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from lit_collate.core.errors import check_choice
from lit_collate.data.images import EXIF_RULES


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    classes: Sequence[str] | None = None
    origin: int | None = None
    encoding: str | None = None
    exif: str = "auto"
    on_bad_file: str = "raise"
    on_other_class: str = "raise"
    split_seed: int = 0

    def __post_init__(self) -> None:
        check_choice(
            "format", self.format and self.format.lower(), (None, "voc", "coco", "yolo", "csv")
        )
        check_choice("origin", self.origin, (None, 0, 1))
        check_choice("exif", self.exif, EXIF_RULES)
        check_choice("on_bad_file", self.on_bad_file, ("raise", "skip"))
        check_choice("on_other_class", self.on_other_class, ("raise", "drop"))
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
        """The classes asked for, less a leading background in either host's spelling."""
        if self.classes is None:
            return None
        names = [str(name).strip() for name in self.classes]
        return names[1:] if names[0] in ("__background__", "#na#") else names
