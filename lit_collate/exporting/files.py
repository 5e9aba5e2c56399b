"""Write a graph as an ONNX or a ``.pt2`` file, and run such a file."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from lit_collate.exporting import nms
from lit_collate.exporting.graph import ExportGraph
from lit_collate.exporting.rcnn import roi_align_in_torch
from lit_collate.problems import import_extra
from lit_collate.structures.torch_private import IS_ALL_TRUE

SUFFIXES = (".onnx", ".pt2")

Run = Callable[[np.ndarray], dict[str, np.ndarray]]
"""Gives an exported model's outputs for a uint8 RGB image of ``(H, W, 3)``."""

_MIN_SCORE = "min_score"
"""The name of the graph's buffer, and so of the constant in both kinds of file."""
_ANY_SIZE = ({0: Dim("height", min=1), 1: Dim("width", min=1)},)
_IN_TORCH_ALONE = {
    nms.OPERATION: nms.nms_in_torch,
    torch.ops.torchvision.nms.default: nms.nms_in_torch,
    torch.ops.torchvision.roi_align.default: roi_align_in_torch,
}


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' remarks on their own work, and the graph that they print on a failure."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


@_quiet()
def write(graph: ExportGraph, path: Path, metadata: Mapping[str, str]) -> None:
    """Write one file, in the format that its suffix names. The graph's weights are frozen."""
    graph.requires_grad_(False)  # or a loaded .pt2 would track gradients
    example = torch.zeros((37, 53, 3), dtype=torch.uint8)
    padding = patch.object(GeneralizedRCNNTransform, "batch_images", staticmethod(_padded))
    with torch.no_grad(), padding:
        program = torch.export.export(graph, (example,), dynamic_shapes=_ANY_SIZE, strict=False)
    nms.stop_nms_early(program.graph_module)
    if path.suffix.lower() == ".onnx":
        _write_onnx(program, path, metadata)
    else:
        _write_pt2(program, path, metadata)


@_quiet()
def load(path: Path, min_score: float | None = None) -> Run:
    """Load a written file. ``min_score`` replaces the file's own, in the loaded copy only."""
    return (_load_onnx if path.suffix.lower() == ".onnx" else _load_pt2)(path, min_score)


def _padded(images: list[Tensor], size_divisible: int = 32) -> Tensor:
    """Batch images as torchvision does. Its own copy becomes a scatter, which is slow."""
    sides = (max(image.shape[axis] for image in images) for axis in (1, 2))
    height, width = (side + -side % size_divisible for side in sides)
    margins = [(0, width - image.shape[2], 0, height - image.shape[1]) for image in images]
    return torch.stack(list(map(F.pad, images, margins)))


def _write_onnx(program: ExportedProgram, path: Path, metadata: Mapping[str, str]) -> None:
    import_extra("onnxscript", "onnx")
    for check in program.graph.find_nodes(op="call_function", target=IS_ALL_TRUE):
        check.target = torch.ops.aten.all.default  # D-FINE has one, and the exporter lacks it
    program.graph_module.recompile()
    names = program.call_spec.out_spec.context
    exported = torch.onnx.export(
        program,
        output_names=names,
        dynamic_shapes=_ANY_SIZE,
        optimize=False,
        verbose=False,
        custom_translation_table={nms.OPERATION: nms.nms_in_onnx},
    )
    assert exported is not None
    graph = exported.model.graph
    # While it is an input, the optimiser does not merge it with another constant of its value.
    graph.inputs.append(graph.initializers[_MIN_SCORE])
    exported.optimize()
    graph.inputs.pop()
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    exported.model.metadata_props.update(metadata)
    exported.save(path, external_data=False)


def _load_onnx(path: Path, min_score: float | None) -> Run:
    onnx, runtime = import_extra("onnx", "onnx"), import_extra("onnxruntime", "onnx")
    model = onnx.load(path, format="protobuf")
    if min_score is not None:
        constant = next(one for one in model.graph.initializer if one.name == _MIN_SCORE)
        constant.CopyFrom(onnx.numpy_helper.from_array(np.array(min_score, "f"), _MIN_SCORE))
    session = runtime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(names, {"image": image})))


def _write_pt2(program: ExportedProgram, path: Path, metadata: Mapping[str, str]) -> None:
    program = program.run_decompositions(_IN_TORCH_ALONE)
    modules = program.graph_module.modules()  # the body of a loop is a graph of its own
    nodes = [node for one in modules if isinstance(one, fx.GraphModule) for node in one.graph.nodes]
    for node in nodes:
        node.meta.pop("stack_trace", None)
    used = free_symbols([node.meta.get("val") for node in nodes])
    for symbol in program.range_constraints.keys() - used:
        del program.range_constraints[symbol]  # or loading the file would warn of it
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=dict(metadata))


def _load_pt2(path: Path, min_score: float | None) -> Run:
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    if min_score is not None:
        setattr(module, _MIN_SCORE, torch.tensor(min_score, dtype=torch.float32))

    def run(image: np.ndarray) -> dict[str, np.ndarray]:
        return {name: rows.numpy() for name, rows in module(torch.tensor(image)).items()}

    return run
