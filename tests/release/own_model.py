"""A user's own model. A stored learner pickles it by name, so it may not move."""

import torch
from torch import nn

IMAGE_OPTIONS = {"mode": "stretch", "mean": (0.5, 0.4, 0.3), "std": (0.2, 0.25, 0.3)}
"""How its images are prepared. None of these is a default."""


class BrightArea:
    """An adapter that is no module. It finds one box, around the bright pixels.

    The box and its score change with the size, the mode, the mean and the std of the batch.
    """

    num_classes = 4

    def __init__(self):
        self.model = nn.Linear(3, 1)
        nn.init.constant_(self.model.weight, -0.5)
        nn.init.constant_(self.model.bias, 0.5)

    def scores(self, images):
        return self.model(images.mean(dim=(2, 3))).sigmoid()

    def losses(self, batch):
        return {"count": (self.scores(batch.images)[:, 0] - batch.mask.sum(1) / 3).square().mean()}

    def detect(self, batch):
        return [
            {"boxes": _bright_box(image), "labels": torch.tensor([2]), "scores": score}
            for image, score in zip(batch.images, self.scores(batch.images))
        ]

    def parameter_groups(self):
        return [list(self.model.parameters())]


def _bright_box(image):
    """One standard deviation around the centre of the light, with a pixel added on each side."""
    light = image.relu().square().sum(0) + 1e-6
    corners = []
    for weights in (light.sum(0), light.sum(1)):
        weights, places = weights / weights.sum(), torch.arange(len(weights))
        centre = weights @ places.float()
        reach = (weights @ (places - centre).square()).sqrt() + 1
        corners.append(torch.stack([centre - reach, centre + reach]))
    return torch.stack(corners, dim=1).reshape(1, 4)


def weights_of(module):
    return torch.cat([values.flatten() for values in module.parameters()]).tolist()
