"""Pair each target with the prediction for the same image."""

import hashlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

from lit_collate.io.dataset import DetectionDataset, index_subset
from lit_collate.io.images import read_frame
from lit_collate.io.locate.paths import as_posix, stem_of
from lit_collate.problems import Code, plural
from lit_collate.structures.carrier import ANNOTATIONS, path_of
from lit_collate.structures.record import plain_id
from lit_collate.structures.results import digests
from lit_collate.structures.types import BoxDict, NestedPredictions

NOT_SCORABLE = Code(
    "not-scorable",
    "error",
    meaning="The predictions or the targets are not a list of dicts, the targets have no boxes, or "
    "one side lacks the masks, keypoints or corners that `iou_type` compares.",
    fix="Pass one dict per image, and use a labelled split that was read with those shapes.",
)
UNPAIRED_PREDICTIONS = Code(
    "unpaired-predictions",
    "error",
    meaning="The predictions and the targets are not of the same images, or a prediction does not "
    "say which image it is for.",
    fix="Predict on the dataset that holds the targets.",
)

Order = Sequence[int]
"""For each target, the position of its prediction."""

_PARTS_OF_MOVED_FILE = 3
"""A file that has moved is known by this many parts of its path, as in ``val/images/1.jpg``."""
_ENOUGH_IMAGES = 3
"""One or two images may differ from their annotations only because a box was clipped."""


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


def check_frames(predictions: Sequence[BoxDict], dataset: DetectionDataset) -> None:
    """Refuse a prediction on an EXIF-rotated file if the dataset's boxes ignore that rotation."""
    if (images := index_subset(dataset)) is None:
        return
    for position, found in enumerate(predictions):
        path, size = images.path(position), images.index.size(images.rows[position])
        is_from_file = path_of(found) is not None and found.get("image_id") is None
        if (
            is_from_file
            and os.path.isfile(path)
            and not read_frame(path, images.index.exif, size)[1]
        ):
            raise UNPAIRED_PREDICTIONS.exception(
                f"{path} was rotated upright for its prediction, and the dataset's boxes are for "
                "its pixels as stored. Give predict the dataset itself."
            )


