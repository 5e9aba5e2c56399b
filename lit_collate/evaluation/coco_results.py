"""Write predictions as a COCO results file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from lit_collate.evaluation.class_matching import named_detections
from lit_collate.evaluation.metrics.base import (
    PREDICTION_COLUMNS,
    as_arrays,
    as_xywh,
    finite_rows,
)
from lit_collate.evaluation.overlaps import SHAPES
from lit_collate.evaluation.pairing import UNPAIRED_PREDICTIONS, flatten_predictions
from lit_collate.evaluation.weak_detections import with_weak_detections
from lit_collate.io.dataset import CategoryIds
from lit_collate.io.output import writing
from lit_collate.loading.ranks import all_ranks_arrive, current_shard, gather_from_ranks
from lit_collate.problems import INVALID_ARGUMENT, Code
from lit_collate.structures.carrier import SOURCE, path_of
from lit_collate.structures.classes import CLASSES_DIFFER, DROPPED, ClassMap, Rename, checked_rename
from lit_collate.structures.record import plain_id
from lit_collate.structures.results import labels_of, noted_classes
from lit_collate.structures.types import BoxDict, NestedPredictions

RESULTS_INCOMPLETE = Code(
    "results-incomplete",
    "error",
    meaning="A COCO results file would lack some detections: they are not finite, their class has "
    "no category id, or they are on another rank.",
    fix="Pass the `category_ids` of the predicted dataset, and call `write_coco_results` on every "
    "rank.",
)

Row = dict[str, object]


class ImageKey(NamedTuple):
    id: object
    file: str | None
    has_own_id: bool
    """Whether a COCO file states the id, which is then written as it is."""


ByImage = dict[ImageKey, list[Row]]

_PATIENCE = 60
"""Seconds to wait for the other ranks, since a program may call us on one rank only."""
_OFFICIAL_NAME = re.compile(r"(.*/)?(?:COCO_[a-z]+\d{4}_)?(000\d{9})")
"""COCO names each of its images after its id."""


def write_coco_results(
    predictions: NestedPredictions,
    path: str | os.PathLike[str],
    category_ids: Sequence[int | str | None] | Mapping[str, int | str],
    *,
    rename: Rename | None = None,
    sync: bool = True,
) -> None:
    """Write predictions as COCO results JSON, with the original image and category ids.

    Images without a COCO file that have COCO's own names, such as ``000000000139.jpg``, get its
    numbers. The weak detections that ``predict`` hides by default are written too.
    ``masks`` become the RLE ``segmentation``, and ``keypoints`` and ``corners`` flat lists.
    On several ranks, call it on all of them: their predictions are joined, and written once.

    Args:
        predictions: what ``Trainer.predict`` returns, or the first result of ``get_preds``: dicts
            of ``image_id``, ``boxes`` in original pixels, ``labels`` and ``scores``.
        path: the file to write. If it exists, it must hold earlier results.
        category_ids: ``dataset.category_ids``, or a dict of each name's id: both are matched with
            the predictions by name. A plain list has the id of each of the model's labels.
        rename: new names for the predictions' classes. None leaves a class out.
        sync: join the predictions of every rank. Pass False if this rank has them all.

    Example:
        >>> from pathlib import Path
        >>> import lit_collate as lc
        >>> found = {"image_id": 139, "boxes": [[8, 8, 40, 30]], "labels": [1], "scores": [0.5]}
        >>> lc.write_coco_results([found], "results.json", category_ids=[None, 18])
        >>> Path("results.json").read_text()
        '[{"image_id": 139, "category_id": 18, "bbox": [8.0, 8.0, 32.0, 22.0], "score": 0.5}]'
    """
    by_image: ByImage = {}
    stated = category_ids.image_ids if isinstance(category_ids, CategoryIds) else ()
    own_ids = {stated[row] for row in range(len(stated))}
    (ids, classes), rename = _categories(category_ids), checked_rename(rename)
    for found in flatten_predictions(predictions):
        if (image_id := plain_id(found.get("image_id"))) is None:
            raise UNPAIRED_PREDICTIONS.exception(
                'A prediction has no "image_id". Predict on a dataset, whose targets each have one.'
            )
        has_own_id = bool((source := SOURCE.of(found)) and source["has_own_ids"])
        key = ImageKey(image_id, path_of(found), has_own_id or image_id in own_ids)
        rows = _rows(found, ids, classes, rename)
        # A file that was predicted twice is written once.
        by_image[key] = rows if key.file else by_image.get(key, []) + rows
    with _joined_over_ranks(by_image, os.fspath(path), sync) as joined:
        if joined is not None:
            image_ids = _image_ids(joined)
            results = [{"image_id": image_ids[key], **row} for key in joined for row in joined[key]]
            with writing(path, is_own=_holds_results) as partial:
                partial.write_text(json.dumps(results), encoding="utf-8")


def _holds_results(path: Path) -> bool:
    try:
        rows = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    keys = {"image_id", "category_id", "bbox", "score"}
    optional = {shapes.coco_key for shapes in SHAPES.values()}
    return isinstance(rows, list) and all(
        isinstance(row, dict) and row.keys() - optional == keys for row in rows
    )


def _categories(
    category_ids: Sequence[int | str | None] | Mapping[str, int | str],
) -> tuple[Mapping[object, object], ClassMap | None]:
    """The id of each label, and the labels' names if those are known."""
    if isinstance(category_ids, str | Dataset) or not isinstance(category_ids, Iterable):
        raise INVALID_ARGUMENT.exception(
            f"category_ids is a {type(category_ids).__name__}. Pass dataset.category_ids, a dict "
            "of each name's id, or a list of each label's id.",
            kind=TypeError,
        )
    if not isinstance(category_ids, Mapping):
        names = category_ids.classes if isinstance(category_ids, CategoryIds) else None
        return dict(enumerate(category_ids)), ClassMap.by_label(names) if names else None
    if not all(isinstance(name, str) for name in category_ids):
        return dict(category_ids.items()), None
    return dict(enumerate(category_ids.values(), 1)), ClassMap.by_label(["", *category_ids])


