import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Trainer
from PIL import Image
from torch.utils.data import DataLoader

import lit_collate as lc
from tests.support.files import painted_folder, put_image
from tests.support.models import PaintFinder
from tests.support.paint import painted

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]
NAMES = ["cat", "dog", "bird"]
TARGETS = [
    {"boxes": [A, B], "labels": [1, 2], "image_id": "a"},
    {"boxes": [A, B, C], "labels": [1, 1, 2], "difficult": [0, 0, 1], "image_id": "b"},
    {"boxes": [], "labels": [], "image_id": "c"},
]
FOUND = [
    {"boxes": [A, B], "labels": [1, 2], "scores": [0.9, 0.6], "image_id": "a"},
    {"boxes": [A, B, C], "labels": [1, 2, 2], "scores": [0.8, 0.7, 0.9], "image_id": "b"},
    {"boxes": [A, B], "labels": [3, 1], "scores": [0.65, 0.1], "image_id": "c"},
]


def test_a_worked_example():
    result = lc.evaluate(FOUND, TARGETS, NAMES, "area")
    assert result.per_class == pytest.approx({"cat": 2 / 3, "dog": 1 / 2})
    assert result.map == pytest.approx(7 / 12)
    assert result.best_threshold == 0.8  # F1 is 4/6 there, and no more at 0.6: 6/9
    assert result.confusion.tolist() == [[0] * 4, [1, 2, 0, 0], [1, 0, 0, 0], [0] * 4]
    assert result.curves["dog"].precision.tolist() == [0, 0.5]
    assert result.curves["cat"].recall.tolist() == pytest.approx([1 / 3, 2 / 3, 2 / 3])
    assert [(one.image_id, one.missed, one.false) for one in result.worst(2)] == [
        ("a", 1, 0),
        ("b", 1, 0),
    ]
    assert str(result).splitlines()[1].split() == ["cat", "3", "0.667", "1.000", "0.667"]
    document = json.loads(result.to_json())
    assert document["version"] == 1 and document["per_class"][2]["ap"] is None
    assert np.mean(document["per_class"][0]["curve"]) == pytest.approx(67 / 101)


def test_a_wrong_class_is_a_confusion_and_a_second_match_is_false():
    found = {"boxes": [A, A, B], "labels": [1, 1, 3], "scores": [0.9] * 3}
    result = lc.evaluate([found], TARGETS[:1], ["__background__", *NAMES])
    assert result.confusion.tolist() == [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0] * 4]
    assert result.worst(1)[0][3:] == (1, 2)


def test_predictions_find_their_targets_by_id_or_by_file():
    expected = lc.evaluate(FOUND, TARGETS, NAMES).to_json()
    assert lc.evaluate([FOUND[2:], FOUND[:2]], TARGETS, NAMES).to_json() == expected
    by_file = [{**one, "image_id": None, "path": f"x/{one['image_id']}.jpg"} for one in FOUND]
    assert lc.evaluate(by_file[::-1], TARGETS, NAMES).map == json.loads(expected)["map"]
    with pytest.raises(lc.BatchError, match="unpaired-predictions.*'z'.*'a'"):
        lc.evaluate([{**FOUND[0], "image_id": "z"}, *FOUND[1:]], TARGETS, NAMES)


def test_names_decide_when_the_labels_count_in_another_list():
    other = {1: (7, "cat"), 2: (1, "dog"), 3: (2, "kite")}
    found = [
        {**one, **dict(zip(("labels", "names"), zip(*map(other.get, one["labels"]))))}
        for one in FOUND
    ]
    expected = lc.evaluate(FOUND, TARGETS, NAMES).per_class
    assert lc.evaluate(found, TARGETS, NAMES).per_class == expected


def test_a_dog_is_no_fox():
    found = [{**FOUND[0], "names": ["cat", "dog"]}]

    def scores(classes, **options):
        return lc.evaluate(found, TARGETS[:1], classes, **options).per_class

    assert scores(["cat", "fox"]) == {"cat": 1, "fox": 0}
    assert scores(["cat", "fox"], rename={"fox": "dog"}) == {"cat": 1, "dog": 1}
    assert scores(["cat", "fox"], rename={"fox": None}) == {"cat": 1}
    for classes, rename in (["cat", "Dog"], None), (["a", "b"], None), (NAMES, {"cow": "cat"}):
        with pytest.raises((lc.BatchError, lc.DatasetError), match="classes-differ.*rename="):
            scores(classes, rename=rename)


