"""The settings of the built-in augmentation."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, NoReturn

from lit_collate.problems import INVALID_ARGUMENT, check_count
from lit_collate.structures.geometry import Size, SizeLike, as_size

_HIGHEST = {"rotate": 180.0, "hue": 0.5}
_AMOUNTS = (
    *("flip", "vflip", "translate", "rotate", "hue", "saturation", "brightness"),
    *("mosaic", "mixup", "min_visibility"),
)


@dataclass(frozen=True)
class Augment:
    """Random geometry, colour, mosaic and mixup, done during the resize. Pass it as ``augment=``.

    Args:
        flip: the chance of a horizontal flip. Keypoints need ``flip_pairs`` to be flipped.
        vflip: the chance of a vertical flip.
        scale: the least and the most zoom, on top of the resize.
        translate: the largest shift, as a share of the canvas.
        rotate: the largest rotation either way, in degrees.
        hue: the largest change of hue either way, as a share of the colour circle.
        saturation: its largest change either way; 0.7 gives 0.3 to 1.7 times as much.
        brightness: its largest change either way, likewise.
        mosaic: the chance that an image shares its canvas with three others of its batch.
        mixup: the chance that it is blended, about half and half, with another canvas.
        sizes: each batch gets one of these sizes, in place of ``size``.
        min_visibility: a box with less than this share in view is dropped, and counted.
        plain_epochs: how many last epochs run without mosaic and mixup.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> collate = lc.DetectionCollate(size=32, augment=lc.Augment(flip=1))
        >>> collate([(torch.zeros(3, 32, 32), [[0, 0, 8, 8]], [1])]).boxes
        tensor([[[24.,  0., 32.,  8.]]])
    """

    flip: float = 0.5
    vflip: float = 0
    scale: tuple[float, float] = (1, 1)
    translate: float = 0
    rotate: float = 0
    hue: float = 0
    saturation: float = 0
    brightness: float = 0
    mosaic: float = 0
    mixup: float = 0
    sizes: Sequence[SizeLike] | None = None
    min_visibility: float = 0.1
    plain_epochs: int = 0

    def __post_init__(self) -> None:
        for name in _AMOUNTS:
            value, highest = getattr(self, name), _HIGHEST.get(name, 1.0)
            if not isinstance(value, Real) or not 0 <= float(value) <= highest:
                raise INVALID_ARGUMENT.exception(
                    f"{name}={value!r} must be one number from 0 to {highest:g}."
                )
            object.__setattr__(self, name, float(value))
        check_count("plain_epochs", self.plain_epochs, least=0)
        object.__setattr__(self, "plain_epochs", int(self.plain_epochs))
        object.__setattr__(self, "scale", _checked_scale(self.scale))
        if self.sizes is not None:
            if not hasattr(self.sizes, "__len__") or not len(self.sizes):
                raise INVALID_ARGUMENT.exception(
                    f"sizes={self.sizes!r} must be a list, such as [256, 288, 320]."
                )
            object.__setattr__(self, "sizes", tuple(map(as_size, self.sizes)))

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise INVALID_ARGUMENT.exception(
            "An Augment works on a whole training batch during its resize, so it cannot stand "
            "among other transforms. Pass it as augment=.",
            kind=TypeError,
        )

    @classmethod
    def strong(cls, **changes: Any) -> "Augment":
        """Mosaic, zoom, shift and colour, as YOLO's recipes have them.

        That is ``mosaic=1``, ``scale=(0.5, 1.5)``, ``translate=0.1``, ``hue=0.015``,
        ``saturation=0.7`` and ``brightness=0.4``, with the default flip.

        Args:
            changes: any arguments of `Augment`, which replace those.

        Example:
            >>> import lit_collate as lc
            >>> lc.Augment.strong(plain_epochs=10).mosaic
            1.0
        """
        geometry = {"mosaic": 1, "scale": (0.5, 1.5), "translate": 0.1}
        colour = {"hue": 0.015, "saturation": 0.7, "brightness": 0.4}
        return cls(**{**geometry, **colour, **changes})


def as_settings(augment: Augment) -> dict[str, Any]:
    """Plain values for a checkpoint. ``Augment(**settings)`` is the way back."""
    sizes = augment.sizes and [list(as_size(size)) for size in augment.sizes]
    return {**asdict(augment), "scale": list(augment.scale), "sizes": sizes}


def largest_view(augment: Augment, canvas: Size) -> Size:
    """The canvas that shows an image as large as this augmentation ever does."""
    heights, widths = zip(*map(as_size, augment.sizes or [canvas]))
    zoom = augment.scale[1]
    return math.ceil(max(heights) * zoom), math.ceil(max(widths) * zoom)


def _checked_scale(scale: Sequence[float]) -> tuple[float, float]:
    is_pair = hasattr(scale, "__len__") and len(scale) == 2
    if not is_pair or not 0 < scale[0] <= scale[1] < math.inf:
        raise INVALID_ARGUMENT.exception(
            f"scale={scale!r} must be the least and the most zoom, as in (0.5, 1.5)."
        )
    return float(scale[0]), float(scale[1])
