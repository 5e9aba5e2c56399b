"""Write Pascal VOC: ``Annotations``, ``JPEGImages`` and ``ImageSets/Main``."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from lit_collate.io.formats.base import DECIMALS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.figures import box_and_angle
from lit_collate.io.formats.voc_masks import write_masks
from lit_collate.io.index.findings import NOT_WRITTEN, Finding
from lit_collate.io.locate.paths import name_of, stem_of

_FLAGS = ("truncated", "difficult")
_NO_RECTANGLES = Finding(
    NOT_WRITTEN,
    "Corners that are no rectangle, and become the smallest one around them",
    "Write YOLO or CSV to keep them.",
)


def write(folder: Path, dataset: OutputDataset) -> None:
    (annotations := folder / "Annotations").mkdir()
    names = list(map(escape, dataset.classes))
    for image in dataset.images:
        content = "".join(_lines(dataset, image, names))
        (annotations / f"{stem_of(image.file)}.xml").write_text(content, "utf-8")

    lists = [folder / "ImageSets" / "Main"]
    if "masks" in dataset.shapes:
        write_masks(folder, dataset)
        lists.append(folder / "ImageSets" / "Segmentation")
    for task in lists:
        task.mkdir(parents=True)
    splits = dataset.by_split()
    splits["trainval"] = [image for image in dataset.images if image.split in ("train", "val", "")]
    for split, images in splits.items():
        if split and images:
            stems = "".join(f"{stem_of(image.file)}\n" for image in images)
            for task in lists:
                (task / f"{split}.txt").write_text(stems, "utf-8")


def _robndbox(dataset: OutputDataset, image: OutputImage, row: int) -> str:
    """Give roLabelImg's element, which counts from 0."""
    (x1, y1, x2, y2), degrees, is_exact = box_and_angle(image.shapes["corners"][row])
    if not is_exact:
        dataset.findings.add(_NO_RECTANGLES, f"{image.file}, object {row + 1}")
    values = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, math.radians(degrees)
    tags = ("cx", "cy", "w", "h", "angle")
    content = "".join(f"<{tag}>{value:.6f}</{tag}>" for tag, value in zip(tags, values))
    return f"    <robndbox>{content}</robndbox>\n"


def _lines(dataset: OutputDataset, image: OutputImage, names: list[str]) -> Iterator[str]:
    height, width = image.size
    yield (
        "<annotation>\n"
        "  <folder>JPEGImages</folder>\n"
        f"  <filename>{escape(name_of(image.file))}</filename>\n"
        f"  <size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n"
        f"  <segmented>{int('masks' in dataset.shapes)}</segmented>\n"
    )
    flags = (image.fields.get(name, (0,) * len(image.boxes)) for name in _FLAGS)
    rows = zip(image.labels, image.boxes.tolist(), *flags)
    for row, (label, (x1, y1, x2, y2), truncated, difficult) in enumerate(rows):
        rotated = _robndbox(dataset, image, row) if "corners" in dataset.shapes else ""
        x1, y1 = round(x1 + 1, DECIMALS), round(y1 + 1, DECIMALS)  # VOC counts from 1
        yield (
            "  <object>\n"
            f"    <name>{names[label]}</name>\n"
            "    <pose>Unspecified</pose>\n"
            f"    <truncated>{truncated}</truncated>\n"
            f"    <difficult>{difficult}</difficult>\n"
            f"    <bndbox><xmin>{x1:.12g}</xmin><ymin>{y1:.12g}</ymin>"
            f"<xmax>{x2:.12g}</xmax><ymax>{y2:.12g}</ymax></bndbox>\n"
            f"{rotated}  </object>\n"
        )
    yield "</annotation>\n"


WRITER = FileWriter(
    write,
    _FLAGS,
    image_folder="JPEGImages",
    image_suffix=".jpg",
    can_list=lambda split: True,
    is_xml=True,
    shapes=(("masks",), ("corners",)),
)
