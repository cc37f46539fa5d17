"""Stage 3's results as JSON, CSV and a table."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes, write_json
from unidense_pl.progress import aligned
from unidense_pl.spreadsheets import csv_bytes
from unidense_pl.tasks.taskonomy import TASKONOMY

UNIDENSE = "unidense"
NO_CHECKPOINT = "no checkpoint"
CONSTANT = "constant"
SCORES = "scores.json"


def read_scores(folder: Path) -> dict[str, Any]:
    """In today's form, whichever release wrote them."""
    record: dict[str, Any] = read_json(folder / SCORES)
    if "benchmark" in record:
        return record
    trained_on = TASKONOMY.data_note(record["trained_on_rendered"])
    return record | {"benchmark": TASKONOMY.record(), "trained_on": trained_on, "trained_tasks": []}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged. Delete its folder, and run that test again.") from error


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
    shared = ["data", "fold", "split", "shots", "seed"]
    rows = []
    for episode in episodes:
        front = [*(run[key] for key in shared), episode["task"], episode["class"], episode["draw"]]
        for method, scores in episode["scores"].items():
            for metric, value in scores.items():
                rows.append([*front, method, metric, value, episode["queries"], " ".join(episode["support"])])
    names = [*shared, "task", "class", "draw", "method", "metric", "value", "queries", "support"]
    write_bytes(folder / "scores.csv", csv_bytes(names, rows))
    write_json(folder / SCORES, run | {"summary": summarise(episodes), "episodes": episodes})


def score_table(folder: Path) -> str:
    run = read_scores(folder)
    methods = list(dict.fromkeys(row["method"] for row in run["summary"]))
    lines: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in run["summary"]:
        spread = "" if row["std"] is None else f" +- {row['std']:.4f}"
        lines[row["task"], row["metric"]].append(f"{row['mean']:.4f}{spread}")
    cells = [["task", "metric", *methods], *([*key, *values] for key, values in lines.items())]
    return "\n".join(
        [
            f"Fold {run['fold']}, {run['shots']} shots, {run['size']} pixels, {run['split']} split.",
            f"Scored on {run['data']}; trained on {run['trained_on']}.",
            "",
            aligned(cells),
            "",
            *_legend(run),
            f"Scores and pictures (predictions.png, experts.png) are in {folder}",
        ]
    )


def _legend(run: dict[str, Any]) -> list[str]:
    classes: dict[str, dict[str, None]] = defaultdict(dict)
    for episode in run["episodes"]:
        if episode["class"] is not None:
            classes[episode["task"]][episode["class"]] = None
    lines = [f"For {task}, miou is the mean over {', '.join(own)}." for task, own in classes.items() if len(own) > 1]
    lines.append("Higher miou is better, and any other metric is an error." if classes else "Lower is better.")
    scored = dict.fromkeys(row["task"] for row in run["summary"])
    if seen := [task for task in scored if task in run["trained_tasks"]]:
        lines.append(f"No fold holds out {', '.join(seen)}: these are scores of trained tasks on new images.")
    return lines
