"""Write and read a dataset that is packed for streaming.

A pack has one LitData dataset per split, and a manifest. Each item is
``{"image": the file's bytes, "lit_collate": its annotations as JSON}``.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_collate.io.dataset import MISSING_SPLIT, IndexSubset, index_subset, select_split
from lit_collate.io.images import decode_bytes, read_size
from lit_collate.io.index.builder import IndexOptions, OnBadFile
from lit_collate.io.index.class_list import OTHER_CLASS, ids_by_label
from lit_collate.io.index.index import Index
from lit_collate.io.locate.file_index import UNREADABLE_DATASET
from lit_collate.io.output import writing
from lit_collate.io.parallel import progress_bar
from lit_collate.io.seen_images import write_pack_keys
from lit_collate.io.split_names import find_split
from lit_collate.problems import INVALID_ARGUMENT, NEWER_FORMAT, DatasetError, import_extra
from lit_collate.structures.boxes import starts_as_speck
from lit_collate.structures.classes import ClassMap, check_renamed_exist
from lit_collate.structures.geometry import Mode, Size
from lit_collate.structures.record import SampleRecord
from lit_collate.structures.sample import Sample

VERSION = 1
MANIFEST = "lit-collate.json"

PACKED_KEY = "lit_collate"
"""Where an item of a packed dataset keeps its annotations."""

_CHUNK_BYTES = 64 * 2**20
_STANDARD = ("train", "val", "test", "trainval")


class PackedSplit(NamedTuple):
    folder: str
    images: int
    labelled: bool
    category_ids: list[int | str | None]


class Manifest(NamedTuple):
    classes: list[str]
    splits: dict[str, PackedSplit]

    def write(self, folder: Path) -> None:
        splits = {name: split._asdict() for name, split in self.splits.items()}
        document = {"version": VERSION, "classes": self.classes, "splits": splits}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1), encoding="utf-8")


def read_manifest(folder: object) -> Manifest | None:
    """Read a packed folder's manifest. None for anything that is not a packed folder."""
    if not isinstance(folder, str | os.PathLike) or not Path(folder, MANIFEST).is_file():
        return None
    path = Path(folder, MANIFEST)
    try:
        document = json.loads(path.read_bytes())
        if document["version"] <= VERSION:
            splits = {name: PackedSplit(**split) for name, split in document["splits"].items()}
            return Manifest(document["classes"], splits)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UNREADABLE_DATASET.exception(
            f"{path} is damaged ({error!r}). Pack the dataset again."
        ) from None
    raise _from_newer_release(path)


def _from_newer_release(name: Path | str) -> Exception:
    message = f"{name} comes from a newer lit-collate. Upgrade to open it."
    return NEWER_FORMAT.exception(message, kind=DatasetError)


def _holds_only_boxes() -> Exception:
    return INVALID_ARGUMENT.exception(
        "A pack holds only boxes. For masks, keypoints or rotated boxes, read the source folder.",
        kind=DatasetError,
    )


def open_split(folder: Path, manifest: Manifest, split: str, options: IndexOptions) -> Any:
    """Open a split as a ``StreamingDataset``, whose ``classes`` follow the options.

    Its items keep the names that they were packed with, so the pipeline must apply ``rename=``.
    """
    if options.shape_fields:
        raise _holds_only_boxes()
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
    dataset = import_extra("litdata", "litdata").StreamingDataset(str(folder / packed.folder))
    ids = dict(zip(manifest.classes, packed.category_ids))
    dataset.classes = list(classes.names)
    dataset.category_ids = ids_by_label(ids, classes, options.rename, [None] * len(classes))
    return dataset


