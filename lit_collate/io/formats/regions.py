"""What the exports of Label Studio and VIA share.

Both tools run in a browser, so an image may be named by a URL. Their CSV files have JSON in the
cells. A region has attributes that the user defined, and no file says which one is the class.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from lit_collate.io import text
from lit_collate.io.formats.boxes import Corners
from lit_collate.io.index.builder import TWO_READINGS, IndexBuilder
from lit_collate.io.index.shapes import Shapes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.text import UNREADABLE_ANNOTATION

Record = dict[str, object]

_URL = re.compile(r"[a-z][a-z0-9+.-]+://[^/]*/([^?#]*)", re.IGNORECASE)
_CLASS = re.compile(r"(object|region)?[ _]?(class|label|category|species)(es|s|[ _]?name)?")
_ANSWERS = frozenset(("yes", "no", "true", "false"))
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 100
_SAMPLED_FILES = 20


class Region(NamedTuple):
    image: int
    corners: Corners
    attributes: dict[str, list[str]]
    """The values of each attribute. A checkbox may have several."""
    shapes: Shapes | None


def find_exports(file_index: FileIndex, is_export: Callable[[str], object]) -> list[str]:
    """List the JSON and CSV files whose start shows that they are a tool's export."""
    files = file_index.with_suffix("json", "csv", "tsv")
    per_image = [file for file in files if file in file_index.images]
    if not any(is_export(file_index.peek(file)) for file in per_image[:_SAMPLED_FILES]):
        files = sorted(set(files) - set(per_image))  # there may be very many, of another format
    return [file for file in files if is_export(file_index.peek(file))]


def path_of_url(name: str) -> str:
    """Give the path in a URL, which is never fetched. Any other name stays as it is."""
    return url[1] if (url := _URL.match(name)) else name


def numbers_of(shape: Record, *keys: str) -> list[float]:
    return [text.as_number(shape.get(key), f"the {key} of a region") for key in keys]


def csv_records(content: str, path: str, columns: Collection[str]) -> list[tuple[int, Record]]:
    """Read the rows below the first line that names one of ``columns``, with their line numbers."""
    lines = io.StringIO(content, newline="").readlines()
    start, separator = _find_header(lines, path, columns)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    usual_limit = csv.field_size_limit(2**31 - 1)  # one cell may hold all the regions of an image
    try:
        rows = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UNREADABLE_ANNOTATION.exception(
            f"{path}, line {start + reader.line_num}: {error}. Check its quotes."
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    header = [_column_name(cell) for cell in rows[0][1]]
    records: list[tuple[int, Record]] = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UNREADABLE_ANNOTATION.exception(
                f"{path}, line {line}: the row has over {len(header)} cells. "
                "Quote those with a separator, or export it as JSON."
            )
        if any(cells) and cells != rows[0][1] and not cells[0].startswith("# "):
            records.append((line, dict(zip(header, cells))))
    return records


def _find_header(lines: list[str], path: str, columns: Collection[str]) -> tuple[int, str]:
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        separator = max(_SEPARATORS, key=line.count)
        names = [_column_name(cell) for cell in line.split(separator)]
        if len(names) > 1 and not set(names).isdisjoint(columns):
            return number, separator
    raise UNREADABLE_ANNOTATION.exception(
        f"{path} has no header with the column {' or '.join(columns)}. Export it again."
    )


def _column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", cell.strip().strip('"# ').lower())


def add_regions(builder: IndexBuilder, regions: Sequence[Region]) -> None:
    """Add the regions of a whole dataset as boxes, with one of their attributes as the class."""
    attribute = _class_attribute(builder, regions)
    for region in regions:
        with builder.reading(region.image):
            name = "object" if attribute is None else _class_of(builder, region, attribute)
            builder.add_box(region.image, name, region.corners, shapes=region.shapes)


def _class_attribute(builder: IndexBuilder, regions: Sequence[Region]) -> str | None:
    """Choose the attribute that is the class. None if there is none, and each box is an object."""
    given: dict[str, list[list[str]]] = defaultdict(list)
    for region in regions:
        for attribute, values in region.attributes.items():
            if values:
                given[attribute].append(values)
    names = {one: {name for values in given[one] for name in values} for one in given}
    asked = {*(builder.options.names or ()), *(builder.options.rename or ())}
    chosen = [one for one in given if names[one] & asked]
    chosen = chosen or [one for one in given if _CLASS.fullmatch(one)]
    if not given or ("object" in asked and not chosen):
        return None
    fitting = [
        one
        for one in given
        if 2 * sum(len(values) == 1 for values in given[one]) >= len(regions)
        and (len(given) == 1 or not {name.lower() for name in names[one]} <= _ANSWERS)
    ]
    candidates = chosen or fitting
    if candidates and all(given[one] == given[candidates[0]] for one in candidates):
        return candidates[0]
    found = ", ".join(f"{one!r} with {sorted(names[one])[:3]}" for one in candidates or given)
    raise TWO_READINGS.exception(
        f"{builder.full_path(builder.records[regions[0].image].source)} does not say which "
        f"attribute of a region is its class. These may be: {found[:400]}. Pass the values of the "
        'right one as classes=. For a single class, pass classes=["object"].'
    )


def _class_of(builder: IndexBuilder, region: Region, attribute: str) -> str:
    """Give a region's one class. Of several, those that the options drop do not count."""
    values = region.attributes.get(attribute, [])
    rename, listed = builder.options.rename or {}, builder.options.names
    kept = {rename.get(value, value): value for value in values}
    names = [value for new, value in kept.items() if new and (listed is None or new in listed)]
    if values and len(names) <= 1:
        return (names or values)[0]
    problem = (
        f"the classes {names[:5]}. Keep one, or drop the others with rename="
        if values
        else f"no value for {attribute!r}. Fill it in, or delete the region"
    )
    raise UNREADABLE_ANNOTATION.exception(
        f"{builder.where(region.image)}: the region at "
        f"{[round(side, 3) for side in region.corners]} has {problem}."
    )
