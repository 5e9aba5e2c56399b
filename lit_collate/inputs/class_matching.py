"""Making one `ClassMap` for several datasets: the splits, and the parts of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any, NamedTuple

from lit_collate.inputs.annotations import parse_labels
from lit_collate.inputs.datasets import (
    DatasetInfo,
    Keys,
    coco_classes,
    describe_dataset,
    is_stream,
    parts_of,
)
from lit_collate.inputs.labels import NAME_THE_LABELS
from lit_collate.inputs.parse import ParseOptions, noted_facts, split_parts
from lit_collate.inputs.seeding import seeded
from lit_collate.io.parallel import progress_bar
from lit_collate.problems import DatasetError, SampleRef
from lit_collate.structures.arrays import as_names
from lit_collate.structures.classes import (
    CLASSES_DIFFER,
    ClassMap,
    Rename,
    check_renamed_exist,
    is_background,
    normalise_name,
)

_MAX_STREAMED = 10_000
"""How far a stream is searched for a label that shows where its labels start. It may not end."""


class ClassMatch(NamedTuple):
    """The classes of several datasets, and how `open_source` is to read the labels of each."""

    classes: ClassMap | None
    """None if the labels pass unchanged, and nothing says for certain what they mean."""
    infos: dict[int, DatasetInfo]
    """By the ``id`` of each part."""


@dataclass
class _Part:
    place: str
    dataset: Any
    info: DatasetInfo
    behind: list[Sequence[str] | None]
    """For a user's wrapper, the class list of each dataset in it."""
    own: ClassMap | None = None

    @property
    def open_list(self) -> ClassMap | None:
        """Its classes if they lack the background, so that its labels may count from 0 or 1."""
        names = self.info.classes
        return ClassMap.by_label(names, 0) if names and not is_background(names[0]) else None

    @property
    def wrapped(self) -> list[ClassMap]:
        """The classes of the datasets in a wrapper, where it is known which label each has."""
        if hasattr(self.dataset, "coco"):  # a subclass of CocoDetection, which often renumbers
            return []
        return [
            ClassMap.from_one(names) for names in self.behind if names and is_background(names[0])
        ]


def match_classes(
    splits: Mapping[str, object],
    keys: Keys = None,
    given: ClassMap | None = None,
    rename: Rename | None = None,
    *,
    prefer: ClassMap | None = None,
    from_one: bool = False,
    checks_rename: bool = True,
) -> ClassMatch:
    """Find the classes of some datasets, by split. A split that is None is passed over.

    They are ``given``, or else the first part keeps its labels and other classes follow. A model's
    classes to ``prefer`` set the order if the data has the same ones. With ``from_one``, the labels
    of a lone dataset that counts from 0 are shifted too. ``checks_rename`` is False where some
    splits are left out, which may have a class that ``rename`` names.
    """
    parts = list(_parts(splits, keys))
    if given or rename or from_one or not _may_stay_unchanged(parts, keys):
        _read_open_lists(parts, keys, given)
    named = [
        (part.place, own) for part in parts for own in ([part.own] if part.own else part.wrapped)
    ]
    if rename and checks_rename and named and all(part.own or part.wrapped for part in parts):
        names = dict.fromkeys(name for _, own in named for name in own.classes)
        check_renamed_exist(rename, ClassMap(tuple(names), 0), "the data")
    classes = given or _joined([(place, own.renamed(rename)) for place, own in named])
    can_reorder = given is None and all(part.own for part in parts)
    if prefer and classes and can_reorder and set(prefer.classes) == set(classes.classes):
        classes = prefer
    infos = {id(part.dataset): _info(part, parts, classes, given, rename) for part in parts}
    lists = [names for part in parts for names in (part.info.classes, *part.behind) if names]
    if classes is None and lists:
        listed = ClassMap.from_one(max(lists, key=len)).names
        infos = {key: info._replace(listed=listed) for key, info in infos.items()}
    return ClassMatch(classes, infos)


def check_numbers_agree(datasets: Sequence[object], options: ParseOptions) -> None:
    """For a collate, which cannot tell a sample's dataset: refuse numbers with two meanings."""
    lists = filter(None, (describe_dataset(one, options.keys).classes for one in datasets))
    maps = [ClassMap.from_one(names) for names in lists if is_background(names[0])]
    given = options.class_map or ClassMap(())
    moved = [
        name
        for own in maps
        for name in own.classes
        if given.label_of(name) not in (None, own.label_of(name))
    ]
    if moved or not _agree(maps):
        raise CLASSES_DIFFER.exception(
            f"The datasets' own classes are {[own.nearest('') for own in maps[:3]]}, which do not "
            "have the labels of each other or of classes=, and a collate gets only the numbers. "
            "Give the labels as names, or use a DetectionDataModule, which matches them by name."
        )


def listed_classes(dataset: object, keys: Keys = None) -> Sequence[str] | None:
    """The longest class list in a dataset or behind its wrappers, as it is written there."""
    lists: list[Sequence[str] | None] = []
    for part in _parts({"the dataset": dataset}, keys):
        lists += [part.info.classes, *([] if hasattr(part.dataset, "coco") else part.behind)]
    return max(filter(None, lists), key=len, default=None)


