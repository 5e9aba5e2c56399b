"""Count what is wrong with a dataset, by kind of problem."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from lit_collate.problems import Code, DatasetError, Problem, Severity, printable
from lit_collate.structures.geometry import Size

_MAX_EXAMPLES = 100


@dataclass(frozen=True)
class Finding:
    """A kind of problem that is counted over a whole dataset, and reported once.

    Attributes:
        summary: what is counted. The count follows it, as in "Duplicate boxes: 3".
        fix: what to do, if the code's own fix does not say it.
        severity: how the audit rates it.
        shown: how many examples the warning of `read_dataset` shows. With 0 it is left to the
            audit, because valid datasets have it too.
    """

    code: Code
    summary: str
    fix: str = ""
    severity: Severity = "warning"
    shown: int = 1

    @classmethod
    def with_own_code(cls, name: str, summary: str, fix: str, shown: int = 1) -> "Finding":
        """Define a warning's code together with its finding. The summary is also its meaning."""
        code = Code(name, "warning" if shown else "audit", f"{summary}.", fix)
        return cls(code, summary, shown=shown)


class Fault(NamedTuple):
    """Why an image cannot be used. It is raised only if that image's split is asked for."""

    finding: Finding
    message: str


class BoxExample(str):
    """The text of an example that is about one box. The HTML report marks that box."""

    box: list[float]

    @classmethod
    def of(cls, where: str, box: Iterable[float], detail: str = "") -> Self:
        corners = [round(float(side), 2) for side in box]
        example = cls(f"{where}: {corners}{detail}")
        example.box = corners
        return example


@dataclass
class Occurrences:
    images: "array[int]" = field(default_factory=lambda: array("q"))
    """For each occurrence, the row of its image; -1 if it concerns the whole dataset."""
    examples: list[str] = field(default_factory=list)
    """The first occurrences, in words."""


class Findings(dict[Finding, Occurrences]):
    """The occurrences of each finding, in the order in which the findings first came up."""

    def add(self, finding: Finding, example: str, image: int = -1) -> None:
        self.add_many(finding, [image], [example])

    def add_many(self, finding: Finding, images: Iterable[int], examples: Iterable[str]) -> None:
        """Add several occurrences. ``examples`` may be lazy: only the first few are kept."""
        if rows := array("q", images):
            group = self.setdefault(finding, Occurrences())
            group.images += rows
            group.examples += islice(examples, _MAX_EXAMPLES - len(group.examples))

    def concerning(self, rows: np.ndarray) -> "Findings":
        """Select the occurrences that concern these images, or the whole dataset."""
        chosen = Findings()
        for finding, group in self.items():
            images = np.asarray(group.images)
            concerned = np.isin(images, rows) | (images < 0)
            examples = (text for text, hit in zip(group.examples, concerned) if hit)
            chosen.add_many(finding, images[concerned].tolist(), examples)
        return chosen

    def summary(self) -> list[Problem]:
        """One short line for each finding that is worth a warning, with its first examples."""
        lines = []
        for finding, group in self.items():
            if finding.shown:
                line = f"{finding.summary}: {len(group.images):,}"
                examples = "; ".join(group.examples[: finding.shown])
                lines.append(finding.code.warning(f"{line}, e.g. {examples}" if examples else line))
        return lines

    def problems(self) -> list[Problem]:
        """One problem for each finding, with its count, its fix and its examples."""
        return [
            Problem(
                finding.code.name,
                finding.severity,
                f"{finding.summary}: {len(group.images):,}. {finding.fix or finding.code.fix}",
                len(group.images),
                tuple(map(str, group.examples)),
            )
            for finding, group in self.items()
        ]


NO_BOXES = Code(
    "no-boxes",
    "error or warning",
    meaning="No training image or checked batch has a box, or a training image is unlabelled.",
    fix='Return the annotations under `"boxes"`. Give an image with no objects an empty list.',
)
DUPLICATE_BOX = Code(
    "duplicate-box",
    "audit",
    meaning="An image has the same box twice.",
    fix="Remove the copies.",
)

CROWD_REGION = Code(
    "crowd-region",
    "audit",
    meaning="A box is a crowd region, or its `iscrowd` or `ignore` flag needed a decision.",
    fix="Nothing, if they are crowds. Set `iscrowd` to 0 for single objects.",
)
IGNORED_REGIONS = Finding(
    CROWD_REGION,
    "Ignored regions, which are not counted as objects",
    "Nothing needs to change.",
    shown=0,
)
CROWDS = Finding(CROWD_REGION, "Crowd regions, which are left out of training", shown=0)

NOT_WRITTEN = Code(
    "not-written",
    "error or audit",
    meaning="`write_dataset` left out or changed something that the format cannot hold.",
    fix="Keep the source, or write another format, if you need it.",
)

WRONG_SIZE = Code(
    "wrong-size",
    "error or audit",
    meaning="An image is not of the size that its annotation declares. That is an error unless the "
    "boxes show which size they refer to.",
    fix='Pass `on_wrong_size="scale"` or `"keep"`, or restore the image as it was labelled.',
    raises=DatasetError,
)
WRONG_SIZES = Finding(
    WRONG_SIZE,
    "Images whose declared size is wrong",
    "Boxes that refer to the declared size are scaled to the image.",
    shown=0,
)
UNCLEAR_SIZES = Finding(WRONG_SIZE, "Images whose boxes may refer to either size", severity="error")
WRONG_SIZE_ADVICE = (
    'Pass on_wrong_size="scale" if the image was resized after it was labelled, or "keep" if only '
    "the declared size is wrong. If it was cropped, padded or rotated (see exif=), restore it."
)


def wrong_size(where: str, declared: Size, real: Size) -> str:
    """Say that the image at ``where`` is not of its declared size."""
    where = printable(where)
    return f"{where}: declared {declared[1]}x{declared[0]}, and the image is {real[1]}x{real[0]}"
