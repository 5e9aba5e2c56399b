"""Seeing through torch's ``Subset``, ``ConcatDataset`` and ``ChainDataset``, however nested.

A subclass that gives its samples in its own way may change them, so it counts as one part.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, Subset


def _is(dataset: object, kind: type, method: str = "__getitem__") -> bool:
    return isinstance(dataset, kind) and getattr(type(dataset), method) is getattr(kind, method)


def parts_of(dataset: Any) -> Iterator[Any]:
    """The datasets that hold the samples."""
    if _is(dataset, Subset):
        yield from parts_of(dataset.dataset)
    elif _is(dataset, ConcatDataset) or _is(dataset, ChainDataset, "__iter__"):
        for part in dataset.datasets:
            yield from parts_of(part)
    else:
        yield dataset


def replace_parts(dataset: Any, replace: Callable[[Any], Any]) -> Any:
    """The same selection and order, from what ``replace`` gives for each part."""
    if _is(dataset, Subset):
        indices = [int(index) for index in dataset.indices]
        return Subset(replace_parts(dataset.dataset, replace), indices)
    if _is(dataset, ConcatDataset):
        return ConcatDataset([replace_parts(part, replace) for part in dataset.datasets])
    if _is(dataset, ChainDataset, "__iter__"):
        return ChainDataset([replace_parts(part, replace) for part in dataset.datasets])
    return replace(dataset)
