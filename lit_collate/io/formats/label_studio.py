"""Label Studio: tasks as JSON, JSON-MIN or CSV. Their regions are in percent of the image."""

import base64
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

from lit_collate.io import text
from lit_collate.io.formats.base import FileFormat
from lit_collate.io.formats.label_studio_results import read_regions
from lit_collate.io.formats.regions import (
    Record,
    Region,
    add_regions,
    csv_records,
    find_exports,
    path_of_url,
)
from lit_collate.io.index.builder import IndexBuilder
from lit_collate.io.index.identities import UNANNOTATED_IMAGES
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import IMAGE_SUFFIXES, as_posix, folder_of, name_of, stem_of
from lit_collate.io.split_names import split_of_file
from lit_collate.io.text import UNREADABLE_ANNOTATION

_SIGNS = re.compile(
    r"""["'](from_name|(rectangle|polygon|ellipse)labels|was_cancelled|cancelled_annotations)"""
    r"""\s*["']+\s*:|["']x["']+\s*:[^{}]{0,300}["']rotation["'][^{}]{0,300}original_height""",
    re.IGNORECASE,
)

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
_IMAGE_KEYS = ("image", "img", "image_url", "ocr", "$undefined$")
_OWN_COLUMN = re.compile(
    r"(annotation_|inner_)?id|annotator|(cre|upd)ated_at|lead_time|agreement|state|was_cancelled|"
    r"ground_truth|history|unnamed:.*|"
)
"""The columns that Label Studio, or pandas after it, adds to those of the user."""


class _Task(NamedTuple):
    file: str
    image: str
    """The image's name or URL."""
    annotations: list[Record]
    """Those that were submitted, and not skipped."""


def find(file_index: FileIndex) -> list[str]:
    def is_export(head: str) -> bool:
        return bool(_SIGNS.search(head)) or ("annotation_id" in head and "lead_time" in head)

    # Storage has a file for each annotation, named by its number and often with no suffix.
    bare = [file for file in file_index.numbered_files() if is_export(file_index.peek(file))]
    exports = find_exports(file_index, is_export) + bare
    storages = {folder_of(file) for file in exports if stem_of(file).isdecimal()}
    damaged = (
        file
        for file in (*file_index.with_suffix("json"), *file_index.numbered_files())
        if folder_of(file) in storages and stem_of(file).isdecimal()
        if file not in file_index.images or not file_index.peek(file).strip()
    )
    return sorted({*exports, *damaged})


def find_certain(file_index: FileIndex) -> set[str]:
    """Find the files that are Label Studio's, even if they resemble COCO, CreateML or CSV."""
    return set(find_exports(file_index, _SIGNS.search))


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    tasks, uploads = _tasks(builder, files), _upload_names(builder.file_index)
    regions: list[Region] = []
    for task in tasks:
        if task.annotations:
            name = _image_name(task.image, builder.file_index, uploads)
            image = builder.add_named_image(name, task.file, split_of_file(task.file))
            where = builder.where(image)
            with builder.reading(image), text.errors_at(where, "Fix it in Label Studio."):
                regions += read_regions(builder, image, _results(builder, task.annotations))
        elif builder.one_file:  # those of a folder are counted with its other images
            builder.findings.add(UNANNOTATED_IMAGES, task.image)
    if not builder.records:
        raise UNREADABLE_ANNOTATION.exception(
            f"{builder.full_path(files[0])} has no task with a submitted annotation. Predictions "
            "and drafts are not labels: submit them in Label Studio, and export again."
        )
    add_regions(builder, regions)


def _tasks(builder: IndexBuilder, files: list[str]) -> list[_Task]:
    """Read all tasks. The annotations of one may be in several rows, or in a file each."""
    tasks: dict[tuple[str, str], _Task] = {}
    for file in files:
        with builder.reading_table(file):
            export, entries = _entries(builder, file)
            for where, entry in entries:
                with text.errors_at(where, "Fix it, or export the project as JSON."):
                    task = _task(file, text.as_record(entry, "it"))
                first = tasks.setdefault((export, task.image), task._replace(annotations=[]))
                first.annotations.extend(task.annotations)
    return list(tasks.values())


def _entries(builder: IndexBuilder, file: str) -> tuple[str, list[tuple[str, object]]]:
    """Give the file or folder that is the whole export, and the file's entries with places."""
    path, content = builder.full_path(file), builder.read_text(file, text.MAX_TABLE_BYTES)
    if file.lower().endswith((".csv", ".tsv")):
        rows = csv_records(content, path, ("annotation_id", *_IMAGE_KEYS))
        places = ((f"{path}, line {line}", row) for line, row in rows)
        return file, [(where, _parse_cells(row, where)) for where, row in places]
    document = text.parse_json(content, path)
    if not isinstance(document, list):
        return folder_of(file), [(path, document)]
    return file, [(f"{path}, task {number}", entry) for number, entry in enumerate(document, 1)]


def _parse_cells(row: Record, where: str) -> Record:
    """Turn a row of the CSV into an entry of JSON-MIN."""
    return {
        column: text.parse_json(str(cell), f"{where}: {column}")
        if re.match(r'\[\s*[{"]', str(cell)) or _SIGNS.search(str(cell))
        else cell
        for column, cell in row.items()
    }