def _parts(splits: Mapping[str, object], keys: Keys) -> Iterator[_Part]:
    for split, whole in splits.items():
        datasets = [] if whole is None else list(parts_of(whole))
        for number, dataset in enumerate(datasets):
            place = split if len(datasets) == 1 else f"part {number} of {split}"
            info = describe_dataset(dataset, keys)
            part = _Part(place, dataset, info, [] if info.classes else list(_behind(dataset, keys)))
            if info.classes and not part.open_list:
                part.own = ClassMap.from_one(info.classes)
            yield part


def _behind(wrapper: Any, keys: Keys) -> Iterator[Sequence[str] | None]:
    if getattr(getattr(wrapper, "coco", None), "cats", None):
        yield coco_classes(wrapper.coco)[0]
    elif (inner := getattr(wrapper, "dataset", wrapper)) is not wrapper:
        for part in parts_of(inner):
            names = describe_dataset(part, keys).classes
            yield from [names] if names else list(_behind(part, keys)) or [None]


def _agree(maps: Sequence[ClassMap]) -> bool:
    pairs = combinations(dict.fromkeys(maps), 2)
    return all(one.first_conflict(other) is None for one, other in pairs)


def _joined(named: Sequence[tuple[str, ClassMap]]) -> ClassMap | None:
    if not named:
        return None
    first_place, first = named[0]
    if _agree([own for _, own in named]):  # so every label stays, also after a gap
        first = max((own for _, own in named), key=len)
    classes = ClassMap.by_label(("", *first.names[first.first_label :]))
    for place, own in named:
        classes = classes.joined(own, (first_place, place))
    return classes


def _may_stay_unchanged(parts: list[_Part], keys: Keys) -> bool:
    """Whether all of the data has one list without the background, and numbers it in one way."""
    lists = [part.open_list for part in parts if part.open_list]
    if any(part.own or part.wrapped for part in parts) or not _agree(lists):
        return False
    one_per_type = {type(part.dataset): part for part in parts if part.open_list}.values()
    if len(one_per_type) < 2:
        return True
    return not {0, 1} <= {_first_label(part, keys) for part in one_per_type}


def _read_open_lists(parts: list[_Part], keys: Keys, given: ClassMap | None) -> None:
    """Decide where the labels start of each part whose classes lack the background."""
    found = [(part, _first_label(part, keys)) for part in parts if part.open_list]
    for part, first in found:
        names = part.info.classes or ()
        alike = {
            proof
            for other, proof in found
            if type(other.dataset) is type(part.dataset) and other.info.classes == names
        } - {None}
        if first is None and len(alike) == 1:
            first = alike.pop()
        if first is None and given and given.classes == list(map(normalise_name, names)):
            first = given.first_label
        if first is None:
            raise CLASSES_DIFFER.exception(
                f"The classes of {part.place} are {list(names)}, and its labels fit them when "
                'counted from 0 and when counted from 1. Start that list with "__background__" and '
                "number the labels from 1, or pass the same list as classes= if they count from 1.",
                kind=DatasetError,
            )
        part.own = ClassMap.from_one(names) if first else part.open_list


def _first_label(part: _Part, keys: Keys) -> int | None:
    """Load samples until a label shows whether they count from 0 or from 1. None if none does."""
    dataset, count, has_numbers = part.dataset, len(part.info.classes or ()), False
    if isinstance(dataset, Iterator):  # reading would use it up
        return None
    with seeded(0):
        if is_stream(dataset):
            samples: Iterator[object] = islice(dataset, _MAX_STREAMED)
        else:
            samples = (dataset[i] for i in range(len(dataset)))
        for i, raw in enumerate(progress_bar("Reading labels", samples, delay=1)):
            if raw is None:
                continue
            parts = split_parts(raw, keys, i)
            values = parts.target.get("labels")
            if parts.counts_from_zero or as_names(values) or noted_facts(values)[0]:
                return 1
            labels = parse_labels(values, SampleRef(i))
            has_numbers = has_numbers or len(labels) > 0
            if 0 in labels or count in labels:
                return 0 if 0 in labels else 1
    return None if has_numbers else 1


def _info(
    part: _Part,
    parts: list[_Part],
    classes: ClassMap | None,
    given: ClassMap | None,
    rename: Rename | None,
) -> DatasetInfo:
    """Say how a part's numbers are read: by its own classes, as they are, or not at all."""
    if part.info.classes:
        return part.info._replace(own=part.own)
    behind = [ClassMap.from_one(names) for names in part.behind if names]
    if not behind:
        named = next((other for other in parts if other.info.classes or other.wrapped), None)
        if given or named is None:
            return part.info
        return part.info._replace(
            unnamed=f"They are in {part.place}, and {named.place} names its classes. Pass "
            f"classes=[...] to say what the numbers mean from 1, {NAME_THE_LABELS}."
        )
    if part.wrapped and classes:
        longest = max(behind, key=len)
        fits = _agree([longest.renamed(rename), classes]) and (given or all(part.behind))
        # Labels that were passed on unchanged would exceed a shorter classes=, and be refused.
        is_renumbered = given and not rename and len(given) < len(longest)
        if _agree(behind) and (fits or is_renumbered):
            return part.info._replace(own=longest if rename else None)
    else:
        lists = [names for one in parts for names in (one.info.classes, *one.behind) if names]
        others = [] if given else [classes] if classes else map(ClassMap.from_one, lists)
        if _agree([*behind, *others]):
            return part.info
    return part.info._replace(
        unnamed=f"They come from your own code in {part.place}, around datasets whose labels are "
        "not those of the classes in use. Read those datasets with one classes=, "
        f"{NAME_THE_LABELS}."
    )
