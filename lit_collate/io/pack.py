"""Write and read a dataset that is packed for streaming.

A pack has one LitData dataset per split, and a manifest. `packed_items` describes the items.
"""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lit_collate.io.dataset import MISSING_SPLIT, decoding_faults, index_subset, select_split
from lit_collate.io.images import read_size
from lit_collate.io.index.builder import IndexOptions, OnBadFile
from lit_collate.io.index.class_list import OTHER_CLASS, ids_by_label
from lit_collate.io.index.index import Index
from lit_collate.io.index.shapes import SHAPE_OPTIONS
from lit_collate.io.index.subset import IndexSubset
from lit_collate.io.manifest import Manifest, PackedSplit
from lit_collate.io.object_storage import (
    CHECKSUM,
    INDEX,
    checksum,
    folder_for_chunks,
    is_url,
)
from lit_collate.io.output import check_output, writing
from lit_collate.io.packed_items import pack_item
from lit_collate.io.parallel import progress_bar
from lit_collate.io.seen_images import write_pack_keys
from lit_collate.io.split_names import find_split
from lit_collate.problems import INVALID_ARGUMENT, DatasetError, import_extra
from lit_collate.structures.classes import ClassMap, check_renamed_exist
from lit_collate.structures.flip_pairs import as_flip_pairs

_CHUNK_BYTES = 64 * 2**20
_STANDARD = ("train", "val", "test", "trainval")


def require_shapes(folder: Path | str, manifest: Manifest, options: IndexOptions) -> None:
    """Refuse to read masks, keypoints or corners from a pack that lacks them."""
    for name in options.shape_fields:
        if name not in manifest.shapes:
            option = SHAPE_OPTIONS[name]
            raise INVALID_ARGUMENT.exception(
                f"{option}=True cannot apply to {folder}, which was packed without {name}. Pack "
                f"the dataset again with --{option}.",
                kind=DatasetError,
            )


def open_split(folder: Path | str, manifest: Manifest, split: str, options: IndexOptions) -> Any:
    """Open a split as a ``StreamingDataset``, whose ``classes`` and shapes follow the options.

    Its items keep the names that they were packed with, so the pipeline must apply ``rename=``.
    """
    require_shapes(folder, manifest, options)
    if (packed := manifest.splits.get(find_split(split, manifest.splits))) is None:
        raise MISSING_SPLIT.exception(
            f"{folder} has no split {split!r}. It has {', '.join(manifest.splits)}."
        )
    own = ClassMap.by_label(manifest.classes)
    check_renamed_exist(options.rename, own, str(folder))
    renamed = own.renamed(options.rename)
    classes = options.class_map or renamed
    if missing := [name for name in renamed.classes if name not in classes]:
        raise OTHER_CLASS.exception(
            f"classes= lacks {missing[:10]}, which {folder} was packed with. Add them, or drop "
            "them with rename=."
        )
    dataset = _open_stream(f"{folder}/{packed.folder}")
    ids = dict(zip(manifest.classes, packed.category_ids))
    dataset.classes = list(classes.names)
    dataset.category_ids = ids_by_label(ids, classes, options.rename, [None] * len(classes))
    dataset.shape_fields = options.shape_fields
    dataset.keypoint_names = manifest.keypoint_names if options.keypoints else None
    dataset.flip_pairs = as_flip_pairs(manifest.flip_pairs) if options.keypoints else None
    return dataset


def _open_stream(place: str) -> Any:
    stream = import_extra("litdata", "litdata").StreamingDataset
    if not is_url(place):
        return stream(place)
    resolver = import_extra("litdata.streaming.resolver", "litdata")
    return stream(resolver.Dir(path=str(folder_for_chunks(place)), url=place))


def pack(index: Index, out: Path, on_bad_file: OnBadFile = "raise") -> Manifest:
    """Write every split of an index to ``out``. That folder appears only when it is complete."""
    if out.resolve().is_relative_to(Path(index.root).resolve()):
        raise INVALID_ARGUMENT.exception(
            f"{out} lies inside the dataset. Pack it into another folder.", kind=DatasetError
        )
    check_output(out, folder=True)
    subsets = _subsets(index, on_bad_file)
    with writing(out, folder=True) as partial:
        return _write(index, subsets, partial)


