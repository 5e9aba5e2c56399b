"""Write the fixtures of one release, with the code of that release.

From the root of a clone, for the commit 480aec8:

    git worktree add ../released 480aec8
    rm -r ../released/tests/release && cp -r tests/release ../released/tests
    mkdir -p ../released/tests/support && cp -n tests/support/pages.py ../released/tests/support
    (cd ../released && python -m tests.release.write_fixtures 480aec8)
    cp -r ../released/tests/release/fixtures/480aec8 tests/release/fixtures

If a test here fails, fix the library: fixtures from newer code would prove nothing.
"""

import contextlib
import json
import lzma
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import lightning as L
import torch
from fastai.vision.all import BBoxLblBlock, DataBlock, ImageBlock, IndexSplitter, aug_transforms
from PIL import Image
from torchvision.transforms import v2

import fastai_ext
import lit_collate as lc
from tests.release import examples, getters, own_model, stored
from tests.release.stored import FIXTURES, IMAGE, SIZE
from tests.support.pages import ROOT, run_command

BATCH_SIZE = 8
STEPS_AN_EPOCH = 4
OUT = Path("out")
"""In the scratch folder. It becomes the release's folder once it is complete."""


def write_text(name, text):
    assert_no_local_path(text.encode())
    (OUT / name).write_text(text, "utf-8")


def write_json(name, data):
    """With each innermost list on one line."""
    text = json.dumps(data, indent=1)
    text = re.sub(r"\[\n[^\[\]{}]*\]", lambda flat: json.dumps(json.loads(flat[0])), text)
    write_text(name, text + "\n")


def compress(name):
    data = Path(name).read_bytes()
    assert_no_local_path(data)  # torch does not compress, so the pickle's strings are in view
    assert b"_make_function" not in data, "A fixture holds bytecode."
    (OUT / f"{name}.xz").write_bytes(lzma.compress(data, preset=9))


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
    """Save after so many batches of the whole run."""

    def __init__(self, name, batches):
        self.name, self.batches_left = name, batches

    def on_train_batch_end(self, trainer, module, *_):
        self.batches_left -= 1
        if self.batches_left:
            return
        coarsen(module)
        for state in trainer.optimizers[0].state.values():  # the moments would triple the size
            state["exp_avg"].zero_()
            state["exp_avg_sq"].fill_(state["exp_avg_sq"].mean())
        trainer.save_checkpoint(self.name)
        compress(self.name)


def write_image():
    """The training image with the most objects, and its annotations. All releases share them."""
    dataset = lc.read_dataset("shapes", "train")
    best = max(range(len(dataset)), key=lambda i: len(dataset.target(i)["labels"]))
    with Image.open(dataset.path(best)) as image:
        image.quantize(64).convert("RGB").save(IMAGE, optimize=True)
    item = as_item(dataset, best)
    write_json("image.json", {"boxes": item["boxes"], "names": item["names"]})
    shutil.move(OUT / "image.json", FIXTURES / "image.json")


def as_item(dataset, i):
    target = dataset.target(i)
    names = [dataset.classes[label] for label in target["labels"]]
    return {"image": dataset.path(i), "boxes": target["boxes"].tolist(), "names": names}


def tiny_detector(weights=None):
    model = lc.build_detector("fcos_tiny", len(stored.CLASSES) + 1, SIZE)
    if weights is not None:
        model.load_state_dict(weights)
    return model


def write_checkpoint(release, module, data, saved_after):
    """Returns the weights that were saved."""
    steps, save = stored.Steps(), SaveMidEpoch("mid_epoch.ckpt", saved_after)
    stored.trainer(release, lc.BatchValidator(), steps, save).fit(module, data)
    saved = lc.DetectionModule.load_from_checkpoint("mid_epoch.ckpt")
    found = stored.as_lists(stored.predict_with_lightning(saved))
    write_json("mid_epoch.json", {"detections": found, "remaining": steps.seen[saved_after:]})
    return saved.model.state_dict()


def write_own_checkpoint(release):
    """Only its record says how to prepare images. It is saved between two optimizer steps."""
    data = lc.FolderDataModule(
        "shapes", (64, 80), BATCH_SIZE, num_workers=0, seed=7, **own_model.IMAGE_OPTIONS
    )
    module, save = lc.DetectionModule(own_model.BrightArea(), lr=0.05), SaveMidEpoch("own.ckpt", 3)
    stored.trainer(release, save, accumulate_grad_batches=2).fit(module, data)
    saved = lc.DetectionModule.load_from_checkpoint("own.ckpt", model=own_model.BrightArea())
    found = stored.as_lists(saved.predict(IMAGE))
    write_json("own.json", {"detections": found, "final_weights": own_model.weights_of(module)})


def block_loaders(**options):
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
    return block.dataloaders(items, bs=BATCH_SIZE, num_workers=0, device="cpu", **options)


def write_learner(name, dls, model, **options):
    """The model is trained already, so a little more training gives clear detections."""
    learn = fastai_ext.detection_learner(dls, model, **options)
    learn.fit_one_cycle(2, 1e-4)
    coarsen(learn.model)
    found = [stored.as_lists(learn.predict(path)) for path in (IMAGE, stored.narrow_image())]
    # fastai's default, cloudpickle, would store ImageBlock's function as bytecode, which holds a
    # local path and runs on only one version of Python.
    learn.export(f"{name}.pkl", **({"pickle_module": pickle} if name == "data_block" else {}))
    compress(f"{name}.pkl")
    write_json(f"{name}.json", dict(zip(("image", "narrow"), found)))


