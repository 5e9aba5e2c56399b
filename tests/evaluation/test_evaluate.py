import csv
import json

import numpy as np
import pytest
from PIL import Image

import lit_collate as lc
from tests.support.files import put_image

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
    with pytest.warns(lc.DataWarning, match=r"classes-differ.*\['kite'\]"):
        result = lc.evaluate(found, TARGETS, NAMES)
    assert result.per_class == lc.evaluate(FOUND, TARGETS, NAMES).per_class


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
