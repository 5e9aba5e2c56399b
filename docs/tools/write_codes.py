"""Write the page of problem codes from the table that the messages come from."""

import re
from pathlib import Path
from string import Formatter

from lit_collate.core.problem_table import PROBLEMS, Row

PAGE = Path(__file__).parents[1] / "reference" / "codes.md"
INTRODUCTION = """\
<!-- Written by `make reference` from lit_collate/core/problem_table.py. Do not edit. -->

# Problem codes

A problem has its code in brackets. One fault gives one problem, under its most specific code.
An error stops a validator and fails an audit, and a warning does neither. Both take
`ignore=["a-code"]`. A `BatchError` holds its `code` and its `sample` as fields.

Words in *italics* stand for what a message fills in. A message that ends in a count comes from
reading or auditing a dataset's files.
"""
MEANINGS = {
    "background-class": "A declared class is named like the background, and has no box",
    "box-clipped": "A box pokes out of its image",
    "box-dtype": "Boxes have 8 or 16 bits, or are no tensor for a model that needs one",
    "box-empty": "A box has zero width or height",
    "box-inverted": "A box has `x2 < x1` or `y2 < y1`",
    "box-normalised": "All of an image's boxes lie within its first pixel",
    "box-not-finite": "A coordinate is NaN or infinite",
    "box-outside": "A box is outside its image: wholly for the collate and the readers, which clip "
    "the others, and by more than one pixel for the validators",
    "box-shape": "Boxes are not `(N, 4)`",
    "boxes-left-behind": "A random transform moves the picture and not its boxes",
    "boxes-lost": "Half of the boxes or more were dropped or clipped; or, with fastai's "
    "`BBoxBlock`, an item transform flips them or loses a fifth",
    "boxes-not-read": "No boxes were recognised in training, or some lie under an unknown key",
    "classes-differ": "A label has two meanings or no name, or the model lacks it",
    "count-mismatch": "Boxes and their labels, fields or images differ in number",
    "detections-capped": "An image has more objects than the model gives, or COCO's mAP counts",
    "duplicate-box": "An image has the same box twice",
    "field-missing": "The model needs labels, masks or keypoints that the targets lack",
    "image-channels": "The model would raise on this number of channels",
    "image-dtype": "The model would raise on this type of pixels",
    "image-flat": "Images have almost no contrast",
    "image-layout": "An image is not `(C, H, W)`",
    "image-not-finite": "A pixel is NaN or infinite",
    "image-range": "Pixels are not in the range that the model takes",
    "image-rotated": "A photograph's EXIF rotation is not applied",
    "image-size": "An image is not of the size given, or its masks are of another",
    "label-background": "A box has a label below the first class, or that of the background",
    "label-dtype": "Labels are not int64",
    "label-range": "A label is negative, or at or above the class count",
    "left-out": "Files or folders below the path were not read",
    "loss-not-finite": "The loss is NaN or infinite",
    "missing-annotation": "An image has no annotation, so it is left out",
    "missing-image": "An annotation's image is not there",
    "missing-label-file": "A YOLO image has no label file, so it is read as background",
    "missing-split": "A split is named, and its files are not there",
    "model-size": "The model cannot take this size, enlarges it more than 3 times, or was built "
    "for a size that differs by more than a factor of 2",
    "no-boxes": "Every checked batch was empty, or a training image is unlabelled",
    "not-checked": "The validator could not read the images or the boxes",
    "not-stackable": "Samples cannot be put into one batch. If the default collate failed, use "
    "`detection_collate`, or in fastai `SafeBBoxBlock` and `SquareResize`",
    "other-class": "Boxes were dropped because `classes=` lacks their class",
    "padding": "Padding is passed as real boxes, or was moved off zero",
    "parent-category": "A COCO category is only the others' supercategory",
    "shared-id": "Two splits have an image with the same id",
    "shared-image": "Two splits have an image with the same pixels",
    "similar-classes": "Two class names may be spellings of one class",
    "small-box": "A box would be too small to find after the resize",
    "stage-mismatch": "Training and another stage differ in pixel range, or 2 times in size; or "
    "the data's options are not those that a DetectionModule was trained with; or a scored loader "
    "augments",
    "transform-undone": "A step of the augmentation does not do what it seems to",
    "two-readings": "A file can be read in two ways, and an option decides",
    "unread-shape": "A shape has no area, like a point or a line",
    "unread-values": "A file holds values that the reader does not use",
    "unreadable-annotation": "An annotation file is damaged",
    "unreadable-dataset": "The path cannot be read as a dataset at all",
    "unreadable-image": "An image is damaged, or its file cannot be opened",
    "unreadable-sample": "A sample raises or is in no known form, or a transform cannot handle it",
    "voc-origin": "VOC files seem to count pixels from 0",
    "wrong-area": "A COCO `area` does not fit its box",
    "wrong-size": "An image is not of the size that its annotation declares",
}


def page() -> str:
    lines = [INTRODUCTION, "| Code | Severity | Meaning |", "| --- | --- | --- |"]
    for code, rows in sorted(PROBLEMS.items()):
        severities = " or ".join(sorted({row.severity for row in rows.values()}))
        lines.append(f"| [`{code}`](#{code}) | {severities} | {MEANINGS[code]} |")
    for code, rows in sorted(PROBLEMS.items()):
        lines += ["", f"## {code}", "", f"{MEANINGS[code]}.", ""]
        lines += ["| Severity | Message | Cause and fix |", "| --- | --- | --- |"]
        lines += map(table_row, rows.values())
    return "\n".join(lines) + "\n"


def table_row(row: Row) -> str:
    is_filled_in = row.fix.rstrip(".") in ("", "{fix}")
    fix = "The message says" if is_filled_in else as_markdown(row.fix)
    return f"| {row.severity} | {as_markdown(row.message)} | {fix} |"


def as_markdown(template: str) -> str:
    """On one line, with its fields in italics and its own signs escaped."""
    parts = []
    for text, field, _, _ in Formatter().parse(template):
        parts.append(re.sub(r"[*|<\[]|_(?![a-z])|(?<![a-z])_", r"\\\g<0>", text))
        if field:
            parts.append(f"*{field.replace('_', ' ')}*")
    return " ".join("".join(parts).split())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
