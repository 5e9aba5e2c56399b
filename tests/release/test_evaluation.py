"""Evaluations that 480aec8 saved as JSON, with the predictions that they scored."""

import json
from pathlib import Path

import pytest

import lit_collate as lc
from tests.release import stored


@pytest.mark.parametrize("metric", ["voc07", "coco"])
def test_the_same_predictions_give_the_same_json(metric):
    old = stored.read_json("evaluation.json", "480aec8")
    test = lc.read_dataset(stored.make_shapes(), "test")
    new = json.loads(lc.evaluate(old["predictions"], test, test.classes, metric).to_json())
    for image in new["worst"]:
        image["path"] = Path(image["path"]).resolve().relative_to(Path.cwd()).as_posix()
    stored.assert_holds(new, old[metric], tolerance=1e-5)
