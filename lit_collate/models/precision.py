"""Keep coordinates in float32 while a model's layers run in half precision.

bfloat16 has 8 bits of precision: past 512 it counts in steps of 4. Anchors, decoded boxes, and
the offsets by which NMS keeps classes apart can all be larger than that.

Exported learners pickle the hooks by this module's path.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from lit_collate.problems import Code
from lit_collate.structures.torch_private import tree_map_only

MODEL_PRECISION = Code(
    "model-precision",
    "error or warning",
    meaning="The model cannot work in this precision, or returns its boxes in half precision.",
    fix="Use 32-bit or mixed precision. In a model of your own, cast the head's output with "
    "`.float()`.",
    raises=ValueError,
)

AddHooks = Callable[[], Iterable[RemovableHandle]]
AnchorInputs = tuple[object, list[Tensor]]


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


@contextmanager
def float32_coordinates(model: nn.Module, add_hooks: AddHooks) -> Iterator[None]:
    """Add the model's float32 hooks while it runs under autocast or in half precision.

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


def widen_output(module: nn.Module, inputs: object, output: object) -> object:
    return tree_map_only(Tensor, widen, output)


def widen_anchor_inputs(module: nn.Module, inputs: AnchorInputs) -> AnchorInputs:
    """Get float32 anchors. The generator reads only each feature map's size, device and dtype."""
    images, features = inputs
    return images, [widen(feature[:0]) for feature in features]


def narrow_input(layer: nn.LayerNorm, inputs: tuple[Tensor, ...]) -> Tensor:
    """Cast the input to the layer's dtype. On a CPU, a half-precision norm refuses float32."""
    return inputs[0].to(layer.weight.dtype)


def repeat_in_float32(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """Run the small last layer of a box head again in float32, since its output is rounded."""
    bias = None if layer.bias is None else widen(layer.bias)
    with torch.autocast(output.device.type, enabled=False):
        return F.linear(widen(inputs[0]), widen(layer.weight), bias)
