"""Which models export to which format, and the time per image of predict and of onnxruntime.

Only DETR has trained weights, which are downloaded. To time a model of your own, give its
checkpoint.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision.models import get_model

import lit_collate as lc
from benchmarks.timing import median_seconds, table
from lit_collate.exporting.files import SUFFIXES
from lit_collate.models.adapters.hugging_face import CONVENTIONS
from lit_collate.problems import CodedError

SIZE, CLASSES = 320, 4
_BUILT = (
    "fcos_tiny",
    "fcos_resnet18",
    "maskrcnn_resnet18",
    "keypointrcnn_resnet18",
    "ssdlite",
    "fcos",
    "retinanet",
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn",
    "maskrcnn",
    "keypointrcnn",
)
_STOCK = (
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "fasterrcnn_resnet50_fpn_v2",
    "maskrcnn_resnet50_fpn_v2",
    "retinanet_resnet50_fpn_v2",
    "ssd300_vgg16",
)


def stock(name: str) -> nn.Module:
    """One of torchvision's models as it comes, with its own resize."""
    sides = {} if name.startswith("ssd") else {"min_size": 400}
    return get_model(name, weights=None, weights_backbone=None, num_classes=CLASSES, **sides)


def hugging_face(model_type: str) -> nn.Module:
    models = transformers.AutoModelForObjectDetection
    if model_type == "detr":
        return models.from_pretrained("facebook/detr-resnet-50")
    return models.from_config(transformers.CONFIG_MAPPING[model_type](num_labels=CLASSES - 1))


MODELS: dict[str, Callable[[], nn.Module]] = {
    **{name: partial(lc.build_detector, name, CLASSES, SIZE) for name in _BUILT},
    **{name: partial(stock, name) for name in _STOCK},
    **{name: partial(hugging_face, name) for name in CONVENTIONS},
}


def outcome(module: lc.DetectionModule, path: Path, image: np.ndarray, size: int | None) -> str:
    try:
        lc.export(module, path, image, size=size)
    except CodedError as error:
        return f"refused: {error}"
    return "exported and checked"


def milliseconds(
    module: lc.DetectionModule, path: Path, image: np.ndarray, size: int | None, rounds: int
) -> list[str]:
    """Time both from the pixels to the detections, with the same number of threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that wait busily would slow the run of predict that comes next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    jobs = {
        "predict": lambda: module.predict(image, 0.5, size),
        "onnxruntime": lambda: session.run(None, {"image": image}),
    }
    return [f"{seconds * 1e3:.1f}" for seconds in median_seconds(jobs, rounds).values()]


def row(name: str, image: np.ndarray, rounds: int) -> list[str]:
    torch.manual_seed(0)
    if name in MODELS:
        model: Any = MODELS[name]()
        module, size = lc.DetectionModule(model), SIZE
        if not len(module.predict(image, 0, size)["boxes"]):
            model.score_thresh = 0  # or the check would have no detection to compare
    else:
        module, size = lc.DetectionModule.load_from_checkpoint(name, map_location="cpu"), None
    with tempfile.TemporaryDirectory() as scratch:
        stem = Path(scratch, "model")
        outcomes = [outcome(module, stem.with_suffix(one), image, size) for one in SUFFIXES]
        onnx = stem.with_suffix(".onnx")
        times = milliseconds(module, onnx, image, size, rounds) if onnx.exists() else ["", ""]
    return [name, *outcomes, *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=MODELS, help=f"checkpoints, or any of {', '.join(MODELS)}"
    )
    parser.add_argument("--image", type=Path, help="default: 640 x 480 px of noise")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    image = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    if args.image:
        image = np.array(Image.open(args.image).convert("RGB"))
    print(f"An image of {image.shape[1]} x {image.shape[0]} px. Threads: {torch.get_num_threads()}")
    header = ("Model", *SUFFIXES, "predict, ms", "onnxruntime, ms")
    table(header, (row(name, image, args.rounds) for name in args.models))


if __name__ == "__main__":
    main()
