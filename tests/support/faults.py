"""A valid batch, and one planted fault for each code and each cause."""

import torch

BOXES = [[40.0, 30.0, 60.0, 50.0], [70.0, 10.0, 110.0, 20.0]]


def valid_batch():
    images = [torch.rand(3, 64, 128) for _ in range(2)]
    return images, [
        {"boxes": torch.tensor(BOXES), "labels": torch.tensor([1, 2]), "image_id": f"id{i}"}
        for i in range(2)
    ]


def _images(change):
    return lambda images, targets: ([change(image) for image in images], targets)


def _field(name, change):
    return lambda images, targets: (images, [{**t, name: change(t[name])} for t in targets])


def _boxes(rows):
    return _field("boxes", lambda _: torch.tensor(rows))


def _padding(images, targets):
    rows = {"boxes": torch.zeros(1, 4), "labels": torch.tensor([-1])}
    return images, [{name: torch.cat([t[name], rows[name]]) for name in rows} for t in targets]


def _no_boxes(images, targets):
    return images, [{name: t[name][:0] for name in ("boxes", "labels")} for t in targets]


FAULTS = {  # name: the change, the code, and words of the cause
    "stacked": (
        lambda i, t: (torch.stack(i), torch.utils.data.default_collate(t)),
        "not-stackable",
        "default collate",
    ),
    "channels last": (_images(lambda x: x.permute(1, 2, 0)), "image-layout", "channels last"),
    "other size": (_images(lambda x: x.repeat(1, 2, 1)), "image-size", "SquareResize"),
    "0..255": (_images(lambda x: x * 255), "image-range", "0..255"),
    "normalised twice": (_images(lambda x: (x - 0.45) / 0.22), "image-range", "again"),
    "nan pixels": (_images(lambda x: x * torch.nan), "image-not-finite", "NaN"),
    "black": (_images(lambda x: x * 0), "image-flat", "one colour"),
    "divided twice": (_images(lambda x: x / 255), "image-flat", "255 twice"),
    "five columns": (_field("boxes", lambda b: torch.cat([b, b[:, :1]], 1)), "box-shape", "(N, 4)"),
    "half boxes": (_field("boxes", torch.Tensor.bfloat16), "box-dtype", "Half precision"),
    "nan box": (_boxes([BOXES[0], [1.0, 2.0, torch.nan, 9.0]]), "box-not-finite", "box 1"),
    "xywh": (
        _boxes([[5.0, 30.0, 60.0, 20.0], [70.0, 10.0, 40.0, 9.0]]),
        "box-inverted",
        'box_format="xywh"',
    ),
    "cxcywh": (
        _boxes([[100.0, 50.0, 50.0, 20.0], [90.0, 15.0, 40.0, 10.0]]),
        "box-inverted",
        'box_format="cxcywh"',
    ),
    "flat box": (_boxes([BOXES[0], [5.0, 5.0, 5.0, 9.0]]), "box-empty", "zero width"),
    "axes swapped": (_field("boxes", lambda b: b[:, [1, 0, 3, 2]]), "box-outside", "axes swapped"),
    "resized alone": (_field("boxes", lambda b: b * 3), "box-outside", "without its boxes"),
    "0..1": (_field("boxes", lambda b: b / 128), "box-normalised", "xyxyn"),
    "0..1 centres": (
        _boxes([[0.8, 0.8, 0.3, 0.2], [0.5, 0.5, 0.1, 0.1]]),
        "box-normalised",
        "cxcywhn",
    ),
    "one label short": (_field("labels", lambda x: x[:1]), "count-mismatch", "2 boxes"),
    "float labels": (_field("labels", torch.Tensor.float), "label-dtype", "int64"),
    "label too high": (_field("labels", lambda x: x + 1), "label-range", "counts the background"),
    "padding as real": (_padding, "padding", "take for real"),
    "label 0": (_field("labels", lambda x: x - 1), "label-background", "background"),
    "nothing": (_no_boxes, "no-boxes", "no box in any"),
}
WARNINGS = ("black", "label 0", "nothing")
"""The faults that are only warned of, if the model is not known."""


def planted(name):
    return FAULTS[name][0](*valid_batch())
