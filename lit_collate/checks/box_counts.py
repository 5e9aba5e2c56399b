"""The rules that no single sample can decide."""

from dataclasses import dataclass

from lit_collate.checks.batch_forms.base import BatchView
from lit_collate.core.problems import Problem, make_problem
from lit_collate.core.wording import plural

_ENOUGH_TO_TELL = 3
_NOT_LOST = ("clipped", "crowd", "none")


@dataclass
class BoxCounts:
    """Boxes counted over one batch or several."""

    images: int = 0
    boxes: int = 0
    lost: int = 0
    clipped: int = 0

    def add(self, batch: BatchView) -> None:
        for sample in batch.samples:
            if sample.boxes is not None:
                self.images += 1
                self.boxes += len(sample.boxes) if getattr(sample.boxes, "ndim", 0) else 0
        self.lost += sum(n for kind, n in batch.changes.items() if kind not in _NOT_LOST)
        self.clipped += batch.changes.get("clipped", 0)

    def problems(self) -> list[Problem]:
        total = self.boxes + self.lost
        if self.lost >= max(_ENOUGH_TO_TELL, total / 2):
            return [make_problem("boxes-lost", "removed", lost=self.lost, total=total)]
        if self.clipped >= max(_ENOUGH_TO_TELL, total / 2):
            return [make_problem("boxes-lost", "clipped", clipped=self.clipped, total=total)]
        if self.images and not self.boxes:
            return [make_problem("no-boxes", images=plural(self.images, "image"))]
        return []
