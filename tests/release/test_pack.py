"""A folder that ``lit-collate pack`` of 480aec8 wrote."""

import shutil

from tests.release import stored


def by_image(described):
    """Training has another order than in that release."""
    images = [dict(zip(batch, row)) for batch in described["train"] for row in zip(*batch.values())]
    return {**described, "train": sorted(images, key=lambda image: image["ids"])}


def test_it_gives_the_same_samples():
    folder = shutil.copytree(stored.FIXTURES / "480aec8" / "pack", "pack")
    expected = by_image(stored.read_json("pack.json", "480aec8"))
    stored.assert_holds(by_image(stored.describe_pack(folder)), expected, tolerance=0.01)
