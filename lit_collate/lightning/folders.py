"""Data modules for data on disk."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lit_collate.io.dataset import select_split
from lit_collate.io.download import as_years, download_voc, find_year
from lit_collate.io.formats.detect import NoAnnotationsError
from lit_collate.io.index.builder import OnBadFile, OnOtherClass
from lit_collate.io.index.index import Index
from lit_collate.io.pack import Manifest, open_split, read_manifest
from lit_collate.io.read import ReadOptions, read_images, read_index
from lit_collate.io.splits import VAL_SHARE
from lit_collate.lightning.datamodule import DetectionDataModule
from lit_collate.problems.arguments import check_choice
from lit_collate.problems.errors import DatasetError
from lit_collate.structures.classes import BACKGROUND
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import ExifRule

_FIXED_BY_PACKING = ("split_seed", "val_share", "origin", "box_format", "on_other_class", "images")


class FolderDataModule(DetectionDataModule):
    """A data module for whatever `read_dataset` reads.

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
        format: the name of a format, such as ``"coco"``; found by looking if None.
        classes: the class names, in the order of the labels from 1.
        origin: the number of the first pixel in VOC, COCO, CSV or JSONL files. The default is 1 for
            VOC and 0 for the others.
        encoding: the encoding of text files that are not in Unicode.
        exif: ``"apply"`` or ``"ignore"`` EXIF rotation; ``"auto"`` goes by the declared size.
        on_bad_file: ``"raise"``, or ``"skip"`` to leave out and count whatever is damaged.
        on_other_class: ``"raise"`` or ``"drop"``, for boxes whose class is not in ``classes``.
        split_seed: picks the validation split where the dataset has none.
        images: the folder of the images, if it is not found by looking.
        val_share: the share of the training images that such a validation split takes.
        kwargs: the other options of `DetectionDataModule`. ``box_format`` goes to the reader.

    Example:
        >>> import lit_collate as lc
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> data = lc.FolderDataModule(path, size=64, batch_size=4)
        >>> data.num_classes, len(data.train_dataloader())
        (4, 2)
    """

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
        super().__init__(size=size, batch_size=batch_size, cache=cache, exif=exif, **kwargs)
        self.path: Any = _each_path(path, lambda one: Path(one).expanduser())
        self.splits = dict(splits or {})
        for loader in self.splits:
            check_choice("A key of splits", loader, ("train", "val", "test", "predict"))
        self.predict_path = predict_path and os.fspath(predict_path)
        self._options = ReadOptions(
            format=format,
            classes=classes,
            origin=origin,
            encoding=encoding,
            exif=exif,
            on_bad_file=on_bad_file,
            on_other_class=on_other_class,
            split_seed=split_seed,
            images=images and os.fspath(images),
            box_format=self.box_format,
            val_share=val_share,
        )
        self.hparams.update(vars(self._options), classes=self._options.names)
        self.hparams.update(path=_each_path(path, os.fspath))
        self.hparams.update(splits=self.splits, predict_path=self.predict_path)
        self._read_from = self._locations()

    def _locations(self) -> dict[str, object]:
        return {
            "path": _each_path(self.path, os.fspath),
            "splits": dict(self.splits),
            "predict_path": self.predict_path and os.fspath(self.predict_path),
        }

    def get_dataset(self, split: str) -> Any:
        """The dataset of a split. It is read again after a change of the paths or ``splits``.

        Args:
            split: ``"train"``, ``"val"``, ``"test"`` or ``"predict"``.
        """
        if (locations := self._locations()) != self._read_from:
            self._read_from = locations
            self._datasets.clear()
            vars(self).pop("_index", None)
            self.hparams.update({name: locations[name] for name in locations.keys() & self.hparams})
        return super().get_dataset(split)

    @cached_property
    def _index(self) -> Index:
        return read_index(self.path, self._options)

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, background first; None for a folder of bare images."""
        if "_classes" in vars(self):
            return self._classes
        if (manifest := read_manifest(self.path)) is not None:
            return [BACKGROUND, *(self._options.names or manifest.classes[1:])]
        if self._only_images():
            return None
        if type(self).build_dataset is FolderDataModule.build_dataset:
            return self._index.classes
        return super().classes or self._index.classes  # a subclass may add other datasets

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        self._classes = list(names)

    def build_dataset(self, split: str) -> Any:
        on_bad_file = self._options.on_bad_file
        manifest = read_manifest(self.path)
        if manifest is not None and not (split == "predict" and self.predict_path):
            return self._packed_dataset(split, manifest)
        if split == "predict" and (self.predict_path or self._only_images()):
            path = self.predict_path or self.path
            read = read_index if os.fspath(path).lower().endswith(".json") else read_images
            options = replace(self._options, images=None) if self.predict_path else self._options
            return select_split(read(path, options), None, on_bad_file)
        index = self._index
        labelled = [name for name in index.splits if index.has_labelled_split(name)]
        name = self._name_of(split, index.split_names, [*labelled, *index.split_faults])
        return None if name is None else select_split(index, name, on_bad_file)

    def _name_of(
        self, split: str, on_offer: Collection[str], labelled: Collection[str]
    ) -> str | None:
        """The split of the files that serves a loader."""
        if split in self.splits:
            return self.splits[split]
        if split == "predict":
            return next((name for name in ("test", "val") if name in on_offer), "train")
        if split == "val" and self.splits.get("train") == "trainval":
            return None  # it is being trained on
        return split if split == "train" or split in labelled else None

    def _packed_dataset(self, split: str, manifest: Manifest) -> Any:
        for option in _FIXED_BY_PACKING:
            if getattr(self._options, option) != getattr(ReadOptions(), option):
                raise DatasetError(
                    f"{option}= cannot apply to {self.path}, whose boxes and splits were fixed "
                    "when it was packed. Leave it out, or read the folder that was packed."
                )
        labelled = [name for name, packed in manifest.splits.items() if packed.labelled]
        name = self._name_of(split, manifest.splits, labelled)
        return (
            None
            if name is None
            else open_split(Path(self.path), manifest, name, self._options.names)
        )

    def _only_images(self) -> bool:
        try:
            return not len(self._index)
        except NoAnnotationsError:
            return True


def _each_path(path: Any, convert: Callable[[Any], object]) -> Any:
    return convert(path) if isinstance(path, str | os.PathLike) else [convert(one) for one in path]


class VOCDataModule(FolderDataModule):
    """Pascal VOC's official years, or any dataset in its layout.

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
        super().__init__(root, size, batch_size, **{**kwargs, "format": "voc"})
        self.download, self.mirror = download, mirror and os.fspath(mirror)
        self.years = None if years is None else as_years(years)
        self.hparams.update(root=self.hparams.pop("path"), download=download, years=self.years)

    def prepare_data(self) -> None:
        if self.download:
            download_voc(self.path, self.years or "2007", mirror=self.mirror)

    @cached_property
    def _index(self) -> Index:
        self.prepare_data()  # classes are needed to build the model, before any Trainer runs
        within = []
        for year in self.years or ():
            if (folder := find_year(self.path, year)) is None:
                raise DatasetError(f"{self.path} does not hold VOC{year}. Pass download=True.")
            within.append("/".join(folder.relative_to(self.path).parts))
        return read_index(self.path, self._options, within or [""])
