"""Run a detector of any family through its adapter, in a way that torch can trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lit_collate.exporting.graph import Detect
from lit_collate.exporting.nms import traceable_nms
from lit_collate.exporting.rcnn import traceable_rcnn
from lit_collate.exporting.resize import Placement, place
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.training_record import TrainingRecord
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Geometry
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords, SampleRecord


def traceable_detect(model: nn.Module, adapter: DetectorAdapter, record: TrainingRecord) -> Detect:
    """Give `ExportGraph` its ``detect``. ``model`` holds the adapter's weights."""
    assert record.size is not None

    def run(image: Tensor, placement: Placement) -> dict[str, Tensor]:
        batch = _batch_of(image, placement, record.normalisation)
        return cast(dict[str, Tensor], adapter.detect(batch)[0])

    def detect(image: Tensor, placement: Placement) -> dict[str, Tensor]:
        with traceable_nms(), traceable_rcnn(model):
            return run(image, placement)

    with torch.no_grad():  # some layers measure their inputs when they first run
        run(torch.zeros(record.channels, *record.size), place(record.size, record.size, "stretch"))
    return detect


@contextmanager
def topk_as_in_onnx() -> Iterator[None]:
    """Let top-k take the first of equal values. torch's own takes any of them.

    An untrained RT-DETR chooses its queries among equal scores, and no output shows that tie.
    """
    with patch.object(torch, "topk", _stable_topk), patch.object(Tensor, "topk", _stable_topk):
        yield


def _stable_topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _batch_of(image: Tensor, placement: Placement, given: Normalisation | None) -> DetectionBatch:
    """Make a batch of one unlabelled image.

    In a trace the size of its content is a symbol, so a DETR's pixel mask follows each image.
    """
    height, width = placement.content.tolist()
    geometry = Geometry(placement.size, placement.canvas, (height, width))
    record = SampleRecord(labelled=False, geometry=geometry)
    batch = DetectionBatch(
        image[None],
        torch.zeros(1, 1, 4),
        torch.tensor([[-1]]),
        torch.tensor([[False]]),
        extras={},
        meta={},
        ids=[None],
        original_sizes=placement.original[None],
        labelled=torch.tensor([False]),
        changes={},
        origins=BatchRecords([record]),
    )
    batch.normalisation = record.normalisation = given
    return batch
