"""What `prepare` tells a user about their tasks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from unidense_pl.data.episodes import episode_title
from unidense_pl.data.manifest import SPLITS
from unidense_pl.data.own.splits import USUAL_SHOTS
from unidense_pl.data.own.tasks_file import TaskEntry
from unidense_pl.labels.encodings import ClassEncoding, Encoding
from unidense_pl.labels.support import Support
from unidense_pl.tasks.benchmark import Benchmark, BenchmarkTask

Counts = Counter[str]  # of images in each split


def task_line(name: str, images: Counts, by_class: Mapping[str, Counts], encoding: Encoding, remarks: str) -> str:
    shown = "; ".join(
        f"{title} is in {', '.join(str(counts[split]) for split in SPLITS)}" for title, counts in by_class.items()
    )
    counted = ", ".join(f"{images[split]} {split}" for split in SPLITS)
    return f"{name}: {counted} images; {shown or encoding.describe()}.{remarks}"


def scarcity_notes(name: str, images: Counts, by_class: Mapping[str, Counts]) -> Iterator[str]:
    """What would stop `test`, said before any training."""
    problems = {episode_title(name, title): counts for title, counts in by_class.items()} or {name: images}
    for title, counts in problems.items():
        if not counts["train"] or not counts["test"]:
            yield f"{title} is in no {'test' if counts['train'] else 'training'} image, so `test` cannot score it."
        elif counts["train"] < USUAL_SHOTS:
            yield f"{title} has {counts['train']} training images, so `test` needs --data.shots {counts['train']}."


def shared_label_notes(
    benchmark: Benchmark, entries: Sequence[TaskEntry], supports: Mapping[str, Support]
) -> Iterator[str]:
    """A held-out task is not unseen if a base task has the same labels."""
    paths = {entry.name: entry.source.labels for entry in entries}

    def learned(task: BenchmarkTask) -> set[object]:
        encoding = supports[task.name].encoding
        if not isinstance(encoding, ClassEncoding):
            return {paths[task.name]}
        return {(paths[task.name], *encoding.codes[number]) for number in task.classes.values()}

    for fold in range(1, len(benchmark.folds) + 1):
        for held, base in product(benchmark.test_tasks(fold), benchmark.base_tasks(fold)):
            if learned(held) & learned(base):
                yield f"Fold {fold} holds out {held.name}, which is not unseen: {base.name} has the same labels."
                break
