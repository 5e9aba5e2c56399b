"""Write the fixtures that pin release 0.1.0.

    python -m tests.release.write_fixtures

Run it only with the code of that release (commit 668c82e). If a test here fails, mend the library:
fixtures from newer code would prove nothing.
"""

import contextlib
import json
import lzma
import os
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from fastai.vision.all import BBoxLblBlock, DataBlock, ImageBlock, IndexSplitter, aug_transforms
from PIL import Image

import fastai_ext
import lit_collate as lc
from tests.release import getters, interface, stored
from tests.release.stored import FIXTURES, IMAGE

ROOT = Path(__file__).resolve().parents[2]
SIZE = 96
BATCH_SIZE = 8
STEPS_AN_EPOCH = 4
SAVED_AFTER = (stored.EPOCHS - 2) * STEPS_AN_EPOCH + 1


def write_text(name, text):
    assert_no_local_path(text.encode())
    (FIXTURES / name).write_text(text, "utf-8")


def write_json(name, data):
    """With each innermost list on one line."""
    text = json.dumps(data, indent=1)
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda flat: json.dumps(json.loads(flat[0])), text)
    write_text(name, text + "\n")


def pack(name):
    data = Path(name).read_bytes()
    assert_no_local_path(data)  # torch does not compress, so the pickle's strings are in view
    assert b"_make_function" not in data, "A fixture holds bytecode."
    (FIXTURES / f"{name}.xz").write_bytes(lzma.compress(data, preset=9))


def assert_no_local_path(data):
    for folder in (ROOT, Path.cwd(), Path.home(), sys.prefix, sys.base_prefix):
        assert os.fsencode(folder) not in data, f"A fixture holds the path {folder}"


@torch.no_grad()
def coarsen(model):
    """Round each large weight tensor to a few dozen values, so that it compresses well."""
    for weights in model.parameters():
        if weights.numel() > 5000:
            step = 2 ** (weights.std() / 4).log2().round()
            weights.copy_((weights / step).round() * step + 0.0)


class SaveMidEpoch(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step != SAVED_AFTER:
            return
        coarsen(module)
        for state in trainer.optimizers[0].state.values():  # the moments would triple the size
            state["exp_avg"].zero_()
            state["exp_avg_sq"].fill_(state["exp_avg_sq"].mean())
        trainer.save_checkpoint("mid_epoch.ckpt")


def write_image():
    """The training image with the most objects. Returns its annotations."""
    dataset = lc.read_dataset("shapes", "train")
    best = max(range(len(dataset)), key=lambda i: len(dataset.target(i)["labels"]))
    with Image.open(dataset.path(best)) as image:
        image.quantize(64).convert("RGB").save(IMAGE, optimize=True)
    return as_item(dataset, best)


def as_item(dataset, i):
    target = dataset.target(i)
    names = [dataset.classes[label] for label in target["labels"]]
    return {"image": dataset.path(i), "boxes": target["boxes"].tolist(), "names": names}


def write_checkpoint():
    data = lc.FolderDataModule("shapes", SIZE, BATCH_SIZE, num_workers=0, seed=7)
    model = lc.build_detector("fcos_tiny", data.num_classes, SIZE)
    steps = stored.Steps()
    stored.trainer(lc.BatchValidator(), steps, SaveMidEpoch()).fit(
        lc.DetectionModule(model, lr=3e-3, metric="area"), data
    )
    pack("mid_epoch.ckpt")
    saved = lc.DetectionModule.load_from_checkpoint("mid_epoch.ckpt")
    found = stored.as_lists(stored.predict_with_lightning(saved, SIZE))
    write_json("mid_epoch.json", {"detections": found, "remaining": steps.seen[SAVED_AFTER:]})
    return saved.model.state_dict()


def block_loaders():
    dataset = lc.read_dataset("shapes", "train")
    block = DataBlock(
        blocks=(ImageBlock, fastai_ext.SafeBBoxBlock, BBoxLblBlock),
        n_inp=1,
        getters=[getters.image_of, getters.boxes_of, getters.names_of],
        splitter=IndexSplitter(range(len(dataset) - 2, len(dataset))),
        item_tfms=fastai_ext.SquareResize(SIZE),
        batch_tfms=aug_transforms(pad_mode="zeros"),
    )
    items = [as_item(dataset, i) for i in range(len(dataset))]
    return block.dataloaders(items, bs=BATCH_SIZE, num_workers=0, device="cpu")


def write_learner(name, dls, weights, **export_options):
    """It starts from the checkpoint's weights, so a little training gives clear detections."""
    model = lc.build_detector("fcos_tiny", len(dls.vocab), SIZE)
    model.load_state_dict(weights)
    learn = fastai_ext.detection_learner(dls, model, cbs=fastai_ext.BatchValidator())
    learn.fit_one_cycle(2, 1e-4)
    coarsen(model)
    found = [stored.as_lists(learn.predict(path)) for path in (IMAGE, stored.narrow_image())]
    learn.export(f"{name}.pkl", **export_options)
    pack(f"{name}.pkl")
    write_json(f"{name}.json", dict(zip(("image", "narrow"), found)))


def write_report():
    folder = lc.generate_shapes("damaged", train=12, val=3, test=0)
    (folder / "JPEGImages/train_0000.jpg").unlink()
    (folder / "JPEGImages/train_0001.jpg").write_bytes(b"no image")
    (folder / "Annotations/train_0002.xml").write_text("<annotation>")
    changes = [*((i, "xmax", 900) for i in range(4, 9)), (9, "xmax", 1), (10, "name", "carré")]
    for number, tag, value in changes:
        file = folder / f"Annotations/train_{number:04d}.xml"
        text = re.sub(f"<{tag}>[^<]*", f"<{tag}>{value}", file.read_text("utf-8"), count=1)
        file.write_text(text, "utf-8")
    report = lc.audit(folder, size=SIZE)
    for name, text in (("report.json", report.to_json()), ("report.txt", str(report))):
        write_text(name, text.replace(f"{Path.cwd()}{os.sep}", "") + "\n")


def write_interface():
    write_json("signatures.json", interface.describe_all())
    commands = {name: interface.describe_command(name) for name in interface.commands()}
    write_json("commands.json", commands)


def write_snippets():
    (FIXTURES / "snippets").mkdir()
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if snippets := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            write_text(f"snippets/{page.stem}.snippet", "\n".join(snippets))


def main():
    assert Path(lc.__file__).is_relative_to(ROOT), "Another copy of lit_collate was imported."
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    torch.set_num_threads(1)
    L.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["LIT_COLLATE_CACHE"] = "cache"
        write_snippets()
        write_interface()
        write_report()
        stored.make_shapes()
        item = write_image()
        write_json("image.json", {"boxes": item["boxes"], "names": item["names"]})
        weights = write_checkpoint()
        dls = fastai_ext.DetectionDataLoaders.from_path("shapes", SIZE, BATCH_SIZE, device="cpu")
        write_learner("from_path", dls, weights)
        # fastai's default, cloudpickle, would store ImageBlock's function as bytecode, which holds
        # a local path and runs on only one version of Python.
        write_learner("data_block", block_loaders(), weights, pickle_module=pickle)


if __name__ == "__main__":
    main()
