"""Check which image each record refers to, and give each image a unique id."""

from collections import Counter

from lit_collate.io.index.builder import MISSING_IMAGES, PASSED_OVER, IndexBuilder
from lit_collate.io.index.findings import Finding
from lit_collate.io.locate.path_resolver import Pairing, find_misplaced, is_sibling
from lit_collate.io.locate.paths import distinct_ids, folder_of, stem_of

UNANNOTATED_IMAGES = Finding.with_own_code(
    "missing-annotation",
    "Images left out for having no annotation",
    "Label the images, or give an empty annotation to those that have no objects.",
)
REPEATED_ENTRIES = Finding.with_own_code(
    "repeated-entry",
    "Images that a split lists several times, and that are used once",
    "Remove the repeats. To see some images more often, use a sampler.",
    shown=0,
)


def note_repeated_entries(builder: IndexBuilder) -> None:
    for (file, split), images in builder.stated_splits.items():
        for image, count in Counter(images).items():
            if count > 1:
                example = f"{builder.records[image].path}, {count} times in {file or split}"
                builder.findings.add(REPEATED_ENTRIES, example, image)


def note_unannotated(builder: IndexBuilder) -> None:
    """Note the images that lie beside annotated ones and have no annotation themselves."""
    used = {record.path for record in builder.records if record.path}
    unused = [path for path in builder.file_index.images.paths if path not in used]
    homes = set(map(folder_of, used)) if unused else set()
    for path in unused:
        if path in builder.file_index.copies:
            builder.findings.add(PASSED_OVER, f"{builder.full_path(path)}, a copy of an image")
        elif folder_of(path) in homes and stem_of(path) not in builder.left_out_stems:
            builder.findings.add(UNANNOTATED_IMAGES, builder.full_path(path))


def check_named_folders(builder: IndexBuilder) -> None:
    """Mark an image as missing if it was found in another folder than its annotation names."""
    pairings = {
        image: Pairing(folder_of(record.source), record.named_folder, folder_of(record.path))
        for image, record in enumerate(builder.records)
        if record.path is not None
    }
    misplaced = find_misplaced(pairings.values(), builder.file_index.images.paths)
    misplaced = {one for one in misplaced if one.found != builder.file_index.image_folder}
    if builder.options.images is None:
        misplaced |= set(filter(is_sibling, set(pairings.values())))
    for image, pairing in pairings.items() if misplaced else ():
        record = builder.records[image]
        if pairing in misplaced:
            builder.add_fault(
                image,
                f"{builder.where(image)}: its image is not in {pairing.named or pairing.near}. "
                f"{record.path} has that name, but is in another folder. Restore the image, "
                "or pass that folder as images= if it is the right one.",
                MISSING_IMAGES,
            )
            record.path = None


def make_ids_distinct(builder: IndexBuilder, has_stem_ids: bool) -> None:
    """Rename the ids that repeat.

    A stem gets as many folders as it needs. An id from a file gets that file's name in front, but
    only if it repeats within one split.
    """
    records = builder.records
    if len({record.id for record in records}) == len(records):
        return
    if has_stem_ids:
        counts = Counter(record.id for record in records if record.path)
        repeated = [record for record in records if record.path and counts[record.id] > 1]
        for record, image_id in zip(repeated, distinct_ids([one.path or "" for one in repeated])):
            record.id = image_id
        return
    for images in [*builder.splits.values()] or [list(range(len(records)))]:
        members = [records[image] for image in set(images)]
        if len({record.id for record in members}) < len(members):
            sources = sorted({record.source for record in members})
            names = dict(zip(sources, distinct_ids(sources)))
            for record in members if len(sources) > 1 else ():
                record.id = f"{names[record.source]}/{record.id}"
