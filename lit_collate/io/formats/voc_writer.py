"""Write Pascal VOC: ``Annotations``, ``JPEGImages`` and ``ImageSets/Main``."""

from collections.abc import Iterator
from pathlib import Path
from xml.sax.saxutils import escape

from lit_collate.io.formats.base import DECIMALS, FileWriter, OutputDataset, OutputImage
from lit_collate.io.locate.paths import name_of, stem_of

_FLAGS = ("truncated", "difficult")


def write(folder: Path, dataset: OutputDataset) -> None:
    (annotations := folder / "Annotations").mkdir()
    names = list(map(escape, dataset.classes))
    for image in dataset.images:
        content = "".join(_lines(image, names))
        (annotations / f"{stem_of(image.file)}.xml").write_text(content, "utf-8")

    (lists := folder / "ImageSets" / "Main").mkdir(parents=True)
    splits = dataset.by_split()
    splits["trainval"] = [image for image in dataset.images if image.split in ("train", "val", "")]
    for split, images in splits.items():
        if split and images:
            stems = "".join(f"{stem_of(image.file)}\n" for image in images)
            (lists / f"{split}.txt").write_text(stems, "utf-8")


def _lines(image: OutputImage, names: list[str]) -> Iterator[str]:
    height, width = image.size
    yield (
        "<annotation>\n"
        "  <folder>JPEGImages</folder>\n"
        f"  <filename>{escape(name_of(image.file))}</filename>\n"
        f"  <size><width>{width}</width><height>{height}</height><depth>3</depth></size>\n"
        "  <segmented>0</segmented>\n"
    )
    flags = (image.fields.get(name, (0,) * len(image.boxes)) for name in _FLAGS)
    for label, (x1, y1, x2, y2), truncated, difficult in zip(
        image.labels, image.boxes.tolist(), *flags
    ):
        x1, y1 = round(x1 + 1, DECIMALS), round(y1 + 1, DECIMALS)  # VOC counts from 1
        yield (
            "  <object>\n"
            f"    <name>{names[label]}</name>\n"
            "    <pose>Unspecified</pose>\n"
            f"    <truncated>{truncated}</truncated>\n"
            f"    <difficult>{difficult}</difficult>\n"
            f"    <bndbox><xmin>{x1:.12g}</xmin><ymin>{y1:.12g}</ymin>"
            f"<xmax>{x2:.12g}</xmax><ymax>{y2:.12g}</ymax></bndbox>\n"
            "  </object>\n"
        )
    yield "</annotation>\n"


WRITER = FileWriter(
    write,
    _FLAGS,
    image_folder="JPEGImages",
    image_suffix=".jpg",
    can_list=lambda split: True,
    is_xml=True,
)