def test_files_of_one_name_are_told_apart(tmp_path):
    files = [
        put_image(tmp_path / name / "0001.png", 60 + len(name), 20) for name in ("day", "night")
    ]
    truths = [{"boxes": [box], "labels": [1], "image_id": 0} for box in (A, B)]
    targets = [{**one, "path": file} for one, file in zip(truths, files)]
    found = [{**one, "scores": [0.9]} for one in targets]
    by_name = [{**one, "image_id": f"{name}/0001"} for one, name in zip(truths, ("day", "night"))]
    without_ids = [{**one, "image_id": None} for one in found]
    copy = {**found[0], "path": shutil.copy(files[0], tmp_path)}
    for ours, theirs in (found, targets), (without_ids, by_name), ([copy, found[1]], targets):
        assert lc.evaluate(ours[::-1], theirs, NAMES).map == 1
        with pytest.raises(lc.BatchError, match="unpaired-predictions"):
            lc.evaluate(ours[:1], theirs[1:], NAMES)


@pytest.mark.parametrize("has_files", [True, False])
def test_a_shuffled_loader_without_ids(has_files, tmp_path):
    samples = [painted(np.random.default_rng(seed), count=2) for seed in range(10)]
    if has_files:
        dataset = lc.read_dataset(painted_folder(tmp_path))
        samples = [dataset[number] for number in range(len(dataset))]
        for _, target in samples:
            del target["image_id"]
    loaders = [
        DataLoader(part, 3, shuffle=True, collate_fn=lc.DetectionCollate(160))
        for part in (samples[:5], samples[5:])
    ]
    trainer = Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    found = trainer.predict(lc.DetectionModule(PaintFinder()), loaders[0])
    own, other = ([t for batch in one for t in batch.original_targets()] for one in loaders)
    names = ["a", "b", "c"]
    assert lc.evaluate(found, own, names).map == lc.evaluate(found, own[::-1], names).map == 1
    assert bool(lc.evaluate(found, own, names).worst(1)[0].path) == has_files
    with pytest.raises(lc.BatchError, match="unpaired-predictions"):
        lc.evaluate(found, other, names)


class Unsure(PaintFinder):
    """Its scores are on both sides of the default threshold."""

    def detect(self, batch):
        found = super().detect(batch)
        for one in found:
            one["scores"] = one["labels"] * 0.25 + one["boxes"].sum(1) / 1e5
        return found


def test_the_weak_detections_are_hidden_and_scored(tmp_path):
    val = lc.read_dataset(painted_folder(tmp_path))
    model = lc.DetectionModule(Unsure(), classes=val.classes)
    found, everything = model.predict(val), model.predict(val, min_score=0)
    full = lc.evaluate(everything, val, val.classes).map
    assert min(score for one in found for score in one["scores"]) >= 0.5 and full == 1
    torch.save(found, "found.pt")
    rebuilt = [{name: one[name].cpu() for name in ("boxes", "labels", "scores")} for one in found]
    for same in (found, rebuilt[::-1], pickle.loads(pickle.dumps(found)), torch.load("found.pt")):
        assert lc.evaluate(same, val, val.classes).map == full
    metric = lc.VOCMeanAP(val.num_classes)
    metric.update(found, [val.target(i) for i in range(len(val))])
    assert metric.compute()["map"] == full
    lc.write_coco_results(found, "results.json", {"a": 1, "b": 2, "c": 3})
    written = json.loads(Path("results.json").read_text())
    assert len(written) == sum(len(one["boxes"]) for one in everything)

    cut = lc.evaluate(model.predict(val, min_score=0.5), val, val.classes).map
    assert cut == lc.evaluate(found, val, val.classes, min_score=0.5).map < full
    edited = [{**one, "boxes": one["boxes"] + 1} for one in found]
    as_lists = json.loads(json.dumps(found, default=torch.Tensor.tolist))
    all_hidden = [one | dict.fromkeys(("boxes", "labels", "scores", "names"), ()) for one in found]
    for lost in (edited, as_lists, all_hidden):
        with pytest.raises(lc.BatchError, match="weak-detections-lost"):
            lc.evaluate(lost, val, val.classes)


