"""The options of a validator or an audit."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from lit_collate.problems import CODES, Problem, check_choice, check_count, code_names
from lit_collate.structures.box_problems import FORMAT_CAUSES
from lit_collate.structures.geometry import Size, SizeLike, as_size
from lit_collate.structures.types import BOX_FORMATS, BoxFormat

_NEVER_INTENDED = ("image-not-finite", "box-not-finite", "loss-not-finite")
_NEW_NAMES = {"shared-image": "split-leak"}
"""The codes of earlier releases that ``ignore=`` still takes."""
_FORMAT_NOTE = (
    "Give box_format to the collate to convert the boxes, or to the validator if your model wants "
    "them so."
)


@dataclass(frozen=True)
class CheckOptions:
    """The options of a validator, of `check_batch` or of an audit. See `BatchValidator`."""

    num_classes: int | None = None
    size: Size | None = None
    first_label: int = 1
    box_format: BoxFormat | None = None
    ignore: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        num_classes: int | None = None,
        size: SizeLike | None = None,
        first_label: int = 1,
        box_format: BoxFormat | None = None,
        ignore: Collection[str] = (),
    ) -> "CheckOptions":
        check_count("num_classes", num_classes)
        check_choice("box_format", box_format, (None, *BOX_FORMATS))
        codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
        codes |= {_NEW_NAMES[code] for code in codes & _NEW_NAMES.keys()}
        for code in codes - _NEW_NAMES.keys():
            if code not in CODES:
                check_choice("ignore", code, code_names())
        canvas = None if size is None else as_size(size)
        return cls(num_classes, canvas, first_label, box_format, codes)

    def select(self, problems: Iterable[Problem]) -> list[Problem]:
        """Leave out the ignored problems, and add to each of the others how to allow it."""
        return [
            _with_way_to_allow(problem) for problem in problems if problem.code not in self.ignore
        ]


def _with_way_to_allow(problem: Problem) -> Problem:
    if problem.code in _NEVER_INTENDED:
        return problem
    if problem.cause in FORMAT_CAUSES:
        note = _FORMAT_NOTE
    else:
        note = f'If that is intended, pass ignore=["{problem.code}"].'
    return replace(problem, message=f"{problem.message}\n{note}")
