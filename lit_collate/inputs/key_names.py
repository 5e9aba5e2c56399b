"""The keys under which samples, batches and datasets keep their images, boxes and labels.

Where several keys are present, the first in its list is used. A sample is converted and trained
on, so its form accepts only the keys whose meaning its library fixes. A batch is only checked, so
any of the common names is read.
"""

import re

# Batches
IMAGE_KEYS = ("image", "images", "pixel_values", "img", "imgs")
TARGET_KEYS = ("targets", "target", "labels")
KEYS_OF_NO_FORMAT = ("bbox", "box")
"""Libraries use these for several box formats, so they are read only with ``box_format=``."""
BOX_KEYS = ("boxes", "bboxes", "bbox_xyxy", "gt_boxes", "gt_bboxes", *KEYS_OF_NO_FORMAT)
LABEL_KEYS = (
    *("labels", "label", "class_labels", "gt_labels", "gt_classes", "classes", "cls"),
    *("category_ids", "category_id", "category", "class_ids"),
)
PADDING_MASK_KEYS = ("mask", "valid", "box_mask")
ULTRALYTICS_KEYS = ("batch_idx", "cls", "bboxes")

# The columns of ``objects`` in a Hugging Face row, and in the features of its dataset
OBJECTS_BOX_KEYS = ("bbox", "bboxes", "boxes")
OBJECTS_LABEL_KEYS = (
    *("category", "categories", "category_id"),
    *("label", "labels", "class", "class_id"),
)
OBJECTS_FIELDS = {
    "area": "area",
    "iscrowd": "iscrowd",
    "is_crowd": "iscrowd",
    "difficult": "difficult",
}

# The usual ``label_fields`` of an albumentations pipeline, other than "labels"
ALBUMENTATIONS_LABEL_KEYS = (
    *("label", "class_labels", "bbox_classes"),
    *("category_ids", "category_id", "category"),
)

# Signs of boxes that no form has read
MISNAMED_BOX_KEYS = ("bbox", "bboxes", "box", "bounding_boxes", "gt_boxes")
"""A sample that has one of these, and is in no form, is refused."""
CORNER_KEYS = ({"xmin", "ymin"}, {"x_min", "y_min"}, {"x1", "y1"}, {"left", "top"}, {"x", "y", "w"})
BOX_WORD_IN_SAMPLE = re.compile("box|rect|roi|coord|bound", re.IGNORECASE)
"""It counts only for a value of four numbers, so it can be broad."""
BOX_WORD_IN_BATCH = re.compile(r"box|(?<![a-z])(rect|roi|[xy]_?(min|1\b))", re.IGNORECASE)
"""It counts for any value."""
