"""Sending a batch from a worker to the main process with few file descriptors.

torch passes every tensor through shared memory of its own, at the price of a descriptor and a
round trip. That suits images. Boxes, labels and ids are cheaper inside the pickle itself.
"""

import io
import math
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lit_collate.structures.torch_private import new_shared_storage

_LEAST_FOR_HUGE_PAGES = 2**22


def new_images(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Room for a batch; in a worker it is shared from the start, which saves a copy."""
    if get_worker_info() is None or not math.prod(shape):
        return empty_on_huge_pages(shape, dtype)
    storage = new_shared_storage(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def shared_in_worker(image: Tensor) -> Tensor:
    """In a worker, copy an image into shared memory. torch would share all that it is a view of."""
    if get_worker_info() is None:
        return image
    return new_images(tuple(image.shape), image.dtype).copy_(image)


def empty_on_huge_pages(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """NumPy asks Linux for huge pages and torch does not. On ordinary pages, first touching a
    batch's memory can take longer than filling it."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_FOR_HUGE_PAGES:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        plain = type(value) is Tensor and value.device.type == "cpu" and not value.requires_grad
        if plain and value.dtype != torch.bfloat16 and value.layout == torch.strided:
            return torch.from_numpy, (value.numpy().copy(),)
        return NotImplemented


def dumps_by_value(state: Any) -> bytes:
    """Pickle ``state`` with its tensors' values inline."""
    buffer = io.BytesIO()
    _ByValue(buffer, pickle.HIGHEST_PROTOCOL).dump(state)
    return buffer.getvalue()
