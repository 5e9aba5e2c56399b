"""DataLoaders from a folder, a DataFrame or datasets."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar, cast

import numpy as np
from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders, FilteredBase
from fastai.data.transforms import IntToFloatTensor
from fastai.vision.augment import RandomResizedCrop, Resize
from fastai.vision.data import BBoxLblBlock
from fastcore.basics import listify
from fasttransform import Transform

from fastai_ext.block import SafeBBoxBlock
from fastai_ext.items import record_at
from fastai_ext.options import OPTION_UNUSED, OPTIONS, Augmentation, Transforms, take_augmentations
from fastai_ext.records import (
    Record,
    RecordSource,
    names_of,
    open_image,
    require_shape,
    target_of,
)
from fastai_ext.seen_images import Split
from fastai_ext.splitting import SplitOptions, Splitter, as_in_training, positions_in, subset
from fastai_ext.transforms import SquareResize
from fastai_ext.vocab import as_vocab, match_datasets, require_boxes
from lit_collate.inputs.class_matching import ClassMatch, match_classes
from lit_collate.inputs.datasets import is_stream, parts_of
from lit_collate.io.data_frame import read_frame
from lit_collate.io.dataset import refuse_unused_group_by, select_split
from lit_collate.io.grouping import GroupBy
from lit_collate.io.index.index import Index
from lit_collate.io.index.shapes import SHAPE_OPTIONS
from lit_collate.io.read import PathLike, ReadOptions, read_index
from lit_collate.io.seen_images import SeenImages
from lit_collate.io.split_names import canonical_split
from lit_collate.loading.pipeline import PipelineOptions
from lit_collate.loading.workers import choose_parallelism, local_ranks
from lit_collate.models.training_record import READING_OPTIONS
from lit_collate.problems import INVALID_ARGUMENT, check_choice
from lit_collate.structures.affine import FlipPairs
from lit_collate.structures.classes import ClassMap, checked_rename
from lit_collate.structures.flip_pairs import as_flip_pairs
from lit_collate.structures.geometry import Mode, SizeLike
from lit_collate.structures.sample import Sample
from lit_collate.structures.tiling import Tile
from lit_collate.structures.types import BoxFormat, MapDataset
from lit_collate.transforms.transform_warnings import transform_problems

Loaders = TypeVar("Loaders", bound=DataLoaders)

_PARSE_OPTIONS = ("box_format", "keys", "per_box", "rename")


class DetectionDataLoaders(DataLoaders):
    """Training and validation loaders for detection, from a folder, a DataFrame or datasets.

    Each ``from_*`` method takes the options of `DetectionDL`, such as ``augment`` and ``tile``,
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
        group_by: GroupBy = "auto",
        tile: Tile = "auto",
        rect: bool | None = None,
        masks: bool = False,
        keypoints: bool = False,
        rotated: bool = False,
        flip_pairs: FlipPairs | None = None,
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
                adds a third loader. ``{"train": "trainval"}`` leaves no validation images.
            cache: keep resized images on disk.
            valid_pct: validate on about this share of the training and validation images, in
                place of the files' own split.
            splitter: a fastai splitter, in place of ``valid_pct``. It gets the images' paths.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            group_by: the images that an automatic split keeps on one side, as in
                `lit_collate.read_dataset`.
            tile: "auto" cuts images into tiles if their objects are too small to learn whole.
                False never does, and a number is a tile's side in the image's own pixels.
            rect: make batches of like shape, each on a canvas that fits it. None is as the model
                was trained, or else False.
            masks: also read each object's mask.
            keypoints: also read each object's keypoints.
            rotated: also read the corners of each rotated box.
            flip_pairs: the keypoints that swap in a mirror. None is what the data says.
            kwargs: the options of `lit_collate.read_dataset` and of `DetectionDL`.
        """
        for loader in splits or ():
            check_choice("A key of splits", loader, ("train", "val", "test"))
        for name in ("keys", "per_box"):
            if kwargs.pop(name, None):
                raise OPTION_UNUSED.exception(
                    f"{name}= has no effect in from_path, where the files decide. Leave it out."
                )
        given = _given(kwargs, valid_pct, seed)
        shapes = _shape_options(masks, keypoints, rotated, flip_pairs)
        options = _pop_read_options(kwargs, vocab, group_by=group_by, **shapes)
        index = read_index(path, options)
        datasets, match, split = _select(index, options, splits or {}, splitter, given)
        kwargs |= {"tile": tile, "rect": rect}
        dls = cls._build(datasets, match, size, bs, mode, item_tfms, batch_tfms, cache, kwargs)
        return _with_split(
            dls, split, _reading(options, splits=splits and dict(splits), **given, **shapes)
        )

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
        group_by: GroupBy = "auto",
        tile: Tile = "auto",
        rect: bool | None = None,
        masks: bool = False,
        keypoints: bool = False,
        rotated: bool = False,
        flip_pairs: FlipPairs | None = None,
        **kwargs: Any,
    ) -> Self:
        """Read a DataFrame with one row per box, or one row per image with lists in its cells.

        It gives what the same table gives as a CSV file. A row with a blank box is an image with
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
            box_format: what a box's numbers mean, where the columns' names do not state it.
            mode: ``"letterbox"``, ``"stretch"`` or ``"crop"``.
            item_tfms: fastai's transforms for each image. Loading is fastest with none.
            batch_tfms: fastai's transforms for each batch.
            vocab: the class names in the order of the labels; ``#na#`` is put first.
            cache: keep resized images on disk.
            valid_pct: validate on about this share of the images.
            splitter: a fastai splitter, in place of ``valid_pct``. It gets the images' paths.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            group_by: the images that an automatic split keeps on one side, as in
                `lit_collate.read_dataset`.
            tile: "auto" cuts images into tiles if their objects are too small to learn whole.
                False never does, and a number is a tile's side in the image's own pixels.
            rect: make batches of like shape, each on a canvas that fits it. None is as the model
                was trained, or else False.
            masks: also read each object's mask.
            keypoints: also read each object's keypoints.
            rotated: also read the corners of each rotated box.
            flip_pairs: the keypoints that swap in a mirror. None is what the data says.
            kwargs: the options of `DetectionDL`, and those of `lit_collate.read_dataset` but
                ``format`` and ``encoding``.
        """
        named = {"image": fn_col, "labels": label_col, "valid": valid_col}
        columns = {**(keys or {}), **{part: name for part, name in named.items() if name}}
        given = _given(kwargs, valid_pct, seed)
        shapes = _shape_options(masks, keypoints, rotated, flip_pairs)
        options = _pop_read_options(
            kwargs, vocab, group_by=group_by, box_format=box_format, **shapes
        )
        root = os.path.abspath(os.path.expanduser(options.images or path))
        index = read_frame(df, root, columns, options, kwargs.get("on_bad_box"))
        datasets, match, split = _select(index, options, {}, splitter, given)
        kwargs |= {"tile": tile, "rect": rect}
        dls = cls._build(datasets, match, size, bs, mode, item_tfms, batch_tfms, cache, kwargs)
        return _with_split(dls, split, _reading(options, **given, **shapes))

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
        group_by: GroupBy = "auto",
        tile: Tile = "auto",
        rect: bool | None = None,
        masks: bool = False,
        keypoints: bool = False,
        rotated: bool = False,
        flip_pairs: FlipPairs | None = None,
        **kwargs: Any,
    ) -> Self:
        """Take datasets in any form that the collate takes, with their classes matched by name.

        Whatever masks, keypoints and corners they have reach the model.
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
            valid_pct: with no ``valid``, validate on about this share of ``train``.
            splitter: a fastai splitter, in place of ``valid_pct``.
            seed: the seed of ``valid_pct``. With None, every run has the same split.
            group_by: the images that an automatic split keeps on one side, as in
                `lit_collate.read_dataset`.
            tile: "auto" cuts images into tiles if their objects are too small to learn whole.
                False never does, and a number is a tile's side in the image's own pixels.
            rect: make batches of like shape, each on a canvas that fits it. None is as the model
                was trained, or else False.
            masks: require each object's mask.
            keypoints: require each object's keypoints.
            rotated: require the corners of each rotated box.
            flip_pairs: the keypoints that swap in a mirror. None is what the data says.
            kwargs: the options of `DetectionDL`, such as ``rename``.
        """
        datasets = [train, *([] if valid is None else [valid]), *more]
        shapes = _shape_options(masks, keypoints, rotated, flip_pairs)
        if flip_pairs is not None:
            kwargs["flip_pairs"] = flip_pairs
        if isinstance(train, FilteredBase) or kwargs.keys() & {"dl_type", "after_item"}:
            kwargs |= {} if tile == "auto" else {"tile": tile}
            kwargs |= {} if rect is None else {"rect": rect}
            return super().from_dsets(*datasets, bs=bs or 64, **kwargs)
        if any(map(is_stream, datasets)):
            raise INVALID_ARGUMENT.exception(
                "from_dsets needs datasets with a length and an index, not streams.", kind=TypeError
            )
        if valid is not None and (valid_pct, splitter, group_by) != (None, None, "auto"):
            raise INVALID_ARGUMENT.exception(
                "valid_pct, splitter and group_by divide train. Pass them or valid, not both."
            )
        by_name = dict(zip(("train", "valid", *map(str, range(2, len(datasets)))), datasets))
        rename = kwargs["rename"] = checked_rename(kwargs.get("rename"))
        match = match_datasets(by_name, kwargs.get("keys"), kwargs.pop("classes", vocab), rename)
        reader = partial(_sample_reader, match=match, options=_pipeline_options(match, kwargs))
        how = SplitOptions(valid_pct, splitter, seed or 0, group_by, reader)

        def choose(seen: SeenImages | None) -> list[MapDataset]:
            first, *others = (as_in_training(one, seen) for one in datasets)
            if valid is not None:
                return how.keep_apart([first, *others], seen)
            return how.divide_beside(first, others, seen)

        chosen, given = choose(SeenImages()), _given({}, valid_pct, seed)
        if np.shape(weights := kwargs.get("sample_weights", ())) == (len(train),):
            kwargs["sample_weights"] = np.asarray(weights)[positions_in(train, chosen[0])]
        kwargs |= {"tile": tile, "rect": rect}
        dls = cls._build(chosen, match, size, bs or 16, mode, item_tfms, batch_tfms, cache, kwargs)
        for entry in filter(None, (record_at(loader.dataset) for loader in dls.loaders[:2])):
            for name, option in SHAPE_OPTIONS.items():
                if shapes.get(option):
                    require_shape(entry.source, name)
        split = Split(None, None if splitter else choose, given)
        return _with_split(
            dls, split, _reading(None, rename=rename, group_by=group_by, **given, **shapes)
        )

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
        options = replace(_pipeline_options(match, kwargs), size=resize.size, mode=resize.mode)
        kwargs = {name: value for name, value in kwargs.items() if name not in _PARSE_OPTIONS}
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


def _with_split(dls: Loaders, split: Split, reading: dict[str, object]) -> Loaders:
    """Note how the images were chosen, for a learner."""
    split.dls, dls.reading = dls, reading
    for loader in dls.loaders:
        if entry := record_at(loader.dataset):
            entry.source.split = split
    return dls


def _pop_read_options(
    kwargs: dict[str, Any], vocab: Sequence[str] | None, **others: Any
) -> ReadOptions:
    names = [field.name for field in fields(ReadOptions) if field.name in kwargs]
    given = {name: kwargs.pop(name) for name in names}
    given.setdefault("classes", None if vocab is None else list(vocab))
    return ReadOptions(**given, **others)


def _shape_options(
    masks: bool, keypoints: bool, rotated: bool, flip_pairs: FlipPairs | None
) -> dict[str, Any]:
    """Those that differ from their defaults, as plain data."""
    asked = {
        name: value
        for name, value in zip(SHAPE_OPTIONS.values(), (masks, keypoints, rotated))
        if value
    }
    return asked if flip_pairs is None else {**asked, "flip_pairs": as_flip_pairs(flip_pairs)}


def _pipeline_options(match: ClassMatch, kwargs: Mapping[str, Any]) -> PipelineOptions:
    names = (*_PARSE_OPTIONS, "exif", "skip_none", "on_bad_box")
    given = {name: kwargs[name] for name in names if name in kwargs}
    return PipelineOptions(class_map=match.classes, **given)


def _sample_reader(
    dataset: MapDataset, match: ClassMatch, options: PipelineOptions
) -> Callable[[int], Sample | None]:
    is_matched = all(id(part) in match.infos for part in parts_of(dataset))
    return RecordSource(dataset, options, [], match if is_matched else None).__getitem__


def _given(kwargs: Mapping[str, Any], valid_pct: float | None, seed: int | None) -> dict[str, Any]:
    """The share and the seed of the split, as far as the user gave them."""
    of_reader = {name: kwargs.get(name) for name in ("val_share", "split_seed")}
    given = {"valid_pct": valid_pct, "seed": seed, **of_reader}
    return {name: value for name, value in given.items() if value is not None}


def _reading(options: ReadOptions | None, **others: object) -> dict[str, object]:
    """The options that chose the images and classes, as plain data for the training record."""
    given = {name: getattr(options, name, None) for name in (*READING_OPTIONS, "group_by")} | others
    return {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in given.items()
        if value is not None and (name != "group_by" or isinstance(value, str))
    }


def _select(
    index: Index,
    options: ReadOptions,
    splits: Mapping[str, str],
    splitter: Splitter | None,
    given: Mapping[str, Any],
) -> tuple[list[MapDataset], ClassMatch, Split]:
    """Choose the dataset of each loader."""
    valid_pct, seed = given.get("valid_pct"), given.get("seed", options.split_seed)
    how = SplitOptions(valid_pct, splitter, seed, options.group_by)
    is_divided = valid_pct is not None or splitter is not None
    if is_divided and "val" in splits:
        raise INVALID_ARGUMENT.exception(
            'valid_pct and splitter make the validation split. Leave out "val".'
        )
    if not is_divided:
        refuse_unused_group_by(index, options.group_by)
    train = splits.get("train", "trainval" if is_divided else "train")
    is_trained_on = train is None or canonical_split(train) in ("trainval", "val")
    val = splits.get("val", None if is_trained_on else "val")

    def choose(seen: SeenImages | None) -> list[MapDataset]:
        as_trained = index if seen == SeenImages() else index.split_as_in_training(seen)
        select = partial(
            select_split, as_trained, on_bad_file=options.on_bad_file, used=splits.values()
        )
        first, tests = select(train), [select(splits["test"])] if "test" in splits else []
        if is_divided:
            return how.divide_beside(first, tests, seen)
        datasets = [first, subset(first, []) if val is None else select(val), *tests]
        return how.keep_apart(datasets, seen) if splits else datasets

    datasets = choose(SeenImages())
    by_number = {str(number): dataset for number, dataset in enumerate(datasets)}
    match = match_classes(by_number, given=ClassMap.by_label(index.classes))
    is_automatic = splitter is None and (is_divided or index.has_automatic_val)
    return datasets, match, Split(None, choose if is_automatic else None, given)


def _with_resize(
    item_tfms: list[Transform], default: SquareResize
) -> tuple[list[Transform], SquareResize]:
    """Add the default resize if there is none. Also return the one that images are decoded for."""
    resizes = [t for t in item_tfms if isinstance(t, SquareResize | Resize | RandomResizedCrop)]
    if not resizes:
        return [*item_tfms, default], default
    return item_tfms, next((tfm for tfm in resizes if isinstance(tfm, SquareResize)), default)
