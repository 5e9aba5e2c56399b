"""Which images make each batch of a fastai loader. The plans are those of Lightning."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from fastai.data.core import Datasets, TfmdDL

from fastai_ext import items
from fastai_ext.fastai_private import order_of_pass
from fastai_ext.options import (
    OPTION_UNUSED,
    Augmentation,
)
from fastai_ext.predicting import square_resize_of
from lit_collate.loading.plans import (
    BatchPlan,
    PlanSampler,
    epoch_length,
    expected_draws,
    repeat_factors,
)
from lit_collate.loading.ranks import Shard
from lit_collate.loading.store import store_blocks
from lit_collate.loading.tiles import stored_bytes, window_draws
from lit_collate.structures.canvases import own_canvases
from lit_collate.structures.geometry import Size
from lit_collate.structures.tiling import Tiling
from lit_collate.structures.types import ExifRule


@dataclass
class PlannedImages:
    """One worker's plans. To fastai's hooks they are the positions of its images."""

    plans: Iterable[BatchPlan]
    keeps_steps: bool = False
    """Whether each plan must give a batch, since other ranks wait for it."""

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.plans)


class PlannedDL(TfmdDL):
    """The part of `DetectionDL` that plans a pass, and obeys fastai's hooks for the order."""

    draws: np.ndarray | None = None
    """How often an epoch is expected to show each image. None is once each."""
    is_balanced = False
    """Whether ``balance`` alone has set the draws."""
    augmentation: Augmentation | None = None
    exif: ExifRule
    uses_rect = False
    """What ``rect`` has come to, since None follows the model."""
    keeps_order = False
    """Whether ``rect`` must leave the images in their order, even though they are scored."""
    _tiling: Tiling | None = None
    _sizes: list[Size] | None = None
    """Of the images, once they have been read for their windows or their shapes."""
    _window_draws: np.ndarray | None = None
    """``draws``, with one for each window of an image."""

    def __len__(self) -> int:
        return len(self.plans(Shard())) if self._is_planned() else super().__len__()

    def plans(self, shard: Shard, order: Sequence[int] | None = None) -> PlanSampler:
        """The plans of this pass. fastai seeds ``rng`` anew for each, from its last state.

        ``order`` is what ``get_idxs`` gave, which counts unless the plans have drawn it.

        :meta private:
        """
        augmentation = self._active_augmentation()
        plans = PlanSampler(
            self._pass_length(),
            self.bs,
            training=self._is_training() or self.drop_last or self._draws_images(),
            shard=shard,
            seed=copy.copy(self.rng).getrandbits(63),
            smallest_batch=self.bs if self.drop_last else 1,
            equal_steps=True,
            is_plain=augmentation is not None and augmentation.is_plain_epoch,
            canvases=self._canvases(),
            keeps_order=self._keeps_order(),
        )
        if not self._draws_images():
            plans = plans if order is None else replace(plans, count=len(order), order=order)
            if self.drop_last and plans.canvases and getattr(self.dataset, "split_idx", None):
                # Full batches would mix canvases, so validation only leaves out the same images.
                return replace(plans, training=False, count=plans.count - plans.left_out)
            return plans
        if (draws := self._epoch_draws()) is not None:
            plans.count, plans.draws = len(draws), draws * (self.n / epoch_length(draws))
        if self._tiling and (entry := items.record_at(self.dataset)):
            plans.blocks = store_blocks(stored_bytes(entry.source.source, self._tiling))
        return plans

    def get_idxs(self) -> Iterable[int]:
        if self._is_planned() and self._draws_images():
            return list(PlannedImages(self.plans(Shard())))
        return super().get_idxs()

    def sample(self) -> Iterable[int]:
        if not self._is_planned():
            return super().sample()
        plans = self.plans(Shard(), list(order_of_pass(self)))
        return PlannedImages(islice(plans, self.offs, None, self.num_workers))

    def take_entries(self, entries: Sequence[object], draws: np.ndarray | None) -> None:
        """Load other images from now on.

        :meta private:
        """
        is_whole = self.n == len(self.dataset) or self._epoch_draws() is not None
        self.dataset.items, self._sizes, self._window_draws = entries, None, None
        self.n: int = len(entries) if is_whole else min(self.n, len(entries))
        if self.is_balanced:
            self._set_weights(True, None)
        else:
            self._set_draws(draws)

    def _leave_out(self, scored: Datasets) -> np.ndarray:
        """Stop training on the files that a DataBlock's other split has. Return those that stay."""
        kept, entries = items.not_scored(self.dataset, scored), self.dataset.items
        if len(kept) < len(entries):
            entries = entries.iloc[kept] if hasattr(entries, "iloc") else [entries[i] for i in kept]
            self.take_entries(entries, None if self.draws is None else self.draws[kept])
        return kept

    def _is_replaced(self, hook: str, owner: type[TfmdDL] | None = None) -> bool:
        """Whether a keyword, an assignment or a subclass has replaced a method of ``owner``."""
        own = getattr(owner or PlannedDL, hook)
        return hook in vars(self) or getattr(type(self), hook) is not own

    def _is_training(self) -> bool:
        return getattr(self.dataset, "split_idx", None) == 0

    def _is_planned(self) -> bool:
        return bool(self.indexed and self.bs and self.n)

    def _pass_length(self) -> int:
        return self.n

    def _draws_images(self) -> bool:
        """Whether the plans choose the order, rather than the user or fastai."""
        if not self.shuffle or self._is_replaced("get_idxs"):
            return False
        is_weighted = self._epoch_draws() is not None
        return is_weighted or (self._is_training() and not self._is_replaced("shuffle_fn"))

    def _image_sizes(self) -> list[Size]:
        self._sizes = self._sizes or items.sizes_of(self.dataset, self.exif)
        return self._sizes

    def _size_to_cut(self) -> Size | None:
        """The canvas whose padding ``rect`` cuts. None if it cuts none, as with tiles."""
        resize = square_resize_of(self) if self.uses_rect and self._tiling is None else None
        return resize and resize.size

    def _canvases(self) -> list[Size] | None:
        size = self._size_to_cut()
        return None if size is None else own_canvases(self._image_sizes(), size)

    def _keeps_order(self) -> bool:
        """Whether the order may matter to the user. fastai's ``get_preds`` sets ``get_idxs``."""
        is_scored = not self._is_training() and len(getattr(self.dataset, "tls", ())) > 1
        return self.keeps_order or "get_idxs" in vars(self) or not (self.shuffle or is_scored)

    def _active_augmentation(self) -> Augmentation | None:
        return self.augmentation if self.augmentation and self._is_training() else None

    def _set_weights(self, balance: bool, sample_weights: Sequence[float] | None) -> None:
        self.is_balanced = balance and sample_weights is None
        repeats = repeat_factors(items.labels_per_item(self.dataset)) if balance else None
        self._set_draws(expected_draws(len(self.dataset), repeats, sample_weights))
        if self.draws is not None and (self._is_replaced("get_idxs") or not self.shuffle):
            raise OPTION_UNUSED.exception(
                "balance and sample_weights have no effect with shuffle=False, or in "
                "weighted_dataloaders and partial_dataloaders. Use one of them alone."
            )

    def _set_draws(self, draws: np.ndarray | None) -> None:
        if self._window_draws is not None and self.n == epoch_length(self._window_draws):
            self.n = len(self.dataset)
        self.draws, self._window_draws = draws, None
        is_drawn = self.shuffle and self._is_training() and not self._is_replaced("get_idxs")
        if self._tiling is not None and is_drawn and len(self.dataset):
            self._window_draws = window_draws(self._image_sizes(), self._tiling, draws)
        if (every := self._epoch_draws()) is not None and self.shuffle:
            is_whole = self.n in (len(every), None if draws is None else epoch_length(draws))
            self.n = epoch_length(every) if is_whole else self.n

    def _epoch_draws(self) -> np.ndarray | None:
        return self.draws if self._window_draws is None else self._window_draws


@contextmanager
def keeping_order(loader: TfmdDL) -> Iterator[None]:
    """A context in which ``rect`` puts only neighbours into one batch, to keep the order."""
    if not isinstance(loader, PlannedDL):
        yield
        return
    loader.keeps_order = True
    try:
        yield
    finally:
        loader.keeps_order = False
