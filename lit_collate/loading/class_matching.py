"""One list of classes for several datasets: the parts of a split, and the splits themselves."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from lit_collate.core.classes import (
    UNUSED,
    Classes,
    first_difference,
    is_background,
    union_of_classes,
)
from lit_collate.core.errors import DatasetError
from lit_collate.core.problems import make_problem, warn_of
from lit_collate.loading.dataset_info import Keys, coco_classes, describe_dataset
from lit_collate.loading.parts import parts_of


def classes_by_place(splits: Mapping[str, Any], keys: Keys) -> dict[str, Classes | None]:
    """Each part's own classes, under a name for messages such as ``part 1 of train``."""
    found = {}
    for split, dataset in splits.items():
        parts = [] if dataset is None else list(parts_of(dataset))
        for number, part in enumerate(parts):
            place = split if len(parts) == 1 else f"part {number} of {split}"
            found[place] = describe_dataset(part, keys).classes
    return found


def merge_classes(splits: Mapping[str, Any], keys: Keys) -> Classes | None:
    """The first dataset keeps its labels, and further classes follow. None if none has names."""
    named = {place: names for place, names in classes_by_place(splits, keys).items() if names}
    if not named:
        return None
    if not _check_matchable(named):
        return max(named.values(), key=len)
    first, *others = named.values()
    return union_of_classes([first, *([n for n in o if not n.startswith(UNUSED)] for o in others)])


def classes_of_model(splits: Mapping[str, Any], keys: Keys) -> Classes | None:
    """As `merge_classes`. If the first split is in a wrapper, the classes behind that lead."""
    merged, (name, first) = merge_classes(splits, keys), next(iter(splits.items()))
    if first is None or merge_classes({name: first}, keys):
        return merged
    behind = wrapped_classes(first)
    if not isinstance(behind, list | tuple) or not behind or not is_background(str(behind[0])):
        return merged
    return union_of_classes([behind, merged or ()])


def check_against(classes: Classes | None, split: str, dataset: Any, keys: Keys) -> None:
    """Raise for a part that cannot be matched to ``classes``, and warn of a doubtful one."""
    _warn_of_clash_behind_wrappers(split, dataset, keys)
    if classes is None:
        return
    own = classes_by_place({split: dataset}, keys)
    for place, names in own.items():
        if names and not is_background(names[0]) and names[0] != classes[0]:
            _check_matchable({"classes=": classes[1:], place: names})
        nameless = names is None or all(name.isdecimal() for name in names[1:])
        if nameless and len(own) > 1 and any(own.values()):
            shown = list(classes[1:])
            warn_of(make_problem("classes-differ", "no names", unnamed=place, classes=shown))


def _warn_of_clash_behind_wrappers(split: str, dataset: Any, keys: Keys) -> None:
    wrappers = [part for part in parts_of(dataset) if not describe_dataset(part, keys).classes]
    hidden = [names for wrapper in wrappers for names in _classes_behind(wrapper, keys)]
    for one, other in combinations(dict.fromkeys(hidden), 2):
        if (label := first_difference(one, other)) is not None:
            facts = {"label": label, "one": one[label], "other": other[label], "place": split}
            warn_of(make_problem("classes-differ", "behind a wrapper", None, **facts))
            return


def _classes_behind(wrapper: Any, keys: Keys) -> Iterator[Classes]:
    """The classes of each dataset in a wrapper, or of a subclass of ``CocoDetection``."""
    if getattr(getattr(wrapper, "coco", None), "cats", None):
        yield coco_classes(wrapper.coco)[0] or ()
    elif (inner := getattr(wrapper, "dataset", wrapper)) is not wrapper:
        for part in parts_of(inner):
            names = describe_dataset(part, keys).classes
            yield from [names] if names else _classes_behind(part, keys)


def _check_matchable(named: Mapping[str, Sequence[str]]) -> bool:
    """Whether any labels differ in meaning. It raises if those cannot be matched by name."""
    unclear = [place for place, names in named.items() if not is_background(names[0])]
    for (one_place, one), (other_place, other) in combinations(named.items(), 2):
        if (position := first_difference(one, other)) is None:
            continue
        if not unclear:
            return True
        problem = make_problem(
            "classes-differ",
            "cannot match",
            position=position,
            one=one[position],
            other=other[position],
            one_place=one_place,
            other_place=other_place,
            unclear=unclear[-1],
        )
        raise DatasetError(str(problem), code=problem.code)
    return False


def wrapped_classes(dataset: Any) -> Any:
    """The ``classes`` behind a wrapper of the user's own. Its labels are never changed to
    match them, since the wrapper may have changed the labels."""
    for part in parts_of(dataset):
        if (classes := getattr(part, "classes", None)) is not None:
            return classes
        if (inner := getattr(part, "dataset", None)) is not None and inner is not part:
            return merge_classes({"the wrapped dataset": inner}, None) or wrapped_classes(inner)
    return None
