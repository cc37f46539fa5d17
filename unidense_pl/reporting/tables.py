"""Tables of scores as text cells, CSV and LaTeX."""

import csv
import io
from collections.abc import Iterable, Mapping
from itertools import permutations
from statistics import fmean, stdev

from unidense_pl.reporting.comparison import paired
from unidense_pl.reporting.results import Protocol, Table, metric_of
from unidense_pl.tasks.taskonomy import TASKS

MISSING = "missing"
METRIC_NAMES = {"miou": "mIoU", "benchmark_merr": "mErr", "benchmark_rmse": "RMSE"}
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def headings() -> list[list[str]]:
    tasks = TASKS.values()
    return [
        ["", *(f"Fold {task.fold}" for task in tasks)],
        ["", *(task.short for task in tasks)],
        ["", *(METRIC_NAMES[metric_of(task.name)] for task in tasks)],
    ]


def cells(table: Table) -> list[list[str]]:
    def cell(draws: list[float] | None) -> str:
        if draws is None:
            return MISSING
        places = 2 if fmean(draws) > 1 else 4
        return f"{fmean(draws):.{places}f}" + (f" ± {stdev(draws):.{places}f}" if len(draws) > 1 else "")

    return [[label, *(cell(scores.get(task)) for task in TASKS)] for label, scores in table.items()]


def latex(tables: Mapping[Protocol, Table]) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(LATEX))

    def rows(lines: list[list[str]]) -> list[str]:
        return [*(" & ".join(map(escaped, line)) + r" \\" for line in lines), r"\hline"]

    lines = []
    for protocol, table in tables.items():
        lines += [r"\begin{table*}", rf"\caption{{{escaped(str(protocol))}}}", r"\resizebox{\textwidth}{!}{"]
        lines += [rf"\begin{{tabular}}{{l{'r' * len(TASKS)}}}", r"\hline", *rows(headings()), *rows(cells(table))]
        lines += [r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(["% Needs the package graphicx.", *lines])


def scores_csv(tables: Mapping[Protocol, Table]) -> str:
    rows = (
        [str(protocol), label, TASKS[task].fold, task, metric_of(task), draw, score]
        for protocol, table in tables.items()
        for label, scores in table.items()
        for task, draws in scores.items()
        for draw, score in enumerate(draws)
    )
    return _csv(["protocol", "method", "fold", "task", "metric", "draw", "score"], rows)


def differences_csv(tables: Mapping[Protocol, Table]) -> str:
    rows = (
        [str(protocol), ours, theirs, name, *difference, difference.verdict]
        for protocol, table in tables.items()
        for ours, theirs in permutations(table, 2)
        for name, scores in {"all": table[ours], **{task: {task: own} for task, own in table[ours].items()}}.items()
        if (difference := paired(scores, table[theirs]))
    )
    return _csv(["protocol", "method", "against", "task", "change", "low", "high", "verdict"], rows)


def _csv(names: list[str], rows: Iterable[Iterable[object]]) -> str:
    def inert(value: object) -> object:
        """A spreadsheet would run a name that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    csv.writer(text).writerows([names, *(map(inert, row) for row in rows)])
    return text.getvalue()
