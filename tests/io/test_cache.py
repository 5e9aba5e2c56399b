import multiprocessing
import os
import shutil
import signal

import pytest
import torch

from lit_collate import FolderDataModule, read_dataset
from lit_collate.io import cache
from lit_collate.io.dataset import index_subset
from tests.io.codes import warns
from tests.support.files import put_image


def val_images(path, **options):
    return torch.cat(
        [
            batch.images
            for batch in FolderDataModule(path, **{"size": 64, **options}).val_dataloader()
        ]
    )


def stores():
    return sorted(cache.cache_folder().glob("*.images"))


@pytest.mark.parametrize("mode", ["letterbox", "stretch", "crop"])
@pytest.mark.parametrize("size", [48, (300, 400)])
def test_cached_batches_are_identical(shapes, mode, size):
    fresh, cached = (
        next(iter(FolderDataModule(shapes, size, mode=mode, cache=c).val_dataloader()))
        for c in (False, True)
    )
    assert all(map(torch.equal, (*fresh, fresh.original_sizes), (*cached, cached.original_sizes)))


def test_a_second_run_decodes_nothing_and_flips_stay_random(shapes, monkeypatch):
    FolderDataModule(shapes, 64, cache=True).train_dataloader()
    monkeypatch.setattr("lit_collate.io.index.subset.decode", None)
    loader = FolderDataModule(shapes, 64, cache=True, seed=0).train_dataloader()
    looks = {
        batch.images[batch.ids.index("train_0000")].numpy().tobytes()
        for _ in range(12)
        for batch in loader
    }
    assert len(looks) == 2


def test_spawned_workers_share_the_store(shapes):
    options = {"cache": True, "num_workers": 1, "multiprocessing_context": "spawn"}
    assert torch.equal(val_images(shapes, **options), val_images(shapes)) and len(stores()) == 1


def test_it_is_keyed_on_files_and_settings(shapes, tmp_path):
    copy = shutil.copytree(shapes, tmp_path / "copy")
    before = val_images(copy, cache=True)
    val_images(copy, cache=True, size=32)
    height, width = read_dataset(copy, "val")[0][0].shape[1:]
    put_image(copy / "JPEGImages/val_0000.jpg", width, height)
    assert not torch.equal(val_images(copy, cache=True), before) and len(stores()) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[:-9],
        lambda b: b"",
        lambda b: b[:99] + b"\1" * 99 + b[198:],
        lambda b: b[:-60] + b"\1" + b[-59:],
    ],
)
def test_a_damaged_store_is_never_served(shapes, damage):
    expected = val_images(shapes, cache=True)
    intact = stores()[0].read_bytes()
    stores()[0].write_bytes(damage(intact))
    for _ in range(2):
        assert torch.equal(val_images(shapes, cache=True), expected)
    assert stores()[0].read_bytes() == intact


def build(path, dies):
    if dies:
        cache._table_hash = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    images = index_subset(read_dataset(path, "val"))
    assert cache.ImageCache(images, (64, 64), "letterbox").get(4) is not None


def test_a_killed_build_and_two_builders_at_once(shapes):
    context = multiprocessing.get_context("fork")
    for dies, codes in (([True], [-signal.SIGKILL]), ([False, False], [0, 0])):
        assert stores() == []
        builders = [context.Process(target=build, args=(shapes, one)) for one in dies]
        for step in ("start", "join"):
            for builder in builders:
                getattr(builder, step)()
        assert [builder.exitcode for builder in builders] == codes
    assert torch.equal(val_images(shapes, cache=True), val_images(shapes))
    assert len(stores()) == 1 and not list(cache.cache_folder().glob("*.partial"))


def test_without_room_it_says_so_and_decodes(shapes, monkeypatch):
    monkeypatch.setattr(cache, "_SPARE_BYTES", 2**60)
    with warns("cache-not-used", "LIT_COLLATE_CACHE"):
        assert torch.equal(val_images(shapes, cache=True), val_images(shapes))
    assert stores() == []
