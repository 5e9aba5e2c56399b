"""Open the images to predict on or to draw on, in any of their forms."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from lit_collate.io.dataset import DetectionDataset, without_subset
from lit_collate.io.images import decode, decode_bytes, orientation_of
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.opening import IMAGES_SKIPPED, UNREADABLE_IMAGE, UNSUPPORTED_SUFFIXES
from lit_collate.io.samples import image_tensor
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, plural, printable
from lit_collate.structures.geometry import Mode, Size, TargetSize
from lit_collate.structures.pixels import as_chw, is_channels_last

ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | Tensor


class InputImage(NamedTuple):
    pixels: Tensor
    """``(C, H, W)``. A file may have been decoded at less than its ``size``."""
    size: Size
    path: str | None = None
    image_id: object = None


def open_image_input(
    image: ImageLike | InputImage, target_size: TargetSize | None = None, mode: Mode = "letterbox"
) -> InputImage:
    """Open one image, upright. An array or a tensor may have its channels first or last."""
    if isinstance(image, InputImage):
        return image
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        decoded, size = decode(path, target_size=target_size, mode=mode)
        return InputImage(image_tensor(decoded), size, path)
    if isinstance(image, bytes | bytearray | memoryview):
        decoded, size = decode_bytes(bytes(image), target_size=target_size, mode=mode)
        return InputImage(image_tensor(decoded), size)
    if isinstance(image, Image.Image) and orientation_of(image) != 1:
        image = ImageOps.exif_transpose(image)
    elif isinstance(image, np.ndarray) and image.ndim == 3 and is_channels_last(image.shape[::-1]):
        image = image.transpose(1, 2, 0)
    elif isinstance(image, Tensor) and image.ndim == 3 and is_channels_last(image.shape):
        image = image.permute(2, 0, 1)
    pixels = as_chw(image).detach().cpu()
    return InputImage(pixels, (pixels.shape[1], pixels.shape[2]))


class _DatasetImages:
    """A dataset's images, rotated to match its boxes, and so not always upright."""

    def __init__(self, dataset: DetectionDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[InputImage]:
        dataset = self.dataset
        for i in range(len(dataset)):
            image = sample[0] if isinstance(sample := dataset[i], tuple) else sample
            pixels, size, *_ = open_image_input(image)
            yield InputImage(pixels, size, dataset.path(i), dataset.target(i)["image_id"])


class FolderImages:
    """The images of a folder and its subfolders. One bad file does not cost the others' results.

    Attributes:
        prepare: what is done with each path before it is opened.
        skipped: the reason for each file that `opened` has left out, by its path.
    """

    def __init__(self, folder: str) -> None:
        files = FileIndex(folder)
        unsupported = files.with_suffix(*UNSUPPORTED_SUFFIXES)
        names = sorted([*files.images.paths, *unsupported]) or files.required_images()
        self._folder, self._paths = folder, [os.path.join(folder, name) for name in names]
        self.prepare: Callable[[str], ImageLike | InputImage] = str
        self.skipped: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def opened(self, target_size: TargetSize | None, mode: Mode) -> Iterator[InputImage]:
        """Open each image that can be read, and then list the others in one warning."""
        for path in self._paths:
            try:
                image = open_image_input(self.prepare(path), target_size, mode)
            except (DatasetError, OSError) as error:  # the second from fastai's own opening
                self.skipped[path] = _reason_to_skip(path, error)
            else:
                yield image
        listed = [printable(f"{path} {reason}") for path, reason in self.skipped.items()]
        if len(listed) == len(self):
            raise UNREADABLE_IMAGE.exception(f"No image in {self._folder} can be read. {listed[0]}")
        if listed:
            title = f"Skipped {len(listed):,} of {plural(len(self), 'image')} in {self._folder}:"
            IMAGES_SKIPPED.warn("\n  ".join([printable(title), *listed]))


def _reason_to_skip(path: str, error: DatasetError | OSError) -> str:
    if path.lower().rpartition(".")[2] in UNSUPPORTED_SUFFIXES:
        return "is in a format that is not supported. Convert it to JPEG or PNG."
    if isinstance(error, DatasetError):
        return error.reason.removeprefix(f"{printable(path)} ")
    return f"cannot be decoded ({error}). Replace or remove it."


def several_images(images: object) -> Iterable[ImageLike | InputImage] | None:
    """Give the images of a folder, a dataset, a list or a stack. None for a single image."""
    if isinstance(dataset := without_subset(images), DetectionDataset):
        return _DatasetImages(dataset)
    if isinstance(images, Dataset) and not isinstance(images, Iterable):
        raise INVALID_ARGUMENT.exception(
            f"This {type(images).__name__} does not come from read_dataset, so predict cannot read "
            "it. Pass a list of its images or their files, or give its loader to Trainer.predict.",
            kind=TypeError,
        )
    if isinstance(images, str | os.PathLike):
        folder = os.path.expanduser(images)
        return FolderImages(folder) if os.path.isdir(folder) else None
    if isinstance(images, np.ndarray | Tensor):
        return images if images.ndim == 4 else None
    is_one = isinstance(images, bytes | bytearray | memoryview | Mapping | InputImage)
    is_file = hasattr(images, "read")
    return images if isinstance(images, Iterable) and not (is_one or is_file) else None