def pair_up(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> list[BoxDict]:
    """Put the predictions in the targets' order, by the surest thing that both sides know."""
    if len(predictions) != len(targets):
        raise UNPAIRED_PREDICTIONS.exception(
            f"There are {plural(len(predictions), 'prediction')} for "
            f"{plural(len(targets), 'target')}. Predict on exactly the images of the targets."
        )
    order = _by_file(predictions, targets)
    if order is None:
        order = (
            _by_id(predictions, targets)
            or _by_file_name(predictions, targets)
            or _by_annotations(predictions, targets)
            or range(len(targets))
        )
        for position, target in zip(order, targets):
            _check_pair(predictions[position], target)
        _check_annotations([predictions[position] for position in order], targets)
    return [predictions[position] for position in order]


def _order_of(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> Order | None:
    """None unless the keys are in the same order, or tell all of the same images apart."""
    if ours == theirs:
        return range(len(ours))
    position_of = {key: position for position, key in enumerate(ours)}
    if len(position_of) == len(ours) and position_of.keys() == set(theirs):
        return [position_of[key] for key in theirs]
    return None


def _other_images(ours: Sequence[Hashable], theirs: Sequence[Hashable], key: str) -> Exception:
    wanted = set(theirs)
    pairs = [pair for pair in zip(ours, theirs) if pair[0] != pair[1]]
    one, other = next((pair for pair in pairs if pair[0] not in wanted), pairs[0])
    return UNPAIRED_PREDICTIONS.exception(
        f"The predictions cannot be paired with the targets: one is for {one!r}, and the target "
        f"in its place for {other!r}. Predict on the dataset that holds the targets. If they are "
        f'the same images, set "{key}" to None in each prediction.'
    )


def _by_file(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> Order | None:
    ours, theirs = (
        [path for one in side if (path := path_of(one))] for side in (predictions, targets)
    )
    if not len(ours) == len(theirs) == len(targets):
        return None
    if ours == theirs and len(set(ours)) == len(ours):
        return range(len(ours))
    files = [list(map(os.path.realpath, side)) for side in (ours, theirs)]
    if set(files[0]) != set(files[1]):  # they may be copies, or may have moved
        if all(map(os.path.isfile, ours + theirs)):
            files = [list(map(_content, side)) for side in (ours, theirs)]
        else:
            count = min(_PARTS_OF_MOVED_FILE, *(len(_parts(path)) for path in ours + theirs))
            files = [["/".join(_parts(path)[-count:]) for path in side] for side in (ours, theirs)]
    if sorted(files[0]) != sorted(files[1]):
        raise _other_images(ours, theirs, "path")
    if len(set(files[0])) == len(ours):
        return _order_of(*files)
    # Some images share a file, as tiles do, so their ids must tell them apart.
    keys = [list(zip(names, map(_id, side))) for names, side in zip(files, (predictions, targets))]
    order = _order_of(*keys) or _by_annotations(predictions, targets) or _order_of(*files)
    if order is None:
        raise _other_images(ours, theirs, "path")
    return order


def _by_id(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> Order | None:
    ours, theirs = list(map(_id, predictions)), list(map(_id, targets))
    if None in ours or None in theirs or (ours == theirs and len(set(ours)) < len(ours)):
        return None
    if (order := _order_of(ours, theirs)) is None:
        raise _other_images(ours, theirs, "image_id")
    return order


def _by_file_name(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> Order | None:
    """Pair files with ids that are their names, such as ``"day/0001"`` or COCO's numbers."""
    paths = [path for one in predictions if (path := path_of(one))]
    ids = [image_id for one in targets if (image_id := plain_id(one.get("image_id"))) is not None]
    if not len(paths) == len(ids) == len(targets):
        return None
    stems = [[_name(str(text), 1) for text in side] for side in (paths, ids)]
    if not all(isinstance(image_id, str) for image_id in ids):
        order = _order_of(*stems)
        may_be_positions = ids in (list(range(len(ids))), list(range(1, len(ids) + 1)))
        if may_be_positions and order is not None and stems[0] != stems[1]:
            raise _other_images(paths, ids, "path")
        return order
    count = min(len(_parts(str(text))) for text in (*paths, *ids))
    order = _order_of(*([_name(str(text), count) for text in side] for side in (paths, ids)))
    if order is None and set(stems[0]) & set(stems[1]):
        raise _other_images(paths, ids, "path")
    return order


def _by_annotations(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> Order | None:
    """Pair by the annotations that came with each predicted image. Equal ones can be swapped."""
    ours = [known for one in predictions if (known := _annotations(one))]
    if len(ours) != len(targets):
        return None
    theirs = list(map(digests, targets))
    if sorted(ours) != sorted(theirs):  # the labels may count in another list of classes
        return _order_of([boxes for boxes, _ in ours], [boxes for boxes, _ in theirs])
    positions: dict[tuple[str, str], list[int]] = {}
    for position, key in reversed(list(enumerate(ours))):
        positions.setdefault(key, []).append(position)
    return [positions[key].pop() for key in theirs]


def _check_pair(found: BoxDict, target: BoxDict) -> None:
    """Where only some images have a file or an id, those must still agree."""
    for key, identity in (("path", _file), ("image_id", _id)):
        ours, theirs = identity(found), identity(target)
        if ours is not None and theirs is not None and ours != theirs:
            raise _other_images([ours], [theirs], key)


def _check_annotations(predictions: Sequence[BoxDict], targets: Sequence[BoxDict]) -> None:
    """Refuse pairs in which the predicted images came with other boxes than their targets have."""
    known = ((_annotations(one), target) for one, target in zip(predictions, targets))
    pairs = [(ours[0], digests(target)[0]) for ours, target in known if ours and ours[0]]
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    are_shuffled = {ours for ours, _ in differing} & {theirs for _, theirs in differing}
    if are_shuffled or len(differing) == len(pairs) >= _ENOUGH_IMAGES:
        raise UNPAIRED_PREDICTIONS.exception(
            f"{len(differing)} of the predicted images came with other boxes than their targets "
            "have, so they are of another split or in another order. Predict on the dataset that "
            'holds the targets. If its annotations were changed, give both sides a "path".'
        )


def _annotations(found: BoxDict) -> tuple[str, str] | None:
    return ANNOTATIONS.find(found.get("boxes"))


def _file(image: BoxDict) -> str | None:
    return (path := path_of(image)) and os.path.realpath(path)


def _content(path: str) -> str:
    return hashlib.blake2b(Path(path).read_bytes()).hexdigest()


def _id(image: BoxDict) -> str | None:
    image_id = plain_id(image.get("image_id"))
    return None if image_id is None else _without_padding(str(image_id))


def _parts(path: str) -> list[str]:
    return [part for part in as_posix(path).split("/") if part not in ("", ".", "..")] or [""]


def _name(path: str, parts: int) -> str:
    """The last parts of a path, without the extension."""
    *folders, file = _parts(path)[-parts:]
    return "/".join([*folders, _without_padding(stem_of(file))])


def _without_padding(text: str) -> str:
    """COCO's file names are ids with leading zeros."""
    return text.lstrip("0") or "0" if text.isdecimal() else text
