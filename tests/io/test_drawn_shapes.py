"""The masks, keypoints and corners of the labelling tools' formats lie on what was painted."""

import base64
import io
import itertools
import json
import math

import numpy as np
import pytest
from PIL import Image

from lit_collate import read_dataset, write_dataset
from tests.io.codes import raises, warns
from tests.support.files import put, put_image, voc_xml

pytestmark = pytest.mark.filterwarnings("error::lit_collate.DataWarning")

Y, X = np.mgrid[:100, :200] + 0.5
COS, SIN = 0.8, 0.6
DEGREES = math.degrees(math.atan2(SIN, COS))
ALONG, ACROSS = (X - 100) * COS + (Y - 50) * SIN, (Y - 50) * COS - (X - 100) * SIN
CORNERS = [[82, 24], [130, 60], [118, 76], [70, 40]]
BAR = (abs(ALONG) < 30) & (abs(ACROSS) < 10)
ELLIPSE = np.hypot(ALONG / 30, ACROSS / 10) < 1
CIRCLE = np.hypot(X - 100, Y - 50) < 20
TRIANGLE = [[20, 10], [80, 10], [20, 50]]
IN_TRIANGLE = (X > 20) & (Y > 10) & ((X - 20) / 60 + (Y - 10) / 40 < 1)
RING = CIRCLE & (np.hypot(X - 105, Y - 48) > 8)
WINDOW = RING[30:70, 80:120]
TRIANGLE_AND_RING = IN_TRIANGLE | RING


def runs(values):
    return [(int(value), len(list(run))) for value, run in itertools.groupby(values.ravel())]


def labelme(*shapes):
    return "a.json", json.dumps({"shapes": shapes, "imageHeight": 100, "imageWidth": 200})


def shape(kind, points, label="cat", **more):
    return {"label": label, "shape_type": kind, "points": points, **more}


