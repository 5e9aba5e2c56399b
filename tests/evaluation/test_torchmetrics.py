"""The metrics among torchmetrics' and Lightning's own tools."""

import pickle

import pytest
import torch
from torchmetrics import MetricCollection

from lit_collate import BatchError, COCOMeanAP, VOCMeanAP
from tests.support.lightning import Given, Recorder, painted_samples, trainer


def shifted(targets):
    return [
        {**t, "boxes": t["boxes"] + 3 * t["image_id"], "scores": torch.ones(len(t["labels"]))}
        for t in targets
    ]


TARGETS = [target for _, target in painted_samples(6, count=3)]


def alone(metric):
    metric.update(shifted(TARGETS), TARGETS)
    return metric.compute()["map"]


def test_a_collection_gives_each_metrics_own_value():
    def metrics():
        return {"voc": VOCMeanAP(4), "area": VOCMeanAP(4, "area"), "coco": COCOMeanAP(4)}

    collection = MetricCollection(metrics()).clone(prefix="val_")
    for start in (0, 2, 4):
        collection.update(shifted(TARGETS[start : start + 2]), TARGETS[start : start + 2])
    result = collection.compute()
    expected = {f"val_{name}_map": alone(metric) for name, metric in metrics().items()}
    assert {name: result[name] for name in expected} == expected
    assert len(set(map(float, expected.values()))) == 3


def test_calling_it_gives_the_batchs_value_and_accumulates():
    metric = VOCMeanAP(4)
    assert metric(shifted(TARGETS[:1]), TARGETS[:1])["map"] == 1
    metric(shifted(TARGETS[1:]), TARGETS[1:])
    metric = pickle.loads(pickle.dumps(metric)).to(torch.bfloat16)
    assert metric.compute()["map"] == alone(VOCMeanAP(4)) < 1
    assert metric.state_dict() == {}


def test_lightning_logs_and_resets_it():
    class Logs(Recorder):
        def __init__(self):
            super().__init__()
            self.map = VOCMeanAP(4)["map"]

        def validation_step(self, batch, batch_idx):
            targets = batch.original_targets()
            self.map.update(shifted(targets), targets)
            self.log("map", self.map)

    model, data = Logs(), Given(val=painted_samples(6, count=3))
    (result,) = trainer().validate(model, data, verbose=False)
    assert result["map"] == alone(VOCMeanAP(4))
    assert not model.map.metric_a.update_called


def test_a_missing_score_is_named():
    with pytest.raises(BatchError, match='count-mismatch.*3 boxes.*"scores"'):
        VOCMeanAP(4).update(TARGETS, TARGETS)


def test_one_class_and_a_flag_for_the_whole_image():
    target = {"boxes": [[0, 0, 5, 5], [6, 6, 9, 9]], "labels": [0, 0], "iscrowd": 0}
    metric = VOCMeanAP(1, first_label=0)
    metric.update([{**target, "scores": [1, 1]}], [target])
    assert metric.compute()["map_per_class"].tolist() == [1]
