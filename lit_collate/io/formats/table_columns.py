"""Find what each column of a table means: by its name, or else by the cells of all its rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from lit_collate.io.formats.boxes import corners_of
from lit_collate.io.formats.readings import choose_reading, labelled_size, reading_of
from lit_collate.io.index.builder import TWO_READINGS, IndexBuilder
from lit_collate.io.locate.paths import IMAGE_SUFFIXES
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number
from lit_collate.problems import DatasetError
from lit_collate.structures.classes import normalise_name

_ALIASES = {  # the first that a table has is taken
    "file": "filename file imagepath imagefile imagefilename imagename filepath path imgpath "
    "imgname image img fname frame imageid imgid name",
    "class": "class classname label labelname category categoryname classlabel name labels "
    "classes celltype species type classid categoryid labelid",
    "x1": "xmin x1 left bboxxmin bboxx1 bboxleft minx x bboxx",
    "y1": "ymin y1 top bboxymin bboxy1 bboxtop miny y bboxy",
    "x2": "xmax x2 right bboxxmax bboxx2 maxx",
    "y2": "ymax y2 bottom bboxymax bboxy2 maxy",
    "cx": "xcenter centerx xcentre centrex cx xc",
    "cy": "ycenter centery ycentre centrey cy yc",
    "w": "w bboxwidth bboxw boxwidth boxw bbwidth bbw objwidth objectwidth width",
    "h": "h bboxheight bboxh boxheight boxh bbheight bbh objheight objectheight height",
    "image_width": "imagewidth imgwidth width",
    "image_height": "imageheight imgheight height",
    "box": "bbox box boxes bboxes boundingbox boundingboxes xywh xyxy cxcywh rect annotations",
    "folder": "video videoid videoname sequence folder",
    "is_valid": "isvalid",
    "split": "split set subset",
    "difficult": "difficult",
    "truncated": "truncated istruncated",
    "iscrowd": "iscrowd isgroupof",
}
_SIDES = {
    "xyxy": ("x1", "y1", "x2", "y2"),
    "cxcywh": ("cx", "cy", "w", "h"),
    "xywh": ("x1", "y1", "w", "h"),
}
_LIKE_COCO = ("bbox", "boundingbox", "boundingboxes", "rect", "annotations")
"""A cell under one of these is usually ``xywh``. Under ``boxes`` it is ``xyxy``, as in torch."""
_QUADS = [[f"{axis}{n}" for n in range(first, first + 4) for axis in "xy"] for first in (1, 0)]
_CLASS = re.compile(r"\w*(class|category|species|label|type)(es|s|name|id|index|idx|number)?")
_NO_CLASS = re.compile(
    r"score|conf|prob|area|source|occlu|track|date|time|angle|rotat|theta|index|unnamed|url|"
    r"annotator|depth|channels|fold|frame|^(id|idx|no|size|(box|bbox|ann|annotation|object|video)id)$"
)
_DECIMAL = re.compile(r"-?\d*[.,]\d*[1-9]\d*$")
ANGLE = re.compile(r"(b?box|rot|rotation)?(angle|rotation|theta)(in)?(deg(rees?)?|rad(ians?)?)?")
CLASS_IN_BOX = re.compile(r"""["'](?:label|class|category)["']\s*:\s*["']?([^,"'}]+)""")

Rows = Callable[[], Iterator[list[str]]]
"""Goes through all rows, each time that it is called."""


@dataclass(frozen=True)
class Columns:
    """The meaning of a table's columns."""

    words: Sequence[str]
    """The header, as `header_word` spells it."""
    roles: Mapping[str, int]
    """The position of the file, the class, the split and so on."""
    box: Sequence[int]
    """The positions of one cell that holds boxes, of four numbers, or of four corners."""
    formats: tuple[str, ...]
    """The box formats that fit the header, with the usual one first."""
    is_stated: bool = False
    """Whether the header rules out all other formats, even as ``box_format=``."""
    angles: Sequence[int] = ()


def header_word(cell: str) -> str:
    """Normalise a name, so that ``X-Min (px)``, ``x_min`` and pandas' ``xmin.1`` are ``xmin``."""
    cell = re.sub(r"(?<=\w\w)\.\d$", "", cell[:80].lower())
    word, whole = re.sub(r"\(.*\)|[^a-z0-9]", "", cell), re.sub(r"[^a-z0-9]", "", cell)
    if re.fullmatch(r"b?box(es)?(xyxy|x1y1x2y2|xminyminxmaxymax)", whole):
        return "xyxy"
    return whole if re.fullmatch(r"[xy]cent(er|re)", whole) else word


def _roles(words: Sequence[str]) -> dict[str, int]:
    roles = {}
    for role, aliases in _ALIASES.items():
        if alias := next((alias for alias in aliases.split() if alias in words), None):
            roles[role] = words.index(alias)
    for sides in (("x0", "y0", "x1", "y1"), ("x", "y", "x1", "y1")):
        if set(sides) <= set(words) and not {"x2", "y2"} <= roles.keys():
            roles |= {role: words.index(word) for role, word in zip(_SIDES["xyxy"], sides)}
    if (start := roles.get("x1", roles.get("cx"))) is not None:
        for role, word in (("w", "width"), ("h", "height")):  # of two, the box's follows its x
            if words.count(word) > 1 and word in words[start:]:
                roles[role] = words.index(word, start)
    return roles


def find_sides(words: Sequence[str]) -> tuple[list[int], tuple[str, ...]] | None:
    """Find the names of a box's numbers. Give their positions, and the formats that they allow."""
    for quad in _QUADS:
        if set(quad) <= set(words):
            return [words.index(word) for word in quad], ("xyxy",)
    roles = _roles(words)
    for name, sides in _SIDES.items():
        if set(sides) <= roles.keys():
            may_be_centre = name == "xywh" and words[roles["x1"]] in ("x", "bboxx")
            return [roles[side] for side in sides], (name, "cxcywh") if may_be_centre else (name,)
    return None


def named_columns(
    header: Sequence[str], roles: Mapping[str, int] | None = None, box: Sequence[int] = ()
) -> Columns | None:
    """Read a header. ``roles`` and ``box`` are the user's choice. None without a file or a box."""
    words = [header_word(cell) for cell in header]
    found, given = _roles(words), roles or {}
    is_chosen = bool(box)
    if is_chosen:
        sides = find_sides([words[at] for at in box])
        formats = sides[1] if sides and sides[0] == list(range(len(box))) else ("xyxy", "xywh")
        is_stated = False
    elif sides := find_sides(words):
        (box, formats), is_stated = sides, True
    elif "box" in found:
        box = [found["box"]]
    else:
        return None
    if len(box) == 1:
        formats, is_stated = _cell_formats(words[box[0]], is_chosen), words[box[0]] in _SIDES
    if "file" not in found and "file" not in given:
        return None
    file = given.get("file", found.get("file"))
    taken = {*box, file, *given.values()}
    found = {role: at for role, at in found.items() if role == "file" or at not in taken}
    angles = [at for at, word in enumerate(words) if ANGLE.fullmatch(word) and len(box) < 8]
    return Columns(words, {**found, **given}, box, formats, is_stated, angles)


def _cell_formats(word: str, is_chosen: bool) -> tuple[str, ...]:
    if word in _SIDES:
        return (word, "cxcywh") if word == "xywh" else (word,)
    is_like_coco = word in _LIKE_COCO and not is_chosen
    return ("xywh", "xyxy", "cxcywh") if is_like_coco else ("xyxy", "xywh", "cxcywh")


def is_image_name(cell: str) -> bool:
    _, dot, suffix = cell.strip().rpartition(".")
    return bool(dot) and suffix.lower() in IMAGE_SUFFIXES


def with_class(builder: IndexBuilder, where: str, columns: Columns, rows: Rows) -> Columns:
    """Settle the class's column. With none, each box is an ``object``."""
    roles = dict(columns.roles)
    if "class" in roles and any(rows()):
        at = roles["class"]
        if all(is_image_name(row[at]) for row in rows()):  # a column "name" may hold either
            roles["file"] = roles.pop("class")
    if "class" not in roles:
        used = {*roles.values(), *columns.box}
        spare = {
            at: word
            for at, word in enumerate(columns.words)
            if word and at not in used and (_CLASS.fullmatch(word) or not _NO_CLASS.search(word))
        }
        found = _class_among(builder, where, spare, rows, roles["file"], columns.box[0])
        roles |= {} if found is None else {"class": found}
    return replace(columns, roles=roles)


def _class_among(
    builder: IndexBuilder, where: str, spare: dict[int, str], rows: Rows, file: int, box: int
) -> int | None:
    """Take the one spare column that its name, ``classes=`` or its cells show to be the class."""
    named = [at for at, word in spare.items() if _CLASS.fullmatch(word)]
    if len(named) == 1 and not spare[named[0]].endswith("type"):
        return named[0]
    values: dict[int, set[str]] = defaultdict(set)
    first_rows: dict[str, list[str]] = {}
    vary_in_an_image = set()
    for row in rows() if spare else ():
        if CLASS_IN_BOX.search(row[box]):
            return None
        first = first_rows.setdefault(row[file], row)
        for at in (at for at in spare if row[at]):
            values[at].add(normalise_name(row[at]))
            if row[at] != first[at]:
                vary_in_an_image.add(at)
    values = {at: cells for at, cells in values.items() if not any(map(_DECIMAL.match, cells))}
    asked = {*(builder.options.names or ()), *(builder.options.rename or ())}
    if len(chosen := [at for at, cells in values.items() if cells & asked]) == 1:
        return chosen[0]
    if not values or "object" in asked:
        return None
    if len(chosen := list(values.keys() & named & vary_in_an_image)) == 1:
        return chosen[0]
    found = ", ".join(f"{spare[at]!r} with {sorted(values[at])[:3]}" for at in sorted(values))
    raise TWO_READINGS.exception(
        f'{where} has no column "class", and these may be it: {found[:400]}. Name the right one '
        '"class", or pass its values as classes=. For a single class, pass classes=["object"].'
    )


def bare_columns(builder: IndexBuilder, where: str, source: str, rows: Rows) -> Columns:
    """Find the columns of rows with no header: the file, then a box with its class on one side."""
    words = [""] * 6
    class_last = Columns(words, {"file": 0, "class": 5}, range(1, 5), ("xyxy", "xywh"))
    class_second = replace(class_last, roles={"file": 0, "class": 1}, box=range(2, 6))
    names, numbers, votes = [], [], 0
    for row in rows():
        if row[1] and row[5]:
            votes += _likeness_to_class(row[5]) - _likeness_to_class(row[1])
        with suppress(ValueError):
            if max(values := [parse_number(cell) for cell in row[1:6]]) > 0:  # else a background
                numbers.append(values)
                names.append(row[0])
    if votes or not numbers:
        return class_last if votes >= 0 else class_second
    table = np.array(numbers)
    size_of = {name: _size_of(builder, source, name) for name in set(names)}
    sizes, asked = np.array([size_of[name] for name in names]), builder.options.box_format
    for style in (asked.removesuffix("n"),) if asked else class_last.formats:
        box = {"xyxy": "xmin,ymin,xmax,ymax", "xywh": "x,y,w,h", "cxcywh": "cx,cy,w,h"}[style]
        headers = {f"{box},class": table[:, :4], f"class,{box}": table[:, 1:]}
        readings = [
            reading_of(f"the first line filename,{header}", corners_of(values, style), sizes)
            for header, values in headers.items()
        ]
        if min(reading.misfits for reading in readings) <= len(table) / 2:
            break
    choice = choose_reading(f"{where}, which has no header,", readings, len(table))
    return (class_last, class_second)[choice]


def _likeness_to_class(cell: str) -> int:
    """Text is a class, a number with a fraction is none, and a whole number may be one."""
    try:
        return 0 if parse_number(cell).is_integer() else -1
    except ValueError:
        return 1


def _size_of(builder: IndexBuilder, source: str, name: str) -> tuple[int, int]:
    with suppress(DatasetError):  # it is reported when the row is read
        return labelled_size(builder, builder.file_index.find_image(name, source))
    return labelled_size(builder, None)


def no_header(where: str) -> Exception:
    return UNREADABLE_ANNOTATION.exception(
        f"{where} has no header that names an image and a box. "
        "Name the columns filename, class, and xmin, ymin, xmax, ymax or x, y, w, h."
    )
