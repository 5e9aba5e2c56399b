"""FSDP, forked ranks, and one rank's work inside a process group. All run for real on the CPU."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from lit_collate import BatchError, DetectionModule, build_detector, write_coco_results
from lit_collate.evaluation import coco_results
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.ranks import NearlyRight, run_ranks


class FSDPOnCPU(FSDPStrategy):
    """Lightning allows FSDP on the CPU only in a subclass, and torch only if told the device."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class Losses(DetectionModule):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses = [*getattr(self, "losses", ()), loss.item()]
        return loss


def test_fsdp_has_the_weight_decay_and_the_losses_of_ddp():
    tiny_detr = pytest.importorskip("tests.support.detr").tiny_detr
    tiny_detr("abc", "yolos")  # the import happens once, and not on each rank

    def fit(strategy_for):
        detector = tiny_detr("abc", "yolos")
        run = trainer(devices=2, strategy=strategy_for(detector), limit_val_batches=0)
        run.fit(model := Losses(detector), Given(train=painted_samples(12), batch_size=2, seed=0))
        groups = run.optimizers[0].param_groups
        return model.losses, [
            (len(g["params"]), g["initial_lr"], g["weight_decay"]) for g in groups
        ]

    def in_parts(detector):
        kinds = {type(detector), type(detector.vit), type(detector.bbox_predictor)}
        return FSDPOnCPU(auto_wrap_policy=ModuleWrapPolicy(kinds))

    strategies = [lambda _: "ddp", lambda _: FSDPOnCPU(), in_parts]
    for (losses, groups), *sharded in run_ranks(lambda: list(map(fit, strategies))):
        assert sharded == [[pytest.approx(losses, rel=1e-4), groups]] * 2


def test_forked_ranks_send_the_record_back():
    model = DetectionModule(build_detector("fcos_tiny", 4, 64))
    keys = list(model.state_dict())
    data = Given(train=painted_samples(4), size=32, batch_size=2, classes=list("abc"))
    trainer(devices=2, strategy="ddp_fork", limit_val_batches=0).fit(model, data)
    assert model.classes[1:] == list("abc") and model.training_record.size == (32, 32)
    assert list(model.state_dict()) == keys


def test_one_rank_scores_alone_and_may_not_write_its_part(monkeypatch):
    monkeypatch.setattr(coco_results, "_PATIENCE", 0.2)
    samples = painted_samples(7, count=3)

    def score(data):
        return trainer(devices=1).validate(NearlyRight(), data, verbose=False)[0]["val_map"]

    def scenario():
        run, data = trainer(devices=2, strategy="ddp"), Given(val=samples, predict=samples)
        found, scores = run.predict(NearlyRight(), data), None
        if run.is_global_zero:
            scores = [score(one) for one in (data.val_dataloader(), data)]
            scores.append(score(Given(val=samples).val_dataloader()))
            with pytest.raises(BatchError, match="results-incomplete"):
                write_coco_results(found, "part.json", range(4))
        run.strategy.barrier()
        return scores

    assert run_ranks(scenario)[0] == [score(Given(val=samples))] * 3
    assert not Path("part.json").exists()
