"""Packed folders, and users' own LitData streams."""

import json
import os
import shutil
from pathlib import Path

import litdata
import numpy as np
import pytest
import torch
from litdata.streaming import Cache
from torchvision.transforms import v2

import lit_collate as lc
from lit_collate.cli import main
from lit_collate.io import pack
from lit_collate.loading import litdata_private
from lit_collate.loading.ranks import Shard, fingerprint
from tests.support.lightning import Given, Recorder, painted_samples, trainer
from tests.support.paint import assert_on_paint
from tests.support.ranks import on_ranks, run_ranks


@pytest.fixture(scope="module")
def packed(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("litdata")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LIT_COLLATE_CACHE", str(folder / "cache"))
        monkeypatch.setattr(pack, "_CHUNK_BYTES", 20_000)
        assert main(["pack", str(shapes), str(folder / "packed")]) == 0
    return folder / "packed"


def test_litdata_still_has_the_undocumented_names_that_we_use(packed):
    dataset = litdata.StreamingDataset(str(packed / "train"))
    names = ["distributed_env", "seed", "shuffler", "cache", "batch_decode", "posix_fast"]
    names.append("_on_demand_bytes")
    assert [name for name in names if not hasattr(dataset, name)] == []
    assert dataset.input_dir.path == str(packed / "train")
    chunks = litdata_private.chunks_of(dataset)
    assert len(chunks) > 4 and sum(chunk.items for chunk in chunks) == 14
    assert not litdata_private.has_transform(dataset)
    assert litdata_private.has_transform(
        litdata.StreamingDataset(str(packed / "train"), transform=dict)
    )


def by_id(loader):
    return {
        target["image_id"]: (image, target)
        for batch in loader
        for image, target in zip(*batch.to_torchvision())
    }


def assert_same_samples(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, (image, target) in ours.items():
        assert torch.equal(image, theirs[key][0]) and target.keys() == theirs[key][1].keys()
        assert all(np.array_equal(value, theirs[key][1][name]) for name, value in target.items())


@pytest.mark.parametrize("split", ["train", "val", "trainval", "test"])
def test_a_packed_folder_gives_the_folders_batches(packed, shapes, split):
    classes = lc.read_dataset(shapes).classes[:0:-1] if split == "val" else None
    ours, theirs = (
        lc.FolderDataModule(path, 64, 4, splits={"test": split}, classes=classes)
        for path in (packed, shapes)
    )
    assert_same_samples(by_id(ours.test_dataloader()), by_id(theirs.test_dataloader()))
    assert ours.classes == theirs.classes
    assert ours.get_dataset("test").category_ids is not None


def test_coco_keeps_its_ids_and_flags(real, tmp_path):
    assert main(["pack", str(real / "tiny_coco"), "packed"]) == 0
    ours, theirs = (lc.FolderDataModule(path, 64) for path in ("packed", real / "tiny_coco"))
    assert_same_samples(by_id(ours.val_dataloader()), by_id(theirs.val_dataloader()))
    assert ours.get_dataset("val").category_ids == theirs.get_dataset("val").category_ids


def test_a_stream_is_shuffled_and_resumes_exactly(packed):
    def data(**options):
        train = litdata.StreamingDataset(str(packed / "train"))
        return Given(train=train, batch_size=3, augment=lc.Augment(mosaic=0.5), **options)

    def steps(model):
        return [(batch.ids, batch.boxes.tolist()) for batch in model.seen["train"]]

    trainer(max_epochs=2, callbacks=[lc.BatchValidator()]).fit(whole := Recorder(), data(seed=3))
    ids = whole.ids("train")
    assert len(set(ids[:14])) == len(set(ids[14:])) == 14 and ids[:14] != ids[14:]
    assert len(data().classes) == 4
    (first := trainer(max_epochs=2, max_steps=7)).fit(Recorder(), data(seed=3))
    first.save_checkpoint("last.ckpt")
    for workers in (None, 2):
        rest, resumed = Recorder(), data(num_workers=workers)
        trainer(max_epochs=2).fit(rest, resumed, ckpt_path="last.ckpt")
        assert steps(rest) == steps(whole)[7:]

    checkpoint = torch.load("last.ckpt")
    del checkpoint["Given"]["place"]["is_planned"]
    torch.save(checkpoint, "earlier.ckpt")
    with pytest.warns(lc.DataWarning, match="inexact-resume"):
        trainer(max_epochs=2).fit(Recorder(), data(), ckpt_path="earlier.ckpt")


def own_stream(folder, count, **options):
    cache = Cache(str(folder), chunk_size=3, **options)
    for i, (image, target) in enumerate(painted_samples(count, count=2, least=16)):
        cache[i] = {"image": image, **target}
    cache.done()
    cache.merge()
    return str(folder)


def test_a_users_own_stream_goes_through_the_pipeline(tmp_path):
    data = Given(v2.RandomVerticalFlip(), train=litdata.StreamingDataset(own_stream(tmp_path, 8)))
    samples = by_id(data.train_dataloader())
    assert sorted(samples) == list(range(8))
    for image, target in samples.values():
        assert_on_paint(image, target["boxes"], target["labels"])


def test_the_parts_of_a_divided_stream_keep_their_items(tmp_path):
    whole = litdata.StreamingDataset(own_stream(tmp_path, 20))
    train, val = litdata.train_test_split(whole, [0.5, 0.5])
    data = Given(train=train, val=val)
    assert sorted(by_id(data.train_dataloader())) == sorted(item["image_id"] for item in train)
    assert list(by_id(data.val_dataloader())) == [item["image_id"] for item in val]


def test_a_subclass_keeps_its_own_iteration(tmp_path):
    class Even(litdata.StreamingDataset):
        def __next__(self):
            while (item := super().__next__())["image_id"] % 2:
                pass
            return item

    loader = Given(train=Even(own_stream(tmp_path, 12))).train_dataloader()
    first, second = list(by_id(loader)), list(by_id(loader))
    assert sorted(first) == sorted(second) == [0, 2, 4, 6, 8, 10] and first != second


def paired(items):
    assert items[0]["image_id"] == items[1]["image_id"]
    return items[0]


def test_ranks_share_out_joined_streams_and_hold_one_pack(packed, tmp_path):
    folder = own_stream(tmp_path / "own", 14)
    shutil.copytree(packed, "copy 0")
    index = Path(shutil.copytree(packed, "copy 1"), "train/index.json")
    document = json.loads(index.read_text())
    document["chunks"][0]["crc32"] += 1
    index.write_text(json.dumps(document))

    def scenario():
        def whole():
            return litdata.StreamingDataset(folder, shuffle=True)

        results = {}
        for name, dataset in {
            "combined": litdata.CombinedStreamingDataset(
                litdata.train_test_split(whole(), [0.5] * 2)
            ),
            "parallel": litdata.ParallelStreamingDataset([whole(), whole()], transform=paired),
            "chain": torch.utils.data.ChainDataset([whole()]),
        }.items():
            data = Given(train=dataset, val=dataset, batch_size=7, stream_shards_itself=True)
            on_ranks(max_epochs=2).fit(model := Recorder(), data)
            results[name] = {stage: model.ids(stage) for stage in ("train", "val")}
        with pytest.raises(lc.DatasetError, match="ranks-differ"):
            on_ranks().fit(Recorder(), lc.FolderDataModule(f"copy {os.environ['RANK']}", 32))
        return results

    first, second = run_ranks(scenario)
    for name in first:
        for stage in ("train", "val"):
            for epoch in (slice(7), slice(7, None)):
                drawn = first[name][stage][epoch] + second[name][stage][epoch]
                assert sorted(drawn) == list(range(14)), (name, stage)
        assert first[name]["train"][:7] != first[name]["train"][7:]
    here, there = (lc.FolderDataModule(path).get_dataset("train") for path in (packed, "copy 0"))
    assert fingerprint(here) == fingerprint(there) and fingerprint(here)[0] == 14


@pytest.mark.parametrize("ranks", [1, 2, 4])  # a rank's share does not depend on its node
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("split", ["train", "val"], ids=["many chunks", "few chunks"])
def test_each_image_comes_once_in_an_epoch(packed, shapes, ranks, workers, split):
    def ids_by_epoch(loader, epochs):
        ids = [[] for _ in range(epochs)]
        for rank in range(ranks):
            loader.sampler.shard = Shard(ranks, rank)
            for epoch, drawn in enumerate(ids):
                loader.sampler.set_epoch(epoch)
                drawn.extend(key for batch in loader for key in batch.ids)
        return ids

    splits = {"train": split, "test": split}
    data = lc.FolderDataModule(packed, 32, 8, splits=splits, num_workers=workers, seed=1)
    every = [f"{split}_{i:04d}" for i in range(len(lc.read_dataset(shapes, split)))]
    assert sorted(ids_by_epoch(data.test_dataloader(), 1)[0]) == every
    epochs = ids_by_epoch(data.train_dataloader(), 3)
    for drawn in epochs:
        assert len(drawn) == len(set(drawn)) == len(every) // ranks * ranks
    left_out = {frozenset(every) - set(drawn) for drawn in epochs}
    assert len(left_out) > 1 or len(every) % ranks == 0


def test_an_interrupted_pack_leaves_nothing(shapes, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(pack, "_link_together", interrupt)
    with pytest.raises(KeyboardInterrupt):
        main(["pack", str(shapes), str(tmp_path / "packed")])
    assert os.listdir(tmp_path) == []


def test_what_cannot_be_used_is_named(packed, shapes, capsys):
    assert main(["pack", str(shapes), str(shapes / "packed")]) == 1
    assert "inside the dataset" in capsys.readouterr().err
    with pytest.raises(lc.DatasetError, match="FolderDataModule"):
        lc.read_dataset(packed)
    with pytest.raises(ValueError, match="balance"):
        lc.FolderDataModule(packed, balance=True).train_dataloader()
    packed = shutil.copytree(packed, "newer")
    manifest = Path(packed, "lit-collate.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    with pytest.raises(lc.DatasetError, match="newer"):
        lc.FolderDataModule(packed).train_dataloader()


def test_what_packing_has_fixed_is_refused(packed, shapes):
    with pytest.raises(lc.DatasetError, match="split_seed= cannot apply"):
        lc.FolderDataModule(packed, split_seed=3).train_dataloader()
    with pytest.raises(lc.DatasetError, match="as its only path"):
        lc.FolderDataModule(shapes, predict_path=packed).predict_dataloader()


def test_a_stream_inside_another_dataset_is_named(packed):
    stream = lc.FolderDataModule(packed).get_dataset("train")
    with pytest.raises(lc.BatchError, match="still packed"):
        Given(train=torch.utils.data.Subset(stream, [0, 1])).show_batch()
