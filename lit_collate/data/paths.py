"""The parts of a relative path, and the names that images and their folders usually have."""

IMAGE_SUFFIXES = frozenset(
    ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm", "avif")
)
_SUFFIXES = IMAGE_SUFFIXES | {"xml", "txt"}
IMAGE_FOLDERS = frozenset(("images", "image", "imgs", "img", "jpegimages", "pngimages"))
ANNOTATION_FOLDERS = frozenset(
    ("annotations", "annotation", "anns", "labels", "label", "xml", "xmls")
)


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def stem_of(path: str) -> str:
    """The name without a known suffix; an id such as ``frame.01`` keeps its dot."""
    name = path.rpartition("/")[2]
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix.lower() in _SUFFIXES else name


def as_posix(name: str) -> str:
    return name.strip().replace("\\", "/")
