"""Write CVAT for images. The shapes of one object share a ``group_id``."""

from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from lit_collate.io.formats.base import DECIMALS, FLAGS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.figures import box_and_angle
from lit_collate.io.locate.paths import name_of
from lit_collate.structures.masks import Mask, Polygons

_Shape = tuple[str, str]
"""A tag, and the attributes that give its geometry."""


def write(folder: Path, dataset: OutputDataset) -> None:
    checkboxes = "".join(
        f"<attribute><name>{name}</name><mutable>False</mutable><input_type>checkbox</input_type>"
        "<default_value>false</default_value><values>false</values></attribute>"
        for name in dataset.fields
    )
    labels = "".join(
        f"    <label><name>{escape(name)}</name><attributes>{checkboxes}</attributes></label>\n"
        for name in dataset.classes
    )
    for name in dataset.keypoint_names if "keypoints" in dataset.shapes else ():
        labels += (
            f"    <label><name>{escape(name)}</name><type>points</type><attributes/></label>\n"
        )
    owner = "project" if any(image.split for image in dataset.images) else "task"
    quoted = list(map(quoteattr, dataset.classes))
    with (folder / "annotations.xml").open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
        file.write("  <version>1.1</version>\n")
        file.write(f"  <meta><{owner}><labels>\n{labels}  </labels></{owner}></meta>\n")
        for number, image in enumerate(dataset.images):
            file.writelines(_image_lines(dataset, image, number, quoted))
        file.write("</annotations>\n")


def _image_lines(
    dataset: OutputDataset, image: OutputImage, number: int, quoted_classes: list[str]
) -> Iterator[str]:
    (height, width), name = image.size, quoteattr(name_of(image.file))
    subset = f" subset={quoteattr(image.split)}" if image.split else ""
    yield f'  <image id="{number}" name={name}{subset} width="{width}" height="{height}">\n'
    for row, (label, box) in enumerate(zip(image.labels, image.boxes.tolist())):
        ticked = (flag for flag in FLAGS if flag in image.fields and image.fields[flag][row])
        flags = "".join(f'<attribute name="{flag}">true</attribute>' for flag in ticked)
        if "masks" in dataset.shapes:
            shapes = _mask_shapes(image.shapes["masks"][row], box)
        elif "corners" in dataset.shapes:
            shapes = [_rotated_box(image.shapes["corners"][row])]
        else:
            shapes = [("box", _sides(*box))]
        points = image.shapes["keypoints"][row] if "keypoints" in dataset.shapes else ()
        rest = 'z_order="0"' + (f' group_id="{row + 1}"' if len(points) or shapes[1:] else "")
        for tag, geometry in shapes:
            end = f">{flags}</{tag}>" if flags else "/>"
            yield f'    <{tag} label={quoted_classes[label]} occluded="0" {geometry} {rest}{end}\n'
        for name, point in zip(dataset.keypoint_names, points):
            if point[2]:
                start = f'<points label={quoteattr(name)} occluded="{int(point[2] == 1)}"'
                yield f"    {start} {_points(point[None, :2])} {rest}/>\n"
    yield "  </image>\n"


def _sides(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"'


def _points(points: np.ndarray) -> str:
    pairs = (f"{x},{y}" for x, y in points.astype(float).round(DECIMALS).tolist())
    return f'points="{";".join(pairs)}"'


def _rotated_box(corners: np.ndarray) -> _Shape:
    box, degrees, is_exact = box_and_angle(corners)
    if not is_exact:
        return "polygon", _points(corners)
    return "box", f'{_sides(*(round(side, DECIMALS) for side in box))} rotation="{degrees:.4f}"'


def _mask_shapes(mask: Mask, box: list[float]) -> list[_Shape]:
    """Draw a mask, and its box too if that is not the mask's extent."""
    if isinstance(mask, Polygons):
        shapes, extent = [("polygon", _points(part)) for part in mask.parts], mask.extent
    else:
        patch = mask.patch()
        (height, width), extent = patch.pixels.shape, patch.window
        changes = np.flatnonzero(np.diff(patch.pixels.ravel() != 0, prepend=False))
        runs = ", ".join(map(str, np.diff(changes, prepend=0, append=height * width)))
        window = f'left="{extent[0]}" top="{extent[1]}" width="{width}" height="{height}"'
        shapes = [("mask", f'rle="{runs}" {window}')]
    return shapes if np.allclose(extent, box, 0, 0.01) else [*shapes, ("box", _sides(*box))]


WRITER = FileWriter(write, FLAGS, is_xml=True, shapes=(("masks", "corners"), ("keypoints",)))
