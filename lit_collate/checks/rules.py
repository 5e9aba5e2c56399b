"""Running the rules on a batch."""

from collections.abc import Collection
from dataclasses import replace

from lit_collate.checks.batch_counts import BatchCounts
from lit_collate.checks.expectations import Expectations
from lit_collate.checks.image_rules import image_problems
from lit_collate.checks.model_rules import input_problems, size_problems
from lit_collate.checks.options import CheckOptions
from lit_collate.checks.target_rules import fitting_formats, target_problems
from lit_collate.inputs.batch_forms import inspect_batch
from lit_collate.inputs.batch_view import BatchView
from lit_collate.problems.codes import Problem
from lit_collate.structures.box_problems import FORMAT_CAUSES
from lit_collate.structures.geometry import SizeLike
from lit_collate.structures.types import BoxFormat


def check_batch(
    batch: object,
    num_classes: int | None = None,
    size: SizeLike | None = None,
    *,
    first_label: int = 1,
    box_format: BoxFormat | None = None,
    ignore: Collection[str] = (),
) -> list[Problem]:
    """Everything that is wrong with a batch, one `Problem` per fault. The batch is not changed.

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
        for problem in (
            *sample.problems,
            *image_problems(sample, expected),
            *target_problems(sample, expected, formats),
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
