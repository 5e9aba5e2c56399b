"""What ``learn.save`` stores beside the weights, and how ``learn.load`` fits the loaders to it.

It is in the metadata that torch keeps beside a state dict, so the file has no further key.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastai.data.core import DataLoaders
from fastai.data.transforms import Normalize
from fastai.torch_core import get_model
from fastcore.foundation import L
from torch import nn

from fastai_ext.batches import normalisation_of, own_loader, transforms_of
from fastai_ext.items import record_at
from fastai_ext.options import with_normalize
from fastai_ext.transforms import SquareResize
from fastai_ext.vocab import has_same_names
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import BatchError
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap
from lit_collate.structures.normalisation import IMAGE_RANGE, Normalisation

_KEY = "lit_collate"


@contextmanager
def storing(model: nn.Module, saved: dict[str, Any]) -> Iterator[None]:
    def store(module: nn.Module, state: object, prefix: str, metadata: dict[str, Any]) -> None:
        metadata[_KEY] = saved

    with get_model(model).register_state_dict_post_hook(store):
        yield


@contextmanager
def reading(model: nn.Module, take: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Give what a file has stored to ``take``, before any weight has changed."""

    def read(
        module: nn.Module, state: object, prefix: str, metadata: dict[str, Any], *rest: object
    ) -> None:
        if _KEY in metadata:
            take(metadata[_KEY])

    with get_model(model).register_load_state_dict_pre_hook(read):
        yield


def check_classes(saved: ClassMap | None, vocab: ClassMap | None) -> None:
    if saved is None or vocab is None or has_same_names(saved, vocab):
        return
    if (label := saved.first_conflict(vocab)) is not None:
        raise CLASSES_DIFFER.exception(
            f"The label {label} is {saved.names[label]!r} in the saved weights and "
            f"{vocab.names[label]!r} in the vocab, and their classes differ. Make the loaders "
            f"with the weights' classes, {saved.nearest(saved.names[label])}, by vocab= and "
            "rename=. To train the weights on other classes, load them with strict=False.",
            kind=BatchError,
        )


def check_normalisation(saved: Normalisation | None, dls: DataLoaders) -> None:
    """Refuse loaders that were given another mean and std than those of training."""
    if _has_own_normalisation(dls) and normalisation_of(dls.train) != saved:
        values = f"mean={saved.mean} and std={saved.std}" if saved else "no mean= and std="
        raise IMAGE_RANGE.exception(
            f"The saved weights were trained with {values}. Make the loaders in the same way. To "
            "train the weights on other pixels, load them with strict=False."
        )


def take_normalisation(saved: Normalisation | None, dls: DataLoaders) -> None:
    """Give the mean and std of training to loaders that were given none."""
    if _has_own_normalisation(dls) or normalisation_of(dls.train) == saved:
        return
    for loader in map(own_loader, dls.loaders):
        steps = [tfm for tfm in loader.after_batch.fs if not isinstance(tfm, Normalize)]
        loader.after_batch.fs = L(with_normalize(steps, saved) if saved else steps)
        loader.to(loader.device)
    own_loader(dls.train).has_own_normalisation = False


def take_size(saved: TrainingRecord, dls: DataLoaders) -> None:
    """Give the size and the mode of training to loaders that were made with no size."""
    for loader in map(own_loader, dls.loaders):
        for resize in transforms_of(loader, "after_item"):
            if isinstance(resize, SquareResize) and resize.is_default and saved.size:
                resize.size = saved.size
                resize.mode = saved.mode if resize.mode == "letterbox" else resize.mode
                if entry := record_at(loader.dataset):
                    entry.source.decode_for(resize.size, resize.mode)


def _has_own_normalisation(dls: DataLoaders) -> bool:
    loader = own_loader(dls.train)
    return bool(normalisation_of(loader)) and vars(loader).get("has_own_normalisation", True)
