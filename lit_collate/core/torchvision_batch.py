"""``(images, targets)`` as a data module hands them to a model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from lit_collate.core.batch import DetectionBatch
from lit_collate.core.types import Target


@dataclass(eq=False)
class TorchvisionBatch:
    """It unpacks and indexes like the tuple ``(images, targets)``.

    To weigh a logged value, Lightning takes the batch size from the first tensor that it finds. In
    a real tuple that is one image, and the "batch size" is its 3 channels. In a dataclass with no
    ``__iter__`` it looks at the fields, and so at the padded batch.
    """

    padded: DetectionBatch

    @cached_property
    def pair(self) -> tuple[list[Tensor], list[Target]]:
        return self.padded.to_torchvision()

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int | slice) -> Any:
        return self.pair[index]
