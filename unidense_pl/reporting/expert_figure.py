"""How tasks use experts, and which tasks share them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unidense_pl.reporting.comparison import shared_experts
from unidense_pl.reporting.figures import as_typed, new_figure, to_png

Experts = dict[str, list[list[float]]]  # for each task and layer, the share of tokens that chose each expert

LAYERS_IN_A_ROW = 2  # a transformer block's attention and MLP
MOST_NUMBERED_TASKS = 16  # with more, the numbers would not fit their cells


def expert_figure(shares: Experts, kinds: Sequence[str], caption: str, before: Experts | None = None) -> bytes:
    """The paper's Fig. 4 for every layer, under the experts that tasks have in common. `before` stands beside it.

    Even random routers give each task its favourite experts, so only a difference between the two shows learning.
    """
    panels = {"Before training": before, "Now": shares} if before else {"": shares}
    common_height = 0.2 * len(shares) + 1.5
    layers_height = math.ceil(len(kinds) / LAYERS_IN_A_ROW) * (0.17 * len(shares) + 0.6)
    figure = new_figure(8 * len(panels), common_height + layers_height + 0.6, caption)
    columns = figure.subfigures(1, len(panels), squeeze=False)[0]
    for column, (title, own) in zip(columns, panels.items(), strict=True):
        column.suptitle(title, fontweight="bold")
        top, bottom = column.subfigures(2, 1, height_ratios=[common_height, layers_height])
        draw_in_common(top.subplots(), own, own, list(own))
        _draw_layers(bottom, own, kinds)
    return to_png(figure)


def draw_in_common(ax: Any, rows: Experts, columns: Experts, headings: Sequence[str]) -> None:
    """`headings` name the columns."""
    shares = np.array([[shared_experts(ours, theirs) for theirs in columns.values()] for ours in rows.values()])
    ax.set_title("Experts in common, %", fontsize=9)
    ax.imshow(shares, vmin=0, vmax=1.4, aspect="auto", cmap="Blues")
    upright = max(map(len, headings)) <= 3
    ax.set_xticks(range(len(columns)), map(as_typed, headings), fontsize=8, rotation=0 if upright else 90)
    ax.set_yticks(range(len(rows)), [as_typed(title.split(": ")[-1]) for title in rows], fontsize=8)
    if len(columns) <= MOST_NUMBERED_TASKS:
        for (row, column), share in np.ndenumerate(shares):
            ax.text(column, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=8)


def _draw_layers(figure: Any, shares: Experts, kinds: Sequence[str]) -> None:
    layers = [np.array(layer) for layer in zip(*shares.values(), strict=True)]
    widths = [layer.shape[1] for layer in layers[:LAYERS_IN_A_ROW]]
    rows = math.ceil(len(layers) / len(widths))
    axes = figure.subplots(rows, len(widths), squeeze=False, sharey=True, width_ratios=widths)
    for number, (ax, layer, kind) in enumerate(zip(axes.flat, layers, kinds, strict=False), 1):
        picture = ax.imshow(layer, vmin=0, vmax=1, aspect="auto", cmap="viridis")
        ax.set_title(f"MoE layer {number}, {kind}", fontsize=9)
        ax.set_yticks(range(len(shares)), map(as_typed, shares), fontsize=7)
        ax.set_xticks(range(layer.shape[1]), range(layer.shape[1]), fontsize=6)
    for spare in axes.flat[len(layers) :]:
        spare.set_axis_off()
    for ax in axes[-1]:
        ax.set_xlabel("expert", fontsize=8)
    figure.colorbar(picture, ax=axes, label="share of tokens", shrink=min(1, 2 / rows))
