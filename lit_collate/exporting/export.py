"""Export a model: refuse what a file cannot hold, write the file, and check it."""

import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import cast

from torch import nn

from lit_collate.exporting import files
from lit_collate.exporting.checking import ExportCheck, Images
from lit_collate.exporting.comparison import Finder
from lit_collate.exporting.families import topk_as_in_onnx, traceable_detect
from lit_collate.exporting.graph import ExportGraph
from lit_collate.exporting.source import CANNOT_EXPORT, Exportable, ExportSource, copy_of
from lit_collate.io.output import check_output, writing
from lit_collate.models.predictions import evaluating, with_cap_for
from lit_collate.models.training_record import TrainingRecord
from lit_collate.problems import INVALID_ARGUMENT, import_extra
from lit_collate.structures.geometry import SizeLike, as_size
from lit_collate.structures.tiling import Tile, check_tile
from lit_collate.structures.torch_private import uncompiled
from lit_collate.structures.types import MIN_SCORE

_VERSION_KEY, _VERSION = "lit_collate_export", 1
ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_TRACEABLE = (
    "Its code must be made of tensor operations that torch.export can trace, with no branch or "
    "loop on a tensor's values."
)
_WITHOUT_RECT = (
    "With rect=True that includes the size of its input. Try rect=False (--no-rect) for a file "
    "that pads every image to one size, as predict(..., rect=False) does."
)


def export(
    model: Exportable,
    path: str | os.PathLike[str],
    images: Images | None = None,
    *,
    min_score: float = MIN_SCORE,
    size: SizeLike | None = None,
    tile: Tile = "auto",
    rect: bool | None = None,
) -> Path:
    """Write a detector as one file that runs without this library, and return the file's path.

    The file takes ``image``, a uint8 RGB array of ``(H, W, 3)`` and of any size, and resizes and
    normalises it as in training. It gives ``boxes`` in that image's pixels, ``labels`` and
    ``scores``, best first, and the model's ``masks``, ``keypoints`` or ``corners``. Its metadata
    has the names of the labels, as ``classes``.

    The file is run beside ``predict``, and is kept only if both find the same objects. It works in
    float32 on the CPU. The model itself is not changed.

    Args:
        model: a `DetectionModule`, or a learner from ``detection_learner``.
        path: ends in ``.onnx``, which needs the extra ``onnx``, or in ``.pt2``. Only an earlier
            export is replaced.
        images: to check the file on, in any form that ``predict`` takes. Generated images of
            several shapes are always used too.
        min_score: the lowest score that the file keeps.
        size: the size to which the file resizes images. None is that of training.
        tile: a file cannot cut images into tiles, so a model that was trained on tiles is refused.
            False exports it for one tile, or one whole image, at a time.
        rect: whether the file gives each image a canvas that fits it. None is as in training.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> model = lc.DetectionModule(lc.build_detector("fcos_tiny", num_classes=2, size=64))
        >>> detector = torch.export.load(lc.export(model, "detector.pt2")).module()
        >>> list(detector(torch.zeros(60, 80, 3, dtype=torch.uint8)))
        ['boxes', 'labels', 'scores']
    """
    with exporting(model, path, images, min_score, size, tile, rect):
        return Path(path).expanduser()


def check_path(path: str | os.PathLike[str]) -> None:
    """Refuse a path that `export` cannot write, or whose format lacks its packages."""
    suffix = Path(path).suffix.lower()
    if suffix not in files.SUFFIXES:
        raise INVALID_ARGUMENT.exception(
            f"{path} must end in {' or '.join(files.SUFFIXES)}, which chooses the format."
        )
    for package in ONNX_PACKAGES if suffix == ".onnx" else ():
        import_extra(package, "onnx", install=" ".join(ONNX_PACKAGES))
    check_output(path, is_own=_is_export)


