"""Where the pipeline gets its raw samples: a user's dataset, or the fast path from our index."""

from lit_collate.core.geometry import Mode, Size
from lit_collate.core.sample import Sample
from lit_collate.core.types import MapDataset
from lit_collate.data.cache import ImageCache
from lit_collate.data.dataset import IndexSubset, index_subset


class IndexSource:
    """Samples whose pixels are no larger than a canvas needs: cached, or decoded at a fraction."""

    def __init__(
        self, images: IndexSubset, canvas: Size, mode: Mode, cache: bool, full_size: bool = False
    ) -> None:
        self.images, self.mode = images, mode
        self.target_size = None if full_size else canvas
        self.cache = ImageCache(images, canvas, mode) if cache else None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, i: int) -> Sample:
        cached = self.cache.get(i) if self.cache else None
        image, size = cached or self.images.decode(i, self.target_size, self.mode)
        return self.images.sample(i, image, size)


def open_source(
    dataset: MapDataset, canvas: Size, mode: Mode, cache: bool, full_size: bool
) -> MapDataset:
    """The fast path for a dataset from `read_dataset`; any other dataset is its own source."""
    if (images := index_subset(dataset)) is not None:
        return IndexSource(images, canvas, mode, cache, full_size)
    if cache:
        raise ValueError(
            f"cache=True is keyed on image files, and a {type(dataset).__name__} does not name "
            "them. Return a dataset from read_dataset, or leave the cache off."
        )
    return dataset
