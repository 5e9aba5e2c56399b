"""Share a `DetectionDL` out among several ranks, under fastai's ``distrib_ctx``."""

from collections.abc import Callable, Iterable, Iterator

import torch
from fastai.data.core import TfmdDL
from fastai.distributed import DistributedDL, DistributedTrainer
from fastai.torch_core import to_detach

from fastai_ext.batches import Batch, one_pass
from fastai_ext.items import identity_of
from fastai_ext.loader import DetectionDL
from fastai_ext.planning import PlannedImages
from lit_collate.loading.ranks import (
    Shard,
    current_shard,
    fingerprint,
    gather_from_ranks,
    require_same_on_all_ranks,
)


class DistributedDetectionDL(DistributedDL):
    """Load this rank's plans. In validation, a repeat that evens out the steps is not scored."""

    def __init__(self, dl: DetectionDL, device: torch.device) -> None:
        shard = current_shard()
        dl.to(device)  # with its batch transforms
        super().__init__(dl, shard.rank, shard.ranks, device)

    def __iter__(self) -> Iterator[Batch]:
        return one_pass(self)

    def __len__(self) -> int:
        return len(self.dl.plans(Shard(self.world_size, self.rank))) if self.dl.n else 0

    def get_idxs(self) -> list[int]:
        self.dl.rng, order = gather_from_ranks((self.dl.rng, list(self.dl.get_idxs())))[0]
        self.n = len(order)
        self.own_plans = list(self.dl.plans(Shard(self.world_size, self.rank), order))
        return list(PlannedImages(self.own_plans))

    def before_iter(self) -> None:
        split = "train" if self.dl.shuffle else "valid"
        require_same_on_all_ranks(split, fingerprint(identity_of(self.dl.dataset)))
        super().before_iter()

    def sample(self) -> Iterable[int]:
        return PlannedImages(self.own_plans[self.offs :: self.num_workers], keeps_steps=True)

    def after_batch(self, b: Batch) -> Batch:
        return self.dl.after_batch(b)

    def to_detach(self, b: object, cpu: bool = True, gather: bool = True) -> object:
        """Detach only. fastai's own also cuts off repeats, which it adds in another way."""
        return to_detach(b, cpu, gather)


def distribute(
    dl: TfmdDL, default: Callable[[TfmdDL], TfmdDL], trainer: DistributedTrainer
) -> TfmdDL:
    """Wrap a loader for ``DistributedTrainer``. A list holds one batch to show, and stays whole."""
    if isinstance(dl, DetectionDL):
        device = trainer.accelerator.device
        if trainer.dls.device != device:  # they were made before this rank had a device
            trainer.dls.to(device)
        return DistributedDetectionDL(dl, device)
    return dl if isinstance(dl, list) else default(dl)
