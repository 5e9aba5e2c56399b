"""The block to use in place of ``BBoxBlock``, and its transforms."""

from collections.abc import Callable, Mapping

from fastai.data.block import TransformBlock
from fastai.data.core import TfmdLists
from fastai.vision.core import TensorBBox
from fasttransform import Transform
from torch import Tensor, from_numpy

from fastai_ext.batches import size_of, to_pixels, to_unit
from fastai_ext.items import ids_of_repeated_stems
from fastai_ext.loader import DetectionDL
from fastai_ext.weighted import extend_fastai
from lit_collate.inputs.parse import parse_boxes
from lit_collate.problems import SampleRef
from lit_collate.structures.geometry import Size
from lit_collate.structures.record import plain_id


class CreateBoxes(Transform):
    """Make a ``TensorBBox`` of boxes, or of a target dict. The rest of the dict stays with it."""

    repeated_ids: Mapping[str, str] = {}

    def setup(self, items: TfmdLists | None = None, train_setup: bool = False) -> None:
        """Find the files that share a stem. Only here does the block see all splits together."""
        self.repeated_ids = ids_of_repeated_stems(items)

    def __getstate__(self) -> dict[str, object]:
        """Keep the names of the training files out of an exported learner."""
        return {name: value for name, value in vars(self).items() if name != "repeated_ids"}

    def __call__(self, given: object, **kwargs: object) -> Tensor:
        target = dict(given) if isinstance(given, Mapping) else {"boxes": given}
        ref = SampleRef(id=plain_id(target.get("image_id")))
        given = target.pop("boxes", None)
        corners = parse_boxes(given, "xyxy", None, ref)
        if hasattr(given, "canvas_size"):  # BoundingBoxes have a format, which no option overrides
            target["boxes"] = given
        boxes = TensorBBox(from_numpy(corners.copy()))
        boxes.target = target
        return boxes


class ScaleBoxes(Transform):
    """Scale boxes from pixels to -1..1, before any other item transform.

    fastai's own scaler runs only after ``FlipItem`` and ``CropPad``, which expect scaled boxes.
    """

    order, moves_boxes = -1, False

    def __call__(self, item: object, **kwargs: object) -> object:
        return _each_box(item, to_unit)


class UnscaleBoxes(Transform):
    """Scale boxes back to pixels when an item is decoded, before ``BBoxLabeler`` labels them."""

    order, moves_boxes = 1, False

    def __call__(self, item: object, **kwargs: object) -> object:
        return item

    def decode(self, item: object, **kwargs: object) -> object:
        return _each_box(
            item, lambda boxes, size: TensorBBox(to_pixels(boxes, size), img_size=size[::-1])
        )


def _each_box(item: object, change: Callable[[Tensor, Size], Tensor]) -> object:
    if not isinstance(item, tuple):
        return item
    return tuple(
        change(part, size_of(item[0])) if isinstance(part, TensorBBox) else part for part in item
    )


def SafeBBoxBlock() -> TransformBlock:
    """Use in place of ``BBoxBlock``: between ``ImageBlock`` and ``BBoxLblBlock``, with ``n_inp=1``.

    Images with no boxes work anywhere, and boxes stay on their objects through fastai's
    augmentations. Its getter returns ``x1, y1, x2, y2`` rows in pixels, or a dict with those under
    ``"boxes"`` and any of ``difficult``, ``iscrowd``, ``area`` and ``image_id``. Its ``masks``,
    ``keypoints`` and ``corners`` reach the model of a `detection_learner`.
    The options of `DetectionDL`, such as ``box_format``, can be passed to ``dataloaders``.

    Example:
        >>> from fastai.vision.all import BBoxLblBlock, DataBlock, ImageBlock
        >>> import lit_collate as lc
        >>> from fastai_ext import SafeBBoxBlock, SquareResize
        >>> path = lc.generate_shapes("few_shapes", train=8, val=4, test=4)
        >>> block = DataBlock(
        ...     blocks=(ImageBlock, SafeBBoxBlock, BBoxLblBlock),
        ...     n_inp=1,
        ...     get_y=[lambda file: [[8, 8, 40, 30]], lambda file: ["apple"]],
        ...     item_tfms=SquareResize(64),
        ... )
        >>> dls = block.dataloaders(sorted(path.rglob("*.jpg")), bs=4)
        >>> images, boxes, labels = dls.one_batch()
        >>> tuple(boxes.shape)
        (4, 1, 4)
    """
    extend_fastai()
    return TransformBlock(
        type_tfms=CreateBoxes, item_tfms=[ScaleBoxes, UnscaleBoxes], dl_type=DetectionDL
    )
