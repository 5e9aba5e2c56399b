"""Pair each target with its prediction, and match their classes by name."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import torch

from lit_collate.evaluation.metrics.base import UNPAIRED_PREDICTIONS, check_same_length
from lit_collate.io.dataset import DetectionDataset, index_subset
from lit_collate.io.images import is_read_upright
from lit_collate.io.locate.paths import as_posix, stem_of
from lit_collate.models.class_names import renumbered_class
from lit_collate.problems import Code
from lit_collate.structures.classes import CLASSES_DIFFER, normalise_name, union_of_classes
from lit_collate.structures.record import plain_id
from lit_collate.structures.types import BoxDict

NOT_SCORABLE = Code(
    "not-scorable",
    "error",
    meaning="The predictions or the targets are not a list of dicts, or the targets have no boxes.",
    fix="Pass one dict per image, and use a labelled split.",
)

NestedPredictions = Iterable["BoxDict | NestedPredictions"]

_MAX_LISTED = 25


def flatten_predictions(predictions: NestedPredictions) -> Iterator[BoxDict]:
    for entry in predictions:
        if isinstance(entry, Mapping):
            yield entry
        elif isinstance(entry, list | tuple):
            yield from flatten_predictions(entry)
        else:
            raise NOT_SCORABLE.exception(
                "Predictions must be a list of dicts, one per image, but they hold a "
                f"{type(entry).__name__}."
            )


def targets_of(dataset: DetectionDataset, classes: list[str]) -> tuple[list[BoxDict], list[str]]:
    """Return a dataset's targets with their paths, and the class names for their labels.

    If the dataset numbers ``classes`` differently, its labels are mapped by name, and the classes
    that only it has come last.
    """
    own = dataset.classes
    labels = torch.arange(len(own))
    if renumbered_class(own, classes):
        classes = list(union_of_classes([classes, own]))
        labels = torch.tensor([0, *map(classes.index, own[1:])])
    targets = (dataset.target(i) for i in range(len(dataset)))
    return [
        {**target, "labels": labels[target["labels"]], "path": dataset.path(i)}
        for i, target in enumerate(targets)
    ], classes


def check_frames(predictions: Sequence[BoxDict], dataset: DetectionDataset) -> None:
    """Refuse a prediction on an EXIF-rotated file if the dataset's boxes ignore that rotation."""
    if (images := index_subset(dataset)) is None:
        return
    for position, found in enumerate(predictions):
        path, size = images.path(position), images.index.size(images.rows[position])
        is_from_file = found.get("path") is not None and found.get("image_id") is None
        if (
            is_from_file
            and os.path.isfile(path)
            and not is_read_upright(path, images.index.exif, size)
        ):
            raise UNPAIRED_PREDICTIONS.exception(
                f"{path} was rotated upright for its prediction, and the dataset's boxes are for "
                "its pixels as stored. Give predict the dataset itself."
            )


def pair_up(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> list[BoxDict]:
    """Put the predictions in the targets' order, by file or by id where both have one."""
    check_same_length(predictions, targets)
    readings: list[tuple[Callable[[BoxDict], Hashable], Callable[[BoxDict], Hashable]]] = [
        (_file, _file),
        (_image_id, _image_id),
        (_stem, _id_as_stem),
    ]
    conflict = None
    for key_of_prediction, key_of_target in readings:
        ours, theirs = list(map(key_of_prediction, predictions)), list(map(key_of_target, targets))
        if None in ours or None in theirs:
            continue
        if ours == theirs:
            return list(predictions)
        if set(ours) == set(theirs) and len(set(ours)) == len(ours):
            by_key = dict(zip(ours, predictions))
            return [by_key[key] for key in theirs]
        if key_of_prediction is _image_id or set(ours) & set(theirs):
            conflict = conflict or next(pair for pair in zip(ours, theirs) if pair[0] != pair[1])
    if conflict is not None:
        raise UNPAIRED_PREDICTIONS.exception(
            f"The predictions are not of the targets' images: a prediction is for {conflict[0]!r} "
            f"and its target for {conflict[1]!r}. Predict on the same split, or remove the ids to "
            "pair them in order."
        )
    return list(predictions)


def _file(image: BoxDict) -> str | None:
    return None if image.get("path") is None else os.path.realpath(image["path"])


def _image_id(image: BoxDict) -> str | None:
    """Return the id as text without leading zeros, since COCO's file names are padded ids."""
    image_id = plain_id(image.get("image_id"))
    return None if image_id is None else _without_padding(str(image_id))


def _stem(image: BoxDict) -> str | None:
    path = image.get("path")
    return None if path is None else _without_padding(stem_of(as_posix(os.fspath(path))))


def _id_as_stem(image: BoxDict) -> str | None:
    """Return the file's stem, or a text id. A numeric id may be only a position in a dataset."""
    if image.get("path") is not None:
        return _stem(image)
    image_id = image.get("image_id")
    return _without_padding(stem_of(image_id)) if isinstance(image_id, str) else None


def _without_padding(text: str) -> str:
    return text.lstrip("0") or "0" if text.isdecimal() else text


def match_names(predictions: Sequence[BoxDict], classes: Sequence[str]) -> list[BoxDict]:
    """Relabel the predictions by their ``names``, if they number the classes differently."""
    if not all(len(one.get("names", ())) == len(one["labels"]) for one in predictions):
        return list(predictions)
    label_of = {normalise_name(name): label for label, name in enumerate(classes)}
    pairs = {pair for one in predictions for pair in zip(_labels(one), _names(one))}
    unknown = sorted((label, name) for label, name in pairs if name not in label_of)
    if any(label_of.get(name, label) != label for label, name in pairs):
        if unknown:
            names = sorted({name for _, name in unknown})[:_MAX_LISTED]
            CLASSES_DIFFER.warn(
                "The predictions number their classes differently, so they are matched by name. "
                f'These match no class and are left out: {names}. Rename them in "names" if they '
                "are among the classes."
            )
        return [_relabelled(one, label_of) for one in predictions]
    for label, name in unknown:
        if name != str(label) and 0 <= label < len(classes):
            CLASSES_DIFFER.warn(
                f"The label {label} is {classes[label]!r} in the data and {name!r} in the model. "
                "If they are not the same class, the scores mean nothing."
            )
            break
    return list(predictions)


def _labels(prediction: BoxDict) -> list[int]:
    return torch.as_tensor(prediction["labels"]).long().tolist()


def _names(prediction: BoxDict) -> list[str]:
    return [normalise_name(str(name)) for name in prediction.get("names", ())]


def _relabelled(prediction: BoxDict, label_of: dict[str, int]) -> BoxDict:
    """Give each detection the label of its name. An unknown name gets -1, which is not scored."""
    return {**prediction, "labels": [label_of.get(name, -1) for name in _names(prediction)]}
