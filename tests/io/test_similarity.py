import errno
import os

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from scipy.sparse import coo_array, csgraph

from lit_collate.io.cache_folder import cache_folder
from lit_collate.io.similarity import links
from lit_collate.io.similarity.links import Links, Relation, link_files, link_images


def scene(seed, width=160, height=120):
    """Detail at every scale, as in a natural image."""
    rng = np.random.default_rng(seed)
    layers = [
        Image.fromarray(rng.integers(0, 64, (height // cell, width // cell, 3), np.uint8))
        for cell in (4, 8, 16, 32)
    ]
    return Image.fromarray(sum(np.asarray(one.resize((width, height))) for one in layers))


def save(folder, images):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return [str(folder / name) for name in images]


def groups(folder, images):
    numbers = link_files(save(folder, images)).groups()
    return sorted([name for name, n in zip(images, numbers) if n == one] for one in set(numbers))


COPIES = {
    "halved": lambda image: image.reduce(2),
    "stretched": lambda image: image.resize((100, 100)),
    "mirrored": ImageOps.mirror,
    "upside down": ImageOps.flip,
    "rotated": lambda image: image.rotate(90, expand=True),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.4),
    "grey": ImageOps.grayscale,
    "cropped": lambda image: image.crop((16, 0, 160, 108)),
    "cropped and mirrored": lambda image: ImageOps.mirror(image.crop((8, 6, 152, 114))),
}


def test_copies_are_found_whatever_their_names(tmp_path):
    images = {f"{i}.png": scene(i) for i in range(len(COPIES))}
    images |= {f"{kind}.jpg": change(scene(i)) for i, (kind, change) in enumerate(COPIES.items())}
    assert groups(tmp_path, images) == [[f"{i}.png", f"{k}.jpg"] for i, k in enumerate(COPIES)]


def test_each_link_says_how_close_it_is(tmp_path):
    wide = scene(0, 320)
    images = {"a.png": scene(1), "b.png": scene(1), "c.jpg": scene(2), "d.png": scene(2)}
    images |= {"e1.png": wide.crop((0, 0, 160, 120)), "e2.png": wide.crop((60, 0, 220, 120))}
    images |= {"f_mp4-1.png": scene(3), "f_mp4-2.png": scene(4)}
    found = link_files(save(tmp_path, images))
    assert found.pairs.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert found.relations.tolist() == list(Relation)


@pytest.mark.parametrize("name", ["{:06d}", "2007_{:06d}", "IMG_{}", "frame_{}", "a/{}/image"])
def test_numbered_names_alone_are_no_video(tmp_path, name):
    assert len(groups(tmp_path, {f"{name.format(i)}.jpg": scene(i) for i in range(6)})) == 6


@pytest.mark.parametrize(
    "name",
    [
        "v{}_mp4-{}",
        "cam{}_frame_{}",
        "video{}/{}",
        "s{}_0_{}00",
        "s{}_tile{}",
        "s{}_jpg.rf.{}",
        "s{}_aug{}",
    ],
)
def test_names_that_tell_the_source_decide_alone(tmp_path, name):
    images = {f"{name.format(*divmod(i, 3))}.jpg": scene(i) for i in range(6)}
    assert groups(tmp_path, images) == [list(images)[:3], list(images)[3:]]


@pytest.mark.parametrize("name", ["{source}_r{row}_c{column}", "train/{source}/{row}-{column}"])
def test_overlapping_tiles_of_one_image_stay_together(tmp_path, name):
    images = {
        f"{name.format(source=source, row=row, column=column)}.jpg": scene(source, 320, 320).crop(
            (96 * column, 96 * row, 96 * column + 128, 96 * row + 128)
        )
        for source, row, column in np.ndindex(2, 3, 3)
    }
    assert groups(tmp_path, images) == [list(images)[:9], list(images)[9:]]


def test_overlapping_tiles_are_found_whatever_their_names(tmp_path):
    images = {
        f"{name}.jpg": scene(source, 320, 320).crop((70 * x, 70 * y, 70 * x + 170, 70 * y + 170))
        for name, (x, y, source) in zip("abcdefghijklmnopqr", np.ndindex(3, 2, 3))
    }
    assert groups(tmp_path, images) == [list(images)[source::3] for source in range(3)]


def test_a_pan_is_one_group_across_a_jump_and_across_splits(tmp_path):
    wide, lefts = scene(0, 800), [0, 50, 100, 150, 500, 550, 600]
    images = {
        f"{('train', 'val')[i % 2]}/{8 + i}.jpg": wide.crop((left, 0, left + 160, 120))
        for i, left in enumerate(lefts)
    }
    assert groups(tmp_path, images) == [list(images)]


def test_blank_images_and_plain_shapes_are_not_linked(tmp_path):
    images = {f"{i}.png": Image.new("RGB", (200, 100)) for i in range(10)}
    for i, image in enumerate(list(images.values())[2:]):
        ImageDraw.Draw(image).rectangle((10 * i, 25, 10 * i + 60, 75), "red")
    assert len(groups(tmp_path, images)) == 10


def test_copies_of_plain_shapes_are_found(tmp_path):
    images = {}
    for name, box in {"a": (8, 6, 40, 30), "b": (8, 6, 48, 24), "c": (30, 20, 50, 60)}.items():
        images[f"{name}.png"] = image = Image.new("RGB", (96, 64), "navy")
        ImageDraw.Draw(image).rectangle(box, "orange")
        images |= {f"{name}x.jpg": image.reduce(2), f"{name}y.png": ImageOps.mirror(image)}
    assert groups(tmp_path, images) == [list(images)[i : i + 3] for i in (0, 3, 6)]


def test_a_source_is_with_the_copies_that_are_named_after_it(tmp_path):
    names = ["s1", "s1_flip_rot15", "s1 - Copy", "s2", "leaf_rot1", "leaf_rot2", "fe0c", "fe57a"]
    found = groups(tmp_path, {f"{name}.jpg": scene(i) for i, name in enumerate(names)})
    assert [one for one in found if len(one) > 1] == [[f"{name}.jpg" for name in names[:3]]]


def test_missing_and_damaged_files_stand_alone(tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"\xff\xd8 no image")
    paths = [*save(tmp_path, {"a.jpg": scene(0)}), str(tmp_path / "bad.jpg"), "", "", "gone.jpg"]
    assert len(link_files(paths).pairs) == len(link_files([]).pairs) == 0


def test_images_that_are_not_files():
    images = [np.asarray(one) for one in (scene(0), scene(1), ImageOps.mirror(scene(0)), scene(1))]
    assert link_images(images, [""] * 4).groups().tolist() == [0, 1, 0, 1]


def test_links_are_not_cached_after_a_passing_failure(tmp_path, monkeypatch):
    def failing(*args, **options):
        raise OSError(errno.EIO, "Input/output error")

    paths = save(tmp_path, {"a.jpg": scene(0), "b.png": scene(0)})
    with monkeypatch.context() as patch:
        patch.setattr("lit_collate.io.images.open", failing, raising=False)
        assert len(link_files(paths).pairs) == 0
    assert len(link_files(paths).pairs) == 1


def test_links_are_cached_until_a_file_changes(tmp_path, monkeypatch):
    paths = save(tmp_path, {"a.jpg": scene(0), "b.png": scene(0)})
    assert len(link_files(paths).pairs) == 1
    with monkeypatch.context() as patch:
        patch.delattr(links, "read_thumbnail")
        assert len(link_files(paths).pairs) == 1
    for file in cache_folder().glob("*.npz"):
        os.truncate(file, 100)
    assert len(link_files(paths).pairs) == 1
    scene(1).save(paths[1])
    assert len(link_files(paths).pairs) == 0
    monkeypatch.setenv("LIT_COLLATE_CACHE", paths[0])  # no folder can be made there
    assert len(link_files(paths).pairs) == 0


@pytest.mark.parametrize("links", [0, 100, 200, 1000])
def test_groups_are_the_connected_components_of_the_links(links):
    pairs = np.random.default_rng(0).integers(0, 300, (links, 2))
    graph = coo_array((np.ones(links, bool), tuple(pairs.T)), (300, 300))
    expected = csgraph.connected_components(graph, directed=False)[1]
    assert Links(300, pairs, np.zeros(links, int)).groups().tolist() == expected.tolist()
