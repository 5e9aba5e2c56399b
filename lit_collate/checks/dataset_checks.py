"""What is checked once for each loader, in its dataset."""

from collections.abc import Mapping
from typing import Any

from lit_collate.checks.class_rules import declared_classes, lacking_label_problems, name_problems
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.probe import ProbeResult, probe
from lit_collate.checks.reloading import Reloader, with_reloader
from lit_collate.checks.user_state import keeping_state
from lit_collate.problems.codes import Problem
from lit_collate.structures.classes import CLASSES_DIFFER, Classes

_PROBE_SECONDS = 1.1
_SEARCH_SECONDS = 0.3


class DatasetChecks:
    """It remembers each loader's classes, to compare them with the next one's."""

    def __init__(self, options: CheckOptions) -> None:
        self.options = options
        self.probed_images: int | None = None
        """None if there was nothing to probe for."""
        self._declared: dict[str, Classes] = {}

    def check(
        self, loaders: Mapping[str, Any], place: str, expected: Expectations, share: float = 1.0
    ) -> list[Problem]:
        """Check ``loaders[place]``, in a ``share`` of the time that the first step may take. The
        other loaders only give their class names, so that a clash is found before an epoch."""
        ignore, loader = self.options.ignore, loaders[place]
        own = {} if "classes-differ" in ignore else self._note_classes(loaders)[place]
        problems = list(name_problems(self._declared, expected.first_label))
        num_classes = None if problems or "classes-differ" in ignore else expected.num_classes
        needed = max(map(len, own.values())) + expected.first_label if own else None
        may_load = expected.training and "boxes-left-behind" not in ignore
        searches = num_classes is not None and (needed > num_classes if needed else may_load)
        probes = may_load and not _runs_only_our_code(loader)

        def job(reloader: Reloader) -> ProbeResult:
            found: list[Problem] = []
            if searches and num_classes is not None:
                reloader.allow(_SEARCH_SECONDS * share)
                found += lacking_label_problems(reloader, loader.dataset, needed, num_classes)
            reloader.allow(_PROBE_SECONDS * share if probes else 0)
            probed = probe(reloader)
            return ProbeResult(found + probed.problems, probed.images)

        result = with_reloader(loader, self.options.box_format, job) if searches or probes else None
        found, images = result or ([], 0)
        if probes:
            self.probed_images = (self.probed_images or 0) + images
        is_proven = any(problem.code == "classes-differ" for problem in found)
        if num_classes and needed not in (None, num_classes) and not is_proven:
            found.append(
                CLASSES_DIFFER.warning(
                    f"the dataset's class names ask for num_classes={needed}, and the model has "
                    f"{num_classes}. Build the model with {needed}, which counts any background."
                )
            )
        return problems + found

    def _note_classes(self, loaders: Mapping[str, Any]) -> dict[str, dict[str, Classes]]:
        by_loader = {}
        for place, loader in loaders.items():
            with keeping_state(getattr(loader, "dataset", None)):  # this may load a sample
                by_loader[place] = declared_classes(loader, place)
            self._declared |= by_loader[place]
        return by_loader


def _runs_only_our_code(loader: Any) -> bool:
    return getattr(getattr(loader, "dataset", None), "thread_safe", False) is True
