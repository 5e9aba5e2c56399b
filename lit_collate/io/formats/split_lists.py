"""Find the text files that list the images of a split, for VOC and YOLO."""

from collections.abc import Sequence

from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import as_posix, folder_of, stem_of
from lit_collate.io.split_names import STANDARD_SPLITS, canonical_split, role_of, split_name


def name_of_list(file: str) -> str:
    return split_name(stem_of(file).removeprefix("autosplit_"))


def split_lists(file_index: FileIndex, files: Sequence[str]) -> list[str]:
    """Select the lists among text files.

    ``train.txt`` is one by its name. A file like ``train_aug.txt`` must start with the name of an
    image, and one like ``extra.txt`` must also lie beside another list.
    """

    def starts_with_image(file: str) -> bool:
        first = next(iter(file_index.peek(file).strip().splitlines()), "")
        return as_posix(first) in file_index.images

    names = {file: name_of_list(file) for file in files if file not in file_index.images}
    plain = {file for file, name in names.items() if canonical_split(name) in STANDARD_SPLITS}
    named = {file for file, name in names.items() if role_of(name) and starts_with_image(file)}
    homes = set(map(folder_of, plain | named))
    return [
        file
        for file, name in names.items()
        if file in plain or (name and folder_of(file) in homes and starts_with_image(file))
    ]
