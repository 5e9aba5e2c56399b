"""A base class that is torch's ``Dataset`` as soon as the program has imported torch.

Other libraries tell a dataset by ``isinstance``, and ``Dataset`` has no ``register``. Importing it
here would take seconds, which a program that only reads files should not pay.
"""

import sys
from typing import TYPE_CHECKING, Any


class _Plain:
    """Python cannot add a base to a class whose only base is ``object``."""


if TYPE_CHECKING:
    from torch.utils.data import Dataset

    TorchDataset = Dataset[Any]
else:

    class TorchDataset(_Plain):
        """Gains ``Dataset`` as a base, and so do its subclasses and the instances made before."""


def _add_base() -> bool:
    """Add the base if torch has defined it, and tell whether it has."""
    base = getattr(sys.modules.get("torch.utils.data.dataset"), "Dataset", None)
    if base is not None and not issubclass(TorchDataset, base):
        TorchDataset.__bases__ = (_Plain, base)
    return base is not None


class _ImportWatcher:
    """Finds no module. Python asks it at each import, and torch makes many after ``Dataset``."""

    def find_spec(self, *_: object, **__: object) -> None:
        _add_base()


if not _add_base():
    sys.meta_path.insert(0, _ImportWatcher())
