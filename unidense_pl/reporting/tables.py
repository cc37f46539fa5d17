"""Tables of scores as text cells, CSV and LaTeX."""

from collections.abc import Mapping
from itertools import permutations
from statistics import fmean, stdev

from unidense_pl.reporting.comparison import paired
from unidense_pl.reporting.results import Protocol, Table
from unidense_pl.spreadsheets import csv_bytes
from unidense_pl.tasks.benchmark import Benchmark

MISSING = "missing"
METRIC_NAMES = {
    "miou": "mIoU",
    "benchmark_merr": "mErr",
    "benchmark_rmse": "RMSE",
    "mae": "MAE",
    "true_angle": "degrees",
}
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def headings(benchmark: Benchmark) -> list[list[str]]:
    folds = benchmark.folds_of_tests()
    tasks = list(map(benchmark.task, folds))
    return [
        ["", *(f"Fold {fold}" if benchmark.folds else "Trained" for fold in folds.values())],
        ["", *(task.short for task in tasks)],
        ["", *(METRIC_NAMES[task.metrics[0]] for task in tasks)],
    ]


def cells(benchmark: Benchmark, table: Table) -> list[list[str]]:
    def cell(draws: list[float] | None) -> str:
        if draws is None:
            return MISSING
        places = 2 if fmean(draws) > 1 else 4
        return f"{fmean(draws):.{places}f}" + (f" ± {stdev(draws):.{places}f}" if len(draws) > 1 else "")

    return [
        [label, *(cell(scores.get(task)) for task in benchmark.folds_of_tests())] for label, scores in table.items()
    ]


def latex(tables: Mapping[Protocol, Table]) -> str:
    def escaped(text: str) -> str:
        return text.translate(str.maketrans(LATEX))

    def rows(lines: list[list[str]]) -> list[str]:
        return [*(" & ".join(map(escaped, line)) + r" \\" for line in lines), r"\hline"]

    lines = []
    for protocol, table in tables.items():
        lines += [r"\begin{table*}", rf"\caption{{{escaped(str(protocol))}}}", r"\resizebox{\textwidth}{!}{"]
        benchmark = protocol.benchmark
        lines += [rf"\begin{{tabular}}{{l{'r' * len(benchmark.folds_of_tests())}}}", r"\hline"]
        lines += [*rows(headings(benchmark)), *rows(cells(benchmark, table))]
        lines += [r"\end{tabular}}", r"\end{table*}", ""]
    return "\n".join(["% Needs the package graphicx.", *lines])


def scores_csv(tables: Mapping[Protocol, Table]) -> bytes:
    rows = (
        [str(protocol), label, *_column(protocol.benchmark, task), draw, score]
        for protocol, table in tables.items()
        for label, scores in table.items()
        for task, draws in scores.items()
        for draw, score in enumerate(draws)
    )
    return csv_bytes(["protocol", "method", "fold", "task", "metric", "draw", "score"], rows)


def differences_csv(tables: Mapping[Protocol, Table]) -> bytes:
    rows = (
        [str(protocol), ours, theirs, name, *difference, difference.verdict]
        for protocol, table in tables.items()
        for ours, theirs in permutations(table, 2)
        for name, scores in {"all": table[ours], **{task: {task: own} for task, own in table[ours].items()}}.items()
        if (difference := paired(protocol.benchmark, scores, table[theirs]))
    )
    return csv_bytes(["protocol", "method", "against", "task", "change", "low", "high", "verdict"], rows)


def _column(benchmark: Benchmark, task: str) -> tuple[int, str, str]:
    return benchmark.folds_of_tests()[task], task, benchmark.task(task).metrics[0]
