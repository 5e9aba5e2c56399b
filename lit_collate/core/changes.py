"""Counts of the boxes that were clipped or left out, and saying so once."""

import warnings
from collections.abc import Mapping

from torch.utils.data import get_worker_info

from lit_collate.core.errors import DataWarning

CHANGES = {
    "clipped": "Boxes that poke out of their image are clipped to it",
    "empty": "Boxes of zero width or height are dropped",
    "invalid": 'Non-finite, inverted or outside boxes are dropped (on_bad_box="drop")',
    "cut": "Boxes that a crop or an augmentation moves out of the image are dropped",
    "small": "Boxes under min_box_size are dropped",
    "crowd": "Crowd regions are left out of training",
}

_said: set[tuple[str, str]] = set()


def announce(changes: Mapping[str, int], speaker: str | None) -> None:
    """Warn of each kind of change, once for each ``speaker``: the token of a collate or a loader.

    Workers share nothing, so they stay silent and their batches speak on arrival. With no speaker,
    Python's own rule of showing a warning once applies, which is why the text holds no count.
    """
    if get_worker_info() is not None:
        return
    for kind in changes:
        if speaker is not None:
            if (speaker, kind) in _said:
                continue
            _said.add((speaker, kind))
        message = f"{CHANGES[kind]}. Each batch counts them in changes[{kind!r}]."
        warnings.warn(message, DataWarning, stacklevel=1)
