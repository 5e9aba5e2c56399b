"""Format a table as text or as HTML."""

import base64
import html
import io
import unicodedata
from collections.abc import Sequence

from PIL import Image

from lit_collate.problems import printable

Rows = Sequence[Sequence[str]]


def text_table(rows: Rows) -> str:
    """Align the first column to the left, and the others to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    lines = []
    for name, *numbers in cells:
        parts = [name + " " * (widths[0] - _width(name))]
        parts += [number.rjust(width) for number, width in zip(numbers, widths[1:])]
        lines.append("  ".join(parts))
    return "\n".join(lines)


def html_table(rows: Rows) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(printable(cell))}</{tag}>" for cell in cells)

    lines = [line("th", rows[0]), *(line("td", row) for row in rows[1:])]
    body = "".join(f"<tr>{one}</tr>" for one in lines)
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'


def html_image(image: Image.Image, description: str) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
