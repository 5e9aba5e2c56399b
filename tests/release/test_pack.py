"""A folder that ``lit-collate pack`` of 480aec8 wrote."""

import shutil

from tests.release import stored


def test_it_gives_the_same_batches():
    folder = shutil.copytree(stored.FIXTURES / "480aec8" / "pack", "pack")
    expected = stored.read_json("pack.json", "480aec8")
    stored.assert_holds(stored.describe_pack(folder), expected, tolerance=0.01)
