"""Scenarios for several ranks, and `run_ranks`, which runs one in real processes."""

import json
import multiprocessing
import os
import socket
from pathlib import Path

import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import random_split

from lit_collate import (
    BatchValidator,
    DatasetError,
    DetectionModule,
    FolderDataModule,
    build_detector,
    write_coco_results,
)
from lit_collate.lightning import loaders
from tests.support.lightning import Given, Recorder, Stream, painted_samples, trainer
from tests.support.models import PaintFinder


def on_ranks(**options):
    ranks = int(os.environ["TEST_RANKS"])  # Lightning removes WORLD_SIZE after a run
    return trainer(devices=ranks, strategy="ddp", num_sanity_val_steps=0, **options)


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
                "boxes": t["boxes"] + 4 * (int(str(t["image_id"])[-1]) % 3),
                "scores": torch.ones(len(t["labels"])) - int(str(t["image_id"])[-1]) / 20,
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
        model, run, held_out = Recorder(), on_ranks(max_epochs=2), kind(painted_samples(count))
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
        run = on_ranks(max_epochs=2, callbacks=BatchValidator())
        run.fit(
            NearlyRight(), Given(train=train, val=painted_samples(count, count=3), batch_size=2)
        )
        results[f"map of {count}"] = run.callback_metrics["val_map"].item()
    return results


def cluster():
    """Loaders that were made before the ranks, a results file, sharded models, and a stream."""
    torch.manual_seed(int(os.environ["LOCAL_RANK"]))
    samples, model, run, results = painted_samples(13, count=3), Recorder(), on_ranks(), {}
    data = Given(train=samples[:12], val=samples[:7], predict=samples[:7], batch_size=2)
    run.fit(model, data.train_dataloader(), data.val_dataloader())
    results["direct"] = {stage: model.ids(stage) for stage in ("train", "val")}
    write_coco_results(run.predict(NearlyRight(), data.predict_dataloader()), "r.json", range(4))
    results["written"] = [row["image_id"] for row in json.loads(Path("r.json").read_text())]

    loaders.SHARDED_MODELS = (DDPStrategy,)
    for kind in (list, Stream):
        even = Given(val=kind(samples[:7]), batch_size=1)
        run.validate(model := Recorder(), even, verbose=False)
        (scores,) = run.validate(NearlyRight(), even, verbose=False)
        results[f"even {kind.__name__}"] = len(model.seen["val"]), scores["val_map"]
    loaders.SHARDED_MODELS = ()

    def packed():
        data = FolderDataModule("packed", 64, 2, seed=1)
        assert data.get_dataset("train") is not None  # before the Trainer has it
        return data

    on_ranks(max_epochs=2).fit(whole := Recorder(), packed())
    (run := on_ranks(max_steps=1)).fit(first := Recorder(), packed())
    run.save_checkpoint("packed.ckpt")
    on_ranks(max_epochs=2).fit(rest := Recorder(), packed(), ckpt_path="packed.ckpt")
    results["packed"] = {stage: whole.ids(stage) for stage in ("train", "val")}
    results["packed again"] = first.ids("train") + rest.ids("train")
    results["packed map"] = run.validate(NearlyRight(), packed(), verbose=False)[0]["val_map"]

    own_seed = torch.Generator().manual_seed(int(os.environ["LOCAL_RANK"]))
    train, val = random_split(samples, [9, 4], own_seed)
    try:
        on_ranks().fit(Recorder(), Given(train=train, val=val))
    except DatasetError as error:
        results["random split"] = str(error)
    return results


class Blurred(PaintFinder):
    """Its mAP depends on every image, and its gradient on each rank's own."""

    def losses(self, batch):
        if self.training:
            self.trained = [*getattr(self, "trained", ()), *batch.ids]
        return {"loss": (self.weight - sum(batch.ids) / 40).square().sum()}

    def detect(self, batch):
        found = super().detect(batch)
        return [{**one, "boxes": one["boxes"] + 4 * (i % 3)} for one, i in zip(found, batch.ids)]


def fastai_learner(count=21, drop_last=False, missing=()):
    from fastai_ext import BatchValidator, DetectionDataLoaders, detection_learner

    samples = painted_samples(count, count=2, least=16)
    samples = [None if i in missing else sample for i, sample in enumerate(samples)]
    options = {"size": 64, "bs": 4, "num_workers": 0, "vocab": list("abc"), "drop_last": drop_last}
    dls = DetectionDataLoaders.from_dsets(samples, samples[:9], skip_none=True, **options)
    return detection_learner(dls, Blurred(), cbs=BatchValidator())


def fastai():
    import fastai.distributed  # noqa: F401  (it adds distrib_ctx)

    learn = fastai_learner()
    with learn.distrib_ctx(sync_bn=False, cpu=True):
        learn.fit(1)
        score, (found, _) = learn.final_record[-1], learn.get_preds()
    few = fastai_learner(6, drop_last=True)  # fewer than the ranks times bs
    with few.distrib_ctx(sync_bn=False, cpu=True):
        few.fit(1)
    holes = fastai_learner(missing=range(4, 20))  # whole batches are skipped, on one rank only
    with holes.distrib_ctx(sync_bn=False, cpu=True):
        holes.fit(2)
        assert [one["image_id"] for one in holes.get_preds()[0]] == [0, 1, 2, 3]
    ids = [one["image_id"] for one in found]
    return {
        "few": few.model.trained,
        "train": learn.model.trained,
        "map": score,
        "ids": ids,
        "weight": learn.model.weight.item(),
    }


def fault(bad_rank, bad_target, *callbacks):
    samples = painted_samples(16, count=1)
    if int(os.environ["LOCAL_RANK"]) == bad_rank:
        samples = [(image, {**target, **bad_target}) for image, target in samples]
    try:
        on_ranks(callbacks=list(callbacks)).fit(Recorder(), Given(train=samples))
    except Exception as error:
        return {"code": getattr(error, "code", None), "message": str(error)}


def _run_rank(scenario, rank, count, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0")
    os.environ.update(WORLD_SIZE=str(count), TEST_RANKS=str(count))
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank))
    rank_zero_only.rank = rank
    Path(f"rank{rank}.json").write_text(json.dumps(scenario()))


def run_ranks(scenario, count=2):
    """What each rank returned. The ranks are forked: importing takes longer than a scenario."""
    import torch._dynamo  # noqa: F401  (every rank's optimizer would import it)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_run_rank, args=(scenario, i, count, port)) for i in range(count)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(count)]
