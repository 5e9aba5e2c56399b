"""DataLoaders from a folder, a DataFrame or datasets."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders, FilteredBase
from fastai.data.transforms import IntToFloatTensor
from fastai.vision.augment import RandomResizedCrop, Resize
from fastai.vision.data import BBoxLblBlock
from fastcore.basics import listify
from fasttransform import Transform
from torch.utils.data import Dataset, Subset

from fastai_ext.block import SafeBBoxBlock
from fastai_ext.options import OPTION_UNUSED, OPTIONS, Augmentation, Transforms, take_augmentations
from fastai_ext.records import Record, RecordSource, names_of, open_image, target_of
from fastai_ext.transforms import SquareResize
from fastai_ext.vocab import as_vocab, match_datasets, require_boxes
from lit_collate.inputs.class_matching import ClassMatch, match_classes
from lit_collate.inputs.datasets import is_stream
from lit_collate.io.data_frame import FrameReader
from lit_collate.io.dataset import index_subset, select_split
from lit_collate.io.index.index import Index
from lit_collate.io.read import PathLike, ReadOptions, read_index
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.workers import choose_parallelism, local_ranks
from lit_collate.models.training_record import READING_OPTIONS
from lit_collate.problems import INVALID_ARGUMENT, check_choice
from lit_collate.structures.classes import ClassMap, checked_rename
from lit_collate.structures.geometry import Mode, SizeLike
from lit_collate.structures.types import BoxFormat, MapDataset
from lit_collate.transforms.transform_warnings import transform_problems

Splitter = Callable[[Any], Sequence[Sequence[int]]]

_PARSE_OPTIONS = ("box_format", "keys", "per_box", "rename")


class DetectionDataLoaders(DataLoaders):
    """Training and validation loaders for detection, from a folder, a DataFrame or datasets.

    Each ``from_*`` method takes the options of `DetectionDL`, such as ``augment`` and ``balance``,
    and those of ``DataBlock.dataloaders``.

    Example:
        >>> import lit_collate as lc
        >>> from fastai_ext import DetectionDataLoaders
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> dls = DetectionDataLoaders.from_path(path, size=64, bs=4)
        >>> list(dls.vocab)
        ['#na#', 'ellipse', 'rectangle', 'triangle']
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name in OPTIONS:
            raise INVALID_ARGUMENT.exception(
                f"{name} is an option of each loader, not of the DataLoaders. Make them again with "
                f"{name}=, or set it on dls.train or dls.valid."
            )
        super().__setattr__(name, value)

    @classmethod
    def from_path(
        cls,
        path: PathLike | Sequence[PathLike],
        size: SizeLike | None = None,
        bs: int = 16,
        *,
        mode: Mode = "letterbox",
        item_tfms: Transforms = None,
        batch_tfms: Transforms = None,
        vocab: Sequence[str] | None = None,
        splits: Mapping[str, str] | None = None,
        cache: bool = False,
        valid_pct: float | None = None,
        splitter: Splitter | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Read whatever `lit_collate.read_dataset` reads, with its background images and flags.

        Args:
            path: a dataset's folder or annotation file, or a list of them. It is never written to:
                a Learner saves in the working directory.
            size: the size of the images, unless ``item_tfms`` has a resize of its own. None is
                320, or that of the weights that ``learn.load`` loads.
            bs: images per batch.
            mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
            item_tfms: fastai's transforms for each image. Loading is fastest with none.
            batch_tfms: fastai's transforms for each batch.
            vocab: the class names in the order of the labels; ``#na#`` is put first.
            splits: which split of the files serves ``"train"`` and ``"val"``. Naming a ``"test"``
                adds a third loader.
            cache: keep resized images on disk.
            valid_pct: validate on this random share of the training and validation images, in
                place of the files' own split.
            splitter: a fastai splitter, in place of ``valid_pct``. It gets the images' paths.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            kwargs: the options of `lit_collate.read_dataset` and of `DetectionDL`.
        """
        for loader in splits or ():
            check_choice("A key of splits", loader, ("train", "val", "test"))
        for name in ("keys", "per_box"):
            if kwargs.pop(name, None):
                raise OPTION_UNUSED.exception(
                    f"{name}= has no effect in from_path, where the files decide. Leave it out."
                )
        options = _pop_read_options(kwargs, vocab)
        index = read_index(path, options)
        datasets = _select(index, options, splits or {}, valid_pct, splitter, seed)
        match = _match_of(index, datasets)
        dls = cls._build(datasets, match, size, bs, mode, item_tfms, batch_tfms, cache, kwargs)
        dls.reading = _reading(
            options, splits=splits and dict(splits), valid_pct=valid_pct, seed=seed
        )
        return dls

    @classmethod
    def from_df(
        cls,
        df: Any,
        path: PathLike = ".",
        size: SizeLike | None = None,
        bs: int = 16,
        *,
        keys: Mapping[str, str | Sequence[str]] | None = None,
        fn_col: str | None = None,
        label_col: str | None = None,
        valid_col: str | None = None,
        box_format: BoxFormat | None = None,
        mode: Mode = "letterbox",
        item_tfms: Transforms = None,
        batch_tfms: Transforms = None,
        vocab: Sequence[str] | None = None,
        cache: bool = False,
        valid_pct: float | None = None,
        splitter: Splitter | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Read a DataFrame with one row per box, or one row per image with lists in its cells.

        Columns are found by their names, as in a CSV file. A row with a blank box is an image with
        no objects. A bad row is named by its index and its file.

        Args:
            df: the annotations.
            path: the folder that holds the images.
            size: the size of the images, unless ``item_tfms`` has a resize of its own. None is
                320, or that of the weights that ``learn.load`` loads.
            bs: images per batch.
            keys: the columns of ``"image"``, ``"labels"`` and ``"boxes"``, which may be four.
            fn_col: fastai's name for ``keys["image"]``.
            label_col: fastai's name for ``keys["labels"]``.
            valid_col: a column that is True for validation images, or names each one's split.
            box_format: None is what the columns' names say, and otherwise ``xyxy``.
            mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
            item_tfms: fastai's transforms for each image. Loading is fastest with none.
            batch_tfms: fastai's transforms for each batch.
            vocab: the class names in the order of the labels; ``#na#`` is put first.
            cache: keep resized images on disk.
            valid_pct: validate on this random share of the images.
            splitter: a fastai splitter, in place of ``valid_pct``. It gets the images' paths.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            kwargs: the options of `DetectionDL`, and those of `lit_collate.read_dataset` but
                ``format`` and ``encoding``.
        """
        named = {"image": fn_col, "labels": label_col, "valid": valid_col}
        columns = {**(keys or {}), **{part: name for part, name in named.items() if name}}
        options = _pop_read_options(kwargs, vocab)
        root = os.path.abspath(os.path.expanduser(options.images or path))
        on_bad_box = kwargs.get("on_bad_box", "raise")
        index = FrameReader(df, root, columns, options, box_format, on_bad_box).read()
        datasets = _select(index, options, {}, valid_pct, splitter, seed)
        match = _match_of(index, datasets)
        dls = cls._build(datasets, match, size, bs, mode, item_tfms, batch_tfms, cache, kwargs)
        dls.reading = _reading(options, valid_pct=valid_pct, seed=seed)
        return dls

    @classmethod
    def from_dsets(
        cls,
        train: MapDataset,
        valid: MapDataset | None = None,
        *more: MapDataset,
        size: SizeLike | None = None,
        bs: int | None = None,
        mode: Mode = "letterbox",
        item_tfms: Transforms = None,
        batch_tfms: Transforms = None,
        vocab: Sequence[str] | None = None,
        cache: bool = False,
        valid_pct: float | None = None,
        splitter: Splitter | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> Self:
        """Take datasets in any form that the collate takes, with their classes matched by name.

        fastai's own ``Datasets`` go to fastai's method of this name.

        Args:
            train: the training dataset.
            valid: the validation dataset. With none, a fifth of ``train`` is set aside.
            more: datasets for further loaders.
            size: the size of the images, unless ``item_tfms`` has a resize of its own. None is
                320, or that of the weights that ``learn.load`` loads.
            bs: images per batch. None is 16.
            mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
            item_tfms: fastai's transforms for each image. Loading is fastest with none.
            batch_tfms: fastai's transforms for each batch.
            vocab: the class names in the order of the labels; ``#na#`` is put first.
            cache: keep resized images on disk. For datasets from `lit_collate.read_dataset`.
            valid_pct: with no ``valid``, validate on this random share of ``train``.
            splitter: a fastai splitter, in place of ``valid_pct``.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            kwargs: the options of `DetectionDL`, such as ``rename``.
        """
        datasets = [train, *([] if valid is None else [valid]), *more]
        if isinstance(train, FilteredBase) or kwargs.keys() & {"dl_type", "after_item"}:
            return super().from_dsets(*datasets, bs=bs or 64, **kwargs)
        if any(map(is_stream, datasets)):
            raise INVALID_ARGUMENT.exception(
                "from_dsets needs datasets with a length and an index, not streams.", kind=TypeError
            )
        if valid is not None and (valid_pct is not None or splitter is not None):
            raise INVALID_ARGUMENT.exception(
                "valid_pct and splitter divide train. Pass them or valid, not both."
            )
        by_name = dict(zip(("train", "valid", *map(str, range(2, len(datasets)))), datasets))
        rename = kwargs["rename"] = checked_rename(kwargs.get("rename"))
        match = match_datasets(by_name, kwargs.get("keys"), kwargs.pop("classes", vocab), rename)
        if valid is None:
            datasets = [*_split_dataset(train, valid_pct, splitter, seed or 0), *more]
        bs = bs or 16
        dls = cls._build(datasets, match, size, bs, mode, item_tfms, batch_tfms, cache, kwargs)
        dls.reading = _reading(None, valid_pct=valid_pct, seed=seed, rename=rename)
        return dls

    @classmethod
    def _build(
        cls,
        datasets: Sequence[MapDataset],
        match: ClassMatch,
        size: SizeLike | None,
        bs: int,
        mode: Mode,
        item_tfms: Transforms,
        batch_tfms: Transforms,
        cache: bool,
        kwargs: dict[str, Any],
    ) -> Self:
        item_tfms, from_item_tfms = take_augmentations(item_tfms)
        default = SquareResize(320 if size is None else size, mode)
        default.is_default = size is None
        item_tfms, resize = _with_resize(listify(item_tfms), default)
        augmentation = Augmentation(*from_item_tfms, kwargs.get("augment"))
        for problem in transform_problems(augmentation.transform, cache):
            problem.warn()
        is_direct = item_tfms == [resize] and "before_batch" not in kwargs
        options = PipelineOptions(
            size=resize.size,
            mode=resize.mode,
            class_map=match.classes,
            **{name: kwargs.pop(name) for name in _PARSE_OPTIONS if name in kwargs},
            **{
                name: kwargs[name] for name in ("exif", "skip_none", "on_bad_box") if name in kwargs
            },
        )
        vocab = as_vocab(cast(ClassMap, match.classes))
        training = replace(options, augment=augmentation.augment)
        has_transforms = not is_direct or augmentation.transform is not None
        sources = [RecordSource(datasets[0], training, vocab, match, cache, has_transforms)]
        sources += [
            RecordSource(one, options, vocab, match, cache, not is_direct) for one in datasets[1:]
        ]
        if not sources[0].is_indexed:
            require_boxes(sources[0])
        threads = 0
        if kwargs.get("num_workers") is None:
            thread_safe = not has_transforms and all(source.is_indexed for source in sources)
            kwargs["num_workers"], threads = choose_parallelism(
                thread_safe, cache and augmentation.augment is None, local_ranks()
            )
        if len(sources[0]) < bs:  # fastai drops a short last batch, which here is the only one
            kwargs.setdefault("drop_last", False)

        entries = [Record(source, i, threads) for source in sources for i in range(len(source))]
        bounds = list(pairwise(accumulate(map(len, sources), initial=0)))
        block = DataBlock(
            blocks=(
                TransformBlock(type_tfms=open_image, batch_tfms=IntToFloatTensor),
                SafeBBoxBlock,
                BBoxLblBlock(vocab=vocab[1:]),
            ),
            n_inp=1,
            get_y=[target_of, names_of],
            splitter=lambda _: [list(range(*pair)) for pair in bounds],
            item_tfms=item_tfms,
            batch_tfms=batch_tfms,
        )
        kwargs["augment"] = augmentation
        loaders = block.dataloaders(entries, bs=bs, **kwargs)
        return cls(*loaders.loaders, path=loaders.path, device=loaders.device)


def _pop_read_options(kwargs: dict[str, Any], vocab: Sequence[str] | None) -> ReadOptions:
    names = [field.name for field in fields(ReadOptions) if field.name in kwargs]
    given = {name: kwargs.pop(name) for name in names}
    return ReadOptions(**{"classes": None if vocab is None else list(vocab), **given})


def _reading(options: ReadOptions | None, **others: object) -> dict[str, object]:
    """The options that chose the images and classes, as plain data for the training record."""
    given = {name: getattr(options, name, None) for name in READING_OPTIONS} | others
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in given.items()
        if value is not None
    }


def _match_of(index: Index, datasets: Sequence[MapDataset]) -> ClassMatch:
    splits = {str(number): dataset for number, dataset in enumerate(datasets)}
    return match_classes(splits, given=ClassMap.by_label(index.classes))


def _select(
    index: Index,
    options: ReadOptions,
    splits: Mapping[str, str],
    valid_pct: float | None,
    splitter: Splitter | None,
    seed: int | None,
) -> list[MapDataset]:
    """Choose the dataset of each loader."""
    if valid_pct is None and splitter is None:
        names = {"train": "train", "val": "val", **splits}.values()
        return [select_split(index, name, options.on_bad_file) for name in names]
    if "val" in splits:
        raise INVALID_ARGUMENT.exception(
            'valid_pct and splitter make the validation split. Leave out "val".'
        )
    pool = select_split(index, splits.get("train", "trainval"), options.on_bad_file)
    datasets = _split_dataset(
        pool, valid_pct, splitter, options.split_seed if seed is None else seed
    )
    if "test" in splits:
        datasets.append(select_split(index, splits["test"], options.on_bad_file))
    return datasets


def _with_resize(
    item_tfms: list[Transform], default: SquareResize
) -> tuple[list[Transform], SquareResize]:
    """Add the default resize if there is none. Also return the one that images are decoded for."""
    resizes = [t for t in item_tfms if isinstance(t, SquareResize | Resize | RandomResizedCrop)]
    if not resizes:
        return [*item_tfms, default], default
    return item_tfms, next((tfm for tfm in resizes if isinstance(tfm, SquareResize)), default)


def _split_dataset(
    dataset: MapDataset, valid_pct: float | None, splitter: Splitter | None, seed: int
) -> list[MapDataset]:
    """Split a dataset. A ``splitter`` gets its images' paths, or the dataset if it has no files."""
    if splitter is not None and valid_pct is not None:
        raise INVALID_ARGUMENT.exception("Pass valid_pct or splitter, not both.")
    if splitter is not None:
        images = index_subset(dataset)
        paths = None if images is None else [Path(images.path(i)) for i in range(len(images))]
        parts = splitter(dataset if paths is None else paths)
    else:
        share = 0.2 if valid_pct is None else valid_pct
        if not 0 <= share < 1:
            raise INVALID_ARGUMENT.exception(
                f"valid_pct={valid_pct!r} must be at least 0, and below 1."
            )
        order = np.random.default_rng(seed).permutation(len(dataset)).tolist()
        cut = int(share * len(dataset))
        parts = [sorted(order[cut:]), sorted(order[:cut])]
    return [Subset(cast(Dataset[object], dataset), _as_positions(part)) for part in parts]


def _as_positions(part: Sequence[int]) -> list[int]:
    values = np.asarray(list(part))
    return (np.flatnonzero(values) if values.dtype == bool else values.astype(int)).tolist()
