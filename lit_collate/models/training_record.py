"""What a model was trained on. Checkpoints and learners store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from lit_collate.problems import NEWER_FORMAT
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.geometry import Mode, Size, as_size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.types import SampleTransform

READING_OPTIONS = ("splits", "split_seed", "val_share", "rename", "on_other_class")
"""The options of the files' reader that decide which images and classes a model has seen."""
_VERSION = 2


@dataclass
class TrainingRecord:
    """The one account of a model's training. Whatever a user does not give is taken from it.

    Attributes:
        classes: what the model's labels mean. None if they have no names.
        size: of the images in validation. None leaves each image at its own size.
        mode: how they were brought to that size.
        normalisation: the ``mean`` and ``std`` that the data applied.
        channels: of the images.
        has_transform: whether validation had a transform of the user's.
        transform: that transform. It is never stored, so a loaded record lacks it.
        reading: how the files were read and split: the `READING_OPTIONS` that are known.
        most_objects: the most objects that an image had.
    """

    classes: ClassMap | None = None
    size: Size | None = None
    mode: Mode = "letterbox"
    normalisation: Normalisation | None = None
    channels: int = 3
    has_transform: bool = False
    transform: SampleTransform | None = field(default=None, compare=False)
    reading: dict[str, Any] = field(default_factory=dict)
    most_objects: int = 0

    def __getstate__(self) -> dict[str, object]:  # a user's transform may be a lambda
        return {**vars(self), "transform": None}

    def to_dict(self) -> dict[str, Any]:
        """The record as plain data, which ``torch.load(weights_only=True)`` accepts."""
        return {
            "version": _VERSION,
            "classes": self.classes and list(self.classes.names),
            "first_label": self.classes.first_label if self.classes else 1,
            "size": self.size and list(self.size),
            "mode": self.mode,
            "mean": self.normalisation and list(self.normalisation.mean),
            "std": self.normalisation and list(self.normalisation.std),
            "channels": self.channels,
            "has_transform": self.has_transform,
            "reading": dict(self.reading),
            "most_objects": self.most_objects,
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read the result of `to_dict`. An entry that is absent gets its default."""
        if saved.get("version", _VERSION) > _VERSION:
            raise NEWER_FORMAT.exception(
                "The model was saved by a newer lit-collate. Upgrade to open it."
            )
        names, size = saved.get("classes"), saved.get("size")
        return cls(
            classes=ClassMap.by_label(names, saved.get("first_label", 1)) if names else None,
            size=None if size is None else as_size(size),
            mode=saved.get("mode", "letterbox"),
            normalisation=Normalisation.of(saved.get("mean"), saved.get("std")),
            channels=saved.get("channels", 3),
            has_transform=saved.get("has_transform", False),
            reading=dict(saved.get("reading", {})),
            most_objects=saved.get("most_objects", 0),
        )
