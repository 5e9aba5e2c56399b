"""What the tests share with the script that writes their fixtures."""

import contextlib
import io
import json
import lzma
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from PIL import Image

import lit_collate as lc
from tests.support.pages import run_command

FIXTURES = Path(__file__).parent / "fixtures"
RELEASES = ["668c82e", "480aec8"]
"""The commits that were released, oldest first. Each has a folder of fixtures."""
IMAGE = FIXTURES / "image.png"
CLASSES = ["ellipse", "rectangle", "triangle"]
SIZE = 96
EPOCHS = {"668c82e": 40, "480aec8": 2}

SURE = 0.5
"""Only detections from this score up are compared. Those below are many and nearly tied."""
SCORE_TOLERANCE = 0.02
PIXEL_TOLERANCE = 0.5


def read_json(name, release="668c82e"):
    return json.loads((FIXTURES / release / name).read_text("utf-8"))


def unpack(name, release="668c82e"):
    """Put a compressed fixture into the working directory, byte for byte as it was written."""
    Path(name).write_bytes(lzma.decompress((FIXTURES / release / f"{name}.xz").read_bytes()))
    return name


def json_of_command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        run_command("lit-collate", *map(str, arguments), "--json")
    return json.loads(printed.getvalue())


def make_shapes():
    """The dataset of every stored model. The checkpoint names it by this relative path."""
    return lc.generate_shapes("shapes", train=30, val=4, test=4)


def make_damaged():
    """The dataset of the audit reports."""
    folder = lc.generate_shapes("damaged", train=12, val=3, test=0)
    (folder / "JPEGImages/train_0000.jpg").unlink()
    (folder / "JPEGImages/train_0001.jpg").write_bytes(b"no image")
    (folder / "Annotations/train_0002.xml").write_text("<annotation>")
    changes = [*((i, "xmax", 900) for i in range(4, 9)), (9, "xmax", 1), (10, "name", "carré")]
    for number, tag, value in changes:
        file = folder / f"Annotations/train_{number:04d}.xml"
        text = re.sub(f"<{tag}>[^<]*", f"<{tag}>{value}", file.read_text("utf-8"), count=1)
        file.write_text(text, "utf-8")
    return folder


def labelled_image():
    """The fixed image, as an item of the stored DataBlock learners."""
    return {"image": IMAGE, **json.loads(IMAGE.with_suffix(".json").read_text("utf-8"))}


def narrow_image():
    """A second image, of another shape, so that a test can tell the two apart."""
    with Image.open(IMAGE) as image:
        narrow = Image.new("RGB", (image.width, image.height + 40), (60, 60, 60))
        narrow.paste(image, (0, 40))
    narrow.save("narrow.png")
    return Path("narrow.png")


def trainer(release, *callbacks, **options):
    return L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS[release],
        check_val_every_n_epoch=EPOCHS[release],
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


class Steps(L.Callback):
    """Notes what each training step gets."""

    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        self.seen.append({"step": trainer.global_step, "lr": lr, **describe_batch(batch)})


def describe_batch(batch):
    _, targets = batch.to_torchvision()
    return {
        "ids": list(batch.ids),
        "labels": [target["labels"].tolist() for target in targets],
        "boxes": [rounded(target["boxes"]) for target in targets],
    }


def describe_pack(folder):
    """The classes of a pack, and what each of its loaders gives."""
    data = lc.FolderDataModule(folder, SIZE, 2, num_workers=0, seed=7, augment=lc.Augment(flip=0))
    loaders = {"train": data.train_dataloader(), "val": data.val_dataloader()}
    return {"classes": data.classes} | {
        split: [{**describe_batch(batch), "colours": _mean_colours(batch)} for batch in loader]
        for split, loader in loaders.items()
    }


def _mean_colours(batch):
    images, _ = batch.to_torchvision()
    return [rounded(image.mean(dim=(1, 2))) for image in images]


def rounded(values):
    return values.double().round(decimals=3).tolist()


def as_lists(found):
    """One image's detections, in a form for JSON."""
    found = {key: torch.as_tensor(found[key]) for key in ("boxes", "labels", "scores")}
    kept = found["scores"] >= SURE - 2 * SCORE_TOLERANCE
    return {
        "boxes": rounded(found["boxes"][kept]),
        "labels": found["labels"][kept].tolist(),
        "scores": rounded(found["scores"][kept]),
    }


def assert_holds(found, expected, tolerance=1e-6, place="the result"):
    """Compare JSON data. Numbers may differ by ``tolerance``, and dicts may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} lacks {key!r}"
            assert_holds(found[key], value, tolerance, f"{place}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{place} is {found}, and was {expected}"
        for i, value in enumerate(expected):
            assert_holds(found[i], value, tolerance, f"{place}[{i}]")
    else:
        wanted = pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
        assert found == wanted, f"{place} is {found!r}, and was {expected!r}"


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


def predict_with_lightning(module):
    """The detections on the fixed image, in its own pixels."""
    with Image.open(IMAGE) as image:
        batch = lc.DetectionCollate(SIZE)([image.convert("RGB")])
    with torch.no_grad():
        return batch.restore(module.eval()(batch))[0]
