"""What is checked once for each loader, in its dataset."""

from collections.abc import Mapping
from typing import Any

from lit_collate.checks.class_rules import count_problems, declared_classes, name_problems
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.probe import probe
from lit_collate.checks.reloading import reloading
from lit_collate.checks.user_state import keeping_state
from lit_collate.core.classes import Classes
from lit_collate.core.problems import Problem

_PROBE_SECONDS = 1.1
_SEARCH_SECONDS = 0.3


class DatasetChecks:
    """It remembers each loader's classes, to compare them with the next one's."""

    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.probed_images = 0
        self._declared: dict[str, Classes] = {}

    def check(
        self, loaders: Mapping[str, Any], place: str, expected: Expectations, share: float = 1.0
    ) -> list[Problem]:
        """Check ``loaders[place]``, in a ``share`` of the time that the first step may take. The
        other loaders only give their class names, so that a clash is found before an epoch."""
        ignore, loader = self.options.ignore, loaders[place]
        probes = expected.training and "boxes-left-behind" not in ignore
        problems: list[Problem] = []
        own = {} if "classes-differ" in ignore else self._note_classes(loaders)[place]
        problems += name_problems(self._declared, expected.first_label)
        with reloading(loader, self.options.box_format) as reloader:
            if expected.num_classes and not problems and "classes-differ" not in ignore:
                needed = max(map(len, own.values())) + expected.first_label if own else None
                if reloader is not None:
                    reloader.allow(_SEARCH_SECONDS * share)
                dataset = getattr(loader, "dataset", None)
                problems += count_problems(reloader, dataset, needed, expected.num_classes, probes)
            if probes and reloader is not None and not _runs_only_our_code(loader):
                reloader.allow(_PROBE_SECONDS * share)
                found, images = probe(reloader)
                problems += found
                self.probed_images += images
        return problems

    def _note_classes(self, loaders: Mapping[str, Any]) -> dict[str, dict[str, Classes]]:
        by_loader = {}
        for place, loader in loaders.items():
            with keeping_state(getattr(loader, "dataset", None)):  # this may load a sample
                by_loader[place] = declared_classes(loader, place)
            self._declared |= by_loader[place]
        return by_loader


def _runs_only_our_code(loader: Any) -> bool:
    return getattr(loader.dataset, "thread_safe", False) is True
