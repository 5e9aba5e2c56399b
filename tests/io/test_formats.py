"""What holds for every format: round trips, files as people save them, and damage."""

import warnings

import numpy as np
import pytest

from lit_collate import DatasetError, read_dataset
from tests.io.codes import raises, warns
from tests.support.files import NAMES, WRITERS, annotation_files, contents, put, random_set

pytestmark = pytest.mark.parametrize("layout", WRITERS)


def assert_reads_back(root, images, **options):
    with warnings.catch_warnings(action="error"):
        for split in (None, "train", "Valid"):
            dataset = read_dataset(root, split, **options)
            wanted = [p for p in images if split is None or split.lower().startswith(p.split)]
            assert contents(dataset) == {p.name: p.objects for p in wanted}
            assert dataset.classes == ["__background__", *NAMES]
    image, _ = dataset[0]
    assert image.shape == (3, wanted[0].height, wanted[0].width)


@pytest.mark.parametrize("seed", range(2))
def test_a_random_set_reads_back(tmp_path, layout, seed):
    WRITERS[layout](tmp_path, images := random_set(seed))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert_reads_back(tmp_path, images)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    ],
    ids=["bom", "utf-16", "utf-16-no-bom", "crlf", "cr", "blank-lines"],
)
def test_files_as_people_save_them(tmp_path, layout, save):
    WRITERS[layout](tmp_path, images := random_set(0))
    for path in annotation_files(tmp_path):
        put(path, save(path.read_text("utf-8")))
    assert_reads_back(tmp_path, images)


def test_a_legacy_encoding_is_asked_for(tmp_path, layout):
    WRITERS[layout](tmp_path, images := random_set(0))
    for path in annotation_files(tmp_path):
        put(path, path.read_text("utf-8").encode("cp1252"))
    with raises("unreadable-annotation", r"line \d+.*encoding="):
        read_dataset(tmp_path)
    assert_reads_back(tmp_path, images, encoding="cp1252")


def test_litter_and_letter_case(tmp_path, layout):
    WRITERS[layout](tmp_path, images := random_set(0))
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        put(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
        put(path.parent / ".ipynb_checkpoints" / path.name, path.read_bytes())
        put(tmp_path / "__MACOSX" / path.name, b"junk")
        put(path.parent / "Thumbs.db", b"junk")
        path.rename(path.with_suffix(path.suffix.upper()))
    put(tmp_path / "README.txt", "My dataset\n")
    put(tmp_path / "notes.json", '{"categories": [], "info": {}}')
    (tmp_path / "loop").symlink_to(tmp_path)
    assert_reads_back(tmp_path, images)


@pytest.mark.filterwarnings("ignore::lit_collate.DataWarning")
def test_mutated_files_give_a_result_or_a_dataset_error(tmp_path, layout):
    WRITERS[layout](tmp_path, random_set(0, count=4))
    rng, files, outcomes = np.random.default_rng(0), annotation_files(tmp_path), set()
    pieces = [
        b"",
        b"-",
        b"nan",
        b"1e999",
        b"9" * 30,
        b'"',
        b"<",
        b"{",
        b"[",
        b",",
        b"\n",
        b"\0",
        b"\xff",
        b"null",
        b": ",
    ]
    for _ in range(80):
        path = files[rng.integers(len(files))]
        intact = path.read_bytes()
        start = rng.integers(len(intact) + 1)
        put(
            path,
            intact[:start]
            + pieces[rng.integers(len(pieces))]
            + intact[start + rng.choice([0, 1, 5, 999]) :],
        )
        try:
            dataset = read_dataset(tmp_path)
            boxes = np.concatenate(
                [dataset.target(i)["boxes"].numpy() for i in range(len(dataset))]
            )
            assert np.isfinite(boxes).all() and (boxes[:, 2:] > boxes[:, :2]).all()
            outcomes.add("read")
        except DatasetError as error:
            assert str(error).count(f"[{error.code}]") == 1
            outcomes.add("refused")
        put(path, intact)
    assert outcomes == {"read", "refused"}


def test_a_damaged_image_is_named_or_skipped(tmp_path, layout):
    WRITERS[layout](tmp_path, images := random_set(0))
    path = next(tmp_path.rglob("img 3.v1.jpg"))
    put(path, path.read_bytes()[:-300])
    with raises("unreadable-image", r"img 3\.v1\.jpg"):
        list(read_dataset(tmp_path))
    with warns("unreadable-image", "1 file"):
        dataset = read_dataset(tmp_path, on_bad_file="skip")
    assert len(list(dataset)) == len(images) - 1 and len(dataset.skipped) == 1
    assert dataset.skipped[0].startswith(str(path))


def test_classes_can_be_given(tmp_path, layout):
    WRITERS[layout](tmp_path, images := random_set(0))
    dataset = read_dataset(tmp_path, classes=["bird", *NAMES[::-1]])
    assert dataset.classes == ["__background__", "bird", *NAMES[::-1]]
    assert contents(dataset) == {p.name: p.objects for p in images}
    with raises("other-class", "'cat'"):
        read_dataset(tmp_path, classes=["dog"])
    dogs = read_dataset(tmp_path, classes=["dog"], on_other_class="drop")
    assert contents(dogs) == {p.name: [o for o in p.objects if o[0] == "dog"] for p in images}
