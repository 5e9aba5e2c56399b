"""A model that finds paint exactly, and large images that are hard to put together from tiles."""

import numpy as np
import torch
from scipy import ndimage

from lit_collate.structures.tiling import Tiling

TILE = 64


def described(patches, shapes):
    """The objects of ``(label, mask)`` pairs. The one keypoint is the centre of the box."""
    spans = [ndimage.find_objects(mask.astype(np.uint8))[0] for _, mask in patches]
    boxes = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in spans]).float().view(-1, 4)
    found = {"boxes": boxes, "labels": torch.tensor([label for label, _ in patches]).long()}
    if shapes:
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        found["masks"] = torch.from_numpy(np.array([mask for _, mask in patches], bool))
        found["keypoints"] = torch.cat([centres, torch.ones(len(boxes), 1)], dim=1)[:, None]
        found["corners"] = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].view(-1, 4, 2)
    return found


class PatchFinder(torch.nn.Module):
    """Gives each patch of paint in channel k - 1 the label k and the score 1."""

    num_classes = 4

    def __init__(self, shapes=False):
        super().__init__()
        self.weight, self.shapes = torch.nn.Parameter(torch.zeros(1)), shapes
        self.batches = []

    def parameter_groups(self):
        return [[self.weight]]

    def losses(self, batch):
        return {"loss": self.weight.square().sum()}

    def detect(self, batch):
        self.batches.append((len(batch), batch.images.dtype))
        images = batch.images.float()
        images = batch.normalisation.undo(images) if batch.normalisation else images
        return [self._in_image(image) for image in images.numpy()]

    def _in_image(self, image):
        patches = []
        for label, channel in enumerate(image, 1):
            numbers, count = ndimage.label(channel > 0.5)
            patches += [(label, numbers == number + 1) for number in range(count)]
        return {**described(patches, self.shapes), "scores": torch.ones(len(patches))}


def layout(seed, size=None, shapes=False, count=40, least=4, kinds=("box",)):
    """Small, thin and large objects, 2 px or more apart, most on an edge of a tile."""
    rng = np.random.default_rng(seed)
    size = size or tuple(rng.integers(100, 300, 2).tolist())
    starts = -np.array([one.shift for one in Tiling(TILE, (TILE, TILE)).grid(size)]).astype(int)
    limit, patches = np.array(size[::-1]), []
    image = np.zeros((3, *size), np.uint8)
    for number in range(count):
        sides = rng.integers(least, least + 20, 2)
        is_long = [(True, True), (True, False), (False, True)][number % 3] if number < 6 else False
        sides = np.where(is_long, rng.integers(40, 150, 2), sides).clip(max=limit)
        corner = rng.choice(starts) + TILE * rng.integers(2, size=2)
        beside = corner - sides * rng.integers(2, size=2) + rng.integers(-2, 3, 2)
        places = [beside, corner - rng.integers(sides), rng.integers(limit)]
        x, y = np.choose(rng.integers(3, size=2), places).clip(0, limit - sides)
        v, u = ((np.indices(sides[::-1]) + 0.5).T / sides[::-1] - 0.5).T
        forms = {"box": u < 1, "disc": u**2 + v**2 < 0.25, "slanted": abs(u - v) < 0.3}
        mask, channel = np.zeros(size, bool), rng.integers(3)
        mask[y : y + sides[1], x : x + sides[0]] = forms[rng.choice(kinds)]
        if not image[
            channel, max(0, y - 2) : y + sides[1] + 2, max(0, x - 2) : x + sides[0] + 2
        ].any():
            image[channel, mask] = 255
            patches.append((channel + 1, mask))
    return torch.from_numpy(image), {**described(patches, shapes), "image_id": seed}


def objects_of(found):
    return sorted(zip(found["labels"].tolist(), found["boxes"].round().tolist()))
