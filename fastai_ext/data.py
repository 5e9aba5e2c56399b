"""DataLoaders for data on disk."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any

from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IntToFloatTensor
from fastai.vision.augment import RandomResizedCrop, Resize
from fastai.vision.data import BBoxLblBlock
from fastcore.basics import listify

from fastai_ext.block import SafeBBoxBlock
from fastai_ext.records import Record, names_of, open_image, target_of
from fastai_ext.transforms import SquareResize
from lit_collate.core.arguments import check_choice
from lit_collate.core.geometry import Mode, SizeLike
from lit_collate.data.dataset import index_subset
from lit_collate.data.options import ReadOptions
from lit_collate.data.read import read_index, select_split
from lit_collate.loading.sources import IndexSource
from lit_collate.loading.workers import choose_parallelism


class DetectionDataLoaders(DataLoaders):
    """Training and validation loaders for detection."""

    @classmethod
    def from_path(
        cls,
        path: str | os.PathLike[str],
        size: SizeLike = 320,
        bs: int = 16,
        *,
        mode: Mode = "letterbox",
        item_tfms: Any = None,
        batch_tfms: Any = None,
        vocab: Sequence[str] | None = None,
        splits: Mapping[str, str] | None = None,
        cache: bool = False,
        **kwargs: Any,
    ) -> "DetectionDataLoaders":
        """Read whatever `lit_collate.read_dataset` reads, with its background images and flags.

        Args:
            path: a dataset's folder or annotation file. It is never written to: a Learner saves
                in the working directory.
            size: that of the `SquareResize`, which is added unless ``item_tfms`` hold a resize.
            bs: images per batch.
            mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
            item_tfms: as in fastai.
            batch_tfms: as in fastai.
            vocab: the class names in the order of the labels; ``#na#`` is put first.
            splits: which split of the files serves ``"train"`` and ``"val"``. Naming a ``"test"``
                adds a third loader.
            cache: keep resized images on disk.
            kwargs: the options of `read_dataset`, and those of ``DataBlock.dataloaders``.
        """
        for loader in splits or ():
            check_choice("A key of splits", loader, ("train", "val", "test"))
        reading = {
            field.name: kwargs.pop(field.name)
            for field in fields(ReadOptions)
            if field.name in kwargs
        }
        options = ReadOptions(**{"classes": None if vocab is None else list(vocab), **reading})
        index = read_index(path, options)

        item_tfms, resize = listify(item_tfms), SquareResize(size, mode)
        resizes = [
            tfm for tfm in item_tfms if isinstance(tfm, SquareResize | Resize | RandomResizedCrop)
        ]
        resize = next((tfm for tfm in resizes if isinstance(tfm, SquareResize)), resize)
        item_tfms = item_tfms if resizes else [*item_tfms, resize]
        direct = item_tfms == [resize] and "before_batch" not in kwargs
        threads = 0
        if kwargs.get("num_workers") is None:
            kwargs["num_workers"], threads = choose_parallelism(direct, cache)

        parts = []
        for name in {"train": "train", "val": "val", **(splits or {})}.values():
            images = index_subset(select_split(index, name, options.on_bad_file))
            assert images is not None
            source = IndexSource(images, resize.size, resize.mode, cache, full_size=not direct)
            parts.append([Record(source, i, threads) for i in range(len(images))])
        bounds = pairwise(accumulate(map(len, parts), initial=0))
        block = DataBlock(
            blocks=(
                TransformBlock(type_tfms=open_image, batch_tfms=IntToFloatTensor),
                SafeBBoxBlock,
                BBoxLblBlock(vocab=index.classes[1:]),
            ),
            n_inp=1,
            get_y=[target_of, names_of],
            splitter=lambda _: [list(range(*pair)) for pair in bounds],
            item_tfms=item_tfms,
            batch_tfms=batch_tfms,
        )
        if len(parts[0]) < bs:  # fastai drops a short last batch, which here is the only one
            kwargs.setdefault("drop_last", False)
        loaders = block.dataloaders([record for part in parts for record in part], bs=bs, **kwargs)
        return cls(*loaders.loaders, path=loaders.path, device=loaders.device)
