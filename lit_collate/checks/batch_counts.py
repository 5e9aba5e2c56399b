"""The rules that no single sample can decide."""

from dataclasses import dataclass

from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.problems.codes import Code, Problem, make_problem
from lit_collate.problems.messages import plural
from lit_collate.structures.normalisation import channel_range, is_flat
from lit_collate.structures.pixels import is_channels_last

NO_BOXES = Code(
    "no-boxes",
    "error or warning",
    meaning="Every checked batch was empty, or a training image is unlabelled.",
    fix="TODO",
)
BOXES_LOST = Code(
    "boxes-lost",
    "warning",
    meaning="Half of the boxes or more were dropped or clipped; or, with fastai's `BBoxBlock`, an "
    "item transform flips them or loses a fifth.",
    fix="TODO",
)
IMAGE_FLAT = Code(
    "image-flat",
    "warning",
    meaning="Images have almost no contrast.",
    fix="TODO",
)

_ENOUGH_TO_TELL = 3
_NOT_LOST = ("clipped", "crowd", "none")


@dataclass
class BatchCounts:
    """What was checked, over one batch or several."""

    images: int = 0
    labelled: int = 0
    """The images that are labelled for detection, with or without objects."""
    boxes: int = 0
    lost: int = 0
    clipped: int = 0
    has_contrast: bool = False
    widest_range: float = 0.0

    def add(self, batch: BatchView) -> None:
        for sample in batch.samples:
            self.images += 1
            if (boxes := sample.box_numbers()) is not None:
                self.labelled += 1
                self.boxes += len(boxes)
            if not self.has_contrast:
                self._add_pixels(sample)
        self.lost += sum(n for kind, n in batch.changes.items() if kind not in _NOT_LOST)
        self.clipped += batch.changes.get("clipped", 0)

    @property
    def has_one_blank_image(self) -> bool:
        """That happens in sound data, so it proves nothing."""
        return self.images == 1 and not self.has_contrast and not self.widest_range

    def problems(self) -> list[Problem]:
        total, images = self.boxes + self.lost, plural(self.images, "image")
        if self.lost >= max(_ENOUGH_TO_TELL, total / 2):
            return [
                BOXES_LOST.warning(
                    f"{self.lost} of {total} boxes were removed on the way to the batch; "
                    'batch.changes says why. Crop less, or use mode="letterbox".'
                )
            ]
        if self.clipped >= max(_ENOUGH_TO_TELL, total / 2):
            return [
                BOXES_LOST.warning(
                    f"{self.clipped} of {total} boxes poked out of their image and were clipped. Most "
                    "likely the image was resized without its boxes: use SquareResize."
                )
            ]
        problems = []
        if self.labelled and not self.boxes:
            problems.append(
                NO_BOXES.warning(
                    f"no box in any of the {plural(self.labelled, 'image')} checked. Unless they are "
                    'all background, check that the annotations are found and returned under "boxes".'
                )
            )
        if self.images and not self.has_contrast and not self.has_one_blank_image:
            cause = "faint" if self.widest_range else "blank"
            problems.append(
                make_problem("image-flat", cause, images=images, span=self.widest_range)
            )
        return problems

    def _add_pixels(self, sample: SampleView) -> None:
        image = sample.image
        if image.ndim != 3 or not image.numel():  # another rule names that
            self.has_contrast = True
            return
        if is_channels_last(tuple(image.shape)):
            image = image.permute(2, 0, 1)
        self.has_contrast = not is_flat(image)
        self.widest_range = max(self.widest_range, channel_range(image))
