"""The paper's figures 3 to 5, as PNG."""

from collections.abc import Mapping
from statistics import fmean, stdev

import numpy as np

from unidense_pl.reporting.comparison import shared_experts
from unidense_pl.reporting.figures import new_figure, to_png
from unidense_pl.reporting.results import Experts, Table, metric_of
from unidense_pl.reporting.tables import METRIC_NAMES, MISSING
from unidense_pl.tasks.taskonomy import TASKS


def shots_chart(tables: Mapping[int, Table]) -> bytes:
    """Each task's score against the number of shots, with the deviation over draws."""
    figure = new_figure(13, 5.5, "")
    lines = {}
    labels = list(dict.fromkeys(label for table in tables.values() for label in table))
    for ax, task in zip(figure.subplots(2, len(TASKS) // 2).T.flat, TASKS, strict=True):
        for number, label in enumerate(labels):
            points = {shots: own for shots, table in sorted(tables.items()) if (own := table.get(label, {}).get(task))}
            if points:
                spread = [stdev(draws) if len(draws) > 1 else 0 for draws in points.values()]
                style = {"color": f"C{number}", "marker": "os^"[number // 10 % 3], "capsize": 2}
                lines[label] = ax.errorbar(list(points), list(map(fmean, points.values())), spread, **style)
        ax.set_title(f"{task}, {METRIC_NAMES[metric_of(task)]}", fontsize=10)
        if ax.has_data():
            ax.set(xscale="log", xlabel="shots")
            ax.set_xticks(list(tables), map(str, tables))
            ax.minorticks_off()
        else:
            ax.text(0.5, 0.5, MISSING, ha="center", color="grey")
            ax.set(xticks=[], yticks=[])
    for text in figure.legend(lines.values(), lines, loc="outside lower center", ncols=4).texts:
        text.set_parse_math(False)
    return to_png(figure)


def routing_chart(base: Experts, new: Experts) -> bytes:
    """How often each task chose each expert of the MLP layers, and the experts that new and base tasks share."""
    tasks = base | new
    layers = list(zip(*tasks.values(), strict=True))[1::2]
    figure = new_figure(13, 0.19 * len(tasks) + 1.1, "")
    *axes, last = figure.subplots(1, len(layers) + 1, width_ratios=[1] * len(layers) + [len(layers) / 2])
    for number, (ax, layer) in enumerate(zip(axes, layers, strict=True)):
        picture = ax.imshow(layer, vmin=0, vmax=1, aspect="auto")
        ax.set_title(f"MLP {number + 1}", fontsize=9)
        ax.set_xticks([])
        ax.set_xlabel("experts", fontsize=8)
        ax.set_yticks([] if number else range(len(tasks)), [] if number else tasks, fontsize=8)
        ax.axhline(len(base) - 0.5, color="white")
    figure.colorbar(picture, ax=axes, label="share of tokens", pad=0.01)

    last.set_title("Experts in common, %" + ("" if base else f": stage 1 is {MISSING}"), fontsize=9)
    if not base:
        last.set_axis_off()
        return to_png(figure)
    shares = np.array([[shared_experts(ours, theirs) for theirs in base.values()] for ours in new.values()])
    last.imshow(shares, vmin=0, vmax=1.4, aspect="auto", cmap="Blues")
    last.set_xticks(range(len(base)), [TASKS[task].short for task in base], fontsize=8)
    last.set_yticks(range(len(new)), [title.split(": ")[-1] for title in new], fontsize=8)
    for (row, column), share in np.ndenumerate(shares):
        last.text(column, row, f"{100 * share:.0f}", ha="center", va="center", fontsize=8)
    return to_png(figure)
