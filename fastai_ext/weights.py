"""The training record in the files of ``learn.save``, and what ``learn.load`` does with it.

It is in the metadata that torch keeps beside a state dict, so the file has no further key.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastai.data.core import DataLoaders
from fastai.torch_core import get_model
from torch import nn

from fastai_ext.batches import own_loader, transforms_of
from fastai_ext.items import record_at
from fastai_ext.transforms import SquareResize
from fastai_ext.vocab import has_same_names
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import BatchError
from lit_collate.structures.classes import CLASSES_DIFFER, ClassMap
from lit_collate.structures.normalisation import IMAGE_RANGE, Normalisation

_KEY = "lit_collate"


@contextmanager
def storing_record(model: nn.Module, record: TrainingRecord) -> Iterator[None]:
    def store(module: nn.Module, state: object, prefix: str, metadata: dict[str, Any]) -> None:
        metadata[_KEY] = record.to_dict()

    with get_model(model).register_state_dict_post_hook(store):
        yield


@contextmanager
def reading_record(model: nn.Module, take: Callable[[TrainingRecord], None]) -> Iterator[None]:
    """Give a file's record to ``take``, before any weight has changed."""

    def read(
        module: nn.Module, state: object, prefix: str, metadata: dict[str, Any], *rest: object
    ) -> None:
        if _KEY in metadata:
            take(TrainingRecord.from_dict(metadata[_KEY]))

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


def check_normalisation(saved: Normalisation | None, given: Normalisation | None) -> None:
    """Only their presence is compared, since ``Normalize()`` takes its values from any batch."""
    if (saved is None) != (given is None):
        values = f"mean={saved.mean} and std={saved.std}" if saved else "no mean= and std="
        raise IMAGE_RANGE.exception(
            f"The saved weights were trained with {values}. Make the loaders in the same way. To "
            "train the weights on other pixels, load them with strict=False."
        )


def take_size(dls: DataLoaders, saved: TrainingRecord) -> None:
    """Give the size and the mode of training to loaders that were made with no size."""
    for loader in map(own_loader, dls.loaders):
        for resize in transforms_of(loader, "after_item"):
            if isinstance(resize, SquareResize) and resize.is_default and saved.size:
                resize.size = saved.size
                resize.mode = saved.mode if resize.mode == "letterbox" else resize.mode
                entry = record_at(loader.dataset)
                if entry and (entry.source.options.size, entry.source.options.mode) != (
                    resize.size,
                    resize.mode,
                ):
                    entry.source.decode_for(resize.size, resize.mode)
