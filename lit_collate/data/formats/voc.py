"""Pascal VOC: one XML file per image, in any layout."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.core.text_values import parse_flag, parse_number
from lit_collate.core.voc import from_voc_pixels
from lit_collate.data import text
from lit_collate.data.file_index import FileIndex
from lit_collate.data.formats.base import FileFormat
from lit_collate.data.index_builder import ImageRecord, IndexBuilder
from lit_collate.data.limits import MAX_DEPTH, MAX_PIXELS, MAX_TAGS
from lit_collate.data.path_resolver import PathResolver
from lit_collate.data.paths import as_posix, folder_of, name_of, stem_of
from lit_collate.data.splits import canonical_split, split_of_file, split_of_folder

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_STANDARD_SPLITS = ("train", "val", "trainval", "test")
_ROOT_TAG = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_MEMBERSHIP = re.compile(r"\s{1,9}(-1|0|1)$")


def find(file_index: FileIndex) -> list[str]:
    """XML files that belong to an image by their name, or look like VOC's."""
    files = file_index.with_suffix("xml")
    return [
        f
        for f in files
        if f in file_index.images or _ROOT_TAG.search(text.peek(file_index.full_path(f)))
    ]


def read(builder: IndexBuilder, files: list[str]) -> None:
    builder.fields |= {"difficult", "truncated"}
    annotations = PathResolver(files)
    images = {file: builder.add_image(ImageRecord(stem_of(file), file)) for file in files}
    for file, image in images.items():
        name = name_of(file)
        with builder.reading(image):
            stated = _read_file(builder, image)
            # Pair by stem, since <filename> goes stale when files are renamed. It only picks the
            # suffix, or stands in when no image has the stem and no other XML claims that image.
            orphan = name not in builder.file_index.images and stated not in annotations
            name = stated if stated and (orphan or stem_of(stated) == stem_of(name)) else name
        builder.locate(image, name)
    if not builder.one_file:
        _read_splits(builder, annotations, images)
    builder.categories = dict.fromkeys(_declared_classes(builder))


def _parse(path: str, encoding: str | None) -> Element:
    content = _DECLARATION.sub("", text.read_text(path, encoding), count=1)
    if "<!ENTITY" in content:
        raise DatasetError(f"{path} defines XML entities, which are refused. Remove its DOCTYPE.")
    if content.count("<") > MAX_TAGS:
        raise DatasetError(f"{path} is over the limit of {MAX_TAGS:,} tags. Check what wrote it.")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError) as error:
        raise DatasetError(f"{path} is not well-formed XML: {error}. Fix or remove it.") from None
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return root
    raise DatasetError(
        f"{path} is nested over the limit of {MAX_DEPTH} levels. Check what wrote it."
    )


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _children(element: Element | None) -> dict[str, Element]:
    """Direct children only: a person's ``part`` has a name and a box of its own."""
    return {} if element is None else {_tag(child): child for child in reversed(element)}


def _text(children: dict[str, Element], tag: str) -> str:
    return (children[tag].text or "") if tag in children else ""


def _read_file(builder: IndexBuilder, image: int) -> str:
    """Add one file's boxes, and return the image name that it states."""
    path = builder.where(image)
    root = _parse(path, builder.options.encoding)
    if _tag(root) != "annotation":
        raise DatasetError(f"{path} starts with <{root.tag}>, not <annotation>. Export Pascal VOC.")
    top = _children(root)
    builder.records[image].declared = _declared_size(_children(top.get("size")))
    origin = 1 if builder.options.origin is None else builder.options.origin
    for count, element in enumerate(_objects(root), 1):
        parts = _children(element)
        box = _children(parts.get("bndbox"))
        name = _text(parts, "name")
        values, flags = [], []
        tag = "name"  # the tag being read, for the message
        try:
            if not name.strip():
                raise ValueError
            for tag in _CORNERS:
                values.append(parse_number(_text(box, tag)))
            for tag in ("difficult", "truncated"):
                flags.append(parse_flag(_text(parts, tag)))
        except ValueError:
            raise DatasetError(
                f"{path}: object {count} has {_text(parts | box, tag)!r} as its <{tag}>. An object "
                "needs a name, and a bndbox with a number in each of xmin, ymin, xmax and ymax."
            ) from None
        builder.add_box(image, name, from_voc_pixels(values, origin), flags=(*flags, False))
    return name_of(as_posix(_text(top, "filename")))


