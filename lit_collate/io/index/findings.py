"""What was found wrong with a dataset, grouped by kind."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from lit_collate.problems.codes import Code, Problem, make_problem
from lit_collate.problems.messages import printable
from lit_collate.problems.problem_table import PROBLEMS

WRONG_SIZE = Code(
    "wrong-size",
    "warning",
    meaning="An image is not of the size that its annotation declares.",
    fix="TODO",
)

_MAX_EXAMPLES, _MAX_DOUBTS = 100, 4
_FOR_THE_AUDIT = ("missing-label-file", "parent-category", "voc-origin")
"""What is usual in sound datasets too, and so is not worth a warning on every read."""


@dataclass
class Occurrences:
    images: "array[int]" = field(default_factory=lambda: array("q"))
    """For each occurrence, the row of its image; -1 if it concerns the whole set."""
    examples: list[str] = field(default_factory=list)
    """The first occurrences, in words."""


class Findings(dict[str, Occurrences]):
    """By code. Each code has a row for ``"files"`` in the table of problems."""

    def add(self, code: str, example: str, image: int = -1) -> None:
        self.add_many(code, [image], [example])

    def add_many(self, code: str, images: Iterable[int], examples: Iterable[str]) -> None:
        """``examples`` may be lazy: only the first few are put into words."""
        if rows := array("q", images):
            group = self.setdefault(code, Occurrences())
            group.images += rows
            room = range(_MAX_EXAMPLES - len(group.examples))
            group.examples += [example for _, example in zip(room, examples)]

    def concerning(self, rows: np.ndarray) -> "Findings":
        """Those that concern these images, or the whole set."""
        chosen = Findings()
        for code, group in self.items():
            images = np.asarray(group.images)
            concerned = np.isin(images, rows) | (images < 0)
            examples = (text for text, hit in zip(group.examples, concerned) if hit)
            chosen.add_many(code, images[concerned].tolist(), examples)
        return chosen

    def summary(self) -> list[str]:
        """A line for each code, with its count and one example."""
        lines = []
        for code, group in self.items():
            if code in _FOR_THE_AUDIT:
                continue
            line = PROBLEMS[code]["files"].message.format(count=len(group.images)).removesuffix(".")
            if code == "two-readings":  # each has a remedy of its own
                lines += group.examples[:_MAX_DOUBTS]
            else:
                lines.append(f"{line}, e.g. {group.examples[0]}" if group.examples else line)
        return lines

    def problems(self) -> list[Problem]:
        problems = []
        for code, group in self.items():
            count = len(group.images)
            problem = make_problem(code, "files", count=count)
            problems.append(replace(problem, count=count, examples=tuple(group.examples)))
        return problems


def wrong_size(where: str, declared: tuple[int, int], real: tuple[int, int]) -> str:
    where = printable(where)
    return f"{where}: declared {declared[1]}x{declared[0]}, and the image is {real[1]}x{real[0]}"
