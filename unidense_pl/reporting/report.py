"""`report`: every run's scores and the paper's figures on one page, with its tables as CSV and LaTeX."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.pages import Page, embedded
from unidense_pl.reporting.charts import routing_chart, shots_chart
from unidense_pl.reporting.comparison import paired
from unidense_pl.reporting.paper import paper_rows
from unidense_pl.reporting.results import Protocol, Result, Table, read_results, run_names, table_of
from unidense_pl.reporting.scores import CONSTANT
from unidense_pl.reporting.tables import MISSING, cells, differences_csv, headings, latex, scores_csv

PAGE = "report.html"
TABLES = "report.tex", "report.csv", "report-differences.csv"
REPORT = Page("report", "reporting/report.html")


def write_report(runs: Path, out: Path, ablations: Sequence[str]) -> Path:
    """Returns the page. Those of `ablations` that no run has scores for are listed as missing."""
    names = run_names(runs)
    if not names:
        raise UserError(
            f"{runs} holds no runs. Name the folder that has NAME/foldN/STAGE in it, which is often `runs`."
        )
    earlier = (out / PAGE).is_file() and REPORT.wrote(out / PAGE)
    taken = [name for name in (PAGE, *TABLES) if (out / name).exists()]
    if taken and not earlier:
        raise UserError(f"{out / taken[0]} exists and is not from an earlier report. Choose another folder with --out.")

    found = read_results(runs)
    tables = {protocol: table_of(results) for protocol, results in found.items()}
    shown = {protocol: table | paper_rows(protocol, found[protocol]) for protocol, table in tables.items()}
    scored = {result.name for protocol, results in found.items() if protocol.split == "test" for result in results}
    missing = [name for name in names if name not in scored]
    missing += [variant for variant in ablations if not any(name.endswith(f"-{variant}") for name in names)]

    by_shots: dict[Protocol, dict[int, Table]] = defaultdict(dict)
    for protocol, table in tables.items():
        by_shots[protocol._replace(shots=0)][protocol.shots] = table
    REPORT.write(
        out / PAGE,
        missing=missing,
        absent=MISSING,
        sections=[_section(protocol, found[protocol], tables[protocol], shown[protocol]) for protocol in found],
        shots={
            str(protocol): embedded(shots_chart(protocol.benchmark, own), "png")
            for protocol, own in by_shots.items()
            if len(own) > 1
        },
    )
    contents = latex(shown).encode(errors="replace"), scores_csv(tables), differences_csv(tables)
    for name, content in zip(TABLES, contents, strict=True):
        write_bytes(out / name, content)
    return out / PAGE


def _section(protocol: Protocol, results: list[Result], table: Table, shown: Table) -> dict[str, Any]:
    benchmark = protocol.benchmark
    section: dict[str, Any] = {"protocol": protocol, "headings": headings(benchmark), "rows": cells(benchmark, shown)}
    if protocol.split == "test":  # the validation split only serves to choose rates
        labels = [label for label in table if label != CONSTANT]
        section["differences"] = {
            ours: [paired(benchmark, table[ours], table[theirs]) for theirs in labels] for ours in labels
        }
        section["pictures"] = list(map(_pictures, results))
    return section


def _pictures(result: Result) -> dict[str, str | None]:
    new = result.new_experts()
    predictions = result.folder / "predictions.png"
    return {
        "title": f"{result.label}, fold {result.record['fold']}",
        "recipe": ", ".join(f"{key} {value}" for key, value in result.record["recipe"].items()),
        "routing": embedded(routing_chart(result.benchmark, result.base_experts(), new), "png") if new else None,
        "predictions": embedded(predictions.read_bytes(), "png") if predictions.is_file() else None,
    }