def mask_shape(**more):
    Image.fromarray(WINDOW.astype(np.uint8)).save(png := io.BytesIO(), "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return shape("mask", [[80, 30], [119, 69]], mask=encoded, **more)


def cvat(*shapes):
    return "x.xml", f'<annotations><image name="a.png">{"".join(shapes)}</image></annotations>'


def tag(kind, inner="", label="cat", **values):
    attributes = " ".join(f'{name}="{value}"' for name, value in values.items())
    return f'<{kind} label="{label}" {attributes}>{inner}</{kind}>'


def mask_tag(**more):
    rle = ", ".join(str(length) for _, length in runs(WINDOW))
    return tag("mask", **{"rle": rle, "left": 80, "top": 30, "width": 40, "height": 40} | more)


def label_studio(*results):
    task = {"data": {"image": "a.png"}, "annotations": [{"result": results}]}
    return "export.json", json.dumps([task])


def result(kind, value, label="cat", **more):
    size = {"original_width": 200, "original_height": 100}
    value = value | {f"{kind}labels": [label]}
    return {"from_name": kind, "type": f"{kind}labels", "value": value, **size, **more}


def brush(paint):
    """The first four values are listed, and the others are repeats."""
    values = (paint * 255).repeat(4)
    bits = f"{values.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "000011" + "0" * 32
    bits += "".join(f"111{length - 1:016b}{value:08b}" for value, length in runs(values[4:]))
    return {"format": "rle", "rle": np.packbits(list(map(int, bits))).tolist()}


def via(name, **values):
    region = {"shape_attributes": {"name": name, **values}, "region_attributes": {}}
    return "via.json", json.dumps({"a": {"filename": "a.png", "regions": [region]}})


def voc(content):
    return "a.xml", f"<annotation><object><name>cat</name>{content}</object></annotation>"


def tags(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def read(root, file, **options):
    put_image(root / "a.png", 200, 100)
    put(root / file[0], file[1])
    return read_dataset(root, **options)


def assert_covers(mask, paint):
    mask = np.asarray(mask) != 0
    assert (mask & paint).sum() / (mask | paint).sum() > 0.97


CVAT_BAR = tag("box", xtl=70, ytl=40, xbr=130, ybr=60, rotation=DEGREES)
CVAT_TRIANGLE = tag("polygon", points="20,10;80,10;20,50", group_id=3)
STUDIO_BAR = result("rectangle", {"x": 41, "y": 24, "width": 30, "height": 20, "rotation": DEGREES})
STUDIO_ELLIPSE = {"x": 50, "y": 50, "radiusX": 15, "radiusY": 10, "rotation": DEGREES}
ROTATION = tags(attribute=tags(name="rotation", value=DEGREES))


@pytest.mark.parametrize(
    ("file", "paint"),
    [
        (labelme(shape("polygon", TRIANGLE)), IN_TRIANGLE),
        (labelme(shape("circle", [[100, 50], [112, 66]])), CIRCLE),
        (labelme(mask_shape()), RING),
        (
            labelme(shape("polygon", TRIANGLE, group_id=0), mask_shape(group_id=0)),
            TRIANGLE_AND_RING,
        ),
        (labelme(shape("oriented_rectangle", CORNERS)), BAR),
        (cvat(CVAT_TRIANGLE), IN_TRIANGLE),
        (cvat(tag("ellipse", cx=100, cy=50, rx=30, ry=10, rotation=DEGREES)), ELLIPSE),
        (cvat(mask_tag()), RING),
        (cvat(CVAT_TRIANGLE, mask_tag(group_id=3)), TRIANGLE_AND_RING),
        (cvat(CVAT_BAR), BAR),
        (label_studio(result("polygon", {"points": [[10, 10], [40, 10], [10, 50]]})), IN_TRIANGLE),
        (label_studio(result("ellipse", STUDIO_ELLIPSE)), ELLIPSE),
        (label_studio(result("brush", brush(RING))), RING),
        (label_studio(STUDIO_BAR), BAR),
        (via("polygon", all_points_x=[20, 80, 20], all_points_y=[10, 10, 50]), IN_TRIANGLE),
        (via("circle", cx=100, cy=50, r=20), CIRCLE),
        (via("ellipse", cx=100, cy=50, rx=30, ry=10, theta=math.radians(DEGREES)), ELLIPSE),
    ],
    ids=itertools.count(),
)
def test_a_mask_covers_its_paint(tmp_path, file, paint):
    target = read(tmp_path, file, masks=True).target(0)
    (mask,) = target["masks"]
    assert_covers(mask, paint)
    extent = [X[paint].min(), Y[paint].min(), X[paint].max(), Y[paint].max()]
    assert np.allclose(target["boxes"], [extent], atol=1.6)
    assert read_dataset(tmp_path).target(0)["boxes"].tolist() == target["boxes"].tolist()


@pytest.mark.parametrize(
    "file",
    [
        labelme(shape("oriented_rectangle", CORNERS)),
        labelme(shape("rotation", CORNERS)),
        labelme(shape("polygon", CORNERS)),
        labelme(shape("polygon", [*CORNERS[:2], [100, 50], *CORNERS[2:]])),
        cvat(CVAT_BAR),
        label_studio(STUDIO_BAR),
        voc(tags(robndbox=tags(cx=100, cy=50, w=60, h=20, angle=math.radians(DEGREES)))),
        voc(tags(bndbox=tags(xmin=71, ymin=41, xmax=130, ymax=60), attributes=ROTATION)),
        ("labelTxt/a.txt", "82 24 130 60 118 76 70 40 cat 0"),
        ("a.csv", "file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,cat,82,24,130,60,118,76,70,40"),
        ("a.csv", "file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,cat,.41,.24,.65,.6,.59,.76,.35,.4"),
    ],
    ids=itertools.count(),
)
def test_corners_go_round_their_paint(tmp_path, file):
    target = read(tmp_path, file, rotated=True).target(0)
    assert np.allclose(target["corners"], [CORNERS], atol=1e-3)
    assert np.allclose(target["boxes"], [[70, 24, 130, 76]], atol=1e-3)


def points_tag(label, points, **more):
    return tag("points", label=label, points=points, **more)


WHOLE = {"x": 0, "y": 0, "width": 100, "height": 100}
SKELETON = points_tag("left", "30,20") + points_tag("right", "90,60")


@pytest.mark.parametrize(
    "file",
    [
        labelme(
            shape("point", [[30, 20]], "left", group_id=1),
            shape("rectangle", [[0, 0], [200, 100]]),
            shape("rectangle", [[30, 20], [90, 60]], group_id=1),
            shape("point", [[90, 60]], "right", group_id=1),
        ),
        labelme(
            shape("rectangle", [[100, 0], [200, 100]]),
            shape("rectangle", [[30, 20], [90, 60]]),
            shape("point", [[30, 20]], "left"),
            shape("point", [[90, 60]], "right"),
        ),
        cvat(CVAT_BAR, tag("skeleton", SKELETON)),
        cvat(
            CVAT_BAR,
            tag("skeleton", SKELETON, "pose", group_id=1),
            tag("box", xtl=30, ytl=20, xbr=90, ybr=60, group_id=1),
        ),
        label_studio(
            result("rectangle", WHOLE, id="other"),
            result("rectangle", {"x": 15, "y": 20, "width": 30, "height": 40}, id="own"),
            result("keypoint", {"x": 15, "y": 20, "width": 1}, "left", id="p", parentID="own"),
            result("keypoint", {"x": 45, "y": 60, "width": 1}, "right", id="q", parentID="own"),
        ),
    ],
    ids=itertools.count(),
)
def test_keypoints_find_their_object(tmp_path, file):
    dataset = read(tmp_path, file, keypoints=True)
    target = dataset.target(0)
    assert np.allclose(target["keypoints"], [np.zeros((2, 3)), [[30, 20, 2], [90, 60, 2]]])
    assert np.allclose(target["boxes"][1], [30, 20, 90, 60])
    assert list(dataset.keypoint_names) == ["left", "right"]
    assert dataset.classes[1:] == ["cat"]


def test_cvat_keypoints_that_are_hidden_outside_or_in_one_shape(tmp_path):
    parts = points_tag("a", "1,2", outside=1) + points_tag("b", "80,40", occluded=1)
    box = tag("box", xtl=70, ytl=30, xbr=90, ybr=60, group_id=1)
    file = cvat(box, tag("skeleton", parts, group_id=1), points_tag("c", "3,4;5,6", group_id=1))
    dataset = read(tmp_path, file, keypoints=True)
    found = dict(zip(dataset.keypoint_names, dataset.target(0)["keypoints"][0].tolist()))
    assert found == {"a": [0, 0, 0], "b": [80, 40, 1], "c 1": [3, 4, 2], "c 2": [5, 6, 2]}


BOX = shape("rectangle", [[0, 0], [50, 50]])


@pytest.mark.parametrize(
    ("file", "option", "facts"),
    [
        (labelme(BOX, BOX, shape("point", [[5, 5]], "nose")), "keypoints", "'nose' at 5, 5"),
        (labelme(mask_shape() | {"mask": "AAAA"}), "masks", "PNG"),
        (cvat(mask_tag(rle="3, 4")), "masks", "40 x 40.*7"),
        (label_studio(result("brush", brush(WINDOW))), "masks", "200 x 100"),
    ],
    ids=itertools.count(),
)
def test_shapes_that_cannot_be_read(tmp_path, file, option, facts):
    with raises("unreadable-annotation", facts):
        read(tmp_path, file, **{option: True})


def put_voc(root, values, mode="P"):
    objects = [("cat", (21, 11, 80, 50)), ("dog", (81, 31, 120, 70))]
    for stem in "ab":
        put_image(root / f"JPEGImages/{stem}.jpg", 200, 100)
        put(root / f"Annotations/{stem}.xml", voc_xml(objects, 200, 100, f"{stem}.jpg"))
    put(root / "ImageSets/Main/train.txt", "a\nb")
    png = Image.fromarray(np.where(CIRCLE & ~RING, 255, values).astype(np.uint8))
    png.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[1, 1, 1] * 252, 224, 224, 192])
    (root / "SegmentationObject").mkdir()
    png.convert(mode).save(root / "SegmentationObject/a.png")


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_voc_masks_follow_the_objects_and_leave_out_the_void(tmp_path, mode):
    put_voc(tmp_path, IN_TRIANGLE + 2 * RING, mode)
    with warns("left-out", "b.xml"):
        assert len(read_dataset(tmp_path, masks=True)) == 1
    put(tmp_path / "ImageSets/Segmentation/train.txt", "a")
    assert np.array_equal(
        read_dataset(tmp_path, masks=True).target(0)["masks"], [IN_TRIANGLE, RING]
    )
    assert len(read_dataset(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore::lit_collate.DataWarning")
@pytest.mark.parametrize("values", [2 * IN_TRIANGLE + RING, 3 * RING], ids=["swapped", "too-many"])
def test_voc_masks_of_other_objects_are_refused(tmp_path, values):
    put_voc(tmp_path, values)
    with raises("unreadable-annotation", "a.png.*the value"):
        read_dataset(tmp_path, masks=True)


def random_drawing(seed):
    """Three objects side by side, each with a rotated box, a mask and some keypoints."""
    rng, shapes = np.random.default_rng(seed), []
    for group, x in enumerate((30, 100, 170), 1):
        x1, x2 = x - rng.uniform(5, 20), x + rng.uniform(5, 20)
        shapes.append(
            tag("box", xtl=x1, ytl=35, xbr=x2, ybr=65, rotation=rng.uniform(0, 360), group_id=group)
        )
        for _ in range(group % 3):
            points = (rng.uniform(-15, 15, (3, 2)) + np.array([x, 50])).round(2)
            listed = ";".join(f"{x},{y}" for x, y in points)
            shapes.append(tag("polygon", points=listed, group_id=group))
        for name in rng.permutation(["nose", "left_eye", "right_eye"])[:group]:
            place = f"{x + rng.uniform(-5, 5)},{rng.uniform(40, 60)}"
            shapes.append(points_tag(name, place, group_id=group, occluded=rng.integers(2)))
    return cvat(*shapes, mask_tag(left=150, group_id=3))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("format", "options"),
    [
        *itertools.product(["labelme", "cvat"], ["masks keypoints", "rotated keypoints"]),
        ("voc", "masks rotated"),
        ("csv", "rotated"),
    ],
)
def test_round_trip(tmp_path, format, options, seed):
    options = dict.fromkeys(options.split(), True)
    source = read(tmp_path / "in", random_drawing(seed), **options | {"keypoints": True})
    write_dataset(source, tmp_path / "out", format)
    written = read_dataset(tmp_path / "out", **options)
    before, after = source.target(0), written.target(0)
    keys = after.keys() & {"masks", "keypoints", "corners"}
    assert len(keys) == len(options) and len(before["boxes"]) == 3
    for key in keys | (set() if format == "labelme" else {"boxes"}):
        assert np.allclose(before[key], after[key], atol=1e-3), key
    if "keypoints" in options:
        assert written.keypoint_names == source.keypoint_names


def test_parts_are_joined_however_their_class_is_typed(tmp_path):
    left = shape("polygon", [[1, 1], [9, 1], [5, 9]], "caf\u00e9 cup", group_id=1)
    right = shape("polygon", [[11, 1], [19, 1], [15, 9]], "cafe\u0301  cup", group_id=1)
    assert read(tmp_path, labelme(left, right)).target(0)["boxes"].tolist() == [[1, 1, 19, 9]]


PAST_THE_BORDER = [[100, 50], [230, 50], [230, 115], [100, 115]]
"""As a box of x, y, width and height, its extent would fit if the size were a corner."""
OUTLINES_PAST_THE_BORDER = {
    "labelme": labelme(*[shape("polygon", PAST_THE_BORDER)] * 6),
    "cvat": cvat(*[tag("polygon", points=";".join(f"{x},{y}" for x, y in PAST_THE_BORDER))] * 6),
    "label_studio": label_studio(
        *[result("polygon", {"points": [[x / 2, y] for x, y in PAST_THE_BORDER]})] * 6
    ),
    "yolo": ("a.txt", "".join(f"{label} .5 .5 1.15 .5 1.15 1.15 .5 1.15\n" for label in range(6))),
    "dota": ("a.txt", f"{' '.join(f'{x} {y}' for x, y in PAST_THE_BORDER)} cat 0\n" * 6),
}


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("name", OUTLINES_PAST_THE_BORDER)
def test_outlines_past_the_border_are_clipped_and_are_no_other_box_format(tmp_path, name, masks):
    options = {"rotated" if name == "dota" else "masks": masks}
    dataset = read(tmp_path, OUTLINES_PAST_THE_BORDER[name], **options)
    assert dataset.target(0)["boxes"].tolist() == [[100, 50, 200, 100]] * 6


def test_a_box_in_another_format_is_refused_beside_its_polygon(tmp_path):
    box = {"bbox": [100, 50, 130, 65], "segmentation": [[100, 50, 130, 50, 130, 65]]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100}],
        "annotations": [{"id": i, "image_id": 1, "category_id": 1, **box} for i in range(6)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    with raises("unreadable-annotation"):
        read(tmp_path, ("x.json", json.dumps(document)), masks=True)
