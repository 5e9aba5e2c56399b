"""Data modules for data on disk."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lit_collate.io.dataset import MISSING_SPLIT, select_split
from lit_collate.io.download import as_years, download_voc, find_year
from lit_collate.io.formats.detect import NoAnnotationsError
from lit_collate.io.index.builder import OnBadFile, OnOtherClass
from lit_collate.io.index.index import Index
from lit_collate.io.pack import Manifest, open_split, read_manifest
from lit_collate.io.read import ReadOptions, read_images, read_index
from lit_collate.io.splits import VAL_SHARE
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.lightning.settings import as_plain
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, check_choice
from lit_collate.structures.classes import BACKGROUND, union_of_classes
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import AnyDataset, ExifRule

_FIXED_BY_PACKING = ("split_seed", "val_share", "origin", "box_format", "on_other_class", "images")

PathLike = str | os.PathLike[str]


def _as_paths(path: PathLike | Sequence[PathLike]) -> Any:
    """A ``Path``, or a list of them."""
    if isinstance(path, str | os.PathLike):
        return Path(path).expanduser()
    return [Path(one).expanduser() for one in path]


class FolderDataModule(DetectionDataModule):
    """A data module for any dataset that `read_dataset` reads.

    Every argument is also an attribute. After a change to one, the files are read again.

    Args:
        path: a dataset's folder or annotation file, or a list of them; a folder from
            ``lit-collate pack``; or, to predict, a folder of images.
        size: an int for a square, or ``(height, width)``.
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
        split_seed: picks the automatic validation split, for a dataset that has none.
        images: the folder of the images, if it is not found automatically.
        val_share: the share of the training images that the automatic split takes.
        kwargs: the other options of `DetectionDataModule`. ``box_format`` goes to the reader.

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

    _path_argument = "path"

    def __init__(
        self,
        path: str | Path | Sequence[str | Path],
        size: SizeLike = 320,
        batch_size: int = 16,
        cache: bool = False,
        *,
        splits: Mapping[str, str | None] | None = None,
        predict_path: str | Path | None = None,
        format: str | None = None,
        classes: Sequence[str] | None = None,
        origin: int | None = None,
        encoding: str | None = None,
        exif: ExifRule = "auto",
        on_bad_file: OnBadFile = "raise",
        on_other_class: OnOtherClass = "raise",
        split_seed: int = 0,
        images: str | Path | None = None,
        val_share: float = VAL_SHARE,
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
            split_seed=split_seed,
            images=images,
            val_share=val_share,
        )
        self._read_options()
        self.splits = dict(self.splits or {})
        self._read_with: object = None
        self._cached_index: Index | None = None

    rename = None

    def _convert(self, name: str, value: Any) -> object:
        return _as_paths(value) if name == "path" else super()._convert(name, value)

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
        return ReadOptions(**options)

    def _data_sources(self) -> list[object]:
        """Everything on which the datasets depend."""
        return [self.path, self.splits, self.predict_path, vars(self._read_options())]

    def _forget_outdated_data(self) -> None:
        if (settings := as_plain(self._data_sources())) != self._read_with:
            self._read_with, self._cached_index = settings, None
            self._datasets.clear()

    def _index(self) -> Index:
        self._forget_outdated_data()
        if self._cached_index is None:
            self._cached_index = self._read_index()
        return self._cached_index

    def _read_index(self) -> Index:
        return read_index(_as_paths(self.path), self._read_options())

    def get_dataset(self, split: str) -> Any:
        """Get the dataset of a split. It is read on first use, and after a change of settings.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        self._forget_outdated_data()
        return super().get_dataset(split)

    def _find_classes(self) -> list[str] | None:
        names = self._read_options().names
        if (manifest := read_manifest(_as_paths(self.path))) is not None:
            return [BACKGROUND, *(names or manifest.classes[1:])]
        given = None if names is None else [BACKGROUND, *names]
        if self._only_images():
            return given
        if type(self).build_dataset is FolderDataModule.build_dataset:
            return self._index().classes
        found = self._split_classes().of_model() or self._index().classes  # a subclass may add some
        return found if given is None else list(union_of_classes([given, found]))

    def _has_strict_classes(self) -> bool:
        return False  # the reader has matched the labels to the given classes

    def build_dataset(self, split: str) -> Any:
        path, options = _as_paths(self.path), self._read_options()
        if split == "predict" and self.predict_path:
            return _images_to_predict(self.predict_path, replace(options, images=None))
        if (manifest := read_manifest(path)) is not None:
            return self._packed_dataset(split, path, manifest)
        if split == "predict" and self._only_images():
            return _images_to_predict(path, options)
        index = self._index()
        labelled = [name for name in index.splits if index.has_labelled_split(name)]
        name = self._name_of(split, index.split_names, [*labelled, *index.split_faults])
        return None if name is None else select_split(index, name, options.on_bad_file)

    def _name_of(
        self, split: str, available: Collection[str], labelled: Collection[str]
    ) -> str | None:
        """Choose the split of the files that serves a loader."""
        if split in (splits := self.splits or {}):
            return splits[split]
        if split == "predict":
            return next((name for name in ("test", "val") if name in available), "train")
        if split == "val" and splits.get("train") == "trainval":
            return None  # it is being trained on
        return split if split == "train" or split in labelled else None

    def _packed_dataset(self, split: str, path: Path, manifest: Manifest) -> AnyDataset | None:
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


def _images_to_predict(path: PathLike, options: ReadOptions) -> AnyDataset:
    read = read_index if os.fspath(path).lower().endswith(".json") else read_images
    return select_split(read(path, options), None, options.on_bad_file)


class VOCDataModule(FolderDataModule):
    """A data module for Pascal VOC's official years, or for any dataset in its layout.

    Args:
        root: the folder around ``VOCdevkit``, that folder, a year's, or any folder of VOC XML.
        size: an int for a square, or ``(height, width)``.
        batch_size: images per batch, on each rank.
        download: fetch the official archives into ``root`` if they are not there. That happens,
            with a log line, when the data or its ``classes`` are first needed.
        years: ``"2007"``, ``"2012"`` or both. None reads all there is, and downloads 2007.
        mirror: where to download from instead: a URL, a local folder or an archive.
        kwargs: the other options of `FolderDataModule`.

    Example:
        >>> import lit_collate as lc
        >>> splits = {"train": "trainval", "val": "test"}
        >>> data = lc.VOCDataModule("data", download=True, years=(2007, 2012), splits=splits)
    """

    download: bool
    years: str | int | Sequence[str | int] | None
    mirror: PathLike | None

    _path_argument = "root"

    def __init__(
        self,
        root: str | Path,
        size: SizeLike = 320,
        batch_size: int = 16,
        download: bool = False,
        *,
        years: str | int | Sequence[str | int] | None = None,
        mirror: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("format", kwargs.pop("format", None), (None, "voc"))
        super().__init__(root, size, batch_size, format="voc", **kwargs)
        self._set_arguments(VOCDataModule.__init__, download=download, years=years, mirror=mirror)
        self._years()

    @property
    def root(self) -> PathLike | Sequence[PathLike]:
        """Another name for ``path``."""
        return self.path

    @root.setter
    def root(self, root: PathLike) -> None:
        self.path = _as_paths(root)

    def prepare_data(self) -> None:
        if self.download:
            download_voc(_as_paths(self.path), self._years() or "2007", mirror=self.mirror)

    def _years(self) -> list[str]:
        return [] if self.years is None else as_years(self.years)

    def _data_sources(self) -> list[object]:
        return [*super()._data_sources(), self.years]

    def _read_index(self) -> Index:
        self.prepare_data()  # classes are needed to build the model, before any Trainer runs
        root, within = _as_paths(self.path), []
        for year in self._years():
            if (folder := find_year(root, year)) is None:
                raise MISSING_SPLIT.exception(
                    f"{root} does not hold VOC{year}. Pass download=True."
                )
            within.append("/".join(folder.relative_to(root).parts))
        return read_index(root, self._read_options(), within or [""])
