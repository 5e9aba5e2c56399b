"""Move many tensors between the CPU and a device in few transfers.

Each read of a device's values makes the CPU wait until the device has done all of its work, and
the device is then idle until it gets more. So values are read for a whole batch at once, and those
that came from the CPU are not read back at all.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lit_collate.structures.torch_private import edit_count, tree_leaves, tree_map_only

Nested = TypeVar("Nested")
Device = torch.device | str | int

_LARGE = 2**20
"""From this many bytes a tensor goes to a device alone: packing it would cost more than that."""
_MOST_PACKED = 2**28
"""The bytes of one transfer. Packing copies them, and predicted masks can take gigabytes."""
_cpu_copies = WeakTensorKeyDictionary()


def to_device(values: Nested, device: Device, non_blocking: bool | None = None) -> Nested:
    """Move the tensors in nested lists, tuples and dicts. Those that are there already stay.

    Copies to a CUDA device are non-blocking unless told otherwise.
    """
    device = torch.device(device)
    if non_blocking is None:
        non_blocking = device.type == "cuda"
    tensors = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
    if device.type == "mps":  # which has no float64
        tensors = {key: t.float() if t.dtype == torch.float64 else t for key, t in tensors.items()}
    away = [tensor for tensor in tensors.values() if tensor.device != device]
    if not away:
        return values
    moved: dict[int, Tensor] = {}
    for group in _groups(away, device):
        moved.update(zip(map(id, group), _move_together(group, device, non_blocking)))
    tensors = {key: moved.get(id(tensor), tensor) for key, tensor in tensors.items()}
    return tree_map_only(Tensor, lambda tensor: tensors[id(tensor)], values)


def to_cpu(values: Nested) -> Nested:
    """Bring tensors back to read them. They come as plain tensors, without gradients."""
    if all(leaf.is_cpu for leaf in tree_leaves(values) if isinstance(leaf, Tensor)):
        return values
    plain = tree_map_only(Tensor, lambda tensor: tensor.as_subclass(Tensor).detach(), values)
    return to_device(plain, "cpu")


def pinned(tensor: Tensor) -> Tensor:
    """Pin what can be pinned. torch keeps the strides, and cannot write to expanded ones."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """``like.new_tensor(values)``, which on a CUDA device would wait for it."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=like.is_cuda)


def cpu_values(tensor: Tensor) -> Tensor:
    """A small tensor's values, only to be read. The device is asked again only after an edit."""
    if tensor.is_cpu:
        return tensor
    edits, values = _cpu_copies.get(tensor, (None, None))
    if values is None or edits != edit_count(tensor):
        values = to_cpu(tensor)
        keep_cpu_values(tensor, values)
    return values


def keep_cpu_values(moved: Tensor, source: Tensor) -> None:
    """Note for `cpu_values` what a tensor was moved from. Inference tensors hide their edits."""
    if source.is_cpu and not moved.is_cpu and not moved.is_inference():
        _cpu_copies[moved] = edit_count(moved), source.detach().clone()


def _groups(tensors: Sequence[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Group the tensors by transfer. Wide dtypes come first, so that each tensor is aligned."""
    group: list[Tensor] = []
    size = 0
    for tensor in sorted(tensors, key=lambda tensor: -tensor.itemsize):
        if not _can_be_packed(tensor, device):
            yield [tensor]
            continue
        if group and (size + tensor.nbytes > _MOST_PACKED or tensor.device != group[0].device):
            yield group
            group, size = [], 0
        group.append(tensor)
        size += tensor.nbytes
    if group:
        yield group


def _can_be_packed(tensor: Tensor, device: torch.device) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.requires_grad or tensor.device.type == device.type:
        return False
    return device.type == "cpu" or tensor.nbytes < _LARGE


def _move_together(group: list[Tensor], device: torch.device, non_blocking: bool) -> list[Tensor]:
    if len(group) == 1:
        return [group[0].to(device, non_blocking=non_blocking)]
    packed = torch.cat([_as_bytes(tensor) for tensor in group])
    if non_blocking and packed.is_cpu and device.type == "cuda":
        packed = packed.pin_memory()
    # The parts are cloned next, so a copy to the CPU must have arrived.
    packed = packed.to(device, non_blocking=non_blocking and device.type != "cpu")
    parts = packed.split([tensor.nbytes for tensor in group])
    return [
        part.view(tensor.dtype).view(tensor.shape).clone()
        if tensor.numel()
        else part.new_empty(tensor.shape, dtype=tensor.dtype)
        for part, tensor in zip(parts, group)
    ]


def _as_bytes(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    # A column of one row counts as contiguous, whatever its stride.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
