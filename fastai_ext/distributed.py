"""Share a `DetectionDL` out among several ranks, under fastai's ``distrib_ctx``."""

import math
from collections.abc import Callable, Iterable

from fastai.data.core import TfmdDL
from fastai.distributed import DistributedDL
from fastai.torch_core import to_detach

from fastai_ext.batches import Batch
from fastai_ext.items import identity_of
from fastai_ext.loader import DetectionDL
from lit_collate.loading.ranks import (
    current_shard,
    fingerprint,
    gather_from_ranks,
    require_same_on_all_ranks,
)
from lit_collate.structures.carrier import attach_records, find_records


class DistributedDetectionDL(DistributedDL):
    """Load each image once, in shards that differ by one image at most.

    The ranks must take equally many steps. One that is a step short repeats an image, which is
    left out of every score.
    """

    def __init__(self, dl: DetectionDL) -> None:
        shard = current_shard()
        super().__init__(dl, shard.rank, shard.ranks)
        self.pass_has_repeat = False

    def __len__(self) -> int:
        if self.dl.drop_last:
            return self.dl.n // self.world_size // self.bs
        return math.ceil(math.ceil(self.dl.n / self.world_size) / self.bs)

    def get_idxs(self) -> list[int]:
        order = gather_from_ranks(list(self.dl.get_idxs()))[0]
        self.n = len(order)
        start, stop = (math.ceil(self.n * (self.rank + k) / self.world_size) for k in (0, 1))
        own = order[start:stop][: len(self) * self.bs]
        self.pass_has_repeat = math.ceil(len(own) / self.bs) < len(self)
        return own + order[:1] if self.pass_has_repeat else own

    def before_iter(self) -> None:
        split = "train" if self.dl.shuffle else "valid"
        require_same_on_all_ranks(split, fingerprint(identity_of(self.dl.dataset)))
        super().before_iter()
        self.batches_given = 0

    def sample(self) -> Iterable[int]:
        workers = self.num_workers * self.world_size
        return self.dl.with_seeds(
            super().sample(), workers, self.offs * self.world_size + self.rank
        )

    def after_batch(self, b: Batch) -> Batch:
        batch = self.dl.after_batch(b)
        self.batches_given += 1
        if self.pass_has_repeat and self.batches_given == len(self):
            records = find_records(*batch)
            for record in records:
                record.is_repeat = True
            attach_records(records, *batch[:3])
        return batch

    def to_detach(self, b: object, cpu: bool = True, gather: bool = True) -> object:
        """Detach only. fastai's own also cuts off repeats, which it adds in another way."""
        return to_detach(b, cpu, gather)


def distribute(dl: TfmdDL, default: Callable[[TfmdDL], TfmdDL]) -> TfmdDL:
    """Wrap a loader for ``DistributedTrainer``. A list holds one batch to show, and stays whole."""
    if isinstance(dl, DetectionDL):
        return DistributedDetectionDL(dl)
    return dl if isinstance(dl, list) else default(dl)
