"""``weighted_dataloaders`` and ``partial_dataloaders`` for a DataBlock with `SafeBBoxBlock`.

fastai's versions ask for their own loader in place of the block's, and theirs cannot pad boxes.
"""

from collections.abc import Callable
from functools import cache, wraps

import numpy as np
from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.core import DataLoaders, Datasets

from fastai_ext.fastai_private import loader_class
from fastai_ext.loader import DetectionDL


class WeightedDetectionDL(WeightedDL, DetectionDL):
    """fastai's weighted order, with our padding."""

    def _leave_out(self, scored: Datasets) -> np.ndarray:
        kept = super()._leave_out(scored)
        self.wgts: np.ndarray = self.wgts[kept] / self.wgts[kept].sum()
        return kept


class PartialDetectionDL(PartialDL, DetectionDL):
    """fastai's partial epochs, with our padding."""

    def _pass_length(self) -> int:
        return self.partial_n or self.n


@cache
def extend_fastai() -> None:
    """Wrap the two methods of ``Datasets``, since fastai has no hook for this.

    It is done when the block is first used. Datasets without the block get fastai's own methods.
    """
    Datasets.weighted_dataloaders = _with_loader(
        Datasets.weighted_dataloaders, WeightedDetectionDL, "wgts"
    )
    Datasets.partial_dataloaders = _with_loader(
        Datasets.partial_dataloaders, PartialDetectionDL, "partial_n"
    )


def _with_loader(
    method: Callable[..., DataLoaders], dl_type: type, option: str
) -> Callable[..., DataLoaders]:
    @wraps(method)
    def dataloaders(datasets: Datasets, *args: object, **kwargs: object) -> DataLoaders:
        if not issubclass(loader_class(datasets), DetectionDL):
            return method(datasets, *args, **kwargs)
        kwargs |= zip((option, "bs"), args)
        per_loader = [{option: kwargs.pop(option)}] + [{}] * (datasets.n_subsets - 1)
        return datasets.dataloaders(dl_type=dl_type, dl_kwargs=per_loader, **kwargs)

    return dataloaders
