import gc
import os

import numpy as np
import pytest

from lit_collate import FolderDataModule
from lit_collate.io.cache_folder import cache_folder, cached_array
from lit_collate.io.object_storage import folder_for_chunks

KEY = "a" * 32


def cached_loader(path, size):
    return FolderDataModule(path, size, cache=True, num_workers=0).val_dataloader()


def build(path, size):
    """Build or use an image cache, end its run, and give the new files."""
    before = set(cache_folder().glob("*.images"))
    cached_loader(path, size)
    gc.collect()
    return set(cache_folder().glob("*.images")) - before


def put(name, size=1000):
    (path := cache_folder() / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (0, 0))
    return path


def test_the_cache_that_was_used_longest_ago_goes_first(shapes, monkeypatch):
    (first,), (second,) = build(shapes, 64), build(shapes, 62)
    assert not build(shapes, 64)
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", str(2.5 * first.stat().st_size / 1e9))
    (third,) = build(shapes, 60)
    assert set(cache_folder().glob("*.images")) == {first, third}
    assert not list(cache_folder().glob(f"{second.stem}*"))


def test_a_cache_in_use_stays_though_it_is_larger_than_the_bound(shapes, monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", "0")
    running = cached_loader(shapes, 64)
    build(shapes, 32)
    assert len(list(cache_folder().glob("*.images"))) == 2
    del running
    gc.collect()
    assert build(shapes, 48) == set(cache_folder().glob("*.images"))


def test_only_our_own_files_are_removed(shapes, monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", "0")
    ours = [
        put(f"{KEY}.images"),
        put(f"{KEY}.damaged"),
        put(f".{'b' * 32}.images.x_1.lit-collate-partial/{'b' * 32}.images"),
        put(f"chunks/{KEY}/chunk-0-0.bin"),
        put(f"chunks/{KEY}/chunk-0-1.bin.partial"),
    ]
    names = ("my.images", f"{KEY}.npz", "poetry.lock", f"old/{KEY}.images", "chunks/a/chunk-0.bin")
    others = [*map(put, names), put(f"chunks/{KEY}/index.json"), put(f"chunks/{KEY}/chunk-1-0.bin")]
    others[-1].touch()  # a stream is about to read it
    build(shapes, 32)
    assert not any(path.exists() for path in ours) and all(path.exists() for path in others)


def test_a_small_result_does_not_remove_a_large_image_cache(monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", "0")
    images, old = put(f"{KEY}.images"), put(f"3-{KEY}.links.npz")
    cached_array(f"4-{KEY}.links", lambda: np.arange(3))
    assert images.exists() and not old.exists()
    assert cached_array(f"4-{KEY}.links", None).tolist() == [0, 1, 2]


def test_a_list_of_chunks_goes_after_its_chunks_unless_a_job_streams_it(shapes, monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", "0")
    running = folder_for_chunks(str(put("pack/index.json").parent)) / "index.json"
    ended = put(f"chunks/{KEY}/index.json")
    build(shapes, 32)
    assert running.exists() and not ended.exists()


def test_a_damaged_header_of_an_array_is_noticed():
    cached_array(f"{KEY}.links", lambda: np.arange(9000))
    (path,) = cache_folder().glob("*.npz")
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(1000,)"))
    assert len(cached_array(f"{KEY}.links", lambda: np.arange(9000))) == 9000


def test_the_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LIT_COLLATE_CACHE", "~/cache")
    cached_array(f"{KEY}.links", lambda: np.arange(3))
    assert cached_array(f"{KEY}.links", None).tolist() == [0, 1, 2] and not os.listdir()


def test_a_bound_that_is_no_number_is_refused(shapes, monkeypatch):
    monkeypatch.setenv("LIT_COLLATE_CACHE_GB", "much")
    with pytest.raises(ValueError, match="LIT_COLLATE_CACHE_GB") as caught:
        build(shapes, 32)
    assert caught.value.code == "invalid-argument"
