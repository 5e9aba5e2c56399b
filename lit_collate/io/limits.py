"""The limits past which input is refused. Each lies far above real use."""

MAX_TABLE_BYTES = 4 * 2**30
"""A COCO or CSV file. Open Images' largest has 2.2 GB."""
MAX_TEXT_BYTES = 32 * 2**20
"""One image's XML or label file, or a list of images or classes."""
MAX_EMBEDDING_BYTES = 256 * 2**20
"""A LabelMe file, which holds its image, or a CVAT file, which may hold masks."""
MAX_YAML_BYTES = 2**20
MAX_DEPTH = 64
"""Nesting in XML and YAML."""
MAX_TAGS = 2_000_000
"""Opening and closing tags in one XML file."""
MAX_BOXES = 100_000
"""Boxes in one image."""
MAX_CLASSES = 100_000
MAX_PIXELS = 150_000_000


def too_many_boxes(where: str) -> str:
    return f"{where}: over the limit of {MAX_BOXES:,} boxes in one image. Cut it into tiles."


def too_many_classes(where: str) -> str:
    return f"{where} is over the limit of {MAX_CLASSES:,} classes. Check what names them."
