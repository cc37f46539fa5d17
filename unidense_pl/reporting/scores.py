"""Stage 3's results as JSON, CSV and a table."""

import csv
import io
import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from unidense_pl.files import write_bytes, write_json
from unidense_pl.progress import aligned

UNIDENSE = "unidense"
NO_CHECKPOINT = "no checkpoint"
CONSTANT = "constant"
SCORES = "scores.json"


def data_note(rendered: bool) -> str:
    return "rendered rooms, not Taskonomy" if rendered else "Taskonomy"


def summarise(episodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each task, metric and method: the mean over classes in each draw, and the mean and spread of those."""
    cells: dict[tuple[str, str, str], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        for method, scores in episode["scores"].items():
            for metric, value in scores.items():
                cells[episode["task"], metric, method][episode["draw"]].append(value)
    rows = []
    for (task, metric, method), by_draw in cells.items():
        draws = [fmean(values) for values in by_draw.values()]
        spread = stdev(draws) if len(draws) > 1 else None
        rows.append(
            {"task": task, "metric": metric, "method": method, "mean": fmean(draws), "std": spread, "draws": draws}
        )
    return rows


def write_scores(folder: Path, run: dict[str, Any], episodes: list[dict[str, Any]]) -> None:
    """The JSON goes last: its presence marks a finished test."""
    text = io.StringIO()
    table = csv.writer(text)
    shared = ["data", "fold", "split", "shots", "seed"]
    table.writerow([*shared, "task", "class", "draw", "method", "metric", "value", "queries", "support"])
    for episode in episodes:
        front = [*(run[key] for key in shared), episode["task"], episode["class"], episode["draw"]]
        for method, scores in episode["scores"].items():
            for metric, value in scores.items():
                table.writerow([*front, method, metric, value, episode["queries"], " ".join(episode["support"])])
    write_bytes(folder / "scores.csv", text.getvalue().encode())
    write_json(folder / SCORES, run | {"summary": summarise(episodes), "episodes": episodes})


def score_table(folder: Path) -> str:
    run = json.loads((folder / SCORES).read_bytes())
    methods = list(dict.fromkeys(row["method"] for row in run["summary"]))
    lines: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in run["summary"]:
        spread = "" if row["std"] is None else f" +- {row['std']:.4f}"
        lines[row["task"], row["metric"]].append(f"{row['mean']:.4f}{spread}")
    cells = [["task", "metric", *methods], *([*key, *values] for key, values in lines.items())]
    classes = list(dict.fromkeys(episode["class"] for episode in run["episodes"] if episode["class"]))
    return "\n".join(
        [
            f"Fold {run['fold']}, {run['shots']} shots, {run['size']} pixels, {run['split']} split.",
            f"Scored on {run['data']}; trained on {data_note(run['trained_on_rendered'])}.",
            "",
            aligned(cells),
            "",
            f"miou is the mean over {', '.join(classes)}; higher is better. The others are errors."
            if classes
            else "Lower is better.",
            f"Scores and pictures (predictions.png, experts.png) are in {folder}",
        ]
    )
