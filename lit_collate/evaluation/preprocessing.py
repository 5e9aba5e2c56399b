"""How a model's images were prepared in training, so that a prediction gets the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from lit_collate.loading.loaders import pipeline_of
from lit_collate.problems import Problem
from lit_collate.structures.geometry import MODES, Mode, Size, as_size, resize_geometry
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords
from lit_collate.transforms.transform_warnings import STAGE_MISMATCH


@dataclass(frozen=True)
class Preprocessing:
    size: Size | None = None
    """None leaves each image at its own size."""
    mode: Mode = "letterbox"
    normalisation: Normalisation | None = None
    channels: int = 3
    has_transform: bool = False
    """Whether the data had ``val_transforms``, which no checkpoint can hold."""

    @classmethod
    def of_loader(cls, loader: object) -> Self | None:
        """Read a loader's options. None if it does not resize with our pipeline."""
        pipeline = pipeline_of(loader)
        if pipeline is None or (options := pipeline.options).canvas is None:
            return None
        return cls(options.canvas, options.mode, options.normalisation)

    @classmethod
    def of_batch(cls, records: BatchRecords) -> Self:
        """Infer the size and the mode of a `SquareResize` that ran before the collate, if any."""
        geometries = records.geometries
        if not all(geometry.keeps_pixels for geometry in geometries):
            for mode in MODES:
                if all(
                    one == resize_geometry(one.original, one.canvas, mode) for one in geometries
                ):
                    return cls(geometries[0].canvas, mode, records.normalisation)
        return cls(normalisation=records.normalisation)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """Read the result of `to_dict`, or a data module's hyperparameters."""
        size = saved.get("size")
        return cls(
            None if size is None else as_size(size),
            saved.get("mode", "letterbox"),
            Normalisation.of(saved.get("mean"), saved.get("std")),
            saved.get("channels", 3),
            saved.get("has_transform", False),
        )

    def compare(self, loader: object, records: BatchRecords) -> Problem | None:
        """Return a warning if the data is prepared differently than in training."""
        canvas = records.geometries[0].canvas  # for a loader that has no size
        given = self.of_loader(loader) or Preprocessing(canvas, self.mode, records.normalisation)
        ours, theirs = self.to_dict(), given.to_dict()
        names = ("size", "mode", "mean", "std") if self.size else ("mean", "std")
        if not (differing := [name for name in names if ours[name] != theirs[name]]):
            return None
        trained = ", ".join(f"{name}={ours[name]!r}" for name in differing)
        found = ", ".join(f"{name}={theirs[name]!r}" for name in differing)
        return STAGE_MISMATCH.warning(
            f"The model was trained with {trained}, and this data has {found}. Unless that is on "
            "purpose, give the data the options of training."
        )

    def to_dict(self) -> dict[str, object]:
        return {
            "size": self.size and list(self.size),
            "mode": self.mode,
            "mean": self.normalisation and list(self.normalisation.mean),
            "std": self.normalisation and list(self.normalisation.std),
            "channels": self.channels,
            "has_transform": self.has_transform,
        }
