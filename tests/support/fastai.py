"""DataBlocks over painted images."""

import warnings

import numpy as np
from fastai.vision.all import BBoxLblBlock, DataBlock, ImageBlock

from fastai_ext import SafeBBoxBlock
from tests.support.paint import painted

VOCAB = ["red", "green", "blue"]


def painted_items(length, seed=0, **options):
    """Unless ``count`` says otherwise, the first has no boxes."""
    rng, items = np.random.default_rng(seed), []
    for i in range(length):
        image, target = painted(rng, **{"count": None if i else 0, "least": 14, **options})
        names = [VOCAB[label - 1] for label in target["labels"]]
        items.append(
            {
                "image": image.permute(1, 2, 0).numpy(),
                "boxes": target["boxes"].tolist(),
                "names": names,
            }
        )
    return items


def loaders(
    items,
    item_tfms=None,
    batch_tfms=None,
    block=SafeBBoxBlock,
    add_na=True,
    n_inp=1,
    quiet=True,
    image_block=ImageBlock,
    **options,
):
    """Every item is in both the training and the validation set."""
    getters = [lambda item, key=key: item[key] for key in ("image", "boxes", "names")]
    data = DataBlock(
        blocks=(image_block, block, BBoxLblBlock(VOCAB, add_na)),
        n_inp=n_inp,
        getters=getters,
        splitter=lambda items: [list(range(len(items)))] * 2,
        item_tfms=item_tfms,
        batch_tfms=batch_tfms,
    )
    with warnings.catch_warnings(action="ignore" if quiet else None):
        return data.dataloaders(items, **{"bs": 4, "num_workers": 0, "device": "cpu", **options})
