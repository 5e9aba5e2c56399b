"""Each form of batch is read, or is reported as not checked."""

import ast
import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers import BatchFeature

from lit_collate import BatchError, BatchValidator, build_detector, check_batch
from lit_collate.structures.carrier import attach_records
from lit_collate.structures.record import BatchRecords, SampleRecord
from tests.support.faults import valid_batch
from tests.support.frameworks import Detecting, batches
from tests.support.lightning import Recorder, trainer

IMAGES = torch.rand(2, 3, 64, 128, generator=torch.Generator().manual_seed(0))
CORNERS = torch.tensor([[40.0, 30, 60, 50], [70, 10, 110, 20], [5, 5, 30, 60]])
CENTRES = torch.tensor([[0.2, 0.3, 0.3, 0.4], [0.8, 0.8, 0.3, 0.2], [0.5, 0.5, 0.1, 0.1]])
IMAGE_OF_BOX, CLASSES = torch.tensor([0.0, 0, 1]), torch.tensor([0, 1, 1])


def each(rows):
    return [rows[:2], rows[2:]]


def dicts(**columns):
    return [dict(zip(columns, rows)) for rows in zip(*map(each, columns.values()))]


def padded(rows, fill):
    return torch.nn.utils.rnn.pad_sequence(each(rows), batch_first=True, padding_value=fill)


def hugging_face(boxes):
    return {"pixel_values": IMAGES, "labels": dicts(boxes=boxes, class_labels=CLASSES)}


@dataclass
class Fields:
    images: torch.Tensor
    targets: list


FORMS = {  # name: the batch with given boxes, and valid ones
    "hugging face": (hugging_face, CENTRES),
    "BatchFeature": (lambda b: BatchFeature(hugging_face(b)), CENTRES),
    "hugging face as a tuple": (
        lambda b: (IMAGES, torch.ones(2, 64, 128), hugging_face(b)["labels"]),
        CENTRES,
    ),
    "rows of six": (lambda b: (IMAGES, torch.column_stack([IMAGE_OF_BOX, CLASSES, b])), CENTRES),
    "ultralytics": (
        lambda b: {
            "img": (IMAGES * 255).byte(),
            "batch_idx": IMAGE_OF_BOX,
            "cls": CLASSES[:, None].float(),
            "bboxes": b,
            "im_file": ("a.jpg", "b.jpg"),
        },
        CENTRES,
    ),
    "bboxes": (lambda b: (IMAGES, dicts(bboxes=b, labels=CLASSES + 1)), CORNERS),
    "padded dict": (
        lambda b: {"images": IMAGES, "boxes": padded(b, 0), "labels": padded(CLASSES + 1, -1)},
        CORNERS,
    ),
    "dict of lists": (
        lambda b: {"image": IMAGES, "bbox_xyxy": each(b), "label": each(CLASSES + 1)},
        CORNERS,
    ),
    "list of dicts": (
        lambda b: [{"image": x, **t} for x, t in zip(IMAGES, dicts(boxes=b, labels=CLASSES + 1))],
        CORNERS,
    ),
    "list of pairs": (lambda b: list(zip(IMAGES, dicts(boxes=b, labels=CLASSES + 1))), CORNERS),
    "dataclass": (lambda b: Fields(IMAGES, dicts(boxes=b, labels=CLASSES + 1)), CORNERS),
    "no classes": (lambda b: (IMAGES, dicts(boxes=b)), CORNERS),
    "classes": (lambda b: (IMAGES, dicts(boxes=b, classes=CLASSES + 1)), CORNERS),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_counted_and_its_faults_are_found(name, fit):
    make, boxes = FORMS[name]
    outcome = fit(batches(make(boxes)), num_classes=3)
    assert outcome.passed and "(2 images, 3 boxes)" in outcome.printed
    boxes = boxes.clone()
    boxes[2, 1] = torch.nan
    (problem,) = check_batch(make(boxes))
    assert (problem.code, problem.sample.position) == ("box-not-finite", 1)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (SimpleNamespace(images=IMAGES), "nothing was checked"),
        ({"frames": IMAGES, "rects": CORNERS}, r"nothing was checked.*\['rects'\] \(3, 4\)"),
        ({"image": IMAGES, "gt": each(CORNERS)}, r"images were checked.*\['gt'\]\[0\] \(2, 4\)"),
        ((IMAGES, [rows.tolist() for rows in each(CORNERS)]), "images were checked"),
        ((IMAGES, torch.rand(2, 7, 5)), r"\[1\] \(2, 7, 5\)"),
        ([{"image": IMAGES[0], "instances": SimpleNamespace()}], "instances"),
        ((IMAGES, dicts(bbox=CORNERS)), "box_format="),
        ((IMAGES, torch.rand(2, 7, 4)), "box_format="),
        ((IMAGES, torch.rand(2, 50, 9)), "images were checked"),
        ((IMAGES, torch.tensor([[3.0, 1, 4, 1, 5, 9]] * 2)), "images were checked"),
        ((IMAGES, [[{"x1": 1, "y1": 1}]] * 2), "x1"),
        ((IMAGES, dicts(boxes=CORNERS, kind=CLASSES)), "no labels were: they may be under 'kind'"),
        ((*valid_batch(), *valid_batch()), "part 3 of the batch has boxes too"),
    ],
)
def test_what_cannot_be_read_is_reported(batch, words):
    (problem,) = check_batch(batch)
    assert problem.code == "not-checked" and re.search(words, problem.message)


