import errno
import io
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest
from PIL import Image

import lit_collate as lc
from fastai_ext import DetectionDataLoaders, detection_learner
from lit_collate.cli import main
from lit_collate.io.output import writing
from lit_collate.io.parallel import progress_bar
from tests.io.codes import raises
from tests.release import stored
from tests.support.files import put, put_image

FOUND = {"image_id": 1, "boxes": [[8, 8, 40, 30]], "labels": [1], "scores": [0.5]}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def write_results(path, count=1):
    lc.write_coco_results([FOUND] * count, path, [None, 18])


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize(("name", "folder"), [("a/b/c", True), (".", True), ("a/b.txt", False)])
def test_a_failed_write_leaves_nothing(out, name, folder, error):
    with pytest.raises(error), writing(out / name, folder=folder) as partial:
        put(partial / "x" if folder else partial, "half")
        raise error
    assert not os.listdir(out)


def test_a_full_disk_keeps_the_earlier_results(out):
    resource = pytest.importorskip("resource")
    write_results(out / "r.json")
    before, limits = (out / "r.json").read_text(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match="write-failed") as caught:
            write_results(out / "r.json", 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(out) == ["r.json"] and (out / "r.json").read_text() == before
    write_results(out / "r.json", 20)
    assert len(json.loads((out / "r.json").read_text())) == 20


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("text", ['{"images": []}', '[{"image": "a.jpg"}]', "notes"])
def test_other_files_are_not_overwritten(out, link, text):
    put(path := out / "mine.json", text)
    if link:
        link(path, path := out / "link.json")
    with raises("output-exists", path.name):
        write_results(path)
    assert (out / "mine.json").read_text() == text


def test_an_empty_folder_is_filled_in_place(out, monkeypatch):
    monkeypatch.chdir(out)
    lc.generate_shapes(".", train=1, val=1, test=1)
    assert sorted(os.listdir()) == ["Annotations", "ImageSets", "JPEGImages", "README"]
    with raises("output-exists"):
        lc.generate_shapes(".", train=2, val=1, test=1)


def test_what_appears_meanwhile_is_kept(out):
    with raises("output-exists"), writing(out, folder=True) as partial:
        put(partial / "a", "ours")
        put(out / "a", "theirs")
    assert os.listdir(out) == ["a"] and (out / "a").read_text() == "theirs"


def test_permissions_are_ordinary_and_a_replaced_file_keeps_its_own(out):
    put(out / "plain", "")
    write_results(out / "r.json")
    lc.generate_shapes(out / "shapes", train=1, val=1, test=1)
    assert (out / "r.json").stat().st_mode == (out / "plain").stat().st_mode
    assert (out / "shapes").stat().st_mode == out.stat().st_mode
    (out / "r.json").chmod(0o600)
    write_results(out / "r.json")
    assert stat.S_IMODE((out / "r.json").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_show_replaces_only_its_own_drawing(shapes, out, name, capsys):
    arguments = ["show", str(shapes), "--size", "32", "--batch-size", "1", "-o", str(out / name)]
    assert main(arguments) == main(arguments) == 0
    put_image(out / name)
    before = (out / name).read_bytes()
    assert main(arguments) == 1 and (out / name).read_bytes() == before
    assert "[output-exists]" in capsys.readouterr().err


def test_sigterm_leaves_nothing(shapes, out, monkeypatch):
    def save(image, path, **options):
        Path(path).write_text("half")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Image.Image, "save", save)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        main(["show", str(shapes), "--size", "32", "-o", str(out / "a.png")])
    assert not os.listdir(out) and signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize(
    ("members", "shows"),
    [({}, False), ({"isatty": lambda _: True}, True), ({"__module__": "ipykernel.iostream"}, True)],
)
def test_bars_show_in_terminals_and_notebooks_only(members, shows, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := type("Stream", (io.StringIO,), members)())
    assert list(progress_bar("Counting", range(3))) == [0, 1, 2]
    assert ("Counting" in stream.getvalue()) == shows


@pytest.fixture
def mixed_folder(out):
    put_image(out / "b.jpg")
    put(out / "a.jpg", "")
    put(out / "c.HEIC", b"\0\0\0\x18ftypheic")
    return out


@pytest.mark.parametrize("framework", ["lightning", "fastai"])
def test_predict_lists_the_images_that_it_skips(framework, mixed_folder, shapes):
    model = lc.build_detector("fcos_tiny", 4, 64)
    if framework == "fastai":
        detector = detection_learner(DetectionDataLoaders.from_path(shapes, size=64, bs=2), model)
    else:
        detector = lc.DetectionModule(model, classes=["a", "b", "c"])
    with pytest.warns(lc.DataWarning, match=r"(?s)images-skipped.*a\.jpg.*c\.HEIC"):
        (found,) = detector.predict(mixed_folder)
    assert found["path"] == str(mixed_folder / "b.jpg")
    (mixed_folder / "b.jpg").unlink()
    for nothing_to_read in (mixed_folder, [mixed_folder / "a.jpg"]):
        with raises("unreadable-image", "a.jpg"):
            detector.predict(nothing_to_read)


@pytest.mark.filterwarnings("always::lit_collate.DataWarning")
def test_the_command_lists_the_images_that_it_skips(mixed_folder, capsys):
    checkpoint = str(stored.unpack("mid_epoch.ckpt"))
    assert main(["predict", checkpoint, str(mixed_folder), "--json"]) == 0
    output = capsys.readouterr()
    document = json.loads(output.out)
    assert document["version"] == 1 and len(document["images"]) == 1 and "c.HEIC" in output.err
    assert [Path(one["path"]).name for one in document["skipped"]] == ["a.jpg", "c.HEIC"]
