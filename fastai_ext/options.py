"""Check the options of `DetectionDL`, and turn them into fastai's transforms."""

import difflib
import inspect
from collections.abc import Iterable
from typing import TypeAlias

from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastai.data.transforms import Normalize
from fastcore.basics import listify
from fasttransform import Pipeline, Transform

from fastai_ext.fastai_private import loader_hook_names
from lit_collate.inputs.seeding import SampleSeeder, is_albumentations
from lit_collate.problems import INVALID_ARGUMENT, Code
from lit_collate.structures.normalisation import Normalisation
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.augmentation import AugmentLike, checked_augment, split_transforms
from lit_collate.transforms.transform_warnings import TRANSFORM_UNDONE

OPTION_UNUSED = Code(
    "option-unused",
    "error or warning",
    meaning="An option of a fastai loader has no effect, because of the data or another option.",
    fix="Remove one of the options that the message names.",
    raises=ValueError,
)

Transforms: TypeAlias = Transform | Iterable[Transform] | None
"""What fastai takes as ``item_tfms`` and ``batch_tfms``."""

INHERITED_OPTIONS = (
    "on_bad_box",
    "box_format",
    "keys",
    "exif",
    "skip_none",
    "max_boxes",
    "min_box_size",
    "per_box",
    "flip_pairs",
)
"""A loader keeps these as attributes, and passes them on to the loaders that are made from it."""
OPTIONS = (
    *INHERITED_OPTIONS,
    "classes",
    "rename",
    "mean",
    "std",
    "balance",
    "sample_weights",
    "augment",
    "tile",
    "rect",
)

_KEYWORDS = {
    *OPTIONS,
    *inspect.signature(DataLoader.__init__).parameters,
    *inspect.signature(TfmdDL.__init__).parameters,
    *loader_hook_names(),
} - {"self", "kwargs"}
_FACTORY_KEYWORDS = (
    *("valid_pct", "splitter", "group_by"),
    *("item_tfms", "batch_tfms", "size", "cache", "vocab"),
)


def check_keywords(given: Iterable[str]) -> None:
    """Refuse a keyword that no loader knows. fastai would ignore it."""
    for name in given:
        if name.removeprefix("val_") not in _KEYWORDS:
            close = difflib.get_close_matches(name, [*_KEYWORDS, *_FACTORY_KEYWORDS], n=1)
            hint = f" Did you mean {close[0]!r}?" if close and close != [name] else ""
            raise INVALID_ARGUMENT.exception(
                f"The loaders got an unexpected keyword argument {name!r}.{hint}", kind=TypeError
            )


def with_normalize(after_batch: Transforms, normalisation: Normalisation) -> list[Transform]:
    """The batch transforms, followed by a ``Normalize`` for ``mean=`` and ``std=``."""
    steps = listify(after_batch.fs if isinstance(after_batch, Pipeline) else after_batch)
    if any(isinstance(step, Normalize) for step in steps):
        raise INVALID_ARGUMENT.exception(
            "Pass mean= and std=, or a Normalize in batch_tfms, but not both."
        )
    normalisation.check_scale()
    return [*steps, Normalize.from_stats(normalisation.mean, normalisation.std, cuda=False)]


def take_augmentations(item_tfms: Transforms) -> tuple[Transforms, list[AugmentLike]]:
    """Separate fastai's item transforms from any `Augment` or albumentations pipeline."""
    if isinstance(item_tfms, Pipeline):  # it comes from another loader, which has done this
        return item_tfms, []
    steps: list[Transform] = [item_tfms] if _is_augmentation(item_tfms) else listify(item_tfms)
    fastais = [step for step in steps if not _is_augmentation(step)]
    return fastais, [step for step in steps if _is_augmentation(step)]


def _is_augmentation(step: object) -> bool:
    return isinstance(step, Augment) or is_albumentations(step)


class Augmentation:
    """What ``augment=`` asks of a training loader.

    Attributes:
        given: the values that it was made from.
        transform: the v2 and albumentations transforms, which run on each sample.
        epochs_left: with the current one. A `detection_learner` sets it, for ``plain_epochs``.
    """

    def __init__(self, *given: AugmentLike | None) -> None:
        self.given = [step for step in given if step is not None]
        self.transform, self._augment = split_transforms(*map(checked_augment, given))
        self.seeder = SampleSeeder(self.transform)
        self.epochs_left: int | None = None

    @property
    def augment(self) -> Augment | None:
        """The `Augment`, which runs on each batch."""
        return self._augment

    @property
    def is_plain_epoch(self) -> bool:
        augment, left = self._augment, self.epochs_left
        return augment is not None and left is not None and left <= augment.plain_epochs

    def without_augment(self) -> "Augmentation":
        transform_only = Augmentation()
        transform_only.given, transform_only.transform = self.given, self.transform
        return transform_only

    def end_epoch(self) -> None:
        if self._augment is not None and self._augment.plain_epochs and self.epochs_left is None:
            TRANSFORM_UNDONE.warn(
                "plain_epochs has no effect, since the number of epochs is unknown. Train with "
                "detection_learner."
            )
