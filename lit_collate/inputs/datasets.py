"""Finding the parts of a user's dataset, and the classes, ids and sizes that each states."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Subset

from lit_collate.inputs.key_names import OBJECTS_LABEL_KEYS
from lit_collate.inputs.parse import DatasetSample
from lit_collate.inputs.sample_forms import declared_size
from lit_collate.inputs.seeding import seeded
from lit_collate.io.formats.voc import VOC_NAMES
from lit_collate.io.manifest import read_manifest
from lit_collate.structures.classes import BACKGROUND, UNUSED, ClassMap, normalise_name
from lit_collate.structures.geometry import Size

_MAX_CATEGORY_ID = 100_000

Keys = Mapping[str, str] | None
"""The option ``keys=``."""
Wrapper = TypeVar("Wrapper")


class DatasetInfo(NamedTuple):
    """The facts that a dataset knows and that its samples do not state."""

    classes: tuple[str, ...] | None = None
    """The name of each label, after any shift. A user's own list may lack the background."""
    counts_from_zero: bool = False
    ids: Sequence[object] | None = None
    sizes: Sequence[Size | None] | None = None
    """Each image's labelled size, if the dataset's own transform may resize it without boxes."""
    own: ClassMap | None = None
    """From `match_classes`: what its numbers mean, if they are to be matched by name."""
    unnamed: str | None = None
    """From `match_classes`: why bare numbers are refused, if they are."""
    listed: tuple[str, ...] | None = None
    """From `match_classes`: the classes for labels that are names, if no classes are in use."""

    def describe(self, raw: object, image_id: object = None, size: Size | None = None) -> object:
        """Add these facts to one of the dataset's samples."""
        if raw is None:
            return None
        return DatasetSample(
            raw, self.own, self.counts_from_zero, image_id, size, self.unnamed, self.listed
        )


def describe_dataset(dataset: object, keys: Keys = None) -> DatasetInfo:
    """What a dataset states about itself; empty if it is of no known kind."""
    for describe in DATASET_KINDS:
        if (info := describe(dataset, keys)) is not None:
            return info
    return DatasetInfo()


def _own_classes(dataset: object, keys: Keys) -> DatasetInfo | None:
    names = getattr(dataset, "classes", ())
    names = names.tolist() if hasattr(names, "tolist") else names
    if isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names):
        return DatasetInfo(tuple(names))
    return None


def _packed(dataset: object, keys: Keys) -> DatasetInfo | None:
    """The classes of a ``StreamingDataset`` on one split of a packed folder."""
    folder = getattr(getattr(dataset, "__dict__", {}).get("input_dir"), "path", None)
    manifest = read_manifest(os.path.dirname(folder)) if isinstance(folder, str) else None
    return None if manifest is None else DatasetInfo(tuple(manifest.classes))


def _is_stock(dataset: Any, name: str) -> bool:
    """Whether it is torchvision's dataset of that name, or its v2 wrapper, with its own labels."""
    kind = getattr(sys.modules.get("torchvision.datasets"), name, None)
    if kind is None or not isinstance(dataset, kind):
        return False
    getter = type(dataset).__getitem__
    return getter.__module__.startswith("torchvision.") and dataset.target_transform is None


def _voc(dataset: object, keys: Keys) -> DatasetInfo | None:
    return DatasetInfo((BACKGROUND, *VOC_NAMES)) if _is_stock(dataset, "VOCDetection") else None


def _coco(dataset: Any, keys: Keys) -> DatasetInfo | None:
    """Describe ``CocoDetection``. Its labels are the category ids, plus 1 if boxes use the id 0."""
    if not _is_stock(dataset, "CocoDetection") or not dataset.coco.cats:
        return None
    sizes = None
    if dataset.transform is not None:
        sizes = [declared_size(dataset.coco.imgs[image_id]) for image_id in dataset.ids]
    classes, counts_from_zero = coco_classes(dataset.coco)
    return DatasetInfo(classes, counts_from_zero, dataset.ids, sizes)


