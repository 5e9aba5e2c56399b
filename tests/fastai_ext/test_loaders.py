"""Loaders from users' datasets, DataFrames and DataBlocks."""

import pickle
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.vision import all as fa
from torch.utils.data import ConcatDataset

from fastai_ext import DetectionDataLoaders, SafeBBoxBlock, SquareResize, detection_learner
from fastai_ext.batches import size_of, to_targets
from lit_collate import BatchError, DatasetError, DataWarning, build_detector, read_dataset
from lit_collate.structures.carrier import find_records
from tests.inputs.test_sample_forms import rotated_jpeg
from tests.support import datasets as made
from tests.support.datasets import BOXES, NAMES, folder_of, xywh
from tests.support.fastai import loaders, painted_items
from tests.support.files import put_image

QUIET = {"num_workers": 0, "device": "cpu"}


def named_boxes(loader):
    targets = [
        target
        for images, boxes, labels in loader
        for target in find_records(images).restore(to_targets(boxes, labels, size_of(images)))
    ]
    boxes = [target["boxes"].double().round(decimals=2).tolist() for target in targets]
    return boxes, [[loader.vocab[label] for label in t["labels"].tolist()] for t in targets]


def ids(loader):
    return [key for batch in loader for key in find_records(batch[0]).ids]


def own_samples(labels):
    return [(made.plain_image(), {"boxes": b, "labels": own}) for b, own in zip(BOXES, labels)]


class FromZero(list):
    classes = ("cat", "dog")


@pytest.mark.parametrize("item_tfms", [None, fa.FlipItem()])
@pytest.mark.parametrize(
    "make",
    [
        made.voc_detection,
        made.coco_detection,
        lambda root: made.hugging_face(),
        lambda root: own_samples(NAMES),
        lambda root: FromZero(own_samples([[0, 1], [], [1]])),
        lambda root: FromZero(own_samples([[1, 2], [], [2]])),
    ],
)
def test_from_dsets(tmp_path, make, item_tfms):
    dataset = make(tmp_path)
    dls = DetectionDataLoaders.from_dsets(dataset, dataset, size=40, item_tfms=item_tfms, **QUIET)
    assert named_boxes(dls.valid) == (BOXES, NAMES) and dls.vocab[0] == "#na#"
    assert dls.valid_ds[0][1].tolist() == BOXES[0]


def test_from_dsets_trains_exports_and_matches_classes(tmp_path):
    cats, dogs = folder_of(tmp_path / "cats", "cat"), folder_of(tmp_path / "dogs", "dog")
    train = ConcatDataset([cats, made.hugging_face(names=("dog", "cat"))])
    dls = DetectionDataLoaders.from_dsets(train, dogs, size=32, bs=3, balance=True, num_workers=1)
    assert list(dls.vocab) == ["#na#", "cat", "dog"] and named_boxes(dls.valid)[1] == [["dog"]] * 4
    learn = detection_learner(dls, build_detector("fcos_tiny", 3, 32))
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    dls.show_batch()
    learn.export(pickle_module=pickle)
    assert fa.load_learner("export.pkl").predict(cats.path(0))["boxes"].shape[1] == 4


def test_from_dsets_refuses_what_it_would_lose():
    with pytest.raises(BatchError, match="'rects'.*keys="):
        DetectionDataLoaders.from_dsets([(made.plain_image(), {"rects": BOXES[0]})] * 5)
    with pytest.raises(BatchError, match="classes-differ.*label 0"):
        DetectionDataLoaders.from_dsets(own_samples([[0, 1], [], [1]]), classes=["cat", "dog"])


def test_from_dsets_with_keys_and_none():
    samples = [
        None,
        *({"px": made.plain_image(), "gt": {"at": b, "is": n}} for b, n in zip(BOXES, NAMES)),
    ]
    keys = {"image": "px", "boxes": "gt.at", "labels": "gt.is"}
    for item_tfms in (None, fa.FlipItem()):
        dls = DetectionDataLoaders.from_dsets(
            samples, samples, keys=keys, skip_none=True, item_tfms=item_tfms, **QUIET
        )
        assert named_boxes(dls.valid) == (BOXES, NAMES)
        assert find_records(dls.valid.one_batch()[0]).changes == {"none": 1}


