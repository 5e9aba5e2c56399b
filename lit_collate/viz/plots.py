"""Plot an evaluation or a training run as PIL images, without touching pyplot's state."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import numpy as np
from PIL import Image

from lit_collate.viz.drawing import Caption

if TYPE_CHECKING:  # matplotlib is slow to import
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text

_LINE_STYLES = ("-", "--", ":")
_MAX_NAME = 30


def plot_curves(curves: Sequence[tuple[Caption, float, np.ndarray, np.ndarray]]) -> Image.Image:
    """Plot one curve for each (caption, AP, recall, precision)."""
    axes = _new_axes(7.5, max(4.5, 0.21 * len(curves)))
    lines = [
        axes.plot(recall, precision, _LINE_STYLES[row // 10 % 3], drawstyle="steps-pre")[0]
        for row, (*_, recall, precision) in enumerate(curves)
    ]
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.01), ylim=(0, 1.02))
    legend = axes.figure.legend(lines, ["class"] * len(lines), loc="outside right upper")
    for text, (caption, ap, *_) in zip(legend.get_texts(), curves):
        _write(text, caption, f" {ap:.2f}")
    return _as_image(axes)


def plot_confusion(counts: np.ndarray, captions: Sequence[Caption]) -> Image.Image:
    """Plot a matrix with a caption for each row. A cell's shade is its share of its row."""
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    side = 3 + 0.3 * len(captions)
    axes = _new_axes(side, side)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero()):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], color=colour, size=7, ha="center", va="center")
    for axis, title in ((axes.xaxis, "predicted"), (axes.yaxis, "true")):
        axis.set_label_text(title)
        shown = [_shortened(caption) for caption in captions]
        axis.set_ticks(range(len(captions)), shown, parse_math=False)
        for text, caption in zip(axis.get_ticklabels(), captions):
            _write(text, caption)
    axes.tick_params(axis="x", labelrotation=90)
    return _as_image(axes)


def plot_training(epochs: Sequence[Mapping[str, float]]) -> Image.Image:
    """Plot the losses beside the mAPs. Each row has its ``epoch``, and values by their names."""
    losses, scores = _new_figure(10, 4).subplots(1, 2)
    for name in dict.fromkeys(name for row in epochs for name in row if name != "epoch"):
        points = [(row["epoch"], row[name]) for row in epochs if name in row]
        (losses if name.endswith("loss") else scores).plot(*zip(*points), ".-", label=name)
    for axes in (losses, scores):
        axes.set(xlabel="epoch")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend()
    scores.set(ylim=(0, 1.02))
    return _as_image(scores)


def _new_axes(width: float, height: float) -> "Axes":
    return _new_figure(width, height).add_subplot()


def _new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=100, layout="constrained")


def _shortened(caption: Caption) -> str:
    text = caption.text
    return text if len(text) <= _MAX_NAME else f"{text[: _MAX_NAME - 3]}..."


def _write(text: "Text", caption: Caption, suffix: str = "") -> None:
    """Set a caption as plain text, even if it has dollar signs."""
    from matplotlib.font_manager import FontProperties

    font = FontProperties(fname=caption.font_path, size=9)
    text.set(text=_shortened(caption) + suffix, fontproperties=font, parse_math=False)


def _as_image(axes: "Axes") -> Image.Image:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(cast("Figure", axes.figure))
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