@contextmanager
def exporting(
    model: Exportable,
    path: str | os.PathLike[str],
    images: Images | None,
    min_score: float,
    size: SizeLike | None,
    tile: Tile,
    rect: bool | None,
) -> Iterator[tuple[Finder, Finder]]:
    """Do as `export` does, and give ``predict`` and the checked file, for further checks.

    The file gets its place only if the block ends well.
    """
    if isinstance(model, nn.Module):
        model = cast(Exportable, uncompiled(model))
    if not isinstance(model, Exportable):
        raise INVALID_ARGUMENT.exception(
            f"export takes a DetectionModule or a learner from detection_learner, not a "
            f"{type(model).__name__}. Wrap a detector as DetectionModule(detector), and open a "
            "checkpoint with DetectionModule.load_from_checkpoint.",
            kind=TypeError,
        )
    if not isinstance(min_score, Real) or not 0 <= min_score <= 1:
        raise INVALID_ARGUMENT.exception(f"min_score={min_score!r} must be a number in 0..1.")
    check_path(path)
    with model.export_source() as lent, evaluating(lent.model):
        source = lent._replace(record=_record_to_export(lent.record, size, tile, rect))
        options = {"size": size, "tile": None if tile == "auto" else tile, "rect": rect}
        check = ExportCheck(source, images, {k: v for k, v in options.items() if v is not None})
        check.check_source()
        with writing(path, is_own=_is_export) as hidden:
            with _refusing_untraceable(source, hidden.suffix):
                graph = _graph(source, min_score)
                check.check_graph(graph)
                files.write(graph, hidden, _metadata(source.record, min_score))
                at_any_score, as_written = files.load(hidden, min_score=0), files.load(hidden)
                with topk_as_in_onnx() if hidden.suffix.lower() == ".onnx" else nullcontext():
                    check.check_file(at_any_score, as_written, min_score)
            yield partial(check.predict, min_score=min_score), as_written


def _is_export(path: Path) -> bool:
    """Both formats hold the keys of their metadata as plain text."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_VERSION_KEY.encode()) >= 0


def _record_to_export(
    record: TrainingRecord, size: SizeLike | None, tile: Tile, rect: bool | None
) -> TrainingRecord:
    check_tile(tile)
    if record.has_transform:
        raise CANNOT_EXPORT.exception(
            "The model was trained with val_transforms, which are Python code that a file cannot "
            "hold. Train with the data module's size=, mode=, mean= and std= in their place, or "
            "move them into the model."
        )
    if side := record.tile_side if tile == "auto" else tile:
        raise CANNOT_EXPORT.exception(
            f"The model sees large images in tiles of {side} px, and an exported file cannot cut "
            "and merge tiles. Pass tile=False (--tile off) for a file that takes one tile, or one "
            "whole image, at a time."
        )
    if record.channels not in (1, 3):
        raise CANNOT_EXPORT.exception(
            f"The model takes images of {record.channels} channels, and an exported file takes "
            "RGB. Keep the checkpoint, and use predict."
        )
    if size is None and record.size is None:
        raise CANNOT_EXPORT.exception(
            "The model takes each image at its own size, and an exported file resizes all images "
            "to one. Pass that as size=, as you can to predict."
        )
    size, rect = (
        record.size if size is None else as_size(size),
        record.rect if rect is None else rect,
    )
    return replace(record, size=size, tile_side=None, rect=rect)


def _metadata(record: TrainingRecord, min_score: float) -> dict[str, str]:
    values = {
        _VERSION_KEY: _VERSION,
        "classes": record.classes and list(record.classes.names),
        "size": record.size,
        "rect": record.rect,
        "min_score": float(min_score),
    }
    return {key: json.dumps(value) for key, value in values.items()}


def _graph(source: ExportSource, min_score: float) -> ExportGraph:
    """Build the graph on a copy of the model, since a trace may leave its own tensors in one."""
    model, adapter = copy_of(source.model, source.adapter)
    adapter = with_cap_for(adapter, source.record.most_objects)
    detect = traceable_detect(model, adapter, source.record)
    return ExportGraph(
        model,
        lambda image, placement: source.relabelled(detect(image, placement)),
        source.record,
        min_score,
        source.first_label,
    )


@contextmanager
def _refusing_untraceable(source: ExportSource, suffix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch and the runtimes raise many types
        if isinstance(error, OSError) or hasattr(error, "code"):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        fix = f"{_TRACEABLE} {_WITHOUT_RECT}" if source.record.rect else _TRACEABLE
        raise CANNOT_EXPORT.exception(
            f"This {type(source.model).__name__} cannot be exported to {suffix}: "
            f"{type(cause).__name__}: {reason}. {fix}"
        ) from None