def pack_item(images: IndexSubset, i: int) -> dict[str, bytes | str]:
    index, row, target = images.index, images.rows[i], dict[str, Any](images.target(i))
    image_id, labels = target.pop("image_id"), target.pop("labels").tolist()
    is_speck = starts_as_speck(target["boxes"].numpy())
    annotations = {
        "version": VERSION,
        "id": image_id,
        "file": index.paths.text(row),
        "size": index.size(row),
        "exif": index.exif,
        "labelled": bool(index.labelled[row]),
        "labels": labels,
        "names": [index.classes[label] for label in labels],
        "boxes": target.pop("boxes").tolist(),
        "fields": {name: values.tolist() for name, values in target.items()},
        "has_stray_speck": is_speck and images.has_ordinary_neighbours(i),
    }
    return {"image": Path(images.path(i)).read_bytes(), PACKED_KEY: json.dumps(annotations)}


def is_packed_item(item: object) -> bool:
    return isinstance(item, Mapping) and PACKED_KEY in item


def unpack_item(item: Any, target_size: Size | None, mode: Mode) -> tuple[Sample, list[str]]:
    """Decode an item to a sample, and give the class name of each of its boxes."""
    known = json.loads(item[PACKED_KEY])
    name = f"The packed image {known['file']}"
    if known["version"] > VERSION:
        raise _from_newer_release(name)
    declared = known["size"][0], known["size"][1]
    image, size = decode_bytes(
        bytes(item["image"]), name, known["exif"], declared, target_size, mode
    )
    fields = {
        key: np.array(values, np.float32 if key == "area" else bool)
        for key, values in known["fields"].items()
    }
    boxes = np.array(known["boxes"], np.float32).reshape(-1, 4)
    record = SampleRecord(known["id"], None, known["labelled"])
    record.has_stray_speck = known.get("has_stray_speck", False)
    labels, meta = np.array(known["labels"], np.int64), {"image_id": record.id}
    return Sample(image, size, boxes, labels, fields, meta, record), known["names"]


def pack(index: Index, out: Path, on_bad_file: OnBadFile = "raise") -> Manifest:
    """Write every split of an index to ``out``. That folder appears only when it is complete."""
    if out.resolve().is_relative_to(Path(index.root).resolve()):
        raise INVALID_ARGUMENT.exception(
            f"{out} lies inside the dataset. Pack it into another folder.", kind=DatasetError
        )
    if index.masks is not None or index.fields.keys() & {"keypoints", "corners"}:
        raise _holds_only_boxes()
    subsets = _subsets(index, on_bad_file)
    with writing(out, folder=True) as partial:
        return _write(index, subsets, partial)


def _subsets(index: Index, on_bad_file: OnBadFile) -> dict[str, IndexSubset]:
    subsets = {}
    for name in (*index.split_names, *index.split_faults.keys() & {"train", "val"}):
        images = index_subset(select_split(index, name, on_bad_file))
        assert images is not None
        subsets[name] = images
    packed = np.concatenate([images.rows for images in subsets.values()])
    if len(rest := np.setdiff1d(np.arange(len(index)), [*packed, *index.faults])):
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
    manifest = Manifest(index.classes, splits)
    manifest.write(folder)
    return manifest


def _write_split(
    images: IndexSubset, folder: Path, shuffle: bool, advance: Callable[[], object]
) -> None:
    """Write one split. Training images are shuffled here: a stream only shuffles within chunks."""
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


def _link_together(parts: Sequence[Path], folder: Path) -> None:
    """Join splits as LitData's ``merge_datasets`` does, but with hard links, to save room."""
    folder.mkdir()
    chunks: list[dict[str, object]] = []
    for part in parts:
        document = json.loads((part / "index.json").read_bytes())
        for chunk in document["chunks"]:
            name = f"chunk-0-{len(chunks)}.bin"
            try:
                os.link(part / chunk["filename"], folder / name)
            except OSError:  # a file system without links
                shutil.copyfile(part / chunk["filename"], folder / name)
            chunks.append({**chunk, "filename": name})
    (folder / "index.json").write_text(json.dumps({**document, "chunks": chunks}))
