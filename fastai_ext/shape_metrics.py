"""The mAP of masks, keypoints and rotated boxes, as columns of a Learner's table."""

import copy
from collections.abc import Sequence
from contextlib import suppress

from fastai.learner import Learner, Metric

from fastai_ext.batches import from_fastai, is_distributed
from fastai_ext.fields import find_fields
from fastai_ext.loader import DetectionDL
from fastai_ext.results import original_results
from lit_collate.checks.box_search import MAX_SEARCHED
from lit_collate.evaluation.metrics.base import checked_sigmas
from lit_collate.evaluation.shape_scores import SHAPE_SCORES, ShapeScores, scored_shapes
from lit_collate.inputs.seeding import seeded
from lit_collate.io.parallel import spread_positions
from lit_collate.models.adapters import BuiltInAdapter
from lit_collate.models.predictions import evaluating


class ShapeMeanAP(Metric):
    """COCO's mAP of one field, such as ``"masks"``. It is blank where one side lacks the field."""

    def __init__(
        self,
        field: str,
        num_classes: int,
        max_detections: int | None,
        sigmas: Sequence[float] | None,
    ) -> None:
        self.field, self.num_classes, self.max_detections = field, num_classes, max_detections
        self.sigmas, self._sync = checked_sigmas(sigmas), False
        self.reset()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_scores": None}

    @property
    def name(self) -> str:
        return SHAPE_SCORES[self.field][0]

    def reset(self) -> None:
        self._scores: ShapeScores | None = None

    def accumulate(self, learn: Learner) -> None:
        if learn.training:
            return
        if self._scores is None:
            self._scores = ShapeScores(
                self.num_classes, max_detections=self.max_detections, sigmas=self.sigmas
            )
            self._sync = is_distributed(learn.dl)
        self._scores.update(*original_results(learn, to_score=[self.field]))

    @property
    def value(self) -> float | None:
        score = None if self._scores is None else self._scores.compute(self._sync).get(self.name)
        return None if score is None else float(score)


def shapes_to_score(learn: Learner) -> list[str]:
    """Find the shapes that the validation data has and the model gives, by trying one image.

    fastai needs the columns before the first epoch.
    """
    loader = learn.dls.loaders[:2][-1]
    if not isinstance(loader, DetectionDL):
        return []
    with seeded(0):
        position, of_data = _first_with_objects(loader)
        if not of_data:
            return []
        with suppress(Exception):  # training raises it again, with its cause
            return scored_shapes(_shapes_of_model(learn, loader, position), of_data)
    return scored_shapes(SHAPE_SCORES, of_data)


def _first_with_objects(loader: DetectionDL) -> tuple[int, list[str]]:
    """The position of an image that has objects, and their shapes."""
    loader = copy.copy(loader)  # it counts the samples that it skips
    for position in spread_positions(len(loader.dataset), MAX_SEARCHED):
        with suppress(Exception):  # the loader raises it when it gets there
            item = loader.create_item(position)
            if len(item[1]):
                return position, [name for one in find_fields(*item) for name in one.shapes]
    return 0, []


def _shapes_of_model(learn: Learner, loader: DetectionDL, position: int) -> list[str]:
    parts = loader.new(get_idxs=lambda: [position], drop_last=False).one_batch()
    batch = from_fastai(parts[:1], parts[1:], loader).to(next(learn.model.parameters()).device)
    adapter = learn.detector_adapter
    with evaluating(learn.model):
        (found,) = adapter.detect(batch)
    # With nothing found, a user's own model may leave out keys that it gives later.
    is_telling = len(found["boxes"]) or isinstance(adapter, BuiltInAdapter)
    return list(found if is_telling else SHAPE_SCORES)