@pytest.mark.parametrize(
    "image",
    [torch.full((3, 8, 8), 0.5), np.full((8, 8, 3), 32768, np.uint16), torch.full((6, 8, 8), 0.5)],
)
def test_pixels_are_scaled_once(image):
    samples = [(image, [[1, 1, 5, 5]], [1])] * 2
    images = DetectionDataLoaders.from_dsets(samples, samples, size=8, **QUIET).one_batch()[0]
    assert images.shape[1] == min(image.shape) and float(images.mean()) == pytest.approx(0.5, 0.01)


def test_item_transforms_refuse_images_that_they_would_spoil():
    samples = [(torch.rand(6, 8, 8), [[1, 1, 5, 5]], [1])] * 2
    with pytest.raises(BatchError, match="6 channels.*batch_tfms"):
        DetectionDataLoaders.from_dsets(samples, samples, item_tfms=fa.FlipItem(), **QUIET)


def test_fastais_own_datasets_go_to_fastai():
    dataset = fa.Datasets(range(4), [lambda number: torch.tensor(number)])
    assert DetectionDataLoaders.from_dsets(dataset, dataset, bs=4).valid.one_batch()[0].sum() == 6


@pytest.fixture
def frame(tmp_path):
    rows = []
    for i, objects in enumerate(made.OBJECTS * 2):
        put_image(tmp_path / f"{i // 3}/{i % 3}.jpg", quality=70 + i)
        for name, box in objects or [(None, [None] * 4)]:
            rows.append([f"{i // 3}/{i % 3}.jpg", name, *box, i >= 3])
    columns = ["filename", "class", "xmin", "ymin", "xmax", "ymax", "is_valid"]
    return pd.DataFrame(rows, range(100, 108), columns)


def test_from_df_with_one_row_per_box(frame, tmp_path):
    for rows in (frame, frame.convert_dtypes()):
        dls = DetectionDataLoaders.from_df(rows, tmp_path, 40, **QUIET)
        assert named_boxes(dls.valid) == (BOXES, NAMES)
    assert ids(dls.valid) == ["1/0", "1/1", "1/2"]


@pytest.mark.parametrize("sides", ["xmin,ymin,xmax,ymax", "x,y,w,h"])
def test_from_df_takes_an_origin_and_images_as_a_csv_file_does(tmp_path, sides):
    put_image(tmp_path / "a.jpg")
    (tmp_path / "b.csv").write_text(f"file,label,{sides}\na.jpg,cat,5,0,20,20\n")
    frame, options = pd.read_csv(tmp_path / "b.csv"), {"origin": 1, "images": tmp_path}
    dls = DetectionDataLoaders.from_df(frame, size=40, valid_pct=0, **options, **QUIET)
    expected = read_dataset(tmp_path, **options).target(0)["boxes"].tolist()
    assert named_boxes(dls.train)[0] == [expected] and expected[0][:2] == [4, 0]
    with pytest.raises(DatasetError, match="origin=1 is for boxes in pixels"):
        in_unit = frame.assign(**dict(zip(sides.split(","), (0.1, 0.1, 0.5, 0.5))))
        DetectionDataLoaders.from_df(in_unit, **options)


def test_from_df_takes_its_cells_and_keys_at_their_word(frame, tmp_path):
    split = next(name for name in frame if "valid" in name)
    frame[split] = frame[split].astype(str)
    frame["class"] = frame["class"].map({"cat": 1000001.0, "dog": 1000002.0})
    dls = DetectionDataLoaders.from_df(frame, tmp_path, 40, **QUIET)
    assert ids(dls.valid) == ["1/0", "1/1", "1/2"] and dls.vocab[1:] == ["1000001", "1000002"]
    with pytest.raises(ValueError, match="'label' is not one of"):
        DetectionDataLoaders.from_df(frame, tmp_path, keys={"label": "class"})
    frame.loc[100, split] = None
    with pytest.raises(DatasetError, match="Row 100 .* is blank"):
        DetectionDataLoaders.from_df(frame, tmp_path)


def test_weights_that_cannot_take_effect(frame, tmp_path):
    with pytest.raises(ValueError, match="option-unused.*shuffle=False"):
        DetectionDataLoaders.from_df(frame, tmp_path, balance=True, shuffle=False, **QUIET)