def write_learners_with_options(weights):
    """Between them they have every option that changes what is exported."""

    def options():
        return {
            "cbs": fastai_ext.BatchValidator(size=SIZE, every_n_steps=2, ignore=["image-flat"]),
            "metrics": [fastai_ext.MeanAP(), fastai_ext.MeanAP("coco", name="coco_mAP")],
            "max_detections": 50,
        }

    loaders = fastai_ext.DetectionDataLoaders
    augment = lc.Augment(scale=(0.9, 1.1), mosaic=0.25, plain_epochs=1)
    dls = loaders.from_path("shapes", SIZE, BATCH_SIZE, device="cpu", augment=augment, balance=True)
    write_learner("from_path", dls, tiny_detector(weights), **options())

    dls = block_loaders(augment=augment, sample_weights=[1, 2] * 14, max_boxes=30, min_box_size=1)
    write_learner("data_block", dls, tiny_detector(weights), **options())

    datasets = [lc.read_dataset("shapes", split) for split in ("train", "val")]
    dls = loaders.from_dsets(
        *datasets,
        size=SIZE,
        bs=BATCH_SIZE,
        device="cpu",
        num_workers=0,
        augment=v2.RandomHorizontalFlip(),
        **own_model.IMAGE_OPTIONS,
    )
    write_learner("own_model", dls, own_model.BrightArea(), **options())


def write_notebook_learner():
    """The one fixture that holds bytecode, which runs only on the Python that wrote it."""
    code = (Path(__file__).parent / "notebook.py").read_bytes()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-"], input=code, env=environment, check=True)
    data = Path("notebook.pkl").read_bytes()
    for folder in (Path.cwd(), sys.prefix):  # of the dataset, and of ImageBlock's function
        path = os.fsencode(folder)
        data = data.replace(path, b"/".ljust(len(path), b"x"))
    assert_no_local_path(data)
    (OUT / "notebook.pkl.xz").write_bytes(lzma.compress(data, preset=9))


def write_report():
    report = lc.audit(stored.make_damaged(), size=SIZE)
    write_text("report.json", report.to_json().replace(f"{Path.cwd()}{os.sep}", "") + "\n")


def write_pack():
    lc.generate_shapes("few_shapes", train=4, val=2, test=0)
    run_command("lit-collate", "pack", "few_shapes", str(OUT / "pack"))
    for file in (OUT / "pack").rglob("*.*"):
        assert_no_local_path(file.read_bytes())
    write_json("pack.json", stored.describe_pack(shutil.copytree(OUT / "pack", "pack")))


def write_evaluations():
    """An evaluation can be saved but not loaded, so its predictions are stored with it."""
    test = lc.read_dataset("shapes", "test")
    module = lc.DetectionModule.load_from_checkpoint("mid_epoch.ckpt")
    found = [stored.as_lists(one) for one in module.predict(test, min_score=0)]
    document = {"predictions": found}
    for metric in ("voc07", "coco"):
        text = lc.evaluate(found, test, test.classes, metric).to_json()
        document[metric] = json.loads(text.replace(f"{Path.cwd()}{os.sep}", ""))
    write_json("evaluation.json", document)


def write_commands():
    shutil.copy(IMAGE, "image.png")
    predicted = stored.json_of_command("predict", "mid_epoch.ckpt", "image.png")
    scored = stored.json_of_command("evaluate", "mid_epoch.ckpt", "shapes")
    summary = {key: scored[key] for key in ("version", "metric", "images", "classes", "map")}
    write_json("commands.json", {"predict": predicted, "evaluate": summary})


def write_668c82e():
    write_image()
    data = lc.FolderDataModule("shapes", SIZE, BATCH_SIZE, num_workers=0, seed=7)
    module = lc.DetectionModule(tiny_detector(), lr=3e-3, metric="area")
    saved_after = (stored.EPOCHS["668c82e"] - 2) * STEPS_AN_EPOCH + 1
    weights = write_checkpoint("668c82e", module, data, saved_after)
    dls = fastai_ext.DetectionDataLoaders.from_path("shapes", SIZE, BATCH_SIZE, device="cpu")
    write_learner("from_path", dls, tiny_detector(weights), cbs=fastai_ext.BatchValidator())
    dls = block_loaders()
    write_learner("data_block", dls, tiny_detector(weights), cbs=fastai_ext.BatchValidator())


def write_480aec8():
    """Its models start from the weights of the release before it."""
    trained = lc.DetectionModule.load_from_checkpoint(stored.unpack("mid_epoch.ckpt", "668c82e"))
    module = lc.DetectionModule(tiny_detector(trained.model.state_dict()), lr=1e-4, metric="area")
    augment = lc.Augment(scale=(0.9, 1.1), translate=0.05)
    data = lc.FolderDataModule("shapes", SIZE, BATCH_SIZE, num_workers=0, seed=7, augment=augment)
    weights = write_checkpoint("480aec8", module, data, saved_after=2)
    write_commands()
    write_evaluations()
    write_own_checkpoint("480aec8")
    write_learners_with_options(weights)
    write_notebook_learner()
    write_pack()
    write_text("examples.txt", examples.to_text(examples.of_this_checkout()))


def main(release):
    write = {"668c82e": write_668c82e, "480aec8": write_480aec8}[release]
    assert Path(lc.__file__).is_relative_to(ROOT), "Another copy of lit_collate was imported."
    torch.set_num_threads(1)
    L.seed_everything(0)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["LIT_COLLATE_CACHE"] = "cache"
        OUT.mkdir()
        write_report()
        stored.make_shapes()
        write()
        shutil.rmtree(FIXTURES / release, ignore_errors=True)
        shutil.copytree(OUT, FIXTURES / release)


if __name__ == "__main__":
    main(*sys.argv[1:])
