"""Packs on a real S3 server, which these tests start on this machine."""

import os
import shutil
import threading
from pathlib import Path

import litdata
import pytest
from lightning.pytorch import Callback

import lit_collate as lc
from benchmarks.local_s3 import local_s3, upload
from lit_collate.cli import main
from lit_collate.io import object_storage, pack
from lit_collate.io.cache_folder import cache_folder
from tests.support.lightning import Given, Recorder, trainer
from tests.support.ranks import NearlyRight, run_ranks

TRAIN = [f"train_{i:04d}" for i in range(14)]


@pytest.fixture(scope="module")
def packed(shapes, tmp_path_factory):
    """A pack with about one image in each chunk, and a server that has it."""
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LIT_COLLATE_CACHE", str(folder / "cache"))
        monkeypatch.setattr(pack, "_CHUNK_BYTES", 12_000)
        assert main(["pack", str(shapes), str(folder / "packed")]) == 0
    with local_s3():
        yield folder / "packed", upload(folder / "packed", "shapes")


def contents(loader):
    return [(batch.ids, batch.boxes.tolist(), batch.images.sum().item()) for batch in loader]


def cached_chunks(folder=None):
    for thread in threading.enumerate():
        if thread.name == "lit-collate-fetch":
            thread.join()
    return list(Path(folder or cache_folder()).rglob("chunk-*.bin"))


@pytest.mark.parametrize("workers", [None, 2])
def test_a_bucket_gives_the_batches_of_a_disk(packed, workers):
    options = {"seed": 1, "augment": lc.Augment(mosaic=0.5), "num_workers": workers}
    disk, bucket = (lc.FolderDataModule(path, 32, 4, **options) for path in packed)
    assert bucket.classes == disk.classes and bucket.packed_images("val")
    assert contents(bucket.val_dataloader()) == contents(disk.val_dataloader())
    assert contents(bucket.train_dataloader()) == contents(disk.train_dataloader())


def test_chunks_are_fetched_ahead_and_the_cache_is_bounded(packed, monkeypatch):
    folder, url = packed
    sizes = [path.stat().st_size for path in (folder / "train").glob("*.bin")]
    data = lc.FolderDataModule(url, 32, 1, num_workers=0)
    next(iter(data.train_dataloader()))
    assert len(cached_chunks()) == 4 < len(sizes)

    monkeypatch.setenv("MAX_CACHE_SIZE", "30KB")
    for chunk in cached_chunks():
        os.utime(chunk, (0, 0))
    next(iter(data.val_dataloader()))
    assert sum(chunk.stat().st_size for chunk in cached_chunks()) <= 30_000

    monkeypatch.setattr(object_storage, "CHUNK_SECONDS", 0.5)
    monkeypatch.setattr("lit_collate.io.cache_folder.CHUNK_SECONDS", 0.5)
    for _ in range(2):  # chunks that were removed are fetched again
        assert sorted(key for batch in data.train_dataloader() for key in batch.ids) == TRAIN


def test_a_new_packing_replaces_the_cached_one(packed, shapes):
    folder = packed[0]
    url = upload(folder, "changing")
    assert len(contents(lc.FolderDataModule(url, 32, 1).val_dataloader())) == 5
    assert main(["pack", str(lc.generate_shapes("new", train=2, val=3, test=0)), "again"]) == 0
    upload(Path("again"), "changing")
    ours, new = (lc.FolderDataModule(path, 32, 1).val_dataloader() for path in (url, "again"))
    assert contents(ours) == contents(new)


def test_what_is_missing_or_damaged_is_named(packed):
    folder = Path(shutil.copytree(packed[0], "damaged"))
    shutil.copy(folder / "train/chunk-0-0.bin", folder / "val/chunk-0-0.bin")
    (folder / "test/chunk-0-0.bin").unlink()
    url = upload(folder, "damaged")
    for path, split, named in [
        (url, "val", "val/chunk-0-0.bin"),
        (url, "test", "test/chunk-0-0.bin"),
        (f"{url}/val", "val", "lit-collate.json"),
        ("s3://absent/pack", "val", "NoSuchBucket"),
    ]:
        with pytest.raises(lc.DatasetError, match=named) as caught:
            contents(lc.FolderDataModule(path, splits={"test": split}).test_dataloader())
        assert caught.value.code == "unreadable-dataset"


def test_a_server_that_has_died_is_an_error(packed, monkeypatch):
    with local_s3():
        loader = lc.FolderDataModule(upload(packed[0], "dying"), num_workers=0).val_dataloader()
        settings = {name: one for name, one in os.environ.items() if name.startswith("AWS_")}
    for name, value in {**settings, "AWS_MAX_ATTEMPTS": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(lc.DatasetError, match="unreadable-dataset.*server"):
        contents(loader)
    assert not cached_chunks()


def test_a_users_own_stream_keeps_its_cache_folder_and_its_options(packed, monkeypatch):
    folder, url = packed
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "aws_access_key_id": "dummy"}
    options["aws_secret_access_key"] = "dummy"
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")  # so that only the options can sign a request
    stream = litdata.StreamingDataset(f"{url}/val", "own", storage_options=options)
    disk = lc.FolderDataModule(folder, 64, 4)
    data = Given(val=stream, classes=disk.classes)
    assert contents(data.val_dataloader()) == contents(disk.val_dataloader())
    assert cached_chunks("own") and not cached_chunks()


class Epochs(Callback):
    def __init__(self):
        self.ids = []

    def on_train_epoch_end(self, trainer, module):
        self.ids.append(module.ids("train"))
        module.seen["train"].clear()


def test_two_nodes_of_two_ranks_are_exact(packed, shapes):
    def on_nodes(**options):
        layout = {"num_nodes": 2, "devices": 2, "strategy": "ddp", "num_sanity_val_steps": 0}
        return trainer(**layout, **options)

    def scenario():
        node, local_rank = divmod(int(os.environ["RANK"]), 2)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local_rank))
        os.environ["LIT_COLLATE_CACHE"] = f"cache of node {node}"

        def data(workers):
            return lc.FolderDataModule(packed[1], 64, 3, seed=1, num_workers=workers)

        by_module, by_loader = Epochs(), Epochs()
        (run := on_nodes(max_epochs=3, callbacks=[by_module])).fit(model := Recorder(), data(2))
        on_nodes(max_epochs=3, callbacks=[by_loader]).fit(Recorder(), data(0).train_dataloader())
        (scores,) = on_nodes().validate(NearlyRight(), data(0), verbose=False)
        ids = {"module": by_module.ids, "loader": by_loader.ids, "val": model.ids("val")}
        return {**ids, "map": scores["val_map"], "node": run.node_rank}

    ranks = run_ranks(scenario, 4)
    assert [rank["node"] for rank in ranks] == [0, 0, 1, 1]
    for given in ("module", "loader"):
        epochs = [[key for rank in ranks for key in rank[given][epoch]] for epoch in range(3)]
        assert all(len(drawn) == len(set(drawn)) == 12 for drawn in epochs)
        assert len(set(map(frozenset, epochs))) == 3
    scored = sorted(key for rank in ranks for key in rank["val"])
    assert scored == sorted([f"val_{i:04d}" for i in range(5)] * 3)
    (alone,) = trainer().validate(NearlyRight(), lc.FolderDataModule(shapes, 64), verbose=False)
    assert [rank["map"] for rank in ranks] == [alone["val_map"]] * 4
