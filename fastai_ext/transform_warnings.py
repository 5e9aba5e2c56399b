"""Settings that are right for classification, and lose or mirror objects in detection."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastai.vision.augment import (
    AffineCoordTfm,
    CropPad,
    RandomCrop,
    RandomResizedCrop,
    RandomResizedCropGPU,
    Resize,
)

from fastai_ext.transforms import SquareResize

_CROPS = "crops objects out of validation images"
_MIRRORS = "mirrors unlabelled copies of objects into the border"


def transform_warnings(tfms: Iterable[Any]) -> Iterator[str]:
    """A sentence for each such setting, with its remedy."""
    for tfm in tfms:
        name, reflects = type(tfm).__name__, getattr(tfm, "pad_mode", None) == "reflection"
        if isinstance(tfm, Resize) and tfm.method == "crop":
            yield f'Resize {_CROPS}. Use SquareResize(size), or Resize(size, method="squish").'
        elif isinstance(tfm, SquareResize) and tfm.mode == "crop":
            yield f'SquareResize(mode="crop") {_CROPS}. Use mode="letterbox".'
        elif isinstance(tfm, RandomResizedCrop) and tfm.val_xtra:
            yield f"{name} {_CROPS}. Pass val_xtra=0."
        elif isinstance(tfm, RandomResizedCropGPU) and tfm.valid_scale < 1:
            yield f"{name} {_CROPS}. Pass valid_scale=1."
        elif isinstance(tfm, CropPad | RandomCrop) and tfm.split_idx != 0:
            yield f"{name} {_CROPS} larger than it. Pass split_idx=0, and add SquareResize(size)."
        if reflects and _shows_border(tfm):
            name = "aug_transforms" if isinstance(tfm, AffineCoordTfm) else name
            yield f'Reflection padding in {name} {_MIRRORS}. Pass pad_mode="zeros".'


def _shows_border(tfm: Any) -> bool:
    if isinstance(tfm, AffineCoordTfm):
        names = {getattr(getattr(f, "func", f), "__name__", "") for f in tfm.aff_fs}
        return bool(len(tfm.coord_fs) or names - {"flip_mat", "dihedral_mat"})
    return isinstance(tfm, CropPad) or (isinstance(tfm, Resize) and tfm.method == "pad")
