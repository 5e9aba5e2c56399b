"""Seeding all that a user's dataset and transforms draw from, for one training sample."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lit_collate.core.reachable import reachable
from lit_collate.core.seeding import seeded
from lit_collate.transforms.albumentations import AlbumentationsTransform, is_albumentations, reseed


class SampleSeeder:
    """An albumentations pipeline inside the user's own code ignores the global generators, and its
    copies in two workers would draw the same numbers. So those are found and seeded too."""

    def __init__(self, *holders: object) -> None:
        self.holders = holders
        self._pipelines: list[Any] | None = None

    def __getstate__(self) -> dict[str, object]:  # a new process has its own globals
        return {"holders": self.holders, "_pipelines": None}

    @contextmanager
    def __call__(self, seed: int) -> Iterator[None]:
        if self._pipelines is None:
            self._pipelines = self._find_pipelines()
        with seeded(seed):
            for pipeline in self._pipelines:
                reseed(pipeline)
            yield

    def _find_pipelines(self) -> list[Any]:
        if "albumentations" not in sys.modules:
            return []
        found = list(
            filter(is_albumentations, reachable(*self.holders, stop_at=AlbumentationsTransform))
        )
        inner = {id(step) for one in found for step in getattr(one, "transforms", ())}
        return [one for one in found if id(one) not in inner]
