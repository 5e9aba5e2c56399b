"""Run an exported file beside ``predict``, and refuse it if the two find other objects."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.func import functional_call

from lit_collate.evaluation.predict import predict
from lit_collate.exporting.comparison import Finder, Found, Outcome, compare, with_noise
from lit_collate.exporting.graph import ExportGraph
from lit_collate.exporting.source import ExportSource
from lit_collate.io.image_inputs import (
    FolderImages,
    ImageLike,
    InputImage,
    open_image_input,
    several_images,
)
from lit_collate.models.adapters.base import AnyBatch
from lit_collate.models.predictions import checked_detections, with_names
from lit_collate.problems import INVALID_ARGUMENT, Code
from lit_collate.structures.batch import DetectionBatch
from lit_collate.structures.carrier import COLUMNS
from lit_collate.structures.fields import SHAPE_FIELDS
from lit_collate.structures.geometry import Size
from lit_collate.structures.pixels import as_float
from lit_collate.structures.targets import Detections, Prediction
from lit_collate.structures.types import MapDataset

EXPORT_DIFFERS = Code(
    "export-differs",
    "error",
    meaning="The exported model finds other objects than `predict` does, so no file was written. "
    "A file holds the detector, and not what a subclass, a hook or a callback adds around it.",
    fix="Move such code into the detector, or export without it and apply it to the outputs.",
)

Images = ImageLike | Iterable[ImageLike | InputImage] | MapDataset

_SHAPES = ((0.7, 1.0), (1.9, 1.3), (0.4, 0.55), (0.9, 2.3))
"""The heights and widths of the generated images, relative to the canvas."""
_PIXEL_ERROR = 0.02
"""How far a pixel of the canvas may be off, as a share of the range of its pixels."""
_GIVEN_TRIALS = 4
_LONGEST_TRIAL = 1024
"""A trial may have a hundred masks, and each is as large as its image."""


class ExportCheck:
    """The check of one export.

    A model may find nothing above ``min_score``. So a few images, the trials, are compared at any
    score. They are the first of the given ``images``, and generated ones. ``options`` are for
    the source's ``predict``.
    """

    def __init__(
        self, source: ExportSource, images: Images | None, options: Mapping[str, object]
    ) -> None:
        self._source, self._options = source, options
        given = iter(()) if images is None else open_as_rgb(images)
        first = list(itertools.islice(given, _GIVEN_TRIALS))
        if images is not None and not first:
            raise INVALID_ARGUMENT.exception("images= is empty. Pass some, or leave it out.")
        self._canvas = cast(Size, source.record.size)
        self._generated = list(_generated(self._canvas))
        self._trials = [*map(_thinned, first), *self._generated]
        self._images = itertools.chain(first or self._trials[:1], given)

    def predict(self, image: np.ndarray, min_score: float) -> Found:
        """Run the user's own ``predict``, which a subclass may have changed."""
        given = Image.fromarray(image)
        try:
            with torch.compiler.set_stance("force_eager"):  # compiling takes longer than exporting
                found = self._source.predict(given, min_score=min_score, **self._options)
            self._check_names(cast(Detections, found))
            return _arrays(found)
        except (TypeError, KeyError, AttributeError) as error:
            raise EXPORT_DIFFERS.exception(
                f"A file is checked against predict, which failed with {error!r}. A subclass's "
                "predict must take min_score=, and give a dict of boxes, labels and scores."
            ) from error

    def _check_names(self, found: Detections) -> None:
        classes = self._source.record.classes
        if classes is None or "names" not in found:
            return
        named = cast(Detections, with_names(found, classes.names))
        for given, own in zip(found["names"], named["names"]):
            if given != own:
                raise EXPORT_DIFFERS.exception(
                    f"predict gives the name {given!r} where the file would give {own!r}. Rename "
                    "the model's classes, and leave the names that predict gives as they are."
                )

    def check_source(self) -> None:
        """Refuse, before the slow work, a ``predict`` that does more than run the detector."""
        for image in self._trials:
            self._check_nothing_is_added(image)

    def check_graph(self, graph: ExportGraph) -> None:
        """Compare the steps around the detector, whatever it finds.

        The trials may not bring out every class, score and size, or anything at all. So the
        detector gives made-up detections of all kinds here, and notes the pixels that it gets.
        """

        def run_graph(image: np.ndarray) -> Found:
            any_score = {"min_score": torch.zeros(())}
            return _arrays(functional_call(graph, any_score, torch.tensor(image)))

        with self._making_up_detections() as canvases:
            self.predict(self._generated[0], 0)
            if not canvases:  # a subclass may call the model without its adapter
                return
            for image in self._generated:
                outcome = compare(partial(self.predict, min_score=0), run_graph, image, None)
                if difference := outcome.difference or _pixel_difference(*canvases[-2:]):
                    raise _adds_something(difference)

    @contextmanager
    def _making_up_detections(self) -> Iterator[list[Tensor]]:
        """Replace the adapter's ``detect``, and list the canvases that it is given."""
        adapter, classes = self._source.adapter, self._source.record.classes
        first, canvases = self._source.first_label, []
        labels = range(first, adapter.num_classes or (len(classes) if classes else first + 1))

        def detect(_: object, batch: AnyBatch) -> list[Prediction]:
            canvases.append(batch.images[0] if isinstance(batch, DetectionBatch) else batch[0][0])
            return [_made_up(labels, self._canvas)]

        with patch.object(type(adapter), "detect", detect, create=True):
            yield canvases

    def _check_nothing_is_added(self, image: np.ndarray) -> None:
        own = partial(self.predict, min_score=0)
        if difference := compare(own, self._run_detector, image, None).difference:
            raise _adds_something(difference)

    def check_file(self, at_any_score: Finder, as_written: Finder, min_score: float) -> None:
        own = partial(self.predict, min_score=0)
        if not self._count_same(at_any_score, self._trials, 0):
            for image in self._trials:  # ties may swap some detections, but not all
                if difference := compare(own, at_any_score, image, None).difference:
                    raise _file_differs(image, difference)
        self._count_same(as_written, self._images, min_score)

    def _count_same(self, file: Finder, images: Iterable[np.ndarray], min_score: float) -> int:
        own, same = partial(self.predict, min_score=min_score), 0
        for image in images:
            outcome = compare(own, file, image, min_score)
            if outcome.difference and not self._is_from_padding(
                own, file, image, outcome, min_score
            ):
                raise _file_differs(image, outcome.difference)
            same += outcome.same
        return same

    def _is_from_padding(
        self, own: Finder, file: Finder, image: np.ndarray, outcome: Outcome, min_score: float
    ) -> bool:
        """Whether most detections agree, and all do once the image has the canvas's shape.

        An R-CNN's proposals in the flat padding are tied, and no noise reaches them.
        """
        if 2 * outcome.same <= len(own(image)["boxes"]):
            return False
        height, width = self._canvas
        filling = np.array(Image.fromarray(image).resize((2 * width, 2 * height)))
        again = compare(own, file, filling, min_score)
        return again.same > 0 and not again.difference

    def _run_detector(self, image: np.ndarray) -> Found:
        source, normalisation = self._source, self._source.record.normalisation
        # The collate would refuse three means for a grey image, which fastai's Normalize takes.
        record = replace(source.record, normalisation=None)

        def detect(batch: DetectionBatch) -> list[Prediction]:
            batch.normalisation = batch.origins[0].normalisation = normalisation
            given, most_objects = batch.to(torch.float32), record.most_objects
            found = checked_detections(source.adapter, given, source.first_label, most_objects)
            return [cast(Prediction, source.relabelled(one)) for one in found]

        with torch.compiler.set_stance("force_eager"):
            return _arrays(predict(detect, record, Image.fromarray(image), 0))


