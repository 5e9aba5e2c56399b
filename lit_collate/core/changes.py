"""Counts of the boxes that were clipped or left out, and warning of them once."""

import uuid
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

_warned: set[tuple[str, str]] = set()


def new_warning_scope() -> str:
    """A token that a collate or a loader shares with its copies in workers."""
    return uuid.uuid4().hex


def warn_once(changes: Mapping[str, int], scope: str | None) -> None:
    """Warn of each reason for a change, once per ``scope``.

    Workers share no memory, so they stay silent, and a batch warns when it arrives. With no scope,
    Python's own rule of showing a warning once applies, which is why the text holds no count.
    """
    if get_worker_info() is not None:
        return
    for reason in changes:
        if scope is not None:
            if (scope, reason) in _warned:
                continue
            _warned.add((scope, reason))
        message = f"{CHANGES[reason]}. Each batch counts them in changes[{reason!r}]."
        warnings.warn(message, DataWarning, stacklevel=1)
