"""The result of an audit, as text, as JSON and as HTML."""

import json
from dataclasses import dataclass, field, fields

from lit_collate.problems import NEWER_FORMAT, Problem, plural, printable
from lit_collate.viz.distributions import Distributions
from lit_collate.viz.illustrations import Illustration
from lit_collate.viz.report_page import report_html

FORMAT_VERSION = 1
_SHOWN_EXAMPLES = 3
_STORED_FIELDS = ("code", "severity", "message", "count", "examples")


@dataclass
class Report:
    """What an audit found. ``print`` it, show it in a notebook, or store `to_json` or `to_html`.

    Attributes:
        source: what was read.
        images: the number of images.
        boxes: the number of boxes.
        splits: the number of images in each split.
        class_counts: the number of boxes of each class.
        problems: one for each kind, errors first.
        label_scores: after an audit with a model, how strongly it contradicts the labels of each
            image, from 0 to 1. The keys are the paths, with the most suspect first.
        tile_side: the side of the tiles that training will cut the images into, if it will.
        illustrations: the images that `to_html` shows for each problem's message. They are not in
            the JSON.
        distributions: the counts that `to_html` draws as charts. They are not in the JSON.

    Example:
        >>> import torch
        >>> import lit_collate as lc
        >>> report = lc.audit([(torch.rand(3, 80, 80), [[50, 40, 20, 10]], [1])])
        >>> report.ok, [problem.code for problem in report.problems]
        (False, ['box-inverted'])
        >>> lc.Report.from_json(report.to_json()) == report
        True
    """

    source: str
    images: int = 0
    boxes: int = 0
    splits: dict[str, int] = field(default_factory=dict)
    class_counts: dict[str, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    label_scores: dict[str, float] = field(default_factory=dict, repr=False, kw_only=True)
    tile_side: int | None = field(default=None, kw_only=True)
    illustrations: dict[str, list[Illustration]] = field(
        default_factory=dict, compare=False, repr=False, kw_only=True
    )
    distributions: Distributions | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    def __post_init__(self) -> None:
        self.problems = sorted(self.problems, key=lambda found: found.severity != "error")

    @property
    def ok(self) -> bool:
        """Whether there is no error; there may be warnings."""
        return all(found.severity != "error" for found in self.problems)

    def to_json(self) -> str:
        """The report as JSON: its attributes, with ``version`` and ``ok``.

        Each problem has ``code``, ``severity``, ``message``, ``count`` and up to 100 ``examples``.
        """
        problems = [
            {name: getattr(problem, name) for name in _STORED_FIELDS} for problem in self.problems
        ]
        values = {one.name: getattr(self, one.name) for one in fields(self) if one.compare}
        stored = {"version": FORMAT_VERSION, "ok": self.ok, **values, "problems": problems}
        for name in ("label_scores", "tile_side"):
            if not stored[name]:
                del stored[name]
        return json.dumps(stored, indent=2)

    def to_html(self) -> str:
        """The report as one page, which needs no other file, no script and no network.

        It shows each problem with images and their boxes. Then come the classes by split, the sizes
        of the objects, and where they lie. The images are read now. A report that was opened with
        `from_json` has only its problems and its class counts.

        Example:
            >>> from pathlib import Path
            >>> import lit_collate as lc
            >>> report = lc.audit(lc.generate_shapes("few_shapes", train=8, val=4, test=4))
            >>> _ = Path("report.html").write_text(report.to_html())
        """
        return report_html(self, whole_page=True)

    def _repr_html_(self) -> str:
        return report_html(self, whole_page=False)

    @classmethod
    def from_json(cls, text: str) -> "Report":
        """Open a stored report.

        Args:
            text: what `to_json` or ``lit-collate check --json`` gave.
        """
        data = json.loads(text)
        if (version := data.pop("version", None)) != FORMAT_VERSION:
            raise NEWER_FORMAT.exception(
                f"The report has the format version {version}. Upgrade lit-collate."
            )
        del data["ok"]
        problems = [
            Problem(**{**p, "examples": tuple(p["examples"])}) for p in data.pop("problems")
        ]
        return cls(**data, problems=problems)

    def __str__(self) -> str:
        lines = [f"{self.source}: {plural(self.images, 'image')}, {plural(self.boxes, 'box')}"]
        for title, counts in (("Splits", self.splits), ("Classes", self.class_counts)):
            if listed := ", ".join(f"{name} {count:,}" for name, count in counts.items()):
                lines.append(f"{title}: {listed}")
        if self.tile_side:
            lines.append(f"Tiles: large images will be tiled, at tile={self.tile_side} px a side")
        for found in self.problems:
            first, *more = found.message.split("\n")
            lines += ["", f"{found.severity} [{found.code}] {first}"]
            lines += [f"    {line}" for line in more]
            lines += [f"  - {example}" for example in found.examples[:_SHOWN_EXAMPLES]]
            if found.examples and found.count > _SHOWN_EXAMPLES:
                lines.append(f"  - and {found.count - _SHOWN_EXAMPLES:,} more")
        errors = sum(found.severity == "error" for found in self.problems)
        warnings = len(self.problems) - errors
        lines += ["", f"{plural(errors, 'error')}, {plural(warnings, 'warning')}."]
        return "\n".join(map(printable, lines))
