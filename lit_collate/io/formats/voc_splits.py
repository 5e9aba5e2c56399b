"""VOC's splits: the lists of images in ``ImageSets``."""

import re

from lit_collate.io import text
from lit_collate.io.formats.split_lists import name_of_list, split_lists
from lit_collate.io.index.builder import ImageRecord, IndexBuilder
from lit_collate.io.locate.path_resolver import (
    AmbiguousNameError,
    Pairing,
    PathResolver,
    find_misplaced,
)
from lit_collate.io.locate.paths import as_posix, folder_of, stem_of
from lit_collate.io.split_names import role_of, split_of_folder

SEGMENTATION_LIST = re.compile(r"imagesets/segmentation/", re.IGNORECASE)
_MEMBERSHIP = re.compile(r"\s{1,9}(-1|0|1)$")


def read_splits(builder: IndexBuilder, images: dict[str, int], left_out: set[str]) -> list[str]:
    """Read the splits that list files state, and give those files. ``images`` maps XML to image."""
    annotations, texts = PathResolver([*images, *left_out]), builder.file_index.with_suffix("txt")
    builder.has_other_tasks = any("imagesets/action/" in file.lower() for file in texts)
    for file, split in (lists := _list_files(builder)).items():
        with builder.reading_table(file):
            _read_list(builder, file, split, annotations, images)
    return list(lists)


def _read_list(
    builder: IndexBuilder, file: str, split: str, annotations: PathResolver, images: dict[str, int]
) -> None:
    role = role_of(split)
    near = re.sub(r"(?i)imagesets/(main/|segmentation/)?", "", file)
    entries = []
    for line, name in text.numbered_lines(builder.read_text(file)):
        name = as_posix(name)
        name = name if name in annotations else _MEMBERSHIP.sub("", name)
        try:
            found = annotations.find(name, near, role) or annotations.find(name, "")
        except AmbiguousNameError as error:
            builder.add_damaged_file(file, error.reason, role or split)
            continue
        entries.append((line, name, found, Pairing("", folder_of(name), folder_of(found or ""))))
    misplaced = find_misplaced((one for *_, found, one in entries if found), is_list=True)
    is_unlabelled = role == "test" and not any(found for *_, found, _ in entries)
    for line, name, found, pairing in entries:
        if found is None or pairing in misplaced:
            found = f"{split}:{name}"
            if found not in images:
                images[found] = _add_without_xml(builder, name, file, line, is_unlabelled)
        if found in images:
            builder.stated_splits[file, split].append(images[found])
        elif SEGMENTATION_LIST.search(file):
            problem = f"{builder.full_path(file)}, line {line}: {name!r} has no mask image"
            builder.add_damaged_file(file, f"{problem}. Add it to SegmentationObject.", split)


def _add_without_xml(
    builder: IndexBuilder, name: str, file: str, line: int, is_unlabelled: bool
) -> int:
    image = builder.add_image(ImageRecord(stem_of(name), file, labelled=not is_unlabelled))
    if is_unlabelled:
        builder.locate(image, name, line=line)
    else:
        builder.add_fault(
            image,
            f"{builder.where(image, line)}: {name!r} has no XML file. Add it, or remove the line.",
        )
    return image


def _list_files(builder: IndexBuilder) -> dict[str, str]:
    """Find the lists and their splits: ``train.txt``, or else lists like ``cat_train.txt``."""
    file_index = builder.file_index
    texts = [file for file in file_index.with_suffix("txt") if file not in file_index.images]
    for_masks = ["imagesets/segmentation"] if builder.options.masks else []
    for folder in (*for_masks, "imagesets/main", "imagesets", ""):
        files = [file for file in texts if folder_of(file).lower().endswith(folder)]
        per_class = {f: split for f in files if folder and (split := _class_list_split(builder, f))}
        lists = split_lists(file_index, [file for file in files if file not in per_class])
        if found := {file: name_of_list(file) for file in lists} or per_class:
            return found
    return {}


def _class_list_split(builder: IndexBuilder, file: str) -> str | None:
    """Find the split of a list for one class. ``train_val.txt`` may be for the class "train"."""
    name, _, ending = stem_of(file).rpartition("_")
    if not name or (split := split_of_folder(ending)) is None:
        return None
    lines = builder.file_index.peek(file).strip().splitlines()
    is_for_class = name in builder.names or not lines or _MEMBERSHIP.search(lines[0].rstrip())
    return split if is_for_class else None
