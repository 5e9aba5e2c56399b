"""The program that each of two ranks runs. It writes what it saw to ``rank<n>.json``."""

import json
import os
import sys
from pathlib import Path

import torch

from lit_collate import BatchValidator, DetectionModule, build_detector
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer


def two_ranks(**options):
    return trainer(devices=2, strategy="ddp", num_sanity_val_steps=0, **options)


class NearlyRight(DetectionModule):
    """A real detector's forward pass, with detections whose mAP depends on every image."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(build_detector("fcos_tiny", 4, 64))

    def forward(self, batch):
        super().forward(batch)
        targets = batch.to_torchvision()[1]
        return [
            {
                **t,
                "boxes": t["boxes"] + 4 * (t["image_id"] % 3),
                "scores": torch.ones(len(t["labels"])),
            }
            for t in targets
        ]


def mark(image, target):
    return image, {**target, "draw": torch.rand(()).item()}


def exact():
    class Prepares(Given):
        def prepare_data(self):
            results["prepared"] = True

    results = {}
    for name, kind, count in (
        ("odd", list, 5),
        ("one", list, 1),
        ("stream", Stream, 5),
        ("one in a stream", Stream, 1),
    ):
        model, run, held_out = Recorder(), two_ranks(max_epochs=2), kind(painted_samples(count))
        data = Prepares(
            mark,
            train=kind(painted_samples(9)),
            val=held_out,
            test=held_out,
            predict=held_out,
            batch_size=2,
        )
        for stage in (run.fit, run.test, run.predict):
            stage(model, data)
        results[name] = {stage: model.ids(stage) for stage in model.seen}
        results[name]["draws"] = [
            draw for batch in model.seen["train"] for draw in batch.meta["draw"]
        ]
    for count in (7, 1):
        # One of the four training images has boxes, so one rank's only batch is empty.
        train = [*painted_samples(1, count=2), *painted_samples(3, count=0)]
        run = two_ranks(max_epochs=2, callbacks=BatchValidator())
        run.fit(
            NearlyRight(), Given(train=train, val=painted_samples(count, count=3), batch_size=2)
        )
        results[f"map of {count}"] = run.callback_metrics["val_map"].item()
    return results


def fault(kind):
    samples = painted_samples(16, count=1)
    if os.environ["LOCAL_RANK"] == ("0" if kind == "collate" else "1"):
        bad = {"labels": [99]} if kind == "validator" else {"boxes": [[30, 30, 5, 5]]}
        samples = [(image, {**target, **bad}) for image, target in samples]
    try:
        two_ranks(callbacks=[BatchValidator(4)] * (kind == "validator")).fit(
            Recorder(), Given(train=samples)
        )
    except Exception as error:
        return {"message": str(error)}


if __name__ == "__main__":
    outcome = exact() if sys.argv[1] == "exact" else fault(sys.argv[1])
    Path(f"rank{os.environ['LOCAL_RANK']}.json").write_text(json.dumps(outcome))
