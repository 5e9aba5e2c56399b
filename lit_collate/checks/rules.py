"""Running the rules on a batch, and the rules that need counts over many samples."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from lit_collate.checks.expectations import Expectations
from lit_collate.checks.model_rules import input_problems, size_problems
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.sample_rules import fitting_formats, image_problems, target_problems
from lit_collate.checks.shape_rules import shape_problems
from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import BatchView, SampleView
from lit_collate.io.index.findings import NO_BOXES
from lit_collate.problems import Code, Problem, plural
from lit_collate.structures.box_problems import FORMAT_CAUSES
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.normalisation import channel_range, is_flat
from lit_collate.structures.pixels import is_channels_last
from lit_collate.structures.types import BoxFormat

BOXES_LOST = Code(
    "boxes-lost",
    "error",
    meaning="At least half of the boxes were dropped as invalid. With fastai's `BBoxBlock`, an "
    "item transform inverts boxes or loses a fifth of them.",
    fix="Check `box_format`, and resize boxes with their image. In fastai, use `SafeBBoxBlock`.",
)
IMAGE_FLAT = Code(
    "image-flat",
    "error or warning",
    meaning="Images have almost no contrast.",
    fix="Look for a failed read, or for pixels that were divided by 255 twice. Stretch 16-bit "
    "images to their whole range.",
)

_ENOUGH_TO_TELL = 3


def check_batch(
    batch: object,
    num_classes: int | None = None,
    size: SizeLike | None = None,
    *,
    first_label: int = 1,
    box_format: BoxFormat | None = None,
    ignore: Collection[str] = (),
) -> list[Problem]:
    """Find what is wrong with a batch, as one `Problem` per fault. The batch is not changed.

    It takes the batches of this library, torchvision, fastai, Hugging Face and YOLO, and padded
    ones. What it cannot read is a problem too, with the code ``not-checked``. A batch of
    plain numbers or text is not checked, and gives no problem.

    Args:
        batch: as a loader gives it.
        num_classes: one more than the highest label that the model takes.
        size: the size that images must have.
        first_label: the lowest label that is a class.
        box_format: how the boxes are given. None is the form's own convention, or else ``xyxy``.
        ignore: the codes of problems that are intended.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> target = {"boxes": torch.tensor([[50.0, 40, 20, 10]]), "labels": torch.tensor([1])}
        >>> batch = [torch.rand(3, 80, 80)], [target]
        >>> [problem.code for problem in lc.check_batch(batch)]
        ['box-inverted']
        >>> lc.check_batch(batch, box_format="xywh")
        []
    """
    options = CheckOptions.of(num_classes, size, first_label, box_format, ignore)
    view, counts = inspect_batch(batch, box_format), BatchCounts()
    counts.add(view)
    problems = options.select(find_problems(view, Expectations.of(options)))
    if not has_error(problems):
        problems += options.select(counts.problems())
    return [problem for problem in problems if problem.cause != "plain data"]


def find_problems(batch: BatchView, expected: Expectations) -> list[Problem]:
    """Run the rules on each sample, and report each code once, with its first sample."""
    if batch.first_label is not None:
        expected = replace(expected, first_label=batch.first_label)
    formats = fitting_formats(batch.samples)
    by_code = {problem.code: [problem] for problem in batch.problems}
    for sample in batch.samples:
        of_target = list(target_problems(sample, expected, formats))
        for problem in (
            *sample.problems,
            *image_problems(sample, expected),
            *of_target,
            *shape_problems(sample, expected, not has_error([*sample.problems, *of_target])),
            *input_problems(sample, expected, batch.converts_images),
        ):
            by_code.setdefault(problem.code, []).append(problem)
    if any(problem.cause in FORMAT_CAUSES for problem in by_code.get("box-inverted", ())):
        by_code.pop("box-empty", None)  # a wrong format makes some boxes look flat, too
    problems = [_merge(problems, len(batch.samples)) for problems in by_code.values()]
    return problems + list(size_problems(batch, expected))


def has_error(problems: list[Problem]) -> bool:
    return any(problem.severity == "error" for problem in problems)


def _merge(problems: list[Problem], batch_size: int) -> Problem:
    first, count = problems[0], len({problem.sample for problem in problems})
    if count == 1:
        return first
    message = f"{first.message}\n{count} of the batch's {batch_size} samples have this."
    return replace(first, message=message, count=count)


@dataclass
class BatchCounts:
    """Counts of what was checked, over one batch or several."""

    images: int = 0
    labelled: int = 0
    """The images that are labelled for detection, with or without objects."""
    boxes: int = 0
    changes: Counter[str] = field(default_factory=Counter)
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
        self.changes.update(batch.changes)

    @property
    def has_one_blank_image(self) -> bool:
        """Whether all that was seen is one blank image, which valid data may have too."""
        return self.images == 1 and not self.has_contrast and not self.widest_range

    def problems(self) -> list[Problem]:
        invalid = self.changes["invalid"]
        if invalid >= max(_ENOUGH_TO_TELL, self.boxes):
            message = (
                f'on_bad_box="drop" removed {invalid} of {invalid + self.boxes} boxes. Most likely '
                "box_format= is wrong, or the images were resized without their boxes."
            )
            return [BOXES_LOST.error(message)]
        problems = []
        if self.labelled and not self.boxes:
            message = (
                f"no box in any of the {plural(self.labelled, 'image')} checked. Unless they are "
                'all background, check that the annotations are found and returned under "boxes".'
            )
            problems.append(NO_BOXES.warning(message))
        if self.images and not self.has_contrast and not self.has_one_blank_image:
            problems.append(self._flat_images())
        return problems

    def _flat_images(self) -> Problem:
        images = plural(self.images, "image")
        if self.widest_range:
            return IMAGE_FLAT.error(
                f"pixels differ by at most {self.widest_range:.2g} in the {images} checked. Most "
                "likely they were divided by 255 twice: ToTensor and ToDtype(scale=True) do it."
            )
        return IMAGE_FLAT.warning(
            f"each of the {images} checked is of one colour. Look for a failed read, or floats in "
            "0..1 that were cast to integers."
        )

    def _add_pixels(self, sample: SampleView) -> None:
        image = sample.image
        if image.ndim != 3 or not image.numel():  # another rule names that
            self.has_contrast = True
            return
        if is_channels_last(tuple(image.shape)):
            image = image.permute(2, 0, 1)
        self.has_contrast = not is_flat(image)
        self.widest_range = max(self.widest_range, channel_range(image))
