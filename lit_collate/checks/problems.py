"""The table of everything that can be wrong with a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

WARNING_CODES = ("label-background", "no-boxes", "boxes-lost")

RULES = {  # code: what is said for each of its causes
    "not-stackable": {
        "stacked": "the targets are one dict whose boxes have the shape {shape}: the default "
        "collate stacked them, which works only while all images have the same number of boxes, "
        "and detectors need one dict an image.\n"
        "Pass collate_fn=detection_collate, and call model(*batch.to_torchvision()).",
    },
    "image-layout": {
        "axes": "has an image of shape {shape}. Give each as (C, H, W).",
        "channels last": "has an image of shape {shape}, with its channels last. "
        "Use image.permute(2, 0, 1), or v2.ToImage().",
    },
    "image-size": {
        "other": "has an image of {size}, not {expected}. Resize(n) scales only the shorter "
        "side: use SquareResize({expected}).",
    },
    "image-range": {
        "0..255": "has float pixels from {low:.3g} to {high:.3g}: they look like 0..255. "
        "Divide by 255, or use v2.ToDtype(torch.float32, scale=True).",
        "normalised": "has float pixels from {low:.3g} to {high:.3g}: they look normalised, and "
        "the model normalises them again. Remove Normalize; this model takes 0..1.",
        "Normalize": "the batch is normalised, and the model normalises it again. "
        "Remove Normalize from batch_tfms; this model takes 0..1.",
    },
    "image-not-finite": {
        "any": "has NaN or infinite pixels. Look for a division by zero, such as a std of 0.",
    },
    "box-shape": {
        "any": "has boxes of shape {shape}. Give (N, 4), and (0, 4) for none: "
        "boxes.reshape(-1, 4).",
    },
    "box-dtype": {
        "coarse": "has {dtype} boxes, too coarse for pixel coordinates. Half precision casts "
        "every float in a tuple or dict: keep boxes in float32, with a DetectionBatch or with "
        "mixed precision.",
    },
    # The collate raises these too, so core.boxes words them and finds their causes.
    "box-not-finite": {"any": "{text}"},
    "box-inverted": {"any": "{text}"},
    "box-empty": {"any": "{text}"},
    "box-outside": {"any": "{text}"},
    "box-normalised": {
        "any": "has boxes that look normalised, e.g. {box} in an image {size[1]} wide and "
        "{size[0]} high.\n{fix}",
    },
    "count-mismatch": {
        "labels": "has {boxes} and labels of shape {shape}. Filter both with the same mask.",
        "targets": "the batch has {images} images and {targets} targets. Give one an image.",
        "n_inp": "the model would get {inputs} inputs, and the boxes are one of them. "
        "Pass n_inp=1 to the DataBlock.",
    },
    "label-dtype": {
        "dtype": "has labels of the type {dtype}. Use torch.as_tensor(labels, "
        "dtype=torch.int64): left to itself, an empty list becomes float32.",
    },
    "label-range": {
        "negative": "has a real box with the label {label}. Labels start at {first}.",
        "too high": "has the label {label}, and the model has {classes} classes, from 0. "
        "num_classes counts the background: use at least {needed}, or renumber ids that have gaps.",
    },
    "padding": {
        "as real": "has {rows} among its boxes, which the model would take for real. Remove them "
        "with the mask, or call batch.to_torchvision(); no boxes is shape (0, 4).",
        "marked real": "has rows of zeros that are marked as real boxes. "
        "Give padding the label 0 (fastai) or -1, and mask False.",
        "moved": "has padding rows that an augmentation moved off zero. "
        "Pad after augmenting; in fastai, use SafeBBoxBlock.",
        "changed": "rows that the mask calls padding are not zeros with the label -1. A step "
        "changed the whole tensor: change only the rows of batch.mask.",
        "real class": "padding has the label 0, which is the real class {name!r}. "
        "Use BBoxLblBlock(add_na=True), its default.",
    },
    "label-background": {
        "any": "has a real box with the label {label}, which torchvision's detectors treat as "
        "background. Add 1 to the labels, or pass first_label=0 if yours start there.",
    },
    "no-boxes": {
        "any": "no box in any of the {images} checked. Unless they are all background, check "
        'that the annotations are found and returned under "boxes".',
    },
    "boxes-lost": {
        "removed": "{lost} of {total} boxes were removed on the way to the batch; batch.changes "
        'says why. Crop less, or use mode="letterbox".',
        "clipped": "{clipped} of {total} boxes poked out of their image and were clipped. "
        "Most likely the image was resized without its boxes: use SquareResize.",
    },
}


@dataclass(frozen=True)
class Problem:
    """One fault, however many samples have it.

    Attributes:
        code: its most specific kind, such as ``"box-inverted"``.
        severity: ``"error"`` or ``"warning"``.
        message: where it is, what was found, the likely cause and the fix.
        count: how many samples, files or boxes have it.
        examples: in an audit, a few of those by name.
    """

    code: str
    severity: str
    message: str
    count: int = 1
    examples: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


def problem(code: str, cause: str = "any", **facts: Any) -> Problem:
    severity = "warning" if code in WARNING_CODES else "error"
    return Problem(code, severity, RULES[code][cause].format(**facts))


def listing(problems: Sequence[Problem]) -> str:
    return "\n".join(str(found).replace("\n", "\n    ") for found in problems)
