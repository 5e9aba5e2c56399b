"""What was found wrong with a data set, grouped by kind."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

KINDS = {  # code: severity, what is counted, the fix
    "unreadable-annotation": ("error", "Annotations that cannot be read", "Mend or remove them."),
    "unreadable-image": ("error", "Images that cannot be read", "Replace or remove them."),
    "missing-image": ("error", "Annotations whose image is missing", "Restore or remove them."),
    "wrong-size": ("warning", "Images whose declared size is wrong", "Their own size is used."),
    "box-clipped": ("warning", "Boxes clipped to their image", "Check them if there are many."),
    "box-empty": ("warning", "Boxes dropped for zero width or height", "Redraw or remove them."),
    "box-outside": ("error", "Boxes dropped as outside their image", "Redraw or remove them."),
    "box-inverted": ("error", "Boxes dropped for x2 < x1 or y2 < y1", "Swap their corners."),
    "box-not-finite": ("error", "Boxes dropped as not finite", "Redraw or remove them."),
    "other-class": ("warning", "Boxes dropped as of another class", "Add it to keep them."),
    "missing-annotation": ("warning", "Images left out for having no annotation", "Label them."),
    "similar-classes": ("warning", "Class names that are nearly the same", "Spell them alike."),
    "shared-id": ("warning", "Ids shared between splits", "Keep each in one split."),
    "shared-image": ("warning", "Identical images shared between splits", "Keep one of each."),
    "duplicate-box": ("warning", "Duplicate boxes", "Remove the copies."),
    "small-box": ("warning", "Boxes under 2 px after the resize", "Train at a larger size."),
}
_MOST_EXAMPLES = 100


@dataclass
class Group:
    images: "array[int]" = field(default_factory=lambda: array("q"))
    """For each occurrence, the row of its image; -1 if it concerns the whole set."""
    examples: list[str] = field(default_factory=list)
    """The first occurrences, in words."""


class Findings(dict[str, Group]):
    """Groups by code."""

    def add(self, code: str, example: str, image: int = -1) -> None:
        self.add_many(code, [image], [example])

    def add_many(self, code: str, images: Iterable[int], examples: Iterable[str]) -> None:
        """``examples`` may be lazy: only the first few are put into words."""
        if rows := array("q", images):
            group = self.setdefault(code, Group())
            group.images += rows
            room = range(_MOST_EXAMPLES - len(group.examples))
            group.examples += [example for _, example in zip(room, examples)]

    def of(self, rows: np.ndarray) -> "Findings":
        """Those that concern these images, or the whole set."""
        chosen = Findings()
        for code, group in self.items():
            images = np.asarray(group.images)
            concerned = np.isin(images, rows) | (images < 0)
            examples = (text for text, hit in zip(group.examples, concerned) if hit)
            chosen.add_many(code, images[concerned].tolist(), examples)
        return chosen

    def summary(self) -> list[str]:
        """A line for each kind."""
        return [
            ", e.g. ".join([f"{KINDS[code][1]}: {len(group.images):,}", *group.examples[:1]])
            for code, group in self.items()
        ]


def wrong_size(where: str, declared: tuple[int, int], real: tuple[int, int]) -> str:
    return f"{where}: declared {declared[1]}x{declared[0]}, and the image is {real[1]}x{real[0]}"
