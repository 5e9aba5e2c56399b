"""The per-box fields that are known by name, beside the boxes and the labels."""

from typing import Literal, NamedTuple, get_args

import numpy as np

Movement = Literal["stays", "with box area", "as pixels", "as points"]


class BoxField(NamedTuple):
    dtype: type[np.generic] | None = None
    """What it is cast to. None keeps the dtype that was given."""
    default: bool | None = None
    """The value for a box that lacks it. None if every box must have one."""
    moves: Movement = "stays"
    """What happens to it when the image is resized, cropped or flipped."""
    scored: bool = False
    """Whether metrics read it, so that it is part of the ground truth."""
    is_flag: bool = False
    """Whether it only describes the annotation, so that training does not use it."""


BOX_FIELDS = {
    "area": BoxField(np.float32, moves="with box area", scored=True, is_flag=True),
    "iscrowd": BoxField(default=False, scored=True, is_flag=True),
    "difficult": BoxField(default=False, scored=True, is_flag=True),
    "truncated": BoxField(default=False, is_flag=True),
    "masks": BoxField(moves="as pixels"),
    "keypoints": BoxField(np.float32, moves="as points"),
}
SCORED_FIELDS = tuple(name for name, field in BOX_FIELDS.items() if field.scored)
FIELDS_THAT_MOVE = {
    how: frozenset(name for name, field in BOX_FIELDS.items() if field.moves == how)
    for how in get_args(Movement)
}
_USERS_OWN = BoxField()


def box_field(name: str) -> BoxField:
    """The row of the table; a user's own field only follows its box."""
    return BOX_FIELDS.get(name, _USERS_OWN)