def test_from_df_with_one_row_per_image(frame, tmp_path):
    cells = {"f": ["0/0.jpg", "0/1.jpg", "0/2.jpg"], "b": [[xywh(b) for b in one] for one in BOXES]}
    keys = {"image": "f", "boxes": "b", "labels": "n"}
    options = {"box_format": "xywh", "splitter": lambda files: ([0], [1, 2]), **QUIET}
    dls = DetectionDataLoaders.from_df(
        pd.DataFrame({**cells, "n": NAMES}), tmp_path, keys=keys, **options
    )
    assert named_boxes(dls.train) == (BOXES[:1], NAMES[:1])
    assert named_boxes(dls.valid) == (BOXES[1:], NAMES[1:])
    with pytest.raises(ValueError, match=r"columns \['f', 'b'\].*keys="):
        DetectionDataLoaders.from_df(pd.DataFrame(cells), tmp_path)


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [("xmax", 0.5, "inverted"), ("ymin", None, "all four"), ("class", None, "no class")],
)
def test_a_bad_row_is_named_by_its_index_and_file(frame, tmp_path, column, value, words):
    frame.loc[105, column] = value
    with pytest.raises(ValueError, match=f"Row 105 of the DataFrame, for 1/0.jpg: .*{words}"):
        DetectionDataLoaders.from_df(frame, tmp_path, on_bad_box="raise")
    if column != "class":
        dls = DetectionDataLoaders.from_df(frame, tmp_path, on_bad_box="drop", **QUIET)
        assert len(dls.valid_ds) == 3


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        ({"bbox": [[2, 3, 12, 13]]}, {"keys": {"boxes": "bbox"}}),
        ({"x1": [2], "y1": 3, "x2": 10, "y2": 10}, {"box_format": "xywh"}),
        ({"x1": [2, np.inf], "y1": 3, "x2": 12, "y2": 13}, {"on_bad_box": "drop"}),
    ],
)
def test_from_df_obeys_its_options(tmp_path, cells, options):
    put_image(tmp_path / "a.jpg")
    frame = pd.DataFrame({"file": "a.jpg", "label": "cat", **cells})
    dls = DetectionDataLoaders.from_df(frame, tmp_path, 40, valid_pct=0, **options, **QUIET)
    assert named_boxes(dls.train)[0] == [[[2, 3, 12, 13]]]


def test_a_row_with_an_angle_is_refused(frame, tmp_path):
    DetectionDataLoaders.from_df(frame.assign(angle=0.0), tmp_path, size=32, bs=2)
    with pytest.raises(ValueError, match="unreadable-annotation.*angle 30"):
        DetectionDataLoaders.from_df(frame.assign(angle=30), tmp_path, size=32, bs=2)


def test_a_missing_image_is_named_by_its_row(frame, tmp_path):
    frame.loc[103, "filename"] = "gone.jpg"
    with pytest.raises(ValueError, match="Row 103 of the DataFrame, for gone.*'gone.jpg'"):
        DetectionDataLoaders.from_df(frame, tmp_path)


def block(**options):
    blocks = (fa.ImageBlock, SafeBBoxBlock, fa.BBoxLblBlock)
    return fa.DataBlock(blocks, n_inp=1, item_tfms=SquareResize(40), **options)


def test_a_datablocks_bad_row_is_named_by_its_index_and_file(frame, tmp_path):
    frame.loc[105, "xmax"] = 0.5
    data = block(
        get_x=fa.ColReader("filename", f"{tmp_path}/"),
        get_y=[lambda row: row[["xmin", "ymin", "xmax", "ymax"]], lambda row: [row["class"]]],
        splitter=fa.ColSplitter(),
    )
    with pytest.raises(BatchError, match="Row 105 of the DataFrame, for .*1/0.jpg: .*x2 < x1"):
        list(data.dataloaders(frame.dropna(), bs=2, **QUIET).valid)


def test_files_with_the_same_stem_get_distinct_ids(tmp_path):
    names = ("a/1.jpg", "a/2.jpg", "b/1.jpg")
    files = [put_image(tmp_path / name, quality=70 + i) for i, name in enumerate(names)]
    data = block(get_y=[lambda _: BOXES[0], lambda _: NAMES[0]], splitter=fa.IndexSplitter([2]))
    dls = data.dataloaders(files, bs=2, shuffle=False, **QUIET)
    assert (ids(dls.train), ids(dls.valid)) == (["a/1", "2"], ["b/1"])