def coco_classes(coco: Any) -> tuple[tuple[str, ...] | None, bool]:
    """The names in a pycocotools index, and whether its ids count from 0."""
    shift = 1 if coco.catToImgs.get(0) else 0
    names = {key + shift: normalise_name(str(c["name"])) for key, c in coco.cats.items()}
    if max(names) > _MAX_CATEGORY_ID:
        return None, False
    classes = (names.get(label, f"{UNUSED}{label - shift}") for label in range(1, max(names) + 1))
    return (BACKGROUND, *classes), bool(shift)


def _hugging_face(dataset: Any, keys: Keys) -> DatasetInfo | None:
    if not type(dataset).__module__.startswith("datasets.") or not dataset.features:
        return None
    paths = [f"objects.{key}" for key in OBJECTS_LABEL_KEYS]
    if keys and "labels" in keys:
        paths = [keys["labels"]]
    elif has_own_transform(dataset):
        with seeded(0):
            row = dataset[0]
        if "boxes" in row or "objects" not in row:  # its labels are the transform's now
            return None
    for path in paths:
        if names := _class_label_names(dataset.features, path):
            return DatasetInfo((BACKGROUND, *map(normalise_name, names)), counts_from_zero=True)
    return None


def has_own_transform(dataset: object) -> bool:
    """Whether it is a Hugging Face dataset with a transform, which takes a sample to describe."""
    form = getattr(dataset, "format", None)
    return isinstance(form, Mapping) and form.get("type") == "custom"


def _class_label_names(feature: Any, path: str) -> list[str] | None:
    """The names of the ``ClassLabel`` at a dotted path in Hugging Face's features.

    By the library's version, a list of values is a ``List``, a ``Sequence`` or a list of one.
    """
    for step in (*path.split("."), None):
        while isinstance(feature, list) or hasattr(feature, "feature"):
            feature = feature[0] if isinstance(feature, list) else feature.feature
        if step is not None:
            feature = feature.get(step) if isinstance(feature, Mapping) else None
    return getattr(feature, "names", None)


DATASET_KINDS: list[Callable[[object, Keys], DatasetInfo | None]] = [  # the first to answer is used
    _own_classes,
    _packed,
    _voc,
    _coco,
    _hugging_face,
]


def _is(dataset: object, kind: type[Wrapper], method: str = "__getitem__") -> TypeGuard[Wrapper]:
    """Whether it is that wrapper of torch's, and no subclass has changed what it gives."""
    return isinstance(dataset, kind) and getattr(type(dataset), method) is getattr(kind, method)


def parts_of(dataset: object) -> Iterator[object]:
    """The datasets that hold the samples, behind any Subset, ConcatDataset or ChainDataset."""
    if _is(dataset, Subset):
        yield from parts_of(dataset.dataset)
    elif _is(dataset, ConcatDataset) or _is(dataset, ChainDataset, "__iter__"):
        for part in dataset.datasets:
            yield from parts_of(part)
    else:
        yield dataset


def places_of(dataset: Any) -> list[tuple[Any, int]]:
    """Give each sample's part, and its position there."""
    if _is(dataset, Subset):
        places = places_of(dataset.dataset)
        return [places[int(index)] for index in dataset.indices]
    if _is(dataset, ConcatDataset):
        return [place for part in dataset.datasets for place in places_of(part)]
    return [(dataset, position) for position in range(len(dataset))]


def replace_parts(dataset: object, replace: Callable[[Any], object]) -> Any:
    """Rebuild a dataset with ``replace(part)`` in place of each part, in the same order."""
    if _is(dataset, Subset):
        indices = [int(index) for index in dataset.indices]
        return Subset(replace_parts(dataset.dataset, replace), indices)
    if _is(dataset, ConcatDataset):
        return ConcatDataset([replace_parts(part, replace) for part in dataset.datasets])
    if _is(dataset, ChainDataset, "__iter__"):
        return ChainDataset([replace_parts(part, replace) for part in dataset.datasets])
    return replace(dataset)


def litdata_class_names(dataset: object) -> set[str]:
    """The LitData classes that a dataset is an instance of. LitData is not imported for this."""
    return {cls.__name__ for cls in type(dataset).__mro__ if cls.__module__.startswith("litdata.")}


def is_stream(dataset: object) -> bool:
    """Whether it can only be iterated over, and not indexed."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