def _adds_something(difference: str) -> Exception:
    return EXPORT_DIFFERS.exception(
        "predict does more than resize, normalise and run the detector, or it draws random "
        f"numbers: {difference}. Move what a subclass's forward or predict, a hook or a callback "
        "adds into the detector, or export without it."
    )


def _file_differs(image: np.ndarray, difference: str) -> Exception:
    return EXPORT_DIFFERS.exception(
        f"On an image of {image.shape[1]} x {image.shape[0]} px, {difference}. No file was "
        "written. Try the other format, and remove any code of the detector that does not run in "
        "a trace."
    )


def _pixel_difference(expected: Tensor, found: Tensor) -> str | None:
    limit = _PIXEL_ERROR * (found.max() - found.min())
    is_same = expected.shape == found.shape and (expected - found).abs().max() <= limit
    return None if is_same else "it gives the detector other pixels than the export does"


def open_as_rgb(images: Images) -> Iterator[np.ndarray]:
    """Open images as an exported file takes them: upright, whole, and as uint8 ``(H, W, 3)``."""
    several = several_images(images)
    if isinstance(several, FolderImages):
        several = several.opened(None, "letterbox")
    for image in [cast(ImageLike, images)] if several is None else several:
        pixels = open_image_input(image).pixels
        if pixels.dtype != torch.uint8:
            pixels = (as_float(pixels) * 255).round().clamp(0, 255).byte()
        pixels = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
        yield pixels.permute(1, 2, 0).contiguous().numpy()


def _generated(canvas: Size) -> Iterator[np.ndarray]:
    """Draw shapes on images that are wider, taller, smaller and larger than the canvas."""
    rng = np.random.default_rng(0)
    for shape in _SHAPES:
        height, width = np.ceil(np.multiply(shape, canvas)).astype(int).tolist()
        patches = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
        image = patches.resize((width, height), Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(image)
        for draw in (pen.ellipse, pen.rectangle) * 4:
            start, sides = rng.uniform(0, 0.8, 2), rng.uniform(0.1, 0.4, 2)
            box = np.stack([start, start + sides]) * (width, height)
            draw(box.ravel().tolist(), tuple(rng.integers(0, 256, 3).tolist()))
        yield _thinned(with_noise(np.asarray(image), 12, rng))  # noise shows a wrong filter


def _made_up(labels: range, canvas: Size) -> Prediction:
    """Draw detections of every label, and of all scores and sizes."""
    rng, count = np.random.default_rng(0), max(200, len(labels))
    sides = np.exp(rng.uniform(-5, 0, (count, 2)))
    starts = rng.uniform(0, 1 - sides)
    return {
        "boxes": torch.tensor(np.hstack([starts, starts + sides]) * (canvas[::-1] * 2)).float(),
        "labels": torch.tensor(np.resize(labels, count)),
        "scores": torch.tensor(rng.uniform(0, 1, count)).float(),
    }


def _thinned(image: np.ndarray) -> np.ndarray:
    step = math.ceil(max(image.shape) / _LONGEST_TRIAL)
    return np.ascontiguousarray(image[::step, ::step])


def _arrays(result: object) -> Found:
    found = cast(Mapping[str, object], result)
    names = (*COLUMNS, *(name for name in SHAPE_FIELDS if name in found))
    return {name: np.asarray(found[name]) for name in names}
