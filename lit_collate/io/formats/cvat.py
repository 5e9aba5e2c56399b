"""CVAT for images: one XML file, with the shapes of every image."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element
from xml.sax.saxutils import escape, quoteattr

from lit_collate.io import text
from lit_collate.io.formats.base import FLAGS, FileFormat, FileWriter, OutputDataset, OutputImage
from lit_collate.io.formats.boxes import Corners, ellipse_extent, extent, rotated_box_extent
from lit_collate.io.index.builder import MAX_BOXES, IndexBuilder, declared_size, too_many_boxes
from lit_collate.io.locate.file_index import FileIndex
from lit_collate.io.locate.paths import name_of
from lit_collate.io.split_names import is_other_split, split_of_file, split_of_folder
from lit_collate.io.text import UNREADABLE_ANNOTATION, parse_number, tag_of

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_LABELS_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find(file_index: FileIndex) -> list[str]:
    files = file_index.with_suffix("xml")
    return [
        file
        for file in files
        if (len(files) < 100 or file not in file_index.images)  # or they are VOC's
        and text.root_tag(file_index.full_path(file)) == "annotations"
    ]


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.many_images_per_file = True
    for file in files:
        with builder.reading_table(file):
            path = builder.full_path(file)
            content = text.read_xml(path, builder.options.encoding, text.MAX_EMBEDDING_BYTES)
            root = text.parse_xml(content, path)
            if _all(root, "track"):
                raise UNREADABLE_ANNOTATION.exception(
                    f"{path} is CVAT for video, whose tracks are not read. Export the task as "
                    '"CVAT for images".'
                )
            builder.categories |= dict.fromkeys(_declared_classes(root))
            declared = root.iterfind("meta//attribute/name")
            builder.fields |= {name.text for name in declared if name.text in FLAGS}
            _require_one_task_per_name(root, path)
            subsets = {_attributes(element).get("subset") for element in _all(root, "image")}
            for element in _all(root, "image"):
                _read_image(builder, file, element, has_one_subset=len(subsets) == 1)


def _all(element: Element, tag: str) -> list[Element]:
    return [child for child in element if tag_of(child) == tag]


def _attributes(element: Element) -> dict[str, str]:
    return {name.lower(): value.strip() for name, value in element.attrib.items()}


def _declared_classes(root: Element) -> Iterator[str]:
    for meta in _all(root, "meta"):
        for label in (element for element in meta.iter() if tag_of(element) == "label"):
            parts = {tag_of(child): (child.text or "").strip() for child in label}
            if parts.get("name") and parts.get("type") not in _LABELS_WITHOUT_AREA:
                yield parts["name"]


def _require_one_task_per_name(root: Element, path: str) -> None:
    """Refuse two tasks that share an image name, since their boxes would land on one image."""
    tasks: dict[tuple[str | None, str | None], str | None] = {}
    for stated in map(_attributes, _all(root, "image")):
        name, task = stated.get("name"), stated.get("task_id")
        if (first := tasks.setdefault((stated.get("subset"), name), task)) != task:
            raise UNREADABLE_ANNOTATION.exception(
                f"{path}: the tasks {first} and {task} both have an image {name!r}. Export each "
                "task to a folder of its own, and pass the list of those."
            )


def _read_image(builder: IndexBuilder, file: str, element: Element, has_one_subset: bool) -> None:
    stated = _attributes(element)
    if not stated.get("name"):
        raise UNREADABLE_ANNOTATION.exception(
            f"{builder.full_path(file)}: an <image> has no name. Add it."
        )
    subset = stated.get("subset", "")
    is_split = not has_one_subset or split_of_folder(subset) or is_other_split(subset.lower())
    name = stated["name"] if subset == "default" else builder.in_folder(stated["name"], subset)
    image = builder.add_named_image(name, file, split_of_file(file), 0, subset if is_split else "")
    builder.records[image].declared = declared_size(stated.get("height"), stated.get("width"))
    with builder.reading(image):
        if len(element) > MAX_BOXES:
            raise too_many_boxes(builder.where(image))
        for number, shape in enumerate(element, 1):
            kind, values = tag_of(shape), _attributes(shape)
            if kind not in _WITH_AREA:
                if kind != "tag":  # it labels the whole image
                    builder.note_unread_shape(image, f"{kind} {values.get('label')!r}")
                continue
            try:
                name, corners = values["label"], _corners(kind, values)
                if not name:
                    raise KeyError("label")
            except (KeyError, ValueError) as error:
                problem = (
                    f"no {error}" if isinstance(error, KeyError) else "a value that is not a number"
                )
                raise UNREADABLE_ANNOTATION.exception(
                    f"{builder.where(image)}: shape {number}, a <{kind}>, has {problem}. Fix it."
                ) from None
            builder.add_box(image, name, corners, flags=_flags(shape))


def _flags(shape: Element) -> list[bool]:
    """Read the checkboxes that are named like a flag."""
    ticked = [one.get("name") for one in shape if (one.text or "").strip().lower() == "true"]
    return [name in ticked for name in FLAGS]


def _corners(kind: str, values: dict[str, str]) -> Corners:
    def numbers(*names: str) -> list[float]:
        return [parse_number(values[name]) for name in names]

    degrees = parse_number(values.get("rotation") or "0")
    if kind == "box":
        return rotated_box_extent(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    if kind == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return ellipse_extent(x, y, rx, ry, degrees)
    if kind == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    points = (point.split(",") for point in values["points"].strip(";").split(";"))
    return extent(*zip(*((parse_number(x), parse_number(y)) for x, y in points)))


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
    owner = "project" if any(image.split for image in dataset.images) else "task"
    quoted = list(map(quoteattr, dataset.classes))
    with (folder / "annotations.xml").open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n')
        file.write("  <version>1.1</version>\n")
        file.write(f"  <meta><{owner}><labels>\n{labels}  </labels></{owner}></meta>\n")
        for number, image in enumerate(dataset.images):
            file.writelines(_image_lines(image, number, quoted))
        file.write("</annotations>\n")


def _image_lines(image: OutputImage, number: int, quoted_classes: list[str]) -> Iterator[str]:
    (height, width), name = image.size, quoteattr(name_of(image.file))
    subset = f" subset={quoteattr(image.split)}" if image.split else ""
    yield f'  <image id="{number}" name={name}{subset} width="{width}" height="{height}">\n'
    for row, (label, (x1, y1, x2, y2)) in enumerate(zip(image.labels, image.boxes.tolist())):
        ticked = (flag for flag in FLAGS if flag in image.fields and image.fields[flag][row])
        flags = "".join(f'<attribute name="{flag}">true</attribute>' for flag in ticked)
        yield (
            f'    <box label={quoted_classes[label]} occluded="0" xtl="{x1}" ytl="{y1}" '
            f'xbr="{x2}" ybr="{y2}" z_order="0"' + (f">{flags}</box>\n" if flags else "/>\n")
        )
    yield "  </image>\n"


FORMAT = FileFormat(
    "cvat", ("xml",), find, read, has_stem_ids=True, writer=FileWriter(write, FLAGS, is_xml=True)
)
