"""Open the images to predict on or to draw on, in any of their forms."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from lit_collate.io.dataset import DetectionDataset, without_subset
from lit_collate.io.images import decode, decode_bytes, orientation_of
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.problems import INVALID_ARGUMENT
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.pixels import as_chw, is_channels_last

ImageLike = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | Tensor


class InputImage(NamedTuple):
    pixels: Tensor
    """``(C, H, W)``. A file may have been decoded at less than its ``size``."""
    size: Size
    path: str | None = None
    image_id: object = None


def open_image_input(
    image: ImageLike | InputImage, target_size: Size | None = None, mode: Mode = "letterbox"
) -> InputImage:
    """Open one image, upright. An array or a tensor may have its channels first or last."""
    if isinstance(image, InputImage):
        return image
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, str | os.PathLike):
        path = os.path.expanduser(image)
        return InputImage(*decode(path, target_size=target_size, mode=mode), path)
    if isinstance(image, bytes | bytearray | memoryview):
        return InputImage(*decode_bytes(bytes(image), target_size=target_size, mode=mode))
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
        if not os.path.isdir(folder):
            return None
        return [os.path.join(folder, path) for path in FileIndex(folder).required_images()]
    if isinstance(images, np.ndarray | Tensor):
        return images if images.ndim == 4 else None
    is_one = isinstance(images, bytes | bytearray | memoryview | Mapping) or hasattr(images, "read")
    return images if isinstance(images, Iterable) and not is_one else None
