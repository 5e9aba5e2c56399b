"""What was found wrong with a data set, grouped by kind."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

KINDS = {  # code: severity, what is counted and the fix
    "unreadable-annotation": ("error", "annotations that cannot be read. Mend or remove them"),
    "unreadable-image": ("error", "images that cannot be read. Replace or remove them"),
    "missing-image": ("error", "annotations whose image is missing. Restore or remove them"),
    "wrong-size": ("warning", "images whose declared size is wrong; their own is used"),
    "box-clipped": ("warning", "boxes that poke out of their image and are clipped"),
    "box-empty": ("warning", "boxes of zero width or height, which are dropped"),
    "box-outside": ("error", "boxes wholly outside their image, which are dropped"),
    "box-inverted": ("error", "boxes with x2 < x1 or y2 < y1, which are dropped"),
    "box-not-finite": ("error", "boxes with NaN or infinite coordinates, which are dropped"),
    "other-class": ("warning", "boxes of classes that were not asked for, which are dropped"),
    "missing-annotation": ("warning", "images with no annotation, which are left out"),
    "similar-classes": ("warning", "class names that are nearly the same. Merge those that are"),
    "shared-id": ("warning", "ids that are in two splits. Scores on them mean little"),
    "shared-image": ("warning", "identical images in two splits. Scores on them mean little"),
    "duplicate-box": ("warning", "boxes that repeat another of the same class. Remove the copies"),
    "small-box": ("warning", "boxes under 2 px after the resize. Train at a larger size"),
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

    def summary(self, rows: np.ndarray) -> list[str]:
        """A line for each kind that concerns these images."""
        lines = []
        for code, group in self.items():
            concerned = np.isin(group.images, rows) | (np.asarray(group.images) < 0)
            if concerned.any():
                example = next((text for text, hit in zip(group.examples, concerned) if hit), None)
                line = f"{KINDS[code][1].partition('. ')[0]}: {concerned.sum():,}"
                lines.append(f"{line}, e.g. {example}" if example else line)
        return lines


def wrong_size(where: str, declared: tuple[int, int], real: tuple[int, int]) -> str:
    return f"{where}: declared {declared[1]}x{declared[0]}, and the image is {real[1]}x{real[0]}"
