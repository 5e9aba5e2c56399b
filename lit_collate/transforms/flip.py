"""The default augmentation."""

from torchvision.transforms import v2

from lit_collate.core.sample import Sample


class DefaultFlip(v2.RandomHorizontalFlip):
    """A flip that costs nothing in the pipeline, because it is done during the resize.

    It is also an ordinary v2 transform, for a subclass that composes it with others.
    """

    uses_global_rng = False
    needs_full_size = False

    def augment(self, sample: Sample, position: int | None, seed: int) -> Sample:
        # A flip turns left elbows into right ones, and only the user knows which those are.
        if seed % 2 and "keypoints" not in sample.fields:
            sample.flip_horizontally()
        return sample
