"""The option ``augment=`` of a fastai loader."""

import copy
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fastcore.basics import listify

from lit_collate.inputs.seeding import SampleSeeder, is_albumentations
from lit_collate.loading.samplers import SeededIndex
from lit_collate.transforms.augment import Augment
from lit_collate.transforms.augmentation import checked_augment, split_transforms
from lit_collate.transforms.transform_warnings import TRANSFORM_UNDONE, normalising_problems


class Augmenting:
    """A training loader's transforms for each sample, its `Augment`, and their seeds."""

    def __init__(self, *given: Any) -> None:
        self.transforms, self._augment = split_transforms(*map(checked_augment, given))
        for problem in normalising_problems(self.transforms):
            problem.warn()
        self.seeder = SampleSeeder(self.transforms)
        self.epochs_left: int | None = None
        """With the present one. A `detection_learner` sets it."""
        self._epoch_seed = 0

    @property
    def augment(self) -> Augment | None:
        augment = self._augment
        if augment is None or self.epochs_left is None or self.epochs_left > augment.plain_epochs:
            return augment
        return replace(augment, mosaic=0, mixup=0)

    def without_augment(self) -> "Augmenting":
        plain = Augmenting()
        plain.transforms = self.transforms
        return plain

    def start_epoch(self, rng: random.Random) -> None:
        self._epoch_seed = copy.copy(rng).getrandbits(63)  # the order stays as it is without this

    def end_epoch(self) -> None:
        if self._augment is not None and self._augment.plain_epochs and self.epochs_left is None:
            TRANSFORM_UNDONE.warn(
                "plain_epochs has no effect, since the number of epochs is unknown. Give the "
                "Trainer max_epochs, and the data module rather than its loader. In fastai, use "
                "detection_learner."
            )

    def with_seeds(
        self, indices: Iterable[int], batch_size: int, workers: int, worker: int
    ) -> Iterator[SeededIndex]:
        """A worker gets every so many batches. A seed goes by the place in the whole epoch."""
        for count, index in enumerate(indices):
            batch, row = divmod(count, batch_size)
            seeded = SeededIndex(index)
            place = f"{self._epoch_seed} {batch * workers + worker} {row}"
            seeded.seed = random.Random(place).getrandbits(63)
            yield seeded


def take_augmentations(item_tfms: Any) -> tuple[Any, list[Any]]:
    """fastai's own item transforms, and any `Augment` or albumentations pipeline among them."""
    if hasattr(item_tfms, "fs"):  # a Pipeline, from another loader
        return item_tfms, []
    is_alone = isinstance(item_tfms, Augment) or is_albumentations(item_tfms)
    steps = [item_tfms] if is_alone else listify(item_tfms)
    ours = [step for step in steps if isinstance(step, Augment) or is_albumentations(step)]
    return [step for step in steps if not any(step is one for one in ours)], ours
