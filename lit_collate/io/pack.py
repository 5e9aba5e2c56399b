"""Writing a packed dataset. LitData writes the chunks."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from lit_collate.io.dataset import IndexSubset, index_subset
from lit_collate.io.images import read_size
from lit_collate.io.index.index import Index
from lit_collate.io.options import OnBadFile
from lit_collate.io.packed import Manifest, PackedSplit, pack_item
from lit_collate.io.select import select_split
from lit_collate.problems.arguments import import_extra
from lit_collate.problems.errors import DatasetError

_CHUNK_BYTES = 64 * 2**20
_STANDARD = ("train", "val", "test", "trainval")


def pack(index: Index, out: Path, on_bad_file: OnBadFile = "raise") -> Manifest:
    """``out`` appears only when it is whole."""
    if out.resolve().is_relative_to(Path(index.root).resolve()):
        raise DatasetError(f"{out} lies inside the dataset. Pack it into another folder.")
    subsets = _subsets(index, on_bad_file)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
        (partial := Path(scratch, "packed")).mkdir()
        manifest = _write(index, subsets, partial)
        if out.exists():
            out.rmdir()
        partial.rename(out)
    return manifest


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
    with tqdm(desc="Packing", total=sum(map(len, written.values())), unit="image") as bar:
        for name, images in written.items():
            _write_split(images, folder / folders[name], name.startswith("train"), bar)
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
    manifest = Manifest(index.classes, splits)
    manifest.write(folder)
    return manifest


def _write_split(images: IndexSubset, folder: Path, shuffle: bool, bar: tqdm) -> None:
    """A stream is shuffled only within its chunks, so each of those gets images from all over."""
    folder.mkdir()
    cache = import_extra("litdata.streaming", "litdata").Cache(
        str(folder), chunk_bytes=_CHUNK_BYTES
    )
    order = np.random.default_rng(0).permutation(len(images)) if shuffle else range(len(images))
    for position, i in enumerate(map(int, order)):
        declared = images.index.size(images.rows[i])
        images.check_size(i, read_size(images.path(i), images.index.exif, declared))
        cache[position] = pack_item(images, i)
        bar.update()
    cache.done()
    cache.merge()


def _link_together(parts: Sequence[Path], folder: Path) -> None:
    """As LitData's ``merge_datasets``, but with hard links, so that it takes no more room."""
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
