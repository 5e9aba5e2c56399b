"""The fast path from a `DetectionDataset` to samples, which both hosts use."""

from typing import Any

from lit_collate.core.geometry import Size
from lit_collate.core.sample import Sample
from lit_collate.data.cache import ImageCache
from lit_collate.data.dataset import DetectionDataset


class SampleSource:
    """Samples whose pixels are no larger than a canvas needs: cached, or decoded at a fraction."""

    def __init__(
        self, dataset: DetectionDataset, canvas: Size, mode: str, cache: bool, reduce: bool = True
    ) -> None:
        self.dataset = dataset
        self.destined = (canvas, mode) if reduce else None
        self.cache = ImageCache(dataset, canvas, mode) if cache else None

    @staticmethod
    def serves(dataset: Any) -> bool:
        return getattr(type(dataset), "__getitem__", None) is DetectionDataset.__getitem__

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, i: int) -> Sample:
        cached = self.cache.get(i) if self.cache else None
        return self.dataset._sample(i, *(cached or self.dataset._decode(i, self.destined)))
