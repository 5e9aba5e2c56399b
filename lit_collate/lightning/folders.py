"""Data modules for data on disk."""

import os
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from torch.utils.data import Subset

from lit_collate.inputs.class_matching import ClassMatch
from lit_collate.io.dataset import (
    MISSING_SPLIT,
    DetectionDataset,
    refuse_unused_group_by,
    select_split,
    without_subset,
)
from lit_collate.io.formats.detect import NoAnnotationsError
from lit_collate.io.grouping import GroupBy
from lit_collate.io.index.builder import OnBadFile, OnOtherClass, OnWrongSize
from lit_collate.io.index.index import Index
from lit_collate.io.index.shapes import SHAPE_OPTIONS
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.manifest import Manifest, read_manifest
from lit_collate.io.object_storage import is_url
from lit_collate.io.pack import open_split, require_shapes
from lit_collate.io.read import ReadOptions, read_images, read_index
from lit_collate.io.seen_images import file_key, read_pack_keys
from lit_collate.io.split_names import canonical_split, find_split
from lit_collate.io.splits import NO_ROWS
from lit_collate.lightning.datamodule import IMAGE_SETTINGS, DetectionDataModule
from lit_collate.lightning.loaders import Stage
from lit_collate.lightning.settings import as_plain
from lit_collate.models.kept_split import (
    SPLIT_OPTIONS,
    find_twins,
    is_dataset_of,
    paths_of,
    warn_of_twins,
    with_kept_split,
)
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, check_choice
from lit_collate.structures.classes import (
    BACKGROUND,
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    check_renamed_exist,
)
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import AnyDataset, ExifRule

_SHAPES = tuple(SHAPE_OPTIONS.values())
_FIXED_BY_PACKING = (
    "split_seed",
    "val_share",
    "group_by",
    "origin",
    "box_format",
    "on_other_class",
    "on_wrong_size",
    "images",
)
_OF_ANY_FOLDER = ("split_seed", "val_share", "on_other_class", "flip_pairs")
_OF_SAME_FOLDER = (
    "group_by",
    "format",
    "origin",
    "encoding",
    "exif",
    "on_bad_file",
    "images",
    "box_format",
    "on_wrong_size",
    *_SHAPES,
)
"""The reading options that say how one dataset's files are written, and may not fit another's."""

PathLike = str | os.PathLike[str]


def as_paths(path: PathLike | Sequence[PathLike]) -> Any:
    """A ``Path``, or a list of them. The URL of a pack stays a string."""
    if is_url(path):
        return path.rstrip("/")
    if isinstance(path, str | os.PathLike):
        return Path(path).expanduser()
    return [Path(one).expanduser() for one in path]