def _objects(root: Element) -> Iterator[Element]:
    for child in root:
        if _tag(child) == "object" and len(child):
            yield child
        elif _tag(child) == "objects":
            yield from _objects(child)


def _declared_size(size: dict[str, Element]) -> Size | None:
    try:
        height, width = (round(parse_number(_text(size, tag))) for tag in ("height", "width"))
    except ValueError:
        return None
    return (height, width) if max(abs(height), abs(width)) <= MAX_PIXELS else None


def _read_splits(builder: IndexBuilder, annotations: PathResolver, images: dict[str, int]) -> None:
    for file, split in _list_files(builder.file_index):
        near = re.sub(r"(?i)imagesets/(main/)?", "", file)
        for line, name in text.read_lines(
            builder.file_index.full_path(file), builder.options.encoding
        ):
            name = as_posix(name)
            name = name if name in annotations else _MEMBERSHIP.sub("", name)
            if (found := annotations.find(name, near, split) or annotations.find(name, "")) is None:
                found = name
                if name not in images:
                    images[name] = builder.add_image(ImageRecord(stem_of(name), file))
                    where = builder.where(images[name], line)
                    builder.add_fault(images[name], f"{where}: there is no XML file for {name!r}.")
            builder.splits[split].append(images[found])
    if not builder.splits:
        for image, record in enumerate(builder.records):
            folders = (folder_of(record.source), folder_of(record.path or ""))
            if named := split_of_folder(folders[0]) or split_of_folder(folders[1]):
                builder.splits[named].append(image)


def _list_files(file_index: FileIndex) -> list[tuple[str, str]]:
    """The split lists: ``train.txt``, or failing those ``cat_train.txt``, for each dataset."""
    texts = [file for file in file_index.with_suffix("txt") if file not in file_index.images]
    for folder in ("imagesets/main", "imagesets", ""):
        lists = [file for file in texts if folder_of(file).lower().endswith(folder)]
        named = {file: canonical_split(stem_of(file)) for file in lists}
        # "train_val.txt" is the validation list of the class "train" if it has "train_train.txt".
        if any(stem_of(file).lower() == "train_train" for file in lists):
            named = {file: name for file, name in named.items() if "_" not in stem_of(file)}
        if any(name in _STANDARD_SPLITS for name in named.values()):
            own = {name for name in named.values() if folder and "_" not in name}
            return [(f, name) for f, name in named.items() if name in {*_STANDARD_SPLITS, *own}]
        suffixes = {
            file: split_of_file(name_of(file).rpartition("_")[2]) for file in lists if folder
        }
        if per_class := [(file, split) for file, split in suffixes.items() if split]:
            return per_class
    return []


def _declared_classes(builder: IndexBuilder) -> Iterator[str]:
    """From VoTT's and CVAT's label maps."""
    file_index, encoding = builder.file_index, builder.options.encoding
    for file in file_index.with_suffix("pbtxt"):
        if name_of(file).lower() == "pascal_label_map.pbtxt":
            content = text.read_text(file_index.full_path(file), encoding)
            yield from (m[2] for m in re.finditer(r"""\bname\s*:\s*(['"])(.+?)\1""", content))
    for file in file_index.with_suffix("txt"):
        if name_of(file).lower() == "labelmap.txt":
            names = (
                line.partition(":")[0]
                for _, line in text.read_lines(file_index.full_path(file), encoding)
            )
            yield from (name for name in names if name != "background" and name[:1] not in "#")


FORMAT = FileFormat("voc", ("xml",), find, read)
