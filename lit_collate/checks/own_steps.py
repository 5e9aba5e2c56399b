"""Whether a user's own code may convert a batch on its way to the detector.

If it may, uint8 images or a missing field prove nothing, and they are named only if the model then
raises. The code is read, not run: a step that ran twice would change the training.
"""

from collections.abc import Iterable
from types import FunctionType

from torch import nn
from torchmetrics import Metric, MetricCollection

from lit_collate.inputs.user_code import is_users, mentioned, own_methods
from lit_collate.models.adapters import find_adapter

_CONVERSIONS = {
    *("float", "float32", "half", "type", "type_as", "dtype", "div", "div_", 255),
    *("as_tensor", "from_numpy", "to_tensor", "to_dtype", "ToDtype", "convert_image_dtype"),
    *("boxes", "labels", "masks", "keypoints", "box_convert", 3),  # as in image[:3]
}
_NOT_ON_THE_WAY = ("__init__", "configure_optimizers")


def may_convert_batch(model: nn.Module, callbacks: Iterable[object] = ()) -> bool:
    """``model`` is the host's, with the detector somewhere inside it."""
    around = [module for module in model.modules() if find_adapter(module) is not None]
    beside = [child for module in around[:-1] for child in module.children() if child not in around]
    if any(not isinstance(child, Metric | MetricCollection) for child in beside):
        return True  # such as a transform that runs on the device, or a layer for more channels
    methods = [method for owner in (*around, *callbacks) for method in own_methods(owner)]
    return _convert([method for method in methods if method.__name__ not in _NOT_ON_THE_WAY])


def _convert(functions: list[FunctionType]) -> bool:
    """The user's functions that these call are read too."""
    for function in functions:  # the list grows
        names = mentioned(function.__code__)
        if names & _CONVERSIONS or names >= {"tensor", "items"}:
            return True
        for value in (function.__globals__.get(str(name)) for name in names):
            if isinstance(value, nn.Module):
                return True
            if isinstance(value, FunctionType) and is_users(value) and value not in functions:
                functions.append(value)
    return False
