import builtins
import errno
import os
import re
import shutil
import warnings
from array import array
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lit_collate import DatasetError, read_dataset
from lit_collate.io import dependencies, read
from lit_collate.io.cache_folder import cache_folder
from lit_collate.io.index import cache
from lit_collate.io.read import ReadOptions, read_index
from tests.support.files import WRITERS, put, put_image, random_set, voc_xml

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows keeps no time of change")


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Cache even quick reads, and list the reads that were not served."""
    monkeypatch.setattr(cache, "MIN_SECONDS", 0)
    calls, read_folders = [], read._read_folders
    monkeypatch.setattr(read, "_read_folders", lambda *a: calls.append(a) or read_folders(*a))
    return calls


def written(root, format="voc"):
    WRITERS[format](root, random_set(0))
    return root


def plain(value):
    """Everything that an index holds, with its types, in a form that compares by value."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    content = list(value.items()) if isinstance(value, dict) else value
    if isinstance(content, list | tuple | array):
        return type(value), list(map(plain, content))
    if hasattr(value, "__dict__") and not isinstance(value, type):
        return type(value), isinstance(value, str) and str(value), plain(vars(value))
    return type(value), value


def opened(path, **options):
    try:
        return plain(read_index(path, ReadOptions(**options)))
    except DatasetError as error:
        return str(error)


def assert_change_shows(path, change, **options):
    before = opened(path, **options)
    assert list(cache_folder().glob("*.result.npz"))
    change()
    after = opened(path, **options)
    shutil.rmtree(cache_folder())
    assert before != after == opened(path, **options)


def edit(path, old, new):
    """Change a file in place, and keep its size and its time of modification."""
    stat, content = path.stat(), path.read_bytes()
    assert old in content and len(old) == len(new)
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # until the clock ticks
        path.write_bytes(content.replace(old, new))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


@pytest.mark.parametrize("format", WRITERS)
def test_a_second_opening_gives_the_same_index_until_any_file_changes(tmp_path, reads, format):
    written(tmp_path, format)
    assert opened(tmp_path) == opened(tmp_path) and len(reads) == 1
    files = {path.suffix: path for path in tmp_path.rglob("*.*")}
    for count, path in enumerate(files.values(), 2):
        edit(path, b"", b"")
        opened(tmp_path)
        assert len(reads) == count, path


@pytest.mark.parametrize(
    "change",
    [
        lambda root: edit(root / "Annotations/img 0.v1.xml", b"cat", b"cow"),
        lambda root: edit(root / "ImageSets/Main/val.txt", b"img 1", b"img 0"),
        lambda root: put_image(root / "JPEGImages/img 0.v1.jpg", 200, 200),
        lambda root: put_image(root / "JPEGImages/new.jpg"),
        lambda root: (root / "JPEGImages/img 0.v1.jpg").unlink(),
        lambda root: (root / "ImageSets/Main/val.txt").rename(root / "ImageSets/Main/test.txt"),
        lambda root: put(root / "labels.txt", "__background__\ndog\ncat\ncrème brûlée\n"),
        lambda root: (root / "runs/detect").mkdir(parents=True),
        lambda root: put_image(root / "SegmentationObject/img 0.v1.png"),
    ],
)
def test_a_change_shows(tmp_path, change):
    assert_change_shows(written(tmp_path), lambda: change(tmp_path))


@pytest.mark.parametrize("name", ["Annotations", "Annotations/img 0.v1.xml", ""])
def test_a_link_that_points_elsewhere_shows(tmp_path, name):
    one, other, root = (written(tmp_path / folder) for folder in ("one", "other", "root"))
    edit(other / "Annotations/img 0.v1.xml", b"cat", b"cow")
    (root / name).rename(tmp_path / "unused")
    (between := tmp_path / "between").symlink_to(one)
    (root / name).symlink_to(between / name)
    assert_change_shows(root, lambda: relink(between, other))


def test_files_outside_the_root_and_the_working_folder_count(tmp_path, monkeypatch):
    one, other = (written(tmp_path / name / "data", "yolo") for name in ("one", "other"))
    yaml = "path: data\ntrain: images/train\nval: images/val\nnames: [a, b, c]\n"
    root = put(tmp_path / "config/data.yaml", yaml).parent
    (one / "data.yaml").unlink()
    monkeypatch.chdir(one.parent)
    assert_change_shows(root, lambda: edit(one / "labels/train/img 0.v1.txt", b"0 0.", b"1 0."))
    assert_change_shows(root, lambda: monkeypatch.chdir(other.parent))
    assert_change_shows(root, lambda: put_image(root / "data/images/train/new.jpg"))


def test_a_file_that_changes_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    finish, path = read._finish, written(tmp_path) / "Annotations/img 0.v1.xml"
    with monkeypatch.context() as patch:
        patch.setattr(read, "_finish", lambda *a: edit(path, b"cat", b"cow") or finish(*a))
        assert "cow" not in read_dataset(tmp_path).classes
    assert "cow" in read_dataset(tmp_path).classes


