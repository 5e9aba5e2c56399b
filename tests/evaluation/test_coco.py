import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lit_collate import (
    BatchError,
    COCOMeanAP,
    DetectionCollate,
    DetectionModule,
    FolderDataModule,
    VOCMeanAP,
    build_detector,
    evaluate,
    read_dataset,
    write_coco_results,
)
from lit_collate.evaluation.metrics import coco as coco_backend
from tests.support.files import put, put_image


def by_pycocotools(truth, results):
    coco = COCO(str(truth))
    evaluation = COCOeval(coco, coco.loadRes(str(results)), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    return pytest.approx(evaluation.stats[:6].tolist(), abs=1e-6)


def test_padillas_detections(real):
    folder = real / "metrics/padilla_coco"
    dataset, rows = (
        read_dataset(folder / "ground_truth.json"),
        json.loads((folder / "detections.json").read_text()),
    )
    metric = COCOMeanAP(dataset.num_classes)
    for target in map(dataset.target, range(len(dataset))):
        own = [row for row in rows if row["image_id"] == target["image_id"]]
        found = {
            "boxes": [[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in own)],
            "labels": [dataset.category_ids.index(row["category_id"]) for row in own],
            "scores": [row["score"] for row in own],
        }
        metric.update([found], [target])
    values = [value.item() for value in metric.compute().values()]
    assert values[:2] == pytest.approx([0.503647, 0.696973], abs=1e-6)
    assert values == by_pycocotools(folder / "ground_truth.json", folder / "detections.json")


def test_crowds_and_original_areas_through_a_cropped_batch(real):
    dataset, rng = read_dataset(real / "tiny_coco", "val"), np.random.default_rng(0)
    batch = DetectionCollate(96, "crop")(list(dataset))
    found = []
    for target in batch.to_torchvision()[1]:
        sides = (target["boxes"][:, 2:] - target["boxes"][:, :2]).repeat(1, 2)
        noise = torch.tensor(rng.uniform(-0.15, 0.15, sides.shape)).float()
        found.append(
            {**target, "boxes": target["boxes"] + sides * noise, "scores": rng.random(len(sides))}
        )
    found = batch.restore(found)
    metric = COCOMeanAP(dataset.num_classes)
    metric.update(found, batch.original_targets())
    write_coco_results(found, "results.json", dataset.category_ids)
    values = [value.item() for value in metric.compute().values()]
    assert values == by_pycocotools(
        real / "tiny_coco/annotations/instances_val2017.json", "results.json"
    )
    assert 0.1 < values[0] < 0.9


def test_no_detections_score_zero():
    metric = COCOMeanAP(2)
    metric.update(
        [{"boxes": [], "labels": [], "scores": []}], [{"boxes": [[0, 0, 9, 9]], "labels": [1]}]
    )
    assert metric.compute()["map"] == 0


def random_images(seed):
    """With crowds, every size range, tied scores, and more detections than the cap."""
    rng, found, targets = np.random.default_rng(seed), [], []
    for _ in range(12):
        corners = rng.integers(0, 200, (rng.integers(8), 2))
        boxes = np.hstack([corners, corners + rng.integers(4, 150, corners.shape)]).astype(float)
        labels = rng.integers(1, 4, len(boxes))
        targets.append({"boxes": boxes, "labels": labels, "iscrowd": rng.random(len(boxes)) < 0.15})
        rows = rng.integers(len(boxes), size=rng.choice([3, 400])) if len(boxes) else []
        guesses = boxes[rows] + rng.integers(-1, 2, (len(rows), 4))
        scores = rng.random(len(rows)).round(1)
        found.append({"boxes": guesses, "labels": labels[rows], "scores": scores})
    return found, targets


@pytest.mark.parametrize("seed", range(4))
def test_hotcoco_equals_pycocotools(seed, monkeypatch):
    metric = COCOMeanAP(5, per_class=True, max_detections=[100, 300][seed % 2])
    metric.update(*random_images(seed))
    fast = metric.compute()
    monkeypatch.setattr(coco_backend, "_hotcoco_process", -1)
    assert coco_backend.import_backend()[0] is COCO
    torch.testing.assert_close(fast, metric.compute(), atol=1e-6, rtol=0, equal_nan=True)
    assert fast["map_per_class"].nanmean() == pytest.approx(fast["map"]) and fast["map"] > 0


def test_it_computes_in_a_fork_of_a_process_that_has():
    metric = COCOMeanAP(4)
    metric.update(*random_images(0))
    metric.compute()
    child = multiprocessing.get_context("fork").Process(target=metric.compute, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("make", [COCOMeanAP, VOCMeanAP])
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("column", range(5))
def test_a_detection_that_is_not_finite_never_matches(make, bad, column):
    row, metric = [0, 0, 9, 9, 0.9], make(2)
    row[column] = bad
    found = {"boxes": [row[:4]], "labels": [1], "scores": row[4:], "image_id": 1}
    metric.update([found], [{"boxes": [[0, 0, 9, 9]], "labels": [1]}])
    assert metric.compute()["map"] == 0
    with pytest.raises(BatchError, match="results-incomplete.*finite"):
        write_coco_results([found], "results.json", [None, 1])
    assert not Path("results.json").exists()


def test_a_dataset_is_refused_as_category_ids():
    dataset = torch.utils.data.TensorDataset(torch.zeros(1))
    with pytest.raises(TypeError, match="invalid-argument.*category_ids"):
        write_coco_results([], "results.json", dataset)


def test_dense_images():
    truth = {"boxes": [[x, 0, x + 9, 9] for x in range(0, 1500, 10)], "labels": [1] * 150}
    found = {**truth, "scores": [0.9] * 150}
    assert evaluate([found], [truth], ["a"], "coco").map == 1
    assert evaluate([found], [truth], ["a"], "coco", max_detections=100).map < 0.7
    last = {name: values[-1:] for name, values in truth.items()}
    assert evaluate([found], [last], ["a"], "coco").map == 0  # data that fits keeps COCO's 100


def put_coco(root, name, folder, image_id, categories, annotated=True):
    file = f"{image_id:012d}.jpg"
    put_image(root / folder / file)
    document = {
        "images": [{"id": image_id, "file_name": file, "width": 40, "height": 30}],
        "categories": [{"id": key, "name": one} for one, key in categories.items()],
    }
    if annotated:
        box = {"image_id": image_id, "category_id": categories["cat"], "bbox": [1, 1, 9, 9]}
        document["annotations"] = [box]
    return put(root / "annotations" / name, json.dumps(document))


def written(dataset, image_id):
    found = {"boxes": [[1, 1, 9, 9]], "labels": [dataset.classes.index("cat")], "scores": [1]}
    write_coco_results([{**found, "image_id": image_id}], "results.json", dataset.category_ids)
    (row,) = json.loads(Path("results.json").read_text())
    return row["image_id"], row["category_id"]


def test_results_have_the_ids_of_their_own_file(tmp_path):
    put_coco(tmp_path, "instances_train2017.json", "train2017", 1, {"cat": 1, "dog": 2})
    put_coco(tmp_path, "instances_val2017.json", "val2017", 2, {"dog": 1, "cat": 7})
    listing = put_coco(tmp_path, "image_info_test-dev2017.json", "test2017", 3, {"cat": 9}, False)
    assert written(read_dataset(tmp_path, "train"), 1) == (1, 1)
    assert written(read_dataset(tmp_path, "val"), 2) == (2, 7)
    assert len(read_dataset(tmp_path)) == 2
    for data in (
        FolderDataModule(tmp_path, splits={"predict": "test-dev"}),
        FolderDataModule(tmp_path, predict_path=listing),
        FolderDataModule(listing),
    ):
        batch = next(iter(data.predict_dataloader()))
        assert not batch.labelled.any() and data.get_dataset("test") is None
        assert written(data.get_dataset("predict"), batch.ids[0]) == (3, 9)
    bare = next(iter(FolderDataModule(tmp_path / "test2017").predict_dataloader()))
    assert written(read_dataset(listing), bare.ids[0]) == (3, 9)


def results_of(predictions, category_ids, **options):
    box = {"boxes": [[1, 1, 9, 9]], "labels": [1], "scores": [1]}
    write_coco_results([box | one for one in predictions], "results.json", category_ids, **options)
    rows = json.loads(Path("results.json").read_text())
    return [(row["image_id"], row["category_id"]) for row in rows]


def test_results_go_by_name(tmp_path):
    ids = read_dataset(put_coco(tmp_path, "a.json", "images", 1, {"cat": 5, "dog": 6})).category_ids
    dog, fox = ({"image_id": 1, "names": [name]} for name in ("dog", "fox"))
    assert results_of([dog], ids) == results_of([fox], ids, rename={"fox": "dog"}) == [(1, 6)]
    assert results_of([fox], ids, rename={"fox": None}) == []
    assert results_of([fox], {"cat": 5, "fox": 8}) == [(1, 8)]
    for found, categories in ((fox, ids), ({"image_id": 1}, [None, None]), ({"image_id": 1}, [0])):
        with pytest.raises(BatchError, match="results-incomplete"):
            results_of([found], categories)


def test_each_image_keeps_an_id_of_its_own(tmp_path):
    names = ["cam1/000000000001", "cam2/000000000001"]
    assert results_of([{"image_id": name} for name in names], [0, 1]) == [(one, 1) for one in names]
    with pytest.raises(BatchError, match="unpaired-predictions"):
        results_of([{"image_id": 1, "path": name} for name in names], [0, 1])
    file = put_coco(tmp_path, "a.json", "images", 123, {"cat": 1})
    file.write_text(file.read_text().replace(": 123,", ': "000000000123",'))
    dataset = read_dataset(file)
    assert written(dataset, dataset.target(0)["image_id"]) == ("000000000123", 1)


def test_a_plain_list_of_ids_is_right_or_refused(tmp_path):
    file = put_coco(tmp_path, "a.json", "images", 123, {"cat": 5, "dog": 6})
    file.write_text(file.read_text().replace(": 123,", ': "000000000123",'))
    dataset, detector = read_dataset(file), build_detector("fcos_tiny", 3, 32)
    detector.score_thresh, ids = 0, list(dataset.category_ids)
    same, other = (
        DetectionModule(detector, classes=names).predict(dataset)
        for names in (["cat", "dog"], ["dog", "cat"])
    )
    assert {image_id for image_id, _ in results_of(same, ids)} == {"000000000123"}
    with pytest.raises(BatchError, match="classes-differ"):
        results_of(other, ids)