@pytest.mark.parametrize(
    "batch",
    [
        (torch.rand(4, 9), torch.zeros(4)),
        SimpleNamespace(images=IMAGES),
        (IMAGES, torch.rand(2, 7, 5)),
        (IMAGES, dicts(boxes=CORNERS, kind=CLASSES)),
    ],
)
def test_a_batch_that_is_not_fully_read_does_not_pass(batch, fit):
    outcome = fit(batches(batch))
    assert "[not-checked]" in outcome.warnings and not outcome.printed


def named_options(message):
    name, value = re.search(r'(box_format|ignore)=("\w+"|\[.*?\])', message).groups()
    return {name: ast.literal_eval(value)}


@pytest.mark.parametrize(
    "batch",
    [
        (IMAGES, dicts(boxes=CENTRES, labels=CLASSES + 1)),
        (IMAGES * 255, dicts(boxes=CORNERS, labels=CLASSES + 1)),
        (IMAGES, CORNERS[:2]),
        (IMAGES, padded(CORNERS, 0)),
        (IMAGES, CORNERS[:2], CLASSES[:2]),
        (IMAGES.permute(0, 2, 3, 1), dicts(boxes=CORNERS)),
    ],
)
def test_a_valid_batch_passes_with_the_option_that_its_message_names(batch, fit):
    (problem,) = check_batch(batch)
    assert fit(batches(batch), **named_options(problem.message)).passed


@pytest.mark.parametrize(
    "targets",
    [
        {"boxes": CORNERS[:2], "labels": CLASSES[:2]},
        {"boxes": CORNERS[:2, None], "labels": CLASSES[1:, None]},
        {"boxes": CORNERS.expand(2, 3, 4), "labels": CLASSES.expand(2, 3) + 1},
    ],
)
def test_equally_many_boxes_in_each_image(targets, fit):
    assert fit(batches((IMAGES, targets))).passed


def test_erasing_with_noise_is_no_normalisation(fit):
    images, targets = valid_batch()
    erase = v2.RandomErasing(1, (0.3, 0.33), value="random")
    model = Detecting(build_detector("fcos_tiny", 3, 64))
    assert fit(batches(([erase(x) for x in images], targets)), batches(valid_batch()), model).passed


def test_a_list_as_the_loader(capsys):
    class Batches(list):
        pass

    trainer(callbacks=BatchValidator()).fit(Recorder(), Batches([valid_batch(), valid_batch()]))
    trainer(callbacks=BatchValidator()).fit(Recorder(), {"a": [batches(valid_batch())] * 2})
    assert capsys.readouterr().out.count("(2 images, 4 boxes)") == 2


def test_a_list_as_fastais_loader(fit, framework):
    train = [valid_batch()] if "fastai" in framework.__name__ else iter([valid_batch()])
    assert fit(train).passed


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        (
            {"boxes": tv_tensors.BoundingBoxes(CORNERS[:2], format="XYXY", canvas_size=(99, 200))},
            "box-outside",
        ),
        ({"masks": torch.ones(3, 64, 128)}, "count-mismatch"),
        ({"masks": torch.ones(2, 32, 64)}, "image-size"),
    ],
)
def test_a_canvas_or_masks_that_are_not_the_images(fields, code, fit):
    images, targets = valid_batch()
    with pytest.raises(BatchError) as caught:
        fit(batches((images, [{**target, **fields} for target in targets])))
    assert caught.value.code == code
    columns = {name: [{**targets[0], **fields}[name]] * 2 for name in ("boxes", "labels", *fields)}
    assert [problem.code for problem in check_batch((images, columns))] == [code]


def test_a_padded_tuple_names_its_samples_by_the_records_on_its_images():
    images, boxes = IMAGES.clone(), padded(CORNERS, 0)
    attach_records(BatchRecords([SampleRecord("a"), SampleRecord("b")]), images)
    boxes[1, 0, 1] = torch.nan
    (problem,) = check_batch((images, boxes, padded(CLASSES + 1, -1)))
    assert (problem.code, problem.sample) == ("box-not-finite", (1, "b"))


def test_a_row_of_no_image():
    rows = torch.column_stack([IMAGE_OF_BOX + 1, CLASSES, CENTRES])
    assert [problem.code for problem in check_batch((IMAGES, rows))] == ["count-mismatch"]


def test_pixels_where_hugging_face_takes_centres():
    (problem,) = check_batch(hugging_face(CORNERS))
    assert problem.code == "box-outside" and "fit the image when read as corners" in problem.message


def test_ignoring_one_code_hides_no_other(fit):
    images, targets = valid_batch()
    targets[0]["boxes"][0, 0] = torch.nan
    with pytest.raises(BatchError, match="box-not-finite"):
        fit(batches(([x * 255 for x in images], targets)), ignore="image-range")
    assert "Ignored: image-range" in fit(batches(valid_batch()), ignore=["image-range"]).printed
    with pytest.raises(ValueError, match="ignore='image_range' is not one of"):
        BatchValidator(ignore=["image_range"])


def test_one_blank_image_leaves_the_verdict_to_the_next(fit):
    (image, _), (target, _) = valid_batch()
    blank, real = ([image * 0], [target]), ([image], [target])
    assert not fit(batches(blank, real)).warnings
    assert "[image-flat]" in fit(batches(blank, blank)).warnings