class FolderDataModule(DetectionDataModule):
    """A data module for any dataset that `read_dataset` reads.

    Every argument is also an attribute. After a change to one, the files are read again. An
    option that is left at None is as in the model's training, and else as in `read_dataset`.

    Args:
        path: a dataset's folder or annotation file, or a list of them; a folder from
            ``lit-collate pack``, which may be at ``"s3://bucket/folder"``; or, to predict, a folder
            of images.
        size: an int for a square, or ``(height, width)``. None is the model's, or else 320.
        batch_size: images per batch, on each rank.
        cache: keep resized images on disk.
        splits: which split of the files serves which loader, where the names differ, such as
            ``{"train": "trainval", "val": "test"}``. None leaves a loader out.
        predict_path: a folder of unlabelled images, or a COCO file that lists some. Otherwise
            ``predict`` runs on the test split, or failing that on the validation split.
        format: the name of a format, such as ``"coco"``. None detects it.
        classes: the class names, in the order of the labels from 1.
        origin: the number of the first pixel in VOC, COCO, CSV or JSONL files. The default is 1 for
            VOC and 0 for the others.
        encoding: the encoding of text files that are not in Unicode.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` goes by the declared size.
        on_bad_file: ``"raise"``, or ``"skip"`` to leave out and count whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        on_wrong_size: ``"scale"`` or ``"keep"`` the boxes of an image that is not of its declared
            size. By default the boxes decide.
        split_seed: picks the automatic validation split, for a dataset that has none.
        images: the folder of the images, if it is not found automatically.
        val_share: the share of the training images that the automatic split takes.
        group_by: the images that it keeps on one side, as in `read_dataset`. Here None is each
            image alone, and ``"auto"`` is as in the model's training.
        masks: also read each object's mask.
        keypoints: also read each object's keypoints.
        rotated: also read the corners of each rotated box.
        kwargs: the other options of `DetectionDataModule`. ``box_format`` and ``rename`` go to
            the reader.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> data = lc.FolderDataModule(path, size=64, batch_size=4)
        >>> data.num_classes, len(data.train_dataloader())
        (4, 2)
    """

    path: PathLike | Sequence[PathLike]
    splits: Mapping[str, str | None] | None
    predict_path: PathLike | None
    group_by: GroupBy

    _path_argument = "path"
    _reads_files = True
    _reading_settings: tuple[str, ...] = ("splits", "rename", *_OF_ANY_FOLDER, *_OF_SAME_FOLDER)
    _settings_from_model = (*IMAGE_SETTINGS, *_reading_settings)
    _needs_model_classes = False
    _follows: tuple[TrainingRecord, Stage] | None = None
    """The model whose split is kept, and the stage in which it was met."""
    _remote_manifest: tuple[str, Manifest | None] | None = None

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        size: SizeLike | None = None,
        batch_size: int = 16,
        cache: bool = False,
        *,
        splits: Mapping[str, str | None] | None = None,
        predict_path: str | Path | None = None,
        format: str | None = None,
        classes: Sequence[str] | None = None,
        origin: int | None = None,
        encoding: str | None = None,
        exif: ExifRule | None = None,
        on_bad_file: OnBadFile | None = None,
        on_other_class: OnOtherClass | None = None,
        on_wrong_size: OnWrongSize | None = None,
        split_seed: int | None = None,
        images: str | Path | None = None,
        val_share: float | None = None,
        group_by: GroupBy = "auto",
        masks: bool | None = None,
        keypoints: bool | None = None,
        rotated: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            size, batch_size=batch_size, cache=cache, classes=classes, exif=exif, **kwargs
        )
        self._set_arguments(
            FolderDataModule.__init__,
            **{self._path_argument: path},
            splits=splits,
            predict_path=predict_path,
            format=format,
            origin=origin,
            encoding=encoding,
            on_bad_file=on_bad_file,
            on_other_class=on_other_class,
            on_wrong_size=on_wrong_size,
            split_seed=split_seed,
            images=images,
            val_share=val_share,
            group_by=group_by,
            masks=masks,
            keypoints=keypoints,
            rotated=rotated,
        )
        self._read_options()
        self._read_with: object = None
        self._cached_index: Index | None = None
        self._kept_index: Index | None = None

    def _convert(self, name: str, value: Any) -> object:
        return as_paths(value) if name == "path" else super()._convert(name, value)

    def _read_options(self) -> ReadOptions:
        """Check the settings that say how to read the files, and collect the reader's."""
        if not isinstance(self.splits, Mapping | None):
            raise INVALID_ARGUMENT.exception(
                f'splits={self.splits!r} must be a dict such as {{"train": "trainval"}}.'
            )
        for loader in self.splits or ():
            check_choice("A key of splits", loader, ("train", "val", "test", "predict"))
        for name in ("images", "predict_path"):
            if not isinstance(value := self._setting(name), str | os.PathLike | None):
                raise INVALID_ARGUMENT.exception(
                    f"{name} must be a path, and is a {type(value).__name__}. If the attribute is "
                    "your own, rename it.",
                    kind=TypeError,
                )
        options: dict[str, Any] = {one.name: self._setting(one.name) for one in fields(ReadOptions)}
        if options["classes"] is None and self._needs_model_classes and self._model_classes:
            names = self._model_classes.names
            options["classes"] = list(dict.fromkeys((BACKGROUND, *names)))
        return ReadOptions(**options)

    def _data_sources(self) -> list[object]:
        """Everything on which the datasets depend."""
        return [self.path, self.splits, self.predict_path, vars(self._read_options())]

    def _forget_outdated_data(self) -> None:
        settings = [as_plain(self._data_sources()), self.group_by]  # functions have no plain form
        if settings != self._read_with:
            self._read_with, self._cached_index, self._kept_index = settings, None, None
            self._datasets.clear()

    def _manifest(self) -> Manifest | None:
        """The manifest, if the path is a pack. Object storage is asked only once."""
        if not is_url(path := as_paths(self.path)):
            return read_manifest(path)
        if self._remote_manifest is None or self._remote_manifest[0] != path:
            self._remote_manifest = path, read_manifest(path)
        return self._remote_manifest[1]

    def _index(self) -> Index:
        self._forget_outdated_data()
        if self._cached_index is None:
            index = self._read_index()
            if not self._is_left_out("group_by"):
                refuse_unused_group_by(index, self.group_by)
            self._cached_index = index
        if self._kept_index is None:
            self._kept_index = self._with_models_split(self._cached_index)
        return self._kept_index

    def _with_models_split(self, index: Index) -> Index:
        """Keep the model's split, unless the user asks for another, which `SplitKeeper` checks."""
        if self._follows is None:
            return index
        record, stage = self._follows
        given = (name for name in SPLIT_OPTIONS if not self._is_left_out(name))
        plain = {name: as_plain(self._setting(name)) for name in given}
        if any(record.reading.get(name, value) != value for name, value in plain.items()):
            return index
        trains = stage in ("fit", "resume")
        if record.has_old_split and trains and not is_dataset_of(record, index, stage == "resume"):
            return index
        return with_kept_split(index, record)

    def _follow_split(self, record: TrainingRecord | None, stage: Stage) -> None:
        if record is not None and (record.seen or record.has_old_split):
            self._follows = copy(record), stage  # a fit adds to the record
        else:
            self._follows = (self._loaded_split, "resume") if self._loaded_split else None
        self._forget_outdated_data()
        if self._cached_index is not None:
            before, self._kept_index = self._kept_index, None
            if self._index() is not before:
                self._datasets.clear()

    def _read_index(self) -> Index:
        return read_index(as_paths(self.path), self._read_options())

    def get_dataset(self, split: str) -> Any:
        """Get the dataset of a split. It is read on first use, and after a change of settings.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        self._forget_outdated_data()
        return super().get_dataset(split)

    def setup(self, stage: str | None = None) -> None:
        # A Trainer restores its checkpoint after this, and that may say how the files are read.
        if self.trainer is None:
            super().setup(stage)
        else:
            self._start_stage(stage)

    def val_dataloader(self) -> EVAL_DATALOADERS:
        loaders, trainer = super().val_dataloader(), self.trainer
        is_taken = self.splits and self._is_left_out("splits")
        if loaders == [] and is_taken and trainer and trainer.state.fn == "validate":
            raise MISSING_SPLIT.exception(
                f"The model was trained with splits={self.splits}, which leaves no validation "
                'images. Call trainer.test, or name other images as in splits={"val": "test"}.'
            )
        return loaders

    def reading_options(self) -> dict[str, object]:
        options = {name: as_plain(self._setting(name)) for name in self._reading_settings}
        if self._manifest():  # these had no say in its split
            options = {name: one for name, one in options.items() if name not in SPLIT_OPTIONS}
        has_classes = self._read_options().classes is not None
        return {**options, "has_classes": has_classes, "paths": self._paths()}

    def hidden_training_images(self) -> IndexSubset | None:
        if (index := self._kept_index) is None or not self._builds_own_datasets():
            return None
        rows = index.splits.get(canonical_split((self.splits or {}).get("train") or "train"))
        return None if rows is None else IndexSubset(index, rows)

    def packed_images(self, split: str) -> frozenset[int]:
        if (manifest := self._manifest()) is None:
            return frozenset()
        name = self._name_of(split, manifest.splits, manifest.splits)
        return read_pack_keys(as_paths(self.path), name and find_split(name, manifest.splits))

    def index_for(self, record: TrainingRecord) -> Index:
        """The files as they are read to score a model, without a Trainer.

        :meta private:
        """
        self._take_from_model(record, "score")
        return self._index()

    def _paths(self) -> list[str]:
        if is_url(paths := as_paths(self.path)):
            return [paths]
        return [str(one.resolve()) for one in (paths if isinstance(paths, list) else [paths])]

    def _has_images_of(self, record: TrainingRecord) -> bool:
        index = self._index()
        return any(file_key(index.path(row)) in record.seen.trained for row in range(len(index)))

    def _take_from_model(self, record: TrainingRecord | None, stage: Stage) -> None:
        self._needs_model_classes = False
        super()._take_from_model(record, stage)
        if (classes := self._model_classes) is not None and not self._needs_model_classes:
            self._needs_model_classes = self._classes_of_files() != list(classes.names)
        self._follow_split(record, stage)

    def _take_reading(self, record: TrainingRecord, stage: Stage) -> None:
        """Read the files as in training, as far as that fits this folder."""
        reading, manifest = record.reading, self._manifest()
        is_same = _are_same_folders(reading.get("paths") or (), self._paths())
        names = self._reading_settings if is_same else () if manifest else _OF_ANY_FOLDER
        self._fill_in({name: reading.get(name) for name in names})
        drops = self._setting("on_other_class") == "drop"
        if drops or (is_same and reading.get("has_classes")):
            self._model_classes, self._needs_model_classes = record.classes, True
        if is_same or stage == "predict":
            return
        if rename := reading.get("rename"):
            self._take_rename(rename, manifest)
        for name in filter(reading.get, _SHAPES):
            self._take_shape(name)
        if splits := reading.get("splits"):
            known = manifest.splits if manifest else self._index().split_names
            fitting = {
                k: v for k, v in splits.items() if v is None or find_split(v, known) in known
            }
            # In scoring, each image keeps its side, and those that were trained on are refused.
            if (
                record.seen
                and not manifest
                and (stage == "score" or not self._has_images_of(record))
            ):
                fitting = {k: v for k, v in fitting.items() if v not in (None, "trainval")}
            self._fill_in({"splits": fitting})

    def _take_shape(self, name: str) -> None:
        """Read a kind of shape that the model was trained with, if this folder has it."""
        try:
            self._fill_in({name: True})
            if (manifest := self._manifest()) is None:
                self._index()
            else:
                require_shapes(as_paths(self.path), manifest, self._read_options())
        except DatasetError as error:
            if error.code != INVALID_ARGUMENT.name:
                raise
            self._fill_in({name: None})

    def _take_rename(self, rename: Rename, manifest: Manifest | None) -> None:
        """Take the entries for the classes that this folder has."""
        if not self._is_left_out("rename"):
            return
        try:
            self._fill_in({"rename": rename})
            self._classes_of_files()
        except DatasetError as error:
            if error.code != CLASSES_DIFFER.name:
                raise
            self._fill_in({"rename": None})
            plain = replace(self._read_options(), classes=None, on_other_class="raise")
            own = manifest.classes if manifest else read_index(as_paths(self.path), plain).classes
            self._fill_in(
                {"rename": {old: new for old, new in rename.items() if old in own} or None}
            )

    def _classes_of_files(self) -> list[str] | None:
        options = self._read_options()
        if (manifest := self._manifest()) is not None:
            packed = ClassMap.by_label(manifest.classes)
            check_renamed_exist(options.rename, packed, str(self.path))
            return list((options.class_map or packed.renamed(options.rename)).names)
        if self._only_images():
            return None if options.class_map is None else list(options.class_map.names)
        return self._index().classes

    def _find_classes(self, prefer: ClassMap | None = None) -> list[str] | None:
        if self._model_classes is not None and self._given_classes is None:
            return list(self._model_classes.names)
        if (names := self._classes_of_files()) is None:
            return None
        classes = ClassMap.by_label(names)
        if self._builds_own_datasets():  # it may add classes
            found = self._match("train", None, prefer).classes or classes
            places = ("classes=", "the data")
            classes = found if self._given_classes is None else classes.joined(found, places)
        elif prefer is not None and set(prefer.classes) == set(classes.classes):
            classes = prefer
        return list(classes.names)

    def _builds_own_datasets(self) -> bool:
        return type(self).build_dataset is not FolderDataModule.build_dataset

    def _match_for_loader(self, split: str) -> ClassMatch:
        if self._builds_own_datasets() and self._stated_classes() is None:
            match = self._match(split, None)
            if match.classes is not None:
                return match
        if self._model_classes is not None and self._given_classes is None:
            return self._match(split, self._model_classes)
        names = self._find_classes()
        return self._match(split, None if names is None else ClassMap.by_label(names))

    def _rename_of_samples(self) -> Rename | None:
        rename = super()._rename_of_samples()
        if not rename or self._manifest() is not None:
            return rename
        if not self._builds_own_datasets():
            return None  # the reader has applied it
        return {old: new for old, new in rename.items() if old not in self._index().classes}

    def build_dataset(self, split: str) -> Any:
        path, options = as_paths(self.path), self._read_options()
        if split == "predict" and self.predict_path:
            return _images_to_predict(self.predict_path, replace(options, images=None, rename=None))
        if (manifest := self._manifest()) is not None:
            return self._packed_dataset(split, path, manifest)
        if split == "predict" and self._only_images():
            return _images_to_predict(path, replace(options, rename=None))
        index = self._index()
        labelled = [name for name in index.splits if index.has_labelled_split(name)]
        name = self._name_of(split, index.split_names, [*labelled, *index.split_faults])
        used = (self.splits or {}).values()
        if name is None:
            return None
        dataset = select_split(index, name, options.on_bad_file, used)
        return self._without_scored(dataset) if split == "train" and self.splits else dataset

    def _without_scored(self, train: DetectionDataset) -> DetectionDataset:
        """Leave out of training what ``splits`` makes a loader score, unless that is all of it."""
        index = self._index()
        if index.seen is None:  # an earlier release has trained on them
            return train
        names = (self._name_of("val", (), index.splits), (self.splits or {}).get("test"))
        rows = (index.splits.get(find_split(name, index.splits), NO_ROWS) for name in names if name)
        files = [train.path(i) for i in range(len(train))]
        twins = find_twins(files, [path for some in rows for path in paths_of(index, some)])
        if len(twins) in (0, len(files)):
            return train
        warn_of_twins(files, twins)
        return without_subset(Subset(train, [i for i in range(len(files)) if i not in twins]))

    def _name_of(
        self, split: str, available: Collection[str], labelled: Collection[str]
    ) -> str | None:
        """Choose the split of the files that serves a loader."""
        if split in (splits := self.splits or {}):
            return splits[split]
        if split == "predict":
            return next((name for name in ("test", "val") if name in available), "train")
        trained = canonical_split(splits.get("train") or "train")
        if split != "train" and (trained == split or (trained, split) == ("trainval", "val")):
            return None  # it is being trained on
        return split if split == "train" or split in labelled else None

    def _packed_dataset(
        self, split: str, path: Path | str, manifest: Manifest
    ) -> AnyDataset | None:
        options = self._read_options()
        for option in _FIXED_BY_PACKING:
            if getattr(options, option) != getattr(ReadOptions(), option):
                raise INVALID_ARGUMENT.exception(
                    f"{option}= cannot apply to {path}, whose boxes and splits were fixed when it "
                    "was packed. Leave it out, or read the folder that was packed.",
                    kind=DatasetError,
                )
        labelled = [name for name, packed in manifest.splits.items() if packed.labelled]
        name = self._name_of(split, manifest.splits, labelled)
        return None if name is None else open_split(path, manifest, name, options)

    def _only_images(self) -> bool:
        try:
            return not len(self._index())
        except NoAnnotationsError:
            return True


def _are_same_folders(then: Sequence[str], now: Sequence[str]) -> bool:
    """Whether the paths are those of training, or have their names where those are gone."""
    return len(then) == len(now) and all(
        old == new or (Path(old).name == Path(new).name and not os.path.exists(old))
        for old, new in zip(then, now)
    )


def _images_to_predict(path: PathLike, options: ReadOptions) -> AnyDataset:
    read = read_index if os.fspath(path).lower().endswith(".json") else read_images
    options = replace(options, masks=False, keypoints=False, rotated=False, flip_pairs=None)
    return select_split(read(path, options), None, options.on_bad_file)