def test_the_options_reach_a_datablocks_loaders():
    items = painted_items(4, size=(64, 64))
    expected = loaders(items).valid.one_batch()
    for item in items:
        item["boxes"] = {"at": [xywh(box) for box in item["boxes"]]}
    options = {"box_format": "xywh", "keys": {"boxes": "at"}, "mean": 0.5, "std": 0.25}
    dls = loaders(items, classes=["blue", "green", "red"], max_boxes=5, shuffle=False, **options)
    for loader in (dls.train, dls.valid, dls.test_dl(items, with_labels=True)):
        images, boxes, labels = (part.as_subclass(torch.Tensor) for part in loader.one_batch())
        torch.testing.assert_close(images * 0.25 + 0.5, expected[0].as_subclass(torch.Tensor))
        assert boxes.shape == (4, 5, 4)
        assert (
            boxes[labels > 0].tolist()
            == expected[1].as_subclass(torch.Tensor)[expected[2] > 0].tolist()
        )
    assert named_boxes(dls.valid)[1] == [item["names"] for item in items]


def test_exif_in_a_datablock(tmp_path):
    rotated_jpeg(tmp_path / "a.jpg")
    data = block(get_y=[lambda _: [[0, 0, 10, 10]], lambda _: ["a"]], splitter=lambda _: ([0], []))
    with pytest.raises(BatchError, match=r'\[image-rotated\].*exif="apply"'):
        data.dataloaders([tmp_path / "a.jpg"], bs=1, **QUIET).one_batch()
    with warnings.catch_warnings():
        warnings.simplefilter("error", DataWarning)
        images = data.dataloaders([tmp_path / "a.jpg"], bs=1, exif="apply", **QUIET).one_batch()[0]
    assert images[0, :, :9, :9].min() > 0.8


def test_valid_pct_and_splitter(shapes):
    dls = DetectionDataLoaders.from_path(shapes, 16, 1, valid_pct=0.5, **QUIET)
    assert len(dls.train_ds) + len(dls.valid_ds) == 19 and 5 < len(dls.valid_ds) < 14
    assert not {*ids(dls.train)} & {*ids(dls.valid)}
    splitter = fa.FuncSplitter(lambda file: file.stem.endswith("1"))
    dls = DetectionDataLoaders.from_path(shapes, 16, splitter=splitter, **QUIET)
    assert ids(dls.valid) == ["train_0001", "train_0011", "val_0001"]


def test_a_mistyped_keyword_raises(shapes):
    with pytest.raises(TypeError, match="'valid_ptc'.*'valid_pct'"):
        DetectionDataLoaders.from_path(shapes, valid_ptc=0.5)
    with pytest.raises(TypeError, match="'box_fromat'.*'box_format'"):
        loaders(painted_items(4), box_fromat="xywh")


def test_balance_and_weighted_dataloaders(tmp_path):
    files = [put_image(tmp_path / f"{i}.jpg") for i in range(62)]
    data = block(
        get_y=[lambda file: BOXES[2] * (1 + int(file.stem) % 2), lambda file: names_of(file)],
        splitter=fa.IndexSplitter([60, 61]),
    )

    def names_of(file):
        return ["rare" if file.stem == "0" else "usual"] * (1 + int(file.stem) % 2)

    dls = data.dataloaders(files, bs=4, balance=True, drop_last=False, **QUIET)
    counts = Counter(ids(dls.train))
    assert counts["0"] >= 5 and len(counts) == 60 and len(dls.train) == len(list(dls.train))
    assert ids(dls.train.new(shuffle=False)) == [str(i) for i in range(60)]

    dls = data.weighted_dataloaders(files, [1, 1, *[0] * 60], bs=4, max_boxes=3, **QUIET)
    assert set(ids(dls.train)) == {"0", "1"} and ids(dls.valid) == ["60", "61"]
    assert dls.train.one_batch()[1].shape == (4, 3, 4)
    assert (
        len(
            ids(
                data.datasets(files)
                .partial_dataloaders(8, 4, after_item=data.item_tfms, **QUIET)
                .train
            )
        )
        == 8
    )
    stock = fa.Datasets(range(4), [lambda number: torch.tensor(number)], splits=[[0, 1], [2, 3]])
    assert type(stock.weighted_dataloaders([1, 1], bs=2).train) is fa.WeightedDL
