"""Finding a font for class names in any script. matplotlib lists the system's, and brings one."""

import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from PIL import features

from lit_collate.problems.errors import DataWarning
from lit_collate.problems.messages import printable


class Caption(NamedTuple):
    text: str
    font_path: str


def captions_for(labels: Iterable[int], classes: Sequence[str] | None) -> dict[int, Caption]:
    """Each label's name. One that no font can draw is its number, and a warning is the legend."""
    captions, legend = {}, []
    for label in sorted(set(labels)):
        is_named = classes is not None and 0 <= label < len(classes)
        name = printable(str(classes[label])) if classes and is_named else str(label)
        if (path := _font_with(name)) is None:
            legend.append(f"{label} = {name}")
            captions[label] = Caption(str(label), default_font())
        else:
            captions[label] = Caption(name, path)
    if legend:
        warnings.warn(
            f"No installed font can draw these classes, so pictures show numbers: "
            f"{', '.join(legend)}. A font such as Noto Sans CJK may help.",
            DataWarning,
            stacklevel=1,
        )
    return captions


@lru_cache(maxsize=1)
def default_font() -> str:
    from matplotlib import font_manager

    return str(font_manager.findfont("DejaVu Sans"))


@lru_cache(maxsize=4096)
def _font_with(text: str) -> str | None:
    from matplotlib import font_manager

    runs_right_to_left = any(unicodedata.bidirectional(c) in ("R", "AL") for c in text)
    if runs_right_to_left and not features.check("raqm"):  # Pillow would draw it backwards
        return None
    installed = sorted(
        (font.style != "normal", font.weight != 400, font.fname)
        for font in font_manager.fontManager.ttflist
        if not font.name.startswith("Last Resort")  # it has a placeholder for every character
    )
    for path in (default_font(), *(path for *_, path in installed)):
        try:
            font = font_manager.get_font(path)
        except (OSError, RuntimeError):  # removed since matplotlib listed it
            continue
        if all(font.get_char_index(ord(character)) for character in f"{text} 0."):
            return path
    return None
