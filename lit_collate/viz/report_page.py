"""Write an audit's report as HTML, with no script and no link to another file."""

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol, TypeVar

import jinja2
from markupsafe import Markup

from lit_collate.problems import Problem, plural, printable
from lit_collate.viz.distributions import SIZE_STEPS, Distributions
from lit_collate.viz.illustrations import MAX_ILLUSTRATIONS, Illustration
from lit_collate.viz.thumbnails import WIDTH, Thumbnail, frame_height, make_thumbnail

_BYTES_FOR_IMAGES = 6_000_000
_MAX_SIDE_BY_SIDE = 2
_MAX_CLASSES, _MAX_SPLITS = 1000, 8
_MAX_CHARACTERS = 1000
_SENTENCE_END = re.compile(r"(?<!e\.g)\.\s|\n")

Value = TypeVar("Value")


class Audited(Protocol):
    """What the page reads of a `Report`."""

    source: str
    tile_side: int | None
    images: int
    boxes: int
    splits: dict[str, int]
    class_counts: dict[str, int]
    problems: list[Problem]
    illustrations: dict[str, list[Illustration]]
    distributions: Distributions | None


class _Figure(NamedTuple):
    text: str
    thumbnails: list[Thumbnail]


class _Card(NamedTuple):
    """One problem. ``examples`` are those that have no figure."""

    problem: Problem
    title: str
    advice: str
    figures: list[_Figure]
    examples: list[str]


class _ClassTable(NamedTuple):
    names: list[str]
    """The commonest first. Of very many classes, those in the middle are left out."""
    splits: dict[str, dict[str, int]]


def report_html(report: Audited, *, whole_page: bool) -> str:
    """Give a whole page, or only the part that a notebook puts into its own page."""
    budget = _BYTES_FOR_IMAGES // max(1, sum(map(bool, report.illustrations.values())))
    cards = [
        _card(problem, report.illustrations.get(problem.message, []), budget)
        for problem in report.problems
    ]
    folder = report.source.rpartition(" (")[0]
    in_folder = re.compile(rf"(?<!\S){re.escape(folder + os.sep)}")
    template = _environment().get_template("page.html" if whole_page else "report.html")
    page = template.render(
        report=report,
        cards=cards,
        splits=_in_order(report.splits),
        classes=_class_table(report),
        relative=lambda text: in_folder.sub("", text) if folder else text,
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()  # right in a file of any encoding


def _card(problem: Problem, illustrations: Sequence[Illustration], budget: int) -> _Card:
    """Make a problem's thumbnails, until they have used the ``budget`` of bytes."""
    illustrations = [one for one in illustrations if one.images][:MAX_ILLUSTRATIONS]
    height = frame_height([image.size for one in illustrations for image in one.images])
    figures = []
    for text, images in illustrations:
        thumbnails = [make_thumbnail(one, height) for one in images[:_MAX_SIDE_BY_SIDE]]
        budget -= sum(one.bytes_in_page for one in thumbnails)
        if budget < 0:
            break
        if any(one.jpeg for one in thumbnails):
            figures.append(_Figure(text, thumbnails))
    shown = {figure.text for figure in figures}
    examples = [text for text in problem.examples if text not in shown]
    title, advice = _SENTENCE_END.split(problem.message + "\n", maxsplit=1)
    return _Card(problem, title, advice.strip(), figures, examples)


def _class_table(report: Audited) -> _ClassTable:
    names = sorted(report.class_counts, key=lambda name: -report.class_counts[name])
    del names[_MAX_CLASSES // 2 : -_MAX_CLASSES // 2]
    splits = _in_order(report.distributions.classes) if report.distributions else {}
    with_boxes = [(name, counts) for name, counts in splits.items() if any(counts.values())]
    if [counts for _, counts in with_boxes] == [report.class_counts]:  # it would repeat the total
        with_boxes = []
    return _ClassTable(names, dict(with_boxes[:_MAX_SPLITS]))


def _in_order(by_split: dict[str, Value]) -> dict[str, Value]:
    names = sorted(by_split, key=lambda name: (name != "train", not name.startswith("val")))
    return {name: by_split[name] for name in names}


def _as_text(value: object) -> object:
    """Make every text in the page printable and of bounded length. Jinja then escapes it."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _shorten(printable(value), _MAX_CHARACTERS)


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 :]}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lit_collate.viz"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plural=plural, SIZE_STEPS=SIZE_STEPS, WIDTH=WIDTH)
    environment.filters.update(number="{:,}".format, shorten=_shorten, basename=os.path.basename)
    return environment
