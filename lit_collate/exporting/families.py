"""Run a detector of any family on one canvas, in a way that torch can trace."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from lit_collate.exporting.graph import Detect
from lit_collate.exporting.nms import traceable_nms
from lit_collate.exporting.rcnn import traceable_rcnn
from lit_collate.exporting.resize import Placement, place
from lit_collate.models.adapters.base import DetectorAdapter
from lit_collate.models.adapters.hugging_face import HuggingFaceAdapter
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.models.training_record import TrainingRecord
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.geometry import Geometry, Size
from lit_collate.structures.normalisation import Normalisation
from lit_collate.structures.record import BatchRecords, SampleRecord


def traceable_detect(model: nn.Module, adapter: DetectorAdapter, record: TrainingRecord) -> Detect:
    """Give `ExportGraph` its ``detect``. ``model`` holds the adapter's weights."""
    assert record.size is not None
    run = partial(_RUNS.get(type(adapter), _run_own), adapter, record.normalisation)
    with torch.no_grad():  # some layers measure their inputs when they first run
        run(torch.zeros(record.channels, *record.size), place(record.size, record.size, "stretch"))

    def detect(image: Tensor, placement: Placement) -> dict[str, Tensor]:
        with traceable_nms(), traceable_rcnn(model):
            return cast(dict[str, Tensor], run(image, placement))

    return detect


def _run_torchvision(
    adapter: TorchvisionAdapter, given: Normalisation | None, image: Tensor, placement: Placement
) -> Mapping[str, object]:
    undone = given.undo(image) if given and adapter.traits.undoes_normalisation else image
    return adapter.detect(([undone], []))[0]


def _run_hugging_face(
    adapter: HuggingFaceAdapter, given: Normalisation | None, image: Tensor, placement: Placement
) -> Mapping[str, object]:
    """Prepare the inputs as `DetectionBatch.to_detr` does. The mask follows the image's shape."""
    (height, width), content = placement.canvas, placement.content
    mask = (torch.arange(height)[:, None] < content[0]) & (torch.arange(width) < content[1])
    own = Normalisation(*map(tuple, adapter.mean_and_std(given)))
    pixels = own.apply(given.undo(image) if given else image) * mask.float()
    inputs, frame = {"pixel_values": pixels[None]}, placement.canvas
    if adapter.conventions.uses_mask:
        inputs["pixel_mask"], frame = mask.long()[None], cast(Size, content.float().unbind())
    output = adapter.model(**inputs, return_dict=True)
    return adapter.decode(output.logits[0], output.pred_boxes[0], frame)


def _run_own(
    adapter: DetectorAdapter, given: Normalisation | None, image: Tensor, placement: Placement
) -> Mapping[str, object]:
    """Give a user's adapter a batch of one unlabelled image. In a trace its sizes are symbols."""
    content = cast(Size, tuple(placement.content.tolist()))
    record = SampleRecord(
        labelled=False, geometry=Geometry(placement.size, placement.canvas, content)
    )
    record.normalisation = given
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
    batch.normalisation = given
    return adapter.detect(batch)[0]


_RUNS = {TorchvisionAdapter: _run_torchvision, HuggingFaceAdapter: _run_hugging_face}
"""By the adapter's very class: a user's subclass has its own ``detect``."""
