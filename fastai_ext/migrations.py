"""Load exported learners that name modules of earlier releases.

``learn.export`` stores a notebook's own classes and functions by value. With them it stores each
name of ours that they mention, by the module that defined it at the time.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from lit_collate.problems import Code

OUTDATED_OBJECT = Code(
    "outdated-object",
    "error",
    meaning="Your own code in an exported learner uses a dataset that an earlier release stored "
    "with it. The learner loads and predicts, but that dataset cannot be used.",
    fix="Read the dataset again with `read_dataset`, and make new DataLoaders.",
    raises=ValueError,
)

_OLD_MODULES = {
    "fastai_ext": ("interpretation",),
    "lit_collate": ("auditing", "core", "data", "metrics", "results", "trainer"),
    "lit_collate.auditing": ("report", "run"),
    "lit_collate.checks": ("problems",),
    "lit_collate.core": ("batch", "collate", "errors", "problems", "resize", "types"),
    "lit_collate.data": (
        *("dataset", "download", "read", "shapes", "synthetic"),
        *("findings", "index", "splits"),  # the parts of a stored dataset
    ),
    "lit_collate.loading": ("collate_fn",),
    "lit_collate.metrics": ("coco", "coco_results", "voc"),
    "lit_collate.results": ("draw", "evaluate", "evaluation"),
    "lit_collate.trainer": ("datamodule", "folders", "module", "validator"),
}
"""The modules that defined public names and are gone, by their package."""


class OutdatedObject:
    """Takes the place of an internal object of an earlier release, so that the rest can load.

    A getter of boxes may refer to a whole dataset, and predicting never calls that getter.
    """

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python and pickle ask for optional methods
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: object) -> NoReturn:
        raise OUTDATED_OBJECT.exception(
            "This dataset was stored in an exported learner by an earlier release, and cannot be "
            "used. Read it again with read_dataset, and make new DataLoaders."
        )

    __len__ = __getitem__ = _refuse


class _OldModuleFinder(MetaPathFinder, Loader):
    """Makes an old module when it is imported. Its attributes are today's public names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.rpartition(".")
        if module not in _OLD_MODULES.get(package, ()):
            return None
        return ModuleSpec(name, self, is_package=name in _OLD_MODULES)

    def exec_module(self, module: ModuleType) -> None:
        package = importlib.import_module(module.__name__.partition(".")[0])
        vars(module)["__getattr__"] = partial(_current_value, package)


def _current_value(package: ModuleType, name: str) -> object:
    if name in package.__all__:
        return getattr(package, name)
    if name[0].isupper():  # an internal class
        return OutdatedObject
    raise AttributeError(name)


def serve_old_modules() -> None:
    """Let pickle import the old modules. A module that exists is always found first."""
    sys.meta_path.append(_OldModuleFinder())