def _rows(
    prediction: BoxDict,
    ids: Mapping[object, object],
    classes: ClassMap | None,
    rename: Rename | None,
) -> list[Row]:
    whole, own = named_detections(prediction, classes)
    found, where = as_arrays(whole, PREDICTION_COLUMNS), f"image {prediction['image_id']!r}"
    if not finite_rows(found).all():
        raise RESULTS_INCOMPLETE.exception(
            f"A detection in {where} has a value that is not finite. Check the model's weights, "
            "or remove such detections first."
        )
    if rename and (classes is None or (own is None and len(found["boxes"]))):
        raise INVALID_ARGUMENT.exception(
            "rename= needs predictions with names, and dataset.category_ids or a dict of ids."
        )
    if own and classes:
        labels = labels_of(whole)
        written = own.relabel(labels, classes, rename)
        is_class = np.array([own.is_class(label) for label in labels], bool)
        is_kept = (is_class & (written != DROPPED)) | (labels >= len(own))
        names = list(map(own.name_of, labels))
    else:
        _check_numbering(prediction, len(ids))
        written = labels_of(with_weak_detections(prediction))
        is_kept, names = np.ones(len(written), bool), list(map(str, written))
    rows, boxes = [], as_xywh(found["boxes"]).tolist()
    shapes = {
        kind.coco_key: kind.as_coco(kind.read(whole, "prediction"))
        for kind in SHAPES.values()
        if kind.field in whole
    }
    for row in np.flatnonzero(is_kept):
        if (category := ids.get(int(written[row]))) is None:
            raise RESULTS_INCOMPLETE.exception(
                f"A detection in {where} has the class {names[row]!r}, which has no category id. "
                "Pass category_ids that have it, or rename or drop it with rename=."
            )
        score = float(found["scores"][row])
        rows.append({"category_id": plain_id(category), "bbox": boxes[row], "score": score})
        rows[-1] |= {key: values[row] for key, values in shapes.items()}
    return rows


def _check_numbering(found: BoxDict, count: int) -> None:
    """Refuse ids without names if they may be the dataset's, which counts differently."""
    own, source = noted_classes(found), SOURCE.of(found)
    if own is None or source is None or len(source["classes"]) != count:
        return
    of_data = ClassMap.by_label(source["classes"])
    for name in of_data.classes:
        if name in own and own.label_of(name) != of_data.label_of(name):
            raise CLASSES_DIFFER.exception(
                f"{name!r} is the label {own.label_of(name)} in the model and "
                f"{of_data.label_of(name)} in the data, and category_ids may follow either. Pass "
                "dataset.category_ids itself, or a dict of each name's id."
            )


def _image_ids(images: ByImage) -> dict[ImageKey, object]:
    """The id to write for each image. COCO's file names become numbers, if all of them can."""
    ids = {key: key.id for key in images}
    for image_id, count in Counter(ids.values()).most_common(1):
        if count > 1:
            raise UNPAIRED_PREDICTIONS.exception(
                f"{count} files have the image id {image_id!r}, and would be written as one image. "
                "Write each dataset's results to a file of its own."
            )
    matches = {key: match for key in images if (match := _as_file_name(*key))}
    numbers = {key: int(match[2]) for key, match in matches.items()}
    folders = {match[1] for match in matches.values()}
    are_distinct = len(set((ids | numbers).values())) == len(ids)
    return ids | numbers if len(folders) == 1 and are_distinct else ids


def _as_file_name(image_id: object, file: str | None, has_own_id: bool) -> re.Match[str] | None:
    """Match an id that is only the name of a file which is named as COCO's are."""
    if not isinstance(image_id, str) or has_own_id:
        return None
    is_name = file is None or Path(file).stem == Path(image_id).name
    return _OFFICIAL_NAME.fullmatch(image_id) if is_name else None


@contextmanager
def _joined_over_ranks(own: ByImage, path: str, sync: bool) -> Iterator[ByImage | None]:
    """Give the first of the ranks that name the same path all their results, and the rest None."""
    ranks, rank = current_shard()
    if ranks == 1 or not sync:
        yield own
        return
    if not all_ranks_arrive(_PATIENCE):
        raise RESULTS_INCOMPLETE.exception(
            f"Only rank {rank} called write_coco_results, so {path} would lack the others' "
            "predictions. Call it on every rank, or pass sync=False if this rank has them all."
        )
    shards = [shard for shard in gather_from_ranks((rank, path, own)) if shard[1] == path]
    joined: ByImage = {}
    for *_, by_image in shards:
        joined |= {key: rows for key, rows in by_image.items() if key not in joined}
    try:
        yield joined if rank == shards[0][0] else None
    finally:
        gather_from_ranks(None)  # no rank goes on before the file is there
