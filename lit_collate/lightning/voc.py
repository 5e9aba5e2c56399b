"""The data module for Pascal VOC."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lit_collate.io.dataset import MISSING_SPLIT
from lit_collate.io.download import as_years, download_voc, find_year
from lit_collate.io.index.index import Index
from lit_collate.io.read import read_index
from lit_collate.lightning.datamodule import IMAGE_SETTINGS
from lit_collate.lightning.folders import FolderDataModule, PathLike, as_paths
from lit_collate.problems import check_choice
from lit_collate.structures.geometry import SizeLike


class VOCDataModule(FolderDataModule):
    """A data module for Pascal VOC's official years, or for any dataset in its layout.

    Args:
        root: the folder around ``VOCdevkit``, that folder, a year's, or any folder of VOC XML.
        size: an int for a square, or ``(height, width)``. None is the model's, or else 320.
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
    _reading_settings = (*FolderDataModule._reading_settings, "years")  # noqa: SLF001
    _settings_from_model = (*IMAGE_SETTINGS, *_reading_settings)

    def __init__(
        self,
        root: str | Path,
        size: SizeLike | None = None,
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
        self.path = as_paths(root)

    def prepare_data(self) -> None:
        if self.download:
            download_voc(as_paths(self.path), self._years() or "2007", mirror=self.mirror)

    def _years(self) -> list[str]:
        return [] if self.years is None else as_years(self.years)

    def _data_sources(self) -> list[object]:
        return [*super()._data_sources(), self.years]

    def _read_index(self) -> Index:
        self.prepare_data()  # classes are needed to build the model, before any Trainer runs
        root, within = as_paths(self.path), []
        for year in self._years():
            if (folder := find_year(root, year)) is None:
                raise MISSING_SPLIT.exception(
                    f"{root} does not hold VOC{year}. Pass download=True."
                )
            within.append("/".join(folder.relative_to(root).parts))
        return read_index(root, self._read_options(), within or [""])
