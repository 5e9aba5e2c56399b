"""The names of fastai that we use and that it does not promise to keep. A test checks each."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fastai.callback.core import Callback
from fastai.data.core import Datasets, TfmdDL
from fastai.data.load import DataLoader, _loaders

PRIVATE_NAMES = {
    # `DetectionLearner` overrides or calls these.
    "fastai.learner.Learner": (
        "_component_attr_filter",
        "_do_epoch_train",
        "_do_epoch_validate",
        "_do_fit",
        "_do_grad_opt",
        "_do_one_batch",
        "_set_device",
        "_split",
    ),
    # The functions below use these.
    "fastai.data.core.Datasets": ("_dl_type",),
    "fastai.data.load.DataLoader": ("_methods",),
    "fastai.distributed.DistributedTrainer": ("_wrap_dl",),
}


def loader_hook_names() -> list[str]:
    """The methods of a loader that a keyword of its constructor can replace."""
    return list(DataLoader._methods)


def start_pass(loader: DataLoader) -> Iterator[Any]:
    """Draw the order of a pass, and give its batches as they were made, on the CPU."""
    loader._DataLoader__idxs = loader.get_idxs()
    return _loaders[loader.fake_l.num_workers == 0](loader.fake_l)


def order_of_pass(loader: DataLoader) -> list[int]:
    """What ``get_idxs`` gave for the pass that is under way."""
    return loader._DataLoader__idxs


def loader_class(datasets: Datasets) -> type[TfmdDL]:
    """The class of loader that the blocks ask for."""
    return datasets._dl_type


def replace_loader_wrapping(trainer: Callback, wrap: Callable[..., TfmdDL]) -> None:
    """Let a ``DistributedTrainer`` wrap its loaders with ``wrap(loader, default, trainer)``."""
    trainer._wrap_dl = partial(wrap, default=trainer._wrap_dl, trainer=trainer)
