"""Real runs of several processes on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from lit_collate import BatchValidator, FolderDataModule
from lit_collate.cli import main
from tests.support.lightning import Given, painted_samples, trainer
from tests.support.ranks import (
    NearlyRight,
    cluster,
    exact,
    fastai,
    fastai_learner,
    fault,
    run_ranks,
)


def test_two_ranks_are_exact():
    first, second = run_ranks(exact)
    assert first["prepared"] and "prepared" not in second
    for name, count in (("odd", 5), ("one", 1), ("stream", 5), ("one in a stream", 1)):
        ours, theirs = first[name], second[name]
        assert sorted(ours["val"] + theirs["val"]) == sorted([*range(count)] * 2)
        for stage in ("test", "predict"):
            assert sorted(ours[stage] + theirs[stage]) == list(range(count))
        for epoch in (slice(4), slice(4, 8)):
            assert len({*ours["train"][epoch], *theirs["train"][epoch]}) == 8
        assert len({*ours["draws"], *theirs["draws"]}) == 16
    assert first["odd"]["train"][:4] != first["odd"]["train"][4:]
    for count in (7, 1):
        (alone,) = trainer().validate(
            NearlyRight(), Given(val=painted_samples(count, count=3)), verbose=False
        )
        assert first[f"map of {count}"] == second[f"map of {count}"] == alone["val_map"]
    assert 0.05 < first["map of 7"] < 0.95


def test_the_validator_raises_one_ranks_fault_on_both():
    for outcome in run_ranks(lambda: fault(1, {"labels": [99]}, BatchValidator(4))):
        assert outcome["code"] == "label-range" and "rank 1" in outcome["message"]


def test_a_rank_with_a_bad_batch_raises_and_the_other_does_not_wait():
    failed, other = run_ranks(lambda: fault(0, {"boxes": [[30, 30, 5, 5]]}))
    assert failed["code"] == "box-inverted" and other["message"]


def joined(outcomes, *keys):
    for key in keys:
        outcomes = [outcome[key] for outcome in outcomes]
    return sorted(value for outcome in outcomes for value in outcome)


@pytest.mark.parametrize("count", [2, 3])
def test_a_cluster_run_in_lightning(count, shapes):
    assert main(["pack", str(shapes), "packed"]) == 0
    ranks = run_ranks(cluster, count)
    assert joined(ranks, "direct", "train") == list(range(12))
    assert joined(ranks, "direct", "val") == list(range(7))
    alone, of_folder = (
        trainer().validate(NearlyRight(), data, verbose=False)[0]["val_map"]
        for data in (Given(val=painted_samples(7, count=3)), FolderDataModule(shapes, 64))
    )
    assert joined(ranks, "packed", "val") == sorted([f"val_{i:04d}" for i in range(5)] * 2)
    epoch = len(ranks[0]["packed"]["train"]) // 2
    assert len({key for rank in ranks for key in rank["packed"]["train"][:epoch]}) == 12
    for rank in ranks:
        assert rank["written"] == sorted([*range(7)] * 3)
        assert rank["even list"] == rank["even Stream"] == [-(-7 // count), alone]
        assert rank["packed again"] == rank["packed"]["train"] and rank["packed map"] == of_folder
        assert "'train' differs between ranks" in rank["random split"]


@pytest.mark.parametrize("count", [2, 3])
def test_a_cluster_run_in_fastai(count):
    pytest.importorskip("accelerate")  # once, and not on each rank
    (learn := fastai_learner()).fit(1)
    ranks = run_ranks(fastai, count)
    assert len(set(trained := joined(ranks, "train"))) == len(trained) == 21 // count * count
    assert len(set(joined(ranks, "few"))) == 6
    for rank in ranks:
        assert rank["ids"] == list(range(9)) and rank["weight"] == ranks[0]["weight"]
        assert 0.05 < rank["map"] == learn.final_record[-1] < 0.95


def test_fastai_ranks_validate_with_the_same_statistics():
    pytest.importorskip("accelerate")

    def statistics():
        import fastai.distributed  # noqa: F401  (it adds distrib_ctx)

        learn = fastai_learner(8)
        learn.model.norm = norm = torch.nn.BatchNorm2d(3, affine=False)
        losses = learn.model.losses
        learn.model.losses = lambda batch: (norm(batch.images), losses(batch))[1]
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(1)
        return norm.running_mean.tolist()

    one, other = run_ranks(statistics)
    assert one == other and all(one)


def test_a_fastai_rank_loads_and_transforms_on_its_own_device():
    def devices():
        from fastai_ext import DetectionDataLoaders
        from fastai_ext.distributed import distribute

        samples, options = painted_samples(4), {"mean": 0.5, "std": 0.2, "vocab": list("abc")}
        dls = DetectionDataLoaders.from_dsets(samples, samples, size=64, bs=2, **options)
        rank = SimpleNamespace(dls=dls, accelerator=SimpleNamespace(device=torch.device("meta")))
        loader = distribute(dls.train, None, rank)
        return [one.device.type for one in (dls, loader, loader.dl.after_batch.normalize.mean)]

    assert run_ranks(devices, 1) == [["meta"] * 3]
