"""Keeping coordinates in float32 while a model's layers run in half precision.

bfloat16 has 8 bits of precision: past 512 it counts in steps of 4. Anchors, decoded boxes, and
the offsets by which NMS keeps classes apart all pass that.

Exported learners pickle the hooks by this module's path.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

AddHooks = Callable[[], Iterable[RemovableHandle]]


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


@contextmanager
def float32_coordinates(model: nn.Module, add_hooks: AddHooks) -> Iterator[None]:
    """Under autocast, or with weights in half precision, run the model with its hooks.

    Half-precision weights get autocast too, which runs NMS, RoIAlign and ``cdist`` in float32.
    """
    weight = next(model.parameters(), torch.empty(0))
    device = weight.device.type
    with ExitStack() as stack:
        if is_half(weight.dtype):
            stack.enter_context(torch.autocast(device, weight.dtype))
            # Lightning's "-true" precisions change the default, in which some grids are made.
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            for handle in add_hooks():
                stack.callback(handle.remove)
        yield


def widen(values: Tensor) -> Tensor:
    return values.float() if is_half(values.dtype) else values


def widen_output(module: nn.Module, inputs: Any, output: Any) -> Any:
    return tree_map_only(Tensor, widen, output)


def widen_anchor_inputs(module: nn.Module, inputs: Any) -> Any:
    """An anchor generator takes only the size, the device and the dtype of each feature map."""
    images, features = inputs
    return images, [widen(feature[:0]) for feature in features]


def narrow_input(layer: nn.LayerNorm, inputs: Any) -> Any:
    """On a CPU, a norm layer with weights in half precision takes no float32."""
    return inputs[0].to(layer.weight.dtype)


def repeat_in_float32(layer: nn.Linear, inputs: Any, output: Tensor) -> Tensor:
    """For the small last layer of a box head, whose output would be rounded already."""
    bias = None if layer.bias is None else widen(layer.bias)
    with torch.autocast(output.device.type, enabled=False):
        return F.linear(widen(inputs[0]), widen(layer.weight), bias)
