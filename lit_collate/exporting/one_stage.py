"""Run torchvision's FCOS, RetinaNet and SSD in a way that torch can trace."""

from torch import Tensor

from lit_collate.exporting.graph import Detect
from lit_collate.exporting.nms import traceable_nms
from lit_collate.exporting.resize import Placement
from lit_collate.models.adapters.torchvision import TorchvisionAdapter
from lit_collate.structures.normalisation import Normalisation


def one_stage(adapter: TorchvisionAdapter, normalisation: Normalisation | None) -> Detect:
    """Run all of the model's own code, except its NMS. ``normalisation`` is the data's."""
    undone = normalisation if adapter.traits.undoes_normalisation else None

    def detect(image: Tensor, placement: Placement) -> dict[str, Tensor]:
        with traceable_nms():
            return adapter.detect(([undone.undo(image) if undone else image], []))[0]

    return detect
