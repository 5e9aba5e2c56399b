"""What a model was trained on. Checkpoints and learners store it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from lit_collate.io.seen_images import SeenImages
from lit_collate.problems import NEWER_FORMAT, Code
from lit_collate.structures.classes import ClassMap
from lit_collate.structures.geometry import Mode, Size, as_size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.targets import SampleTransform

INCOMPLETE_CHECKPOINT = Code(
    "incomplete-checkpoint",
    "error",
    meaning="A loaded model lacks something that it had in training: a transform, its record, or "
    "a part that was replaced.",
    fix="Pass the data module's `val_transforms()` to `predict` as `transform=`, or a changed "
    "detector as `model=`. In your own `on_load_checkpoint`, call `super()`.",
    raises=ValueError,
)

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
        reading: how the files were read and split, as far as that is known: ``split_seed``,
            ``val_share``, ``splits``, ``rename`` and the reader's other options.
        seen: the images that it was trained on, and those that were held out.
        has_old_split: whether an earlier release trained it. Those did not store ``seen``, and
            split images by their names alone.
        most_objects: the most objects that an image had, or a tile if they were tiled.
        knows_images: False until training has told how the images are prepared.
        is_normalised_twice: whether the model normalised them again, as earlier releases let it.
        tile_side: in the images' own pixels. None if they were not tiled.
        rect: whether each image had a canvas that fits it, in place of all of ``size``.
    """

    classes: ClassMap | None = None
    size: Size | None = None
    mode: Mode = "letterbox"
    normalisation: Normalisation | None = None
    channels: int = 3
    has_transform: bool = False
    transform: SampleTransform | None = field(default=None, compare=False)
    reading: dict[str, Any] = field(default_factory=dict)
    seen: SeenImages = field(default_factory=SeenImages)
    has_old_split: bool = False
    most_objects: int = 0
    knows_images: bool = False
    is_normalised_twice: bool = False
    tile_side: int | None = None
    rect: bool = False

    def __getstate__(self) -> dict[str, object]:  # a user's transform may be a lambda
        return {**vars(self), "transform": None}

    def check_transform(self, is_given: bool) -> None:
        """Refuse to go on without the transform that validation had."""
        if self.has_transform and not is_given:
            raise INCOMPLETE_CHECKPOINT.exception(
                "The model was trained with val_transforms, which no checkpoint can hold. Pass "
                "them to predict as transform=, and give a Trainer a data module that has them. "
                "To do without them, give v2.Identity()."
            )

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
            "seen": self.seen.to_dict(),
            "has_old_split": self.has_old_split,
            "tile_side": self.tile_side,
            "rect": self.rect,
            "most_objects": self.most_objects,
            "knows_images": self.knows_images,
            "is_normalised_twice": self.is_normalised_twice,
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
            seen=SeenImages.from_dict(saved.get("seen", {})),
            has_old_split=saved.get("has_old_split", False),
            tile_side=saved.get("tile_side"),
            rect=saved.get("rect", False),
            most_objects=saved.get("most_objects", 0),
            knows_images=saved.get("knows_images", False),
            is_normalised_twice=saved.get("is_normalised_twice", False),
        )