def test_a_quick_read_is_not_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_SECONDS", 99)
    read_dataset(written(tmp_path), "train")
    assert not list(cache_folder().iterdir())


@pytest.mark.parametrize("tick", [10**7, 10**9, 2 * 10**9])
@pytest.mark.parametrize("ahead", [0, 3600 * 10**9])
def test_no_later_change_gets_the_same_key_however_coarse_the_times(monkeypatch, tick, ahead):
    start = 1000 * 10**9 + 10**7
    clock = SimpleNamespace(now=start, time_ns=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + round(seconds * 1e9))

    def key_after_a_change():
        stamp = (clock.now + ahead) // tick * tick
        found = SimpleNamespace(st_mode=0, st_ino=1, st_size=1, st_mtime_ns=0, st_ctime_ns=stamp)
        monkeypatch.setattr(dependencies, "os", SimpleNamespace(stat=lambda path: found))
        return dependencies.files_key(map(str, range(100)))

    monkeypatch.setattr(dependencies, "time", clock)
    assert key_after_a_change() != key_after_a_change()
    assert clock.now - start <= 2 * (tick + 2 * 10**9), "one wait serves all files"


@pytest.mark.parametrize("suffix", [".xml", ".jpg"])
def test_a_passing_failure_is_not_cached(tmp_path, monkeypatch, suffix):
    def failing(path, *args, real=open, **options):
        if str(path).endswith(f"img 0.v1{suffix}"):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **options)

    written(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "open", failing)
        assert read_index(tmp_path, ReadOptions()).faults
    assert not read_index(tmp_path, ReadOptions()).faults


def test_warnings_errors_and_masks_are_the_same(tmp_path, reads):
    root, other = written(tmp_path / "voc"), written(tmp_path / "labelme", "labelme")
    put(root / "Annotations/img 0.v1.xml", voc_xml([("cat", (1, 1, 999, 9))] * 2, 0, 0))
    put(root / "Annotations/img 1.v1.xml", "<annotation>")
    triangle = '{"shapes": [{"label": "cat", "points": [[1, 1], [20, 1], [9, 20]]}]}'
    put(other / "train/img 0.v1.json", triangle)
    put_image(root / "JPEGImages/new.jpg").rename(root / os.fsdecode(b"JPEGImages/caf\xe9.jpg"))

    def outcome():
        with warnings.catch_warnings(record=True) as caught, pytest.raises(DatasetError) as error:
            warnings.simplefilter("always")
            read_dataset(root, "train")
            read_dataset(root, "val")
        assert caught
        said = [str(one.message) for one in caught], str(error.value)
        return said, opened([root, other]), opened(other, masks=True, split_seed=np.int64(1))

    assert outcome() == outcome() and len(reads) == 3


def test_options_have_their_own_index_and_a_function_is_always_called(tmp_path, reads):
    root, calls = written(tmp_path), []
    assert opened(root) != opened(root, origin=0) != opened(root, rename={"cat": None})
    for _ in range(2):
        read_index(root, ReadOptions(group_by=calls.append))
    assert len(calls) == 14 and len(reads) == 3


def test_a_copy_that_appears_in_val_leaves_training(tmp_path):
    images = written(tmp_path) / "JPEGImages"
    shutil.copyfile(images / "img 1.v1.jpg", images / "img 2.v1.jpg")
    assert len(read_index(tmp_path, ReadOptions()).left_out) == 1
    put_image(images / "img 2.v1.jpg")
    assert not read_index(tmp_path, ReadOptions()).left_out


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    expected = opened(written(tmp_path))
    (path,) = cache_folder().glob("*.result.npz")
    content = path.read_bytes()
    for damaged in (b"", content[:999], content.replace(b"cat", b"cow")):
        path.write_bytes(damaged)
        assert opened(tmp_path) == expected
    monkeypatch.setenv("LIT_COLLATE_CACHE", str(path))
    assert opened(tmp_path) == expected


def test_no_reader_asks_the_disk_about_a_path_that_it_has_not_watched():
    """`FileIndex` watches what it walks. Threads would record in no fixed order."""
    asks = re.compile(
        r"os\.(path\.(exists|lexists|is(file|dir|link)|samefile|realpath|get\w+)|access|l?stat"
        r"|listdir|scandir|walk|getcwd|environ)\b|(?<![\w.])open\(|\.r?glob\(|\.iterdir\("
        r"|\.(exists|is_file|is_dir|read_text|read_bytes)\(\)|filecmp|map_with_progress"
    )
    io = Path(read.__file__).parent
    unwatched = {
        path.name
        for path in (*io.glob("formats/*.py"), *io.glob("index/*.py"))
        for line in path.read_text("utf-8").splitlines()
        if asks.search(line) and "watch" not in line
        if not path.stem.endswith("_writer") and path.stem not in ("cache", "subset")
    }
    assert unwatched == {"given_splits.py"}  # its paths come from `full_path`
