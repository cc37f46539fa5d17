"""The paper's figures 3 to 5, as PNG."""

import math
from collections.abc import Mapping
from statistics import fmean, stdev

from unidense_pl.reporting.expert_figure import Experts, draw_in_common
from unidense_pl.reporting.figures import as_typed, new_figure, to_png
from unidense_pl.reporting.results import Table
from unidense_pl.reporting.tables import METRIC_NAMES, MISSING
from unidense_pl.tasks.benchmark import Benchmark

CHARTS_IN_A_ROW = 5


def shots_chart(benchmark: Benchmark, tables: Mapping[int, Table]) -> bytes:
    """Each task's score against the number of shots, with the deviation over draws."""
    tasks = list(benchmark.folds_of_tests())
    rows = math.ceil(len(tasks) / CHARTS_IN_A_ROW)
    columns = math.ceil(len(tasks) / rows)
    figure = new_figure(max(7, 2.6 * columns), 2.4 * rows + 0.7, "")
    axes = list(figure.subplots(rows, columns, squeeze=False).T.flat)
    for spare in axes[len(tasks) :]:
        spare.set_axis_off()
    lines = {}
    labels = list(dict.fromkeys(label for table in tables.values() for label in table))
    for ax, task in zip(axes, tasks, strict=False):
        for number, label in enumerate(labels):
            points = {
                shots: tables[shots][label][task] for shots in sorted(tables) if task in tables[shots].get(label, {})
            }
            if points:
                spread = [stdev(draws) if len(draws) > 1 else 0 for draws in points.values()]
                style = {"color": f"C{number}", "marker": "os^"[number // 10 % 3], "capsize": 2}
                lines[label] = ax.errorbar(list(points), list(map(fmean, points.values())), spread, **style)
        ax.set_title(f"{as_typed(task)}, {METRIC_NAMES[benchmark.task(task).metrics[0]]}", fontsize=10)
        if ax.has_data():
            ax.set(xscale="log", xlabel="shots")
            ax.set_xticks(list(tables), map(str, tables))
            ax.minorticks_off()
        else:
            ax.text(0.5, 0.5, MISSING, ha="center", color="grey")
            ax.set(xticks=[], yticks=[])
    figure.legend(lines.values(), map(as_typed, lines), loc="outside lower center", ncols=min(4, columns + 1))
    return to_png(figure)


def routing_chart(benchmark: Benchmark, base: Experts, new: Experts) -> bytes:
    """How often each task chose each expert, and the experts that new and base tasks share."""
    titles = [*base, *new]
    layers = list(enumerate(zip(*base.values(), *new.values(), strict=True), 1))
    shown = layers[::-2][::-1]  # every second one up to the last: in a transformer, the MLPs
    shared_width = max(4, 0.3 * len(base))
    figure = new_figure(9 + shared_width, 0.19 * len(titles) + 1.8, "")
    *axes, last = figure.subplots(1, len(shown) + 1, width_ratios=[8 / len(shown)] * len(shown) + [shared_width])
    for ax, (number, layer) in zip(axes, shown, strict=True):
        picture = ax.imshow(layer, vmin=0, vmax=1, aspect="auto")
        ax.set_title(f"layer {number}", fontsize=9)
        ax.set(xticks=[], yticks=[])
        ax.set_xlabel("experts", fontsize=8)
        ax.axhline(len(base) - 0.5, color="white")
    axes[0].set_yticks(range(len(titles)), map(as_typed, titles), fontsize=8)
    figure.colorbar(picture, ax=axes, label="share of tokens", pad=0.01)

    if base:
        short = {task.name: task.short for task in benchmark.tasks}  # stage 1 may have had another benchmark
        draw_in_common(last, new, base, [short.get(task, task) for task in base])
    else:
        last.set_title(f"Experts in common: stage 1 is {MISSING}", fontsize=9)
        last.set_axis_off()
    return to_png(figure)