def test_a_filter_that_leaves_the_names_is_obeyed_unless_they_show_other_classes(tmp_path):
    val = lc.read_dataset(painted_folder(tmp_path))
    everything = lc.DetectionModule(Unsure(), classes=val.classes).predict(val, min_score=0)
    kept = [
        one | {name: one[name][one["scores"] >= 0.5] for name in ("boxes", "labels", "scores")}
        for one in everything
    ]
    expected = lc.evaluate(everything, val, val.classes, min_score=0.5).map
    assert lc.evaluate(kept, val, val.classes).map == expected
    found = {"boxes": [A], "labels": [1], "scores": [0.9], "names": ["dog", "dog"]}
    with pytest.raises(lc.BatchError, match="classes-differ"):
        lc.evaluate([found], [{"boxes": [A], "labels": [2]}], ["cat", "dog"])


@pytest.mark.parametrize("metric", ["voc07", "coco"])
def test_memory_follows_the_boxes(metric):
    names = [f"class {number}" for number in range(100_000)]
    truth = {"boxes": [A, B], "labels": [7, 99_999]}
    result = lc.evaluate([{**truth, "scores": [0.9, 0.8]}], [truth], names, metric)
    document = json.loads(result.to_json())
    assert result.map == 1 and "class 6" in str(result) and document["version"] == 2
    assert document["confusion_cells"] == [[7, 7, 1], [99_999, 99_999, 1]]


@pytest.mark.parametrize(
    ("found", "targets", "message"),
    [
        (FOUND[:2], TARGETS, "unpaired-predictions.* 2 .* 3 "),
        (FOUND[:1], [{**TARGETS[0], "labels": [0, 1]}], "label-range.*first_label=0"),
        ([{**FOUND[0], "labels": [1, 4]}], TARGETS[:1], "label-range.*label 4.* 3"),
        (FOUND[2:], TARGETS[2:], "not-scorable"),
        (FOUND[0], TARGETS[:1], "not-scorable.*str"),
    ],
)
def test_what_would_score_wrongly_is_refused(found, targets, message):
    with pytest.raises(lc.BatchError, match=message):
        lc.evaluate(found, targets, NAMES)


def test_labels_from_zero():
    found, targets = (
        [{**one, "labels": [label - 1 for label in one["labels"]]} for one in part]
        for part in (FOUND, TARGETS)
    )
    one, other = (
        lc.evaluate(found, targets, NAMES, first_label=0),
        lc.evaluate(FOUND, TARGETS, NAMES),
    )
    assert str(one) == str(other) and np.array_equal(one.confusion, other.confusion)


def test_plots_and_the_notebook_keep_names_as_text(tmp_path):
    names = ["<b>$\\frac$", "_кот", "bird"]
    images = [put_image(tmp_path / f"{i}.png", 60, 20) for i in range(3)]
    result = lc.evaluate(FOUND, TARGETS, names, images=images)
    page = result._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("<img") == 2
    assert isinstance(result.plot_confusion(), Image.Image)
    assert result.plot_worst(2).size == (804, 418)
    with pytest.raises(ValueError, match="invalid-argument.*images="):
        lc.evaluate(FOUND, TARGETS, names).plot_worst()


def test_the_reference_values_of_detr_on_voc(real):
    dataset = lc.read_dataset(real / "voc2007", "test")
    found = {dataset.target(i)["image_id"]: [] for i in reversed(range(len(dataset)))}
    for row in csv.DictReader((real / "metrics/detr_voc2007_test.csv").read_text().splitlines()):
        found[row["image_id"]].append(row)
    predictions = [
        {
            "boxes": [[float(row[key]) for key in ("x1", "y1", "x2", "y2")] for row in rows],
            "labels": [dataset.classes.index(row["class"]) for row in rows],
            "scores": [float(row["score"]) for row in rows],
            "image_id": image_id,
        }
        for image_id, rows in found.items()
    ]
    for metric, expected in ("voc07", 0.830668), ("area", 0.838908):
        result = lc.evaluate(predictions, dataset, dataset.classes, metric)
        assert result.map == pytest.approx(expected, abs=1e-4)
    assert result.confusion[1:].sum() == 661 - 138 and result.plot_worst(1).width == 400
