"""The scores in the UniDense paper's Tables 1 and 3, and the one protocol that they may stand beside."""

from unidense_pl.reporting.results import Protocol, Result, Table
from unidense_pl.tasks.taskonomy import TASKONOMY

PUBLISHED = {  # in the order of the tasks
    "UniDense": (0.4310, 9.1261, 0.0687, 0.0299, 0.0634, 0.0871, 0.0617, 0.0442, 0.1015, 0.038),
    "UniDense, no embedding": (0.4239, 9.3122),
    "UniDense, random routers": (0.3946, 10.5673),
    "VTM": (0.4097, 11.4391, 0.0741, 0.0316, 0.0791, 0.0912, 0.0639, 0.0519, 0.1089, 0.0420),
}


def paper_rows(protocol: Protocol, results: list[Result]) -> Table:
    papers = protocol._replace(benchmark=TASKONOMY, data=TASKONOMY.name, split="test")
    papers = papers._replace(shots=10, size=256, classes=(), max_queries=0)
    if protocol != papers or all(result.record["trained_on_rendered"] for result in results):
        return {}
    return {
        f"paper: {name}": {task.name: [score] for task, score in zip(TASKONOMY.tasks, scores, strict=False)}
        for name, scores in PUBLISHED.items()
    }
