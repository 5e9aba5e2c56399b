"""Each object is painted in a colour of its own class, whose name must hold from end to end."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lit_collate as lc
from fastai_ext import DetectionDataLoaders
from lit_collate.structures.classes import BACKGROUND_NAMES
from lit_collate.viz import drawing
from tests.support.files import put
from tests.support.models import PaintFinder

POOL = ["cat", "dog", "+", "-", "Na", "K", "none", "crème", "10", "2", "кот"]
SIDE = 64


def write_split(root, split, painted, rng):
    """A COCO file with its own order and ids. Class k of ``painted`` fills channel k."""
    ids = dict(zip(rng.sample(painted, 3), rng.sample(range(1, 90), 3)))
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": key, "name": name} for name, key in ids.items()]
    (root / split).mkdir()
    for number in range(2):
        pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
        for channel, name in enumerate(painted):
            x, y = 2 + 20 * channel, rng.randrange(40)
            pixels[y : y + 16, x : x + 16, channel] = 255
            box = {"image_id": number, "category_id": ids[name], "bbox": [x, y, 16, 16]}
            document["annotations"].append(box)
        Image.fromarray(pixels).save(root / split / f"{number}.png")
        image = {"id": number, "file_name": f"{number}.png", "width": SIDE, "height": SIDE}
        document["images"].append(image)
    put(root / split / "_annotations.coco.json", json.dumps(document))
    return ids


class ColourFinder(PaintFinder):
    """Gives each channel's paint the label that it is told, and 0 for paint that has none."""

    def __init__(self, labels, num_classes):
        super().__init__()
        self.labels, self.num_classes = torch.tensor([0, *labels]), num_classes

    def detect(self, batch):
        found = [{**one, "labels": self.labels[one["labels"]]} for one in super().detect(batch)]
        return [{name: one[name][one["labels"] > 0] for name in one} for one in found]


def names_on_paint(image, boxes, names):
    """The name of the box on each channel's paint, or None."""
    centres = torch.as_tensor(boxes).reshape(-1, 2, 2).float().mean(1).long().tolist()
    on = {int(image[:, y, x].argmax()): name for (x, y), name in zip(centres, names, strict=True)}
    assert len(on) == len(centres)
    return [on.get(channel) for channel in range(3)]


@pytest.mark.filterwarnings("error::lit_collate.DataWarning")
@pytest.mark.parametrize("seed", range(25))
def test_an_object_has_one_name_everywhere(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    *painted, new, unused = rng.sample(POOL, 5)
    ids = [write_split(tmp_path, split, painted, rng) for split in ("train", "valid")][1]
    rename = {name: rng.choice([new, painted[0], None, name]) for name in painted[1:]}
    expected = [rename.get(name, name) for name in painted]
    names = [*dict.fromkeys(filter(None, expected)), unused]
    background = rng.choice(
        [[], [rng.choice([str.lower, str.upper])(rng.choice(BACKGROUND_NAMES))]]
    )
    classes = rng.choice([None, background + rng.sample(names, len(names))])

    drawn, captions = [], drawing._captions
    monkeypatch.setattr(drawing, "_captions", lambda by: drawn.append(by) or captions(by))

    def assert_named(image, target, classes):
        named = [classes[label] for label in target["labels"].tolist()]
        assert names_on_paint(image, target["boxes"], named) == expected

    val = lc.read_dataset(tmp_path, "val", classes=classes, rename=rename)
    image, target = val[0]
    assert_named(image, target, val.classes)

    data = lc.FolderDataModule(tmp_path, size=SIDE, classes=classes, rename=rename, num_workers=0)
    batch = next(iter(data.val_dataloader()))
    first = batch.to_torchvision()[1][0]
    assert_named(batch.images[0], first, batch.classes)
    batch.show()
    assert_named(batch.images[0], first, drawn[0])

    dls = DetectionDataLoaders.from_path(
        tmp_path, SIDE, 2, vocab=classes, rename=rename, num_workers=0, device="cpu"
    )
    images, boxes, labels = (part.as_subclass(torch.Tensor)[0] for part in dls.valid.one_batch())
    in_pixels = {"boxes": (boxes[labels > 0] + 1) * SIDE / 2, "labels": labels[labels > 0]}
    assert_named(images, in_pixels, dls.vocab)

    own = rng.sample(names, len(names))  # the model has yet another order
    finder = ColourFinder([own.index(name) + 1 if name else 0 for name in expected], len(own) + 1)
    found = lc.DetectionModule(finder, classes=background + own).predict(val, size=SIDE)
    assert names_on_paint(image, found[0]["boxes"], found[0]["names"]) == expected
    lc.draw(image, found[0], val.classes)
    assert_named(image, found[0], drawn[-1])
    assert lc.evaluate(found, val, classes or own).per_class == dict.fromkeys(names[:-1], 1)

    # A class has the file's id of its name or, if it is new or merged, of one of its parts.
    lc.write_coco_results(found, "results.json", val.category_ids)
    rows = [row for row in json.loads(Path("results.json").read_text()) if row["image_id"] == 0]
    name_of = {key: rename.get(name, name) for name, key in ids.items()}
    corners = [[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in rows)]
    assert names_on_paint(image, corners, [name_of[row["category_id"]] for row in rows]) == expected
