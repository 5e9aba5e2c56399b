"""The keywords of `DetectionDL`. fastai ignores one that it does not know; here that raises."""

import difflib
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader
from fastai.data.transforms import CategoryMap, MultiCategorize, Normalize
from fastcore.basics import listify

from lit_collate.structures.classes import with_background
from lit_collate.structures.normalisation import Normalisation

_FASTAI_KEYWORDS = {
    *inspect.signature(DataLoader.__init__).parameters,
    *inspect.signature(TfmdDL.__init__).parameters,
    *DataLoader._methods,  # noqa: SLF001  (the hooks that its constructor takes)
} - {"self", "kwargs"}


def check_keywords(given: Iterable[str], ours: Iterable[str]) -> None:
    known = _FASTAI_KEYWORDS.union(ours)
    for name in given:
        if name.removeprefix("val_") not in known:
            others = ("valid_pct", "splitter", "item_tfms", "batch_tfms", "size", "cache", "vocab")
            close = difflib.get_close_matches(name, [*known, *others], n=1)
            hint = f" Did you mean {close[0]!r}?" if close and close != [name] else ""
            raise TypeError(f"The loaders got an unexpected keyword argument {name!r}.{hint}")


def with_normalize(after_batch: Any, normalisation: Normalisation) -> list[Any]:
    steps = listify(getattr(after_batch, "fs", after_batch))
    if any(isinstance(step, Normalize) for step in steps):
        raise ValueError("Pass mean= and std=, or a Normalize in batch_tfms, but not both.")
    normalisation.check_scale()
    return [*steps, Normalize.from_stats(normalisation.mean, normalisation.std, cuda=False)]


def set_vocab(dataset: Any, classes: Sequence[str]) -> None:
    """Give the block for labels these classes, in this order."""
    for tfm in (tfm for items in dataset.tls for tfm in items.tfms.fs):
        if isinstance(tfm, MultiCategorize):
            names = with_background(classes)[1:]
            if missing := [name for name in tfm.vocab if name not in ("#na#", *names)]:
                raise ValueError(f"classes= lacks {missing}, which the training items have.")
            tfm.vocab = CategoryMap(list(names), sort=False, add_na=True)
