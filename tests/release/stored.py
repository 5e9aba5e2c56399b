"""What the tests share with the script that writes their fixtures."""

import json
import lzma
from pathlib import Path

import lightning as L
import torch
from PIL import Image

import lit_collate as lc

FIXTURES = Path(__file__).parent / "fixtures"
IMAGE = FIXTURES / "image.png"
CLASSES = ["ellipse", "rectangle", "triangle"]
EPOCHS = 40

SURE = 0.5
"""Only detections from this score up are compared. Those below are many and nearly tied."""
SCORE_TOLERANCE = 0.02
PIXEL_TOLERANCE = 0.5


def read_json(name):
    return json.loads((FIXTURES / name).read_text("utf-8"))


def unpack(name):
    """Put a compressed fixture into the working directory, byte for byte as it was written."""
    Path(name).write_bytes(lzma.decompress((FIXTURES / f"{name}.xz").read_bytes()))
    return name


def make_shapes():
    """The dataset of every stored model. The checkpoint names it by this relative path."""
    return lc.generate_shapes("shapes", train=30, val=4, test=4)


def narrow_image():
    """A second image, of another shape, so that a test can tell the two apart."""
    with Image.open(IMAGE) as image:
        narrow = Image.new("RGB", (image.width, image.height + 40), (60, 60, 60))
        narrow.paste(image, (0, 40))
    narrow.save("narrow.png")
    return Path("narrow.png")


def trainer(*callbacks):
    return L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        check_val_every_n_epoch=EPOCHS,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class Steps(L.Callback):
    """Notes what each training step gets."""

    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        _, targets = batch.to_torchvision()
        self.seen.append(
            {
                "step": trainer.global_step,
                "lr": trainer.optimizers[0].param_groups[0]["lr"],
                "ids": list(batch.ids),
                "labels": [target["labels"].tolist() for target in targets],
                "boxes": [rounded(target["boxes"]) for target in targets],
            }
        )


def rounded(values):
    return values.double().round(decimals=3).tolist()


def as_lists(found):
    """One image's detections, in a form for JSON."""
    kept = found["scores"] >= SURE - 2 * SCORE_TOLERANCE
    return {
        "boxes": rounded(found["boxes"][kept]),
        "labels": found["labels"][kept].tolist(),
        "scores": rounded(found["scores"][kept]),
    }


def assert_same_detections(found, expected):
    """Each sure detection on one side has a twin on the other, in any order.

    The twin need not be sure itself, so a score that is close to the limit does no harm.
    """
    found, expected = _rows(as_lists(found)), _rows(expected)
    assert any(score >= SURE for *_, score in expected)
    for ours, theirs in ((expected, found), (found, expected)):
        lonely = [row for row in ours if row[2] >= SURE and not any(_twins(row, r) for r in theirs)]
        assert not lonely, f"{lonely} has no twin.\nFound: {found}\nExpected: {expected}"


def _rows(found):
    return list(zip(found["boxes"], found["labels"], found["scores"]))


def _twins(one, other):
    return (
        torch.dist(torch.tensor(one[0]), torch.tensor(other[0]), torch.inf) <= PIXEL_TOLERANCE
        and one[1] == other[1]
        and abs(one[2] - other[2]) <= SCORE_TOLERANCE
    )


def predict_with_lightning(module, size):
    """The detections on the fixed image, in its own pixels."""
    with Image.open(IMAGE) as image:
        batch = lc.DetectionCollate(size)([image.convert("RGB")])
    with torch.no_grad():
        return batch.restore(module.eval()(batch))[0]
