"""A user's notebook. Its exported learner holds this code by value, with our names of the time.

`write_fixtures` runs it from its standard input, so that the bytecode holds no local path.
"""

import torch
from fastai.vision.all import BBoxLblBlock, Callback, DataBlock, ImageBlock, IndexSplitter

import lit_collate as lc
from fastai_ext import DetectionInterpretation, SafeBBoxBlock, SquareResize, detection_learner
from lit_collate import BatchError, DetectionBatch, Prediction, read_dataset

shapes = read_dataset(lc.generate_shapes("few_shapes", train=4, val=2, test=0), "train")
files = [shapes.path(i) for i in range(len(shapes))]
augment, resize = lc.Augment(flip=1), lc.SquareResize(20)


def boxes_of(file):
    return shapes.target(files.index(file))["boxes"]


def names_of(file):
    labels = shapes.target(files.index(file))["labels"]
    return [shapes.classes[label] for label in labels]


class WholeImage:
    """An adapter that finds one box, around all of the image."""

    num_classes = 4

    def __init__(self):
        self.model = torch.nn.Linear(1, 1)

    def losses(self, batch: DetectionBatch):
        return {"loss": self.model.weight.sum()}

    def detect(self, batch: DetectionBatch) -> list[Prediction]:
        if not isinstance(batch, DetectionBatch):
            raise BatchError("This is no batch.")
        box, label = torch.tensor([[0.0, 0, 32, 32]]), torch.tensor([2])
        return [Prediction(boxes=box, labels=label, scores=torch.ones(1))] * len(batch)

    def parameter_groups(self):
        return [list(self.model.parameters())]


class Tools(Callback):
    def stored_names(self):
        """With ``lc`` and ``.data`` in one function, the package ``lit_collate.data`` is stored."""
        return lc.evaluate, torch.ones(1).data, read_dataset, DetectionInterpretation

    def stored_objects(self):
        return augment, resize, shapes


block = DataBlock(
    blocks=(ImageBlock, SafeBBoxBlock, BBoxLblBlock(shapes.classes[1:])),
    n_inp=1,
    get_y=[boxes_of, names_of],
    splitter=IndexSplitter([0]),
    item_tfms=SquareResize(32, "stretch"),
)
dls = block.dataloaders(files, bs=2, num_workers=0, device="cpu")
detection_learner(dls, WholeImage(), cbs=Tools()).export("notebook.pkl")
