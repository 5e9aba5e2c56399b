"""A data module's settings: plain attributes, which its hyperparameters follow."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from typing import Any, get_args

import numpy as np
from lightning.pytorch import LightningDataModule
from torch import Tensor

from lit_collate.io.splits import VAL_SHARE
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.problems import INVALID_ARGUMENT, check_choice, check_count
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.classes import Rename
from lit_collate.structures.geometry import Mode, SizeLike, as_size
from lit_collate.structures.normalisation import PerChannel
from lit_collate.structures.tiling import Tile, check_tile
from lit_collate.structures.types import BoxFormat, ExifRule, OnBadBox, Output
from lit_collate.transforms.augment import Augment, as_settings
from lit_collate.transforms.augmentation import AugmentLike, checked_augment

UNSAVED_TRANSFORM = "a transform"
"""What a checkpoint holds in place of an ``augment`` or a ``group_by`` that is not plain data."""
_NOT_SAVED = ("seed", "pin_memory", "persistent_workers", "multiprocessing_context", "mirror")
"""The seed is part of the state, and the others depend on the machine."""
_DEFAULTS = {
    "size": 320,
    "mode": "letterbox",
    "tile": "auto",
    "rect": False,
    "exif": "auto",
    "splits": {},
    "on_bad_file": "raise",
    "on_other_class": "raise",
    "on_wrong_size": "auto",
    "split_seed": 0,
    "val_share": VAL_SHARE,
    "group_by": "auto",
    "masks": False,
    "keypoints": False,
    "rotated": False,
}
"""What an argument that is None means, where no model says otherwise."""


class DataSettings(LightningDataModule):
    """The attributes that `DetectionDataModule` documents. Each is read when it is used."""

    size: SizeLike
    mode: Mode
    batch_size: int
    num_workers: int | None
    max_boxes: int | None
    box_format: BoxFormat | None
    on_bad_box: OnBadBox
    per_box: Sequence[str]
    min_box_size: float
    output: Output
    cache: bool
    drop_last: bool | None
    seed: int | None
    pin_memory: bool | None
    persistent_workers: bool
    multiprocessing_context: str | None
    stream_shards_itself: bool
    keys: Mapping[str, str] | None
    exif: ExifRule
    skip_none: bool
    mean: PerChannel | None
    std: PerChannel | None
    balance: bool
    augment: AugmentLike | None
    rename: Rename | None
    flip_pairs: FlipPairs | None
    tile: Tile
    rect: bool

    _given_classes: Sequence[str] | None = None
    """The setting behind ``classes``, which falls back on the datasets."""
    _history: Mapping[str, list[object]] = {}
    """The values that each saved setting has had, starting with the constructor's argument."""
    _left_out: Mapping[str, object] = {}
    """The settings that the user has not given, with the values that they have in place."""

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._left_out:
            self._left_out = {key: one for key, one in self._left_out.items() if key != name}
        super().__setattr__(name, value)

    def _is_left_out(self, name: str) -> bool:
        """Whether no argument, assignment or edit in place has given a setting."""
        return name in self._left_out and as_plain(self._setting(name)) == self._left_out[name]

    def _fill_in(self, values: Mapping[str, object]) -> None:
        """Set those of some settings that the user has not given. None is a setting's default."""
        for name in filter(self._is_left_out, values):
            self._set_left_out(name, values[name])

    def _set_left_out(self, name: str, value: object) -> None:
        setattr(self, name, self._convert(name, _DEFAULTS.get(name) if value is None else value))
        self._left_out = {**self._left_out, name: as_plain(self._setting(name))}

    def _set_arguments(self, constructor: Callable[..., None], **arguments: object) -> None:
        """Make attributes of a constructor's arguments. Where an argument is left at its default,
        a value that a subclass has set already stays."""
        parameters = inspect.signature(constructor).parameters
        for name, value in arguments.items():
            is_default = name in parameters and (
                as_plain(value)
                in (parameters[name].default, _DEFAULTS.get(name, UNSAVED_TRANSFORM))
            )
            if is_default and self._keeps_own_value(name, value):
                value = self._setting(name)
            elif _says_nothing(name, value):
                self._set_left_out(name, None)
                value = _DEFAULTS.get(name)
            else:
                setattr(self, name, self._convert(name, value))
            if name not in _NOT_SAVED:
                values = [as_plain(value), as_plain(self._setting(name))]
                self._history = {**self._history, name: values}
                super().hparams[name] = as_plain(value)

    def _convert(self, name: str, value: Any) -> object:
        """The attribute's value for a constructor's argument."""
        if name == "augment" and not (isinstance(value, str) and value == UNSAVED_TRANSFORM):
            return checked_augment(value)
        if name == "group_by" and value == UNSAVED_TRANSFORM:
            return "auto"  # the record knows each image's side
        if name == "splits" and isinstance(value, Mapping):
            return dict(value)
        return as_size(value) if name == "size" else value

    def _keeps_own_value(self, name: str, default: object) -> bool:
        if name in vars(self) or not hasattr(type(self), name):
            return name in vars(self)
        if default not in (None, UNSAVED_TRANSFORM) and as_plain(self._setting(name)) != default:
            raise INVALID_ARGUMENT.exception(
                f"The class {type(self).__name__} defines {name} = {self._setting(name)!r}, and "
                f"its constructor has {name}={default!r}. Remove the class attribute, and pass "
                f"{name}= to super().__init__."
            )
        return True

    def _setting(self, name: str) -> object:
        return self._given_classes if name == "classes" else getattr(self, name)

    @property
    def hparams(self) -> MutableMapping[str, Any]:
        """The present settings, in a form that loads with ``weights_only=True``.

        :meta private:
        """
        hparams = super().hparams
        for name, value in hparams.items():  # a subclass may have saved its own arguments
            if name in self._history or isinstance(value, os.PathLike):
                hparams[name] = as_plain(value)
        for name, values in self._history.items():
            if (value := as_plain(self._setting(name))) != values[-1]:
                values.append(value)
                # Any other entry is a subclass's argument, from which it derives the setting.
                if name in hparams and hparams[name] in values:
                    hparams[name] = as_plain(value)
        return hparams

    def _check_settings(self) -> None:
        check_count("batch_size", self.batch_size)
        check_count("num_workers", self.num_workers, least=0)
        check_count("seed", self.seed, least=0)
        check_tile(self.tile)
        check_choice("rect", self.rect, (False, True))
        check_choice("output", self.output, get_args(Output))
        if not isinstance(self.keys, Mapping | None):
            raise INVALID_ARGUMENT.exception(
                f'keys={self.keys!r} must be a dict such as {{"boxes": "gt.rects"}}. If the '
                "attribute is your own, rename it."
            )
        PipelineOptions.of(self, rename=self.rename, rect=self.rect)


def _says_nothing(name: str, value: object) -> bool:
    """Whether an argument leaves its setting to the model. ``group_by=None`` is a choice."""
    return value in ("auto", UNSAVED_TRANSFORM) if name == "group_by" else value is None


def as_plain(value: object) -> object:
    """A copy of a setting, made of the types that ``torch.load(weights_only=True)`` accepts."""
    if isinstance(value, Augment):
        return as_settings(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, re.Pattern):
        flags = "".join(letter for letter in "aimsx" if value.flags & getattr(re, letter.upper()))
        return f"(?{flags}){value.pattern}" if flags else value.pattern
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: as_plain(one) for key, one in value.items()}
    if isinstance(value, Collection) and not isinstance(value, str) and not callable(value):
        items = [as_plain(one) for one in value]
        return tuple(items) if isinstance(value, tuple) else items
    return UNSAVED_TRANSFORM if callable(value) else value
