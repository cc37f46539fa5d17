"""Pictures of predictions, and what all figures share."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXAMPLES_IN_A_ROW = 3


class Example(NamedTuple):
    title: str
    panels: list[NDArray[np.float32]]  # image, label and prediction, each [channels, H, W]
    classes: bool  # whether the last two hold the numbers of classes


def examples(title: str, images: Tensor, labels: Tensor, predictions: Tensor, classes: bool = False) -> list[Example]:
    parts = (part[:EXAMPLES_IN_A_ROW].detach().float().cpu().numpy() for part in (images, labels, predictions))
    return [Example(title, list(panels), classes) for panels in zip(*parts, strict=True)]


def prediction_figure(shown: Sequence[Example], caption: str) -> bytes:
    """A row for each task: image, label and prediction for a few views. Unlabelled pixels are grey or white."""
    titles = list(dict.fromkeys(example.title for example in shown))
    rows = [[example for example in shown if example.title == title] for title in titles]
    columns = 3 * max(map(len, rows))
    figure = new_figure(1.3 * columns + 0.6, 1.35 * len(rows) + 0.6, caption)
    for axes, title, row in zip(figure.subplots(len(rows), columns, squeeze=False), titles, rows, strict=True):
        panels = [panel for example in row for panel in _colours(example)]
        for column, ax in enumerate(axes):
            ax.set(xticks=[], yticks=[], frame_on=False)
            if column < len(panels):
                ax.imshow(panels[column])
            if title == titles[0]:
                ax.set_title(("image", "label", "prediction")[column % 3], fontsize=9)
        axes[0].set_ylabel(as_typed(title).replace(": ", "\n"), fontsize=8)
    return to_png(figure)


def _colours(example: Example) -> list[NDArray[Any]]:
    from matplotlib import colormaps

    image, label, prediction = example.panels
    if example.classes:
        palette = colormaps["tab20"].with_extremes(bad="white")
        return [image.transpose(1, 2, 0), *(palette((panel[0] % 20 + 0.5) / 20) for panel in (label, prediction))]
    if len(label) == 3:
        return [np.nan_to_num(panel, nan=0.5).transpose(1, 2, 0).clip(0, 1) for panel in example.panels]
    known = label.mean(0)[~np.isnan(label[0])]
    low, high = (known.min(), known.max()) if known.size and np.ptp(known) else (0, 1)
    colours = colormaps["magma"].with_extremes(bad="grey")
    return [image.transpose(1, 2, 0), *(colours((panel.mean(0) - low) / (high - low)) for panel in (label, prediction))]


def as_typed(name: str) -> str:
    """matplotlib would read what stands between two dollar signs as a formula."""
    return name.replace("$", r"\$")


def new_figure(width: float, height: float, caption: str) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    figure = Figure((width, height), layout="constrained")
    figure.suptitle(as_typed(caption), fontsize=10)
    return figure


def to_png(figure: "Figure") -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()