def _task(file: str, entry: Record) -> _Task:
    if "result" in entry and isinstance(entry.get("task"), dict):  # as cloud storage gets it
        entry = text.as_record(entry["task"], "task") | {"annotations": [entry]}
    if isinstance(entry.get("data"), dict):
        data = text.as_record(entry["data"], "data")
        listed = entry.get("annotations") or entry.get("completions") or []
        annotations = [
            text.as_record(one, "an annotation") for one in text.as_list(listed, "annotations")
        ]
    else:
        data, annotations = entry, _annotations_of_row(entry)
    kept = [one for one in annotations if not _is_set(one, "was_cancelled", "skipped")]
    return _Task(file, _image_of(data), kept)


def _annotations_of_row(row: Record) -> list[Record]:
    """Rebuild the annotation in an entry of JSON-MIN, which has a list of values for each tag."""
    lists = {tag: values for tag, values in row.items() if isinstance(values, list)}
    tagged = [(tag, one) for tag in lists for one in lists[tag] if isinstance(one, dict)]
    results = [{"from_name": tag, "value": value} for tag, value in tagged]
    has_labels = any(key.lower().endswith("labels") for _, value in tagged for key in value)
    untied = _text_columns(row) if tagged and not has_labels else []
    is_submitted = results or row.get("annotation_id", row.get("annotator"))
    rebuilt = {"result": results, "id": row.get("annotation_id"), "untied": untied}
    return [row | rebuilt] if is_submitted else []


def _text_columns(row: Record) -> list[str]:
    """List the columns that may hold choices. A single choice is written without its list."""
    return [
        column
        for column, cell in row.items()
        if column not in _IMAGE_KEYS and not _OWN_COLUMN.fullmatch(column)
        if any(
            isinstance(one, str) and one and not _is_image(one)
            for one in (cell if isinstance(cell, list) else [cell])
        )
    ]


def _is_set(annotation: Record, *flags: str) -> bool:
    return any(str(annotation.get(flag)).lower() in ("true", "1", "1.0", "yes") for flag in flags)


def _results(builder: IndexBuilder, annotations: list[Record]) -> list[object]:
    """Take the ground truth, or else each person's latest annotation. They must agree."""
    annotations = [one for one in annotations if _is_set(one, "ground_truth")] or annotations
    latest = {
        str(one.get("completed_by") or one.get("annotator") or f"unknown {number}"): one
        for number, one in enumerate(sorted(annotations, key=_age))
    }
    first, *others = (text.as_list(one.get("result"), "result") for one in latest.values())
    if any(_values(results) != _values(first) for results in others):
        raise UNREADABLE_ANNOTATION.exception(
            f"it has {len(latest)} annotations that differ. Mark the right one as ground truth, "
            "or delete the others"
        )
    untied = annotations[0].get("untied")
    if untied and "object" not in {*(builder.options.names or ()), *(builder.options.rename or ())}:
        raise UNREADABLE_ANNOTATION.exception(
            f"its regions have no labels, and only the full JSON ties {untied} to them. Export "
            'that, or pass classes=["object"] for a single class'
        )
    return first


def _age(annotation: Record) -> tuple[str, str]:
    """Order annotations by their time, or by their id if a spreadsheet has rewritten the time."""
    time = str(annotation.get("updated_at") or annotation.get("created_at"))
    return time if re.match(r"\d{4}-", time) else "", str(annotation.get("id") or "").zfill(20)


def _values(results: list[object]) -> list[str]:
    return sorted(str(text.as_record(one, "a result").get("value")) for one in results)


def _image_of(data: Record) -> str:
    """Find the image among a task's data, whose keys the user has named."""
    texts = {key: value.strip() for key, value in data.items() if isinstance(value, str)}
    usual = [texts[key] for key in _IMAGE_KEYS if texts.get(key)]
    images = {name_of(_path_of(value)): value for value in texts.values() if _is_image(value)}
    if not usual and len(images) != 1:
        raise UNREADABLE_ANNOTATION.exception(
            f'its data must name one image, or have the key "image", but has {list(data)[:10]}'
        )
    return (usual or list(images.values()))[0]


def _is_image(address: str) -> bool:
    return _path_of(address).rpartition(".")[2].lower() in IMAGE_SUFFIXES


def _path_of(address: str) -> str:
    """Give the path of the file that Label Studio serves at an address."""
    if local := re.search(r"/data/local-files/?\?d=/?(.*)", address):
        return as_posix(unquote(local[1]))
    if stored := re.search(r"[?&]fileuri=([^&]*)", address):  # a link to cloud storage
        with suppress(ValueError):
            address = base64.urlsafe_b64decode(unquote(stored[1])).decode()
    return re.sub(r"^/?data/upload/(\d+/)?", "", as_posix(path_of_url(address)))


def _upload_names(file_index: FileIndex) -> dict[str, list[str]]:
    """List the images by the stem that an upload gives them, which has no spaces or brackets."""
    names = defaultdict(list)
    for path in file_index.images.paths:
        names[re.sub(r"[^-\w.]", "", stem_of(path).strip().replace(" ", "_"))].append(path)
    return names


def _image_name(address: str, file_index: FileIndex, uploads: dict[str, list[str]]) -> str:
    """Name a task's image. For an upload, the user may have Label Studio's copy or the original."""
    path = _path_of(address)
    if path in file_index.images or not _UPLOAD_PREFIX.match(name_of(path)):
        return path
    original = _UPLOAD_PREFIX.sub("", name_of(path))
    if original in file_index.images:
        return original
    found = uploads.get(stem_of(unquote(original)), [])
    return found[0] if len(found) == 1 else path


FORMAT = FileFormat(
    "label_studio", ("json", "csv", "tsv"), find, read, has_stem_ids=True, box_format="xywhn"
)
