"""``weighted_dataloaders`` and ``partial_dataloaders`` for a DataBlock with `SafeBBoxBlock`.

fastai's versions ask for their own loader in place of the block's, and theirs cannot pad boxes.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.core import Datasets

from fastai_ext.loader import DetectionDL


class WeightedDetectionDL(WeightedDL, DetectionDL):
    """fastai's weighted order, with our padding."""


class PartialDetectionDL(PartialDL, DetectionDL):
    """fastai's partial epochs, with our padding."""


@cache
def extend_fastai() -> None:
    """fastai has no hook for this. It is done when the block is first used, and datasets that do
    not have the block get fastai's own methods."""
    Datasets.weighted_dataloaders = _with_loader(
        Datasets.weighted_dataloaders, WeightedDetectionDL, "wgts"
    )
    Datasets.partial_dataloaders = _with_loader(
        Datasets.partial_dataloaders, PartialDetectionDL, "partial_n"
    )


def _with_loader(method: Callable[..., Any], dl_type: type, option: str) -> Callable[..., Any]:
    @wraps(method)
    def for_either(datasets: Any, *args: Any, **kwargs: Any) -> Any:
        if not issubclass(datasets._dl_type, DetectionDL):  # noqa: SLF001
            return method(datasets, *args, **kwargs)
        kwargs |= zip((option, "bs"), args)
        per_loader = [{option: kwargs.pop(option)}] + [{}] * (datasets.n_subsets - 1)
        return datasets.dataloaders(dl_type=dl_type, dl_kwargs=per_loader, **kwargs)

    return for_either
