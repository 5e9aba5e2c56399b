"""Seeing whether a user's step converts a batch before the detector gets it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lit_collate.inputs.batch_view import BatchView
from lit_collate.problems import Problem
from lit_collate.structures.classes import LABEL_BACKGROUND

Targets = Sequence[Mapping[str, Tensor]]


class DetectorWatch:
    """Looks, for one step, at the targets that the torchvision detectors in a model get."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._hooks: list[RemovableHandle] = []

    def start(
        self, batch: BatchView, problems: list[Problem], report: Callable[[list[Problem]], None]
    ) -> None:
        """Report those of the batch's ``problems`` that the detector's targets still have."""
        from torchvision.models.detection.transform import GeneralizedRCNNTransform  # slow

        given = [sample.box_numbers() for sample in batch.samples]
        boxes = [torch.tensor(rows) for rows in given if rows is not None and len(rows)]

        def look(_: nn.Module, inputs: tuple[object, ...]) -> None:
            targets = inputs[1] if len(inputs) > 1 else None
            if isinstance(targets, Sequence):
                self.stop()
                if found := [one for one in problems if _remains(one, targets, boxes)]:
                    report(found)

        for module in self._model.modules() if self._model is not None else ():
            if isinstance(module, GeneralizedRCNNTransform):
                self._hooks.append(module.register_forward_pre_hook(look))

    @property
    def is_watching(self) -> bool:
        return bool(self._hooks)

    def stop(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def __getstate__(self) -> dict[str, object]:
        return {"_model": None, "_hooks": []}


def _remains(problem: Problem, targets: Targets, given_boxes: list[Tensor]) -> bool:
    if problem.code == LABEL_BACKGROUND.name:
        return any((target["labels"] == 0).any() for target in targets if "labels" in target)
    received = [target["boxes"].cpu().double() for target in targets]
    return any(torch.equal(one, other) for one in received for other in given_boxes)