def _subsets(index: Index, on_bad_file: OnBadFile) -> dict[str, IndexSubset]:
    subsets = {}
    for name in (*index.split_names, *index.split_faults.keys() & {"train", "val"}):
        images = index_subset(select_split(index, name, on_bad_file))
        assert images is not None
        subsets[name] = images
    usable = np.setdiff1d(np.arange(len(index)), list(index.faults))
    rest = np.setdiff1d(usable, np.concatenate([index.splits[name] for name in subsets]))
    # To skip bad files, select_split has already decoded the images of the splits.
    damaged = decoding_faults(index, (rest if on_bad_file == "skip" else usable).tolist())
    if damaged and on_bad_file == "raise":
        finding, message = next(iter(damaged.values()))
        message += " Pass --skip-bad-files to leave such files out."
        raise finding.code.exception(message, kind=DatasetError)
    if len(rest := np.setdiff1d(rest, list(damaged))):
        subsets["unassigned"] = IndexSubset(index, rest)
    return subsets


def _write(index: Index, subsets: dict[str, IndexSubset], folder: Path) -> Manifest:
    parts = [name for name in ("train", "val") if name in subsets]
    together = sorted(row for name in parts for row in subsets[name].rows.tolist())
    is_their_sum = "trainval" in subsets and together == sorted(subsets["trainval"].rows.tolist())
    written = {k: images for k, images in subsets.items() if k != "trainval" or not is_their_sum}
    # A split's name comes from the user's files, so only the standard ones name a folder.
    folders = {name: name if name in _STANDARD else f"split-{n}" for n, name in enumerate(subsets)}
    with progress_bar("Packing", total=sum(map(len, written.values()))) as bar:
        for name, images in written.items():
            _write_split(images, folder / folders[name], name.startswith("train"), bar.update)
    if is_their_sum:
        _link_together([folder / name for name in parts], folder / "trainval")
    splits = {
        name: PackedSplit(
            folders[name],
            len(images),
            bool(index.labelled[images.rows].all()),
            index.category_ids_of(images.rows),
        )
        for name, images in subsets.items()
    }
    write_pack_keys(folder, {k: map(one.path, range(len(one))) for k, one in subsets.items()})
    shapes = [name for name in SHAPE_OPTIONS if name in index.fields_of(0, slice(0, 0))]
    manifest = Manifest(index.classes, splits, shapes, index.keypoint_names, index.flip_pairs)
    manifest.write(folder)
    return manifest


def _write_split(
    images: IndexSubset, folder: Path, shuffle: bool, advance: Callable[[], object]
) -> None:
    """Write one split. Training images are shuffled here, since an epoch mixes few chunks."""
    folder.mkdir()
    streaming = import_extra("litdata.streaming", "litdata")
    cache = streaming.Cache(str(folder), chunk_bytes=_CHUNK_BYTES)
    order = np.random.default_rng(0).permutation(len(images)) if shuffle else range(len(images))
    for position, i in enumerate(map(int, order)):
        declared = images.index.size(images.rows[i])
        images.check_size(i, read_size(images.path(i), images.index.exif, declared))
        cache[position] = pack_item(images, i)
        advance()
    cache.done()
    cache.merge()
    document = json.loads((folder / INDEX).read_bytes())
    for chunk in document["chunks"]:
        chunk[CHECKSUM] = checksum(folder / chunk["filename"])
    (folder / INDEX).write_text(json.dumps(document))


def _link_together(parts: Sequence[Path], folder: Path) -> None:
    """Join splits as LitData's ``merge_datasets`` does, but with hard links, to save room."""
    folder.mkdir()
    chunks: list[dict[str, object]] = []
    for part in parts:
        document = json.loads((part / INDEX).read_bytes())
        for chunk in document["chunks"]:
            name = f"chunk-0-{len(chunks)}.bin"
            try:
                os.link(part / chunk["filename"], folder / name)
            except OSError:  # a file system without links
                shutil.copyfile(part / chunk["filename"], folder / name)
            chunks.append({**chunk, "filename": name})
    (folder / INDEX).write_text(json.dumps({**document, "chunks": chunks}))
