"""The names of torch that we use and that it does not promise to keep. A test checks each."""

from collections.abc import Callable

import torch
from torch import distributed, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = [
    "default_store",
    "edit_count",
    "new_shared_storage",
    "register_collate",
    "tree_leaves",
    "tree_map_only",
    "uncompiled",
]

COMPILED_PREFIX = "_orig_mod."
"""What ``torch.compile`` puts into the names of a module's weights."""
SHARDED_PREFIX = "_fsdp_wrapped_module."
"""What FSDP puts into them."""
IS_ALL_TRUE = torch.ops.aten._is_all_true.default
"""The operation that stands for ``all`` in the trace of an assertion on a tensor."""


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory, as torch's own collate makes them in a worker."""
    return torch.UntypedStorage._new_shared(size)


def check_in_trace(fact: bool) -> None:
    """Tell a trace a fact about a number that it reads from a tensor."""
    torch._check(fact)


def edit_count(tensor: torch.Tensor) -> int:
    """A number that grows with each change in place of a tensor, or of a view of it."""
    return tensor._version


def register_collate(kind: type, collate: Callable[..., object]) -> None:
    """Let torch's default collate put values of this type into a batch."""
    default_collate_fn_map[kind] = collate


def default_store() -> distributed.Store:
    """The key-value store of the default process group."""
    return distributed.distributed_c10d._get_default_store()


def is_sharded(parameter: torch.Tensor) -> bool:
    """Whether FSDP holds this parameter, which is then a flat and maybe empty part of itself."""
    return getattr(parameter, "_fsdp_flattened", False)


def unsharded(model: nn.Module) -> nn.Module:
    """The model that FSDP wraps, or else the model itself."""
    return getattr(model, "_fsdp_wrapped_module", model)


def uncompiled(model: nn.Module) -> nn.Module:
    """The model that was given to ``torch.compile``, or else the model itself."""
    return getattr(model, "_orig_mod", model)
