"""VOC's lists of the images in each split."""

import re

from lit_collate.io import text
from lit_collate.io.index.builder import ImageRecord, IndexBuilder
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.named_folders import Pairing, find_misplaced
from lit_collate.io.locate.path_resolver import AmbiguousNameError, PathResolver
from lit_collate.io.locate.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.io.splits import canonical_split, split_of_file

_STANDARD_SPLITS = ("train", "val", "trainval", "test")
_MEMBERSHIP = re.compile(r"\s{1,9}(-1|0|1)$")


def read_splits(builder: IndexBuilder, images: dict[str, int]) -> None:
    """``images`` has the image of each XML file. With no list, the folders tell the splits."""
    annotations = PathResolver(images)
    for file, split in _list_files(builder.file_index):
        with builder.reading_table(file):
            _read_list(builder, file, split, annotations, images)
    if not builder.splits:
        builder.split_by_folders()


def _read_list(
    builder: IndexBuilder, file: str, split: str, annotations: PathResolver, images: dict[str, int]
) -> None:
    near = re.sub(r"(?i)imagesets/(main/)?", "", file)
    entries = []
    for line, name in text.read_lines(builder.file_index.full_path(file), builder.options.encoding):
        name = as_posix(name)
        name = name if name in annotations else _MEMBERSHIP.sub("", name)
        try:
            found = annotations.find(name, near, split) or annotations.find(name, "")
        except AmbiguousNameError as error:
            builder.add_damaged_file(file, error, split)
            continue
        entries.append((line, name, found, Pairing("", folder_of(name), folder_of(found or ""))))
    misplaced = find_misplaced((one for *_, found, one in entries if found), is_list=True)
    is_unlabelled = split.startswith("test") and not any(found for *_, found, _ in entries)
    for line, name, found, pairing in entries:
        if found is None or pairing in misplaced:
            found = f"{split}:{name}"
            if found not in images:
                images[found] = _add_without_xml(builder, name, file, line, is_unlabelled)
        builder.splits[split].append(images[found])


def _add_without_xml(
    builder: IndexBuilder, name: str, file: str, line: int, is_unlabelled: bool
) -> int:
    image = builder.add_image(ImageRecord(stem_of(name), file, labelled=not is_unlabelled))
    if is_unlabelled:
        builder.locate(image, name, line=line)
    else:
        builder.add_fault(
            image, f"{builder.where(image, line)}: there is no XML file for {name!r}."
        )
    return image


def _list_files(file_index: FileIndex) -> list[tuple[str, str]]:
    """The split lists: ``train.txt``, or failing those ``cat_train.txt``, for each dataset."""
    texts = [file for file in file_index.with_suffix("txt") if file not in file_index.images]
    for folder in ("imagesets/main", "imagesets", ""):
        lists = [file for file in texts if folder_of(file).lower().endswith(folder)]
        named = {file: canonical_split(stem_of(file)) for file in lists}
        # "train_val.txt" is the validation list of the class "train" if it has "train_train.txt".
        if any(stem_of(file).lower() == "train_train" for file in lists):
            named = {file: name for file, name in named.items() if "_" not in stem_of(file)}
        if any(name in _STANDARD_SPLITS for name in named.values()):
            own = {name for name in named.values() if folder and "_" not in name}
            return [(f, name) for f, name in named.items() if name in {*_STANDARD_SPLITS, *own}]
        suffixes = {
            file: split_of_file(name_of(file).rpartition("_")[2]) for file in lists if folder
        }
        if per_class := [(file, split) for file, split in suffixes.items() if split]:
            return per_class
    return []
