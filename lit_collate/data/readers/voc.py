"""Pascal VOC: one XML file an image, in any layout."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from lit_collate.core.errors import DatasetError
from lit_collate.core.geometry import Size
from lit_collate.data import text
from lit_collate.data.draft import Draft, Entry
from lit_collate.data.limits import MAX_DEPTH, MAX_PIXELS, MAX_TAGS
from lit_collate.data.splits import canonical, split_of_file, split_of_folder
from lit_collate.data.tree import Finder, Tree, as_posix, folder_of, name_of, stem_of

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_STANDARD_SPLITS = ("train", "val", "trainval", "test")
_ROOT_TAG = re.compile(r"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_DECLARATION = re.compile(r"<\?xml[^>]*\?>")
_MEMBERSHIP = re.compile(r"\s{1,9}(-1|0|1)$")


def find(tree: Tree) -> list[str]:
    """XML files that belong to an image by their name, or look like VOC's."""
    files = tree.files("xml")
    return [f for f in files if f in tree.images or _ROOT_TAG.search(text.peek(tree.full(f)))]


def read(draft: Draft, files: list[str]) -> None:
    draft.fields |= {"difficult", "truncated"}
    annotations = Finder(files)
    images = {file: draft.add_image(Entry(stem_of(file), file)) for file in files}
    for file, image in images.items():
        name = name_of(file)
        with draft.reading(image):
            stated = _read_file(draft, image)
            # Pair by stem, since <filename> goes stale when files are renamed. It only picks the
            # suffix, or stands in when no image has the stem and no other XML claims that image.
            orphan = name not in draft.tree.images and stated not in annotations
            name = stated if stated and (orphan or stem_of(stated) == stem_of(name)) else name
        draft.locate(image, name)
    if not draft.one_file:
        _read_splits(draft, annotations, images)
    draft.categories = dict.fromkeys(_declared_classes(draft))


def _parse(path: str, encoding: str | None) -> Element:
    content = _DECLARATION.sub("", text.read_text(path, encoding), count=1)
    if "<!ENTITY" in content:
        raise DatasetError(f"{path} defines XML entities, which are refused. Remove its DOCTYPE.")
    if content.count("<") > MAX_TAGS:
        raise DatasetError(f"{path} is over the limit of {MAX_TAGS:,} tags. Check what wrote it.")
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError) as error:
        raise DatasetError(f"{path} is not well-formed XML: {error}. Mend or remove it.") from None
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


def _read_file(draft: Draft, image: int) -> str:
    """Add one file's boxes, and return the image name that it states."""
    path = draft.where(image)
    root = _parse(path, draft.options.encoding)
    if _tag(root) != "annotation":
        raise DatasetError(f"{path} starts with <{root.tag}>, not <annotation>. Export Pascal VOC.")
    top = _children(root)
    draft.entries[image].declared = _declared_size(_children(top.get("size")))
    origin = 1 if draft.options.origin is None else draft.options.origin
    for count, element in enumerate(_objects(root), 1):
        parts = _children(element)
        box = _children(parts.get("bndbox"))
        name, tag = _text(parts, "name"), "name"
        try:
            if not name.strip():
                raise ValueError
            values = [text.number(_text(box, tag := corner)) for corner in _CORNERS]
            flags = [text.flag(_text(parts, tag := key)) for key in ("difficult", "truncated")]
        except ValueError:
            raise DatasetError(
                f"{path}: object {count} has {_text(parts | box, tag)!r} as its <{tag}>. An object "
                "needs a name, and a bndbox with a number in each of xmin, ymin, xmax and ymax."
            ) from None
        values[:2] = [max(v - origin, 0) if v >= 0 else v - origin for v in values[:2]]
        draft.add_box(image, name, values, flags=(*flags, False))
    return name_of(as_posix(_text(top, "filename")))


def _objects(root: Element) -> Iterator[Element]:
    for child in root:
        if _tag(child) == "object" and len(child):
            yield child
        elif _tag(child) == "objects":
            yield from _objects(child)


def _declared_size(size: dict[str, Element]) -> Size | None:
    try:
        height, width = (round(text.number(_text(size, tag))) for tag in ("height", "width"))
    except ValueError:
        return None
    return (height, width) if max(abs(height), abs(width)) <= MAX_PIXELS else None


def _read_splits(draft: Draft, annotations: Finder, images: dict[str, int]) -> None:
    for file, split in _list_files(draft.tree):
        near = re.sub(r"(?i)imagesets/(main/)?", "", file)
        for line, name in text.read_lines(draft.tree.full(file), draft.options.encoding):
            name = as_posix(name)
            name = name if name in annotations else _MEMBERSHIP.sub("", name)
            if (found := annotations.find(name, near, split) or annotations.find(name, "")) is None:
                found = name
                if name not in images:
                    images[name] = draft.add_image(Entry(stem_of(name), file))
                    where = draft.where(images[name], line)
                    draft.fault(images[name], f"{where}: there is no XML file for {name!r}.")
            draft.splits[split].append(images[found])
    if not draft.splits:
        for image, entry in enumerate(draft.entries):
            folders = (folder_of(entry.source), folder_of(entry.path or ""))
            if named := split_of_folder(folders[0]) or split_of_folder(folders[1]):
                draft.splits[named].append(image)


def _list_files(tree: Tree) -> list[tuple[str, str]]:
    """The split lists: ``train.txt``, or failing those ``cat_train.txt``, for each data set."""
    texts = [file for file in tree.files("txt") if file not in tree.images]
    for folder in ("imagesets/main", "imagesets", ""):
        lists = [file for file in texts if folder_of(file).lower().endswith(folder)]
        named = {file: canonical(stem_of(file)) for file in lists}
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


def _declared_classes(draft: Draft) -> Iterator[str]:
    """From VoTT's and CVAT's label maps."""
    tree, encoding = draft.tree, draft.options.encoding
    for file in tree.files("pbtxt"):
        if name_of(file).lower() == "pascal_label_map.pbtxt":
            content = text.read_text(tree.full(file), encoding)
            yield from (m[2] for m in re.finditer(r"""\bname\s*:\s*(['"])(.+?)\1""", content))
    for file in tree.files("txt"):
        if name_of(file).lower() == "labelmap.txt":
            names = (
                line.partition(":")[0] for _, line in text.read_lines(tree.full(file), encoding)
            )
            yield from (name for name in names if name != "background" and name[:1] not in "#")
