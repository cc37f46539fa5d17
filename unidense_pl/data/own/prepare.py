"""`unidense-pl prepare tasks.yaml`: a user's own tasks to shards."""

import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from unidense_pl.data.manifest import SPLITS
from unidense_pl.data.own.definition import define_task, fitted_encoding, listed_classes
from unidense_pl.data.own.labelled import (
    ImageFacts,
    LabelFacts,
    Listing,
    image_facts,
    label_facts,
    list_pairs,
    understand_labels,
)
from unidense_pl.data.own.splits import assign_splits, group_images, leaked_images
from unidense_pl.data.own.summary import scarcity_notes, shared_label_notes, task_line
from unidense_pl.data.own.tasks_file import LabelSource, TaskEntry, TasksFile, as_settings, blaming, read_tasks_file
from unidense_pl.data.own.view import LabelFile, OwnView, view_key
from unidense_pl.data.packing import SKIPPED, Packing, check_out, pack, write_manifest, write_skipped
from unidense_pl.data.seeds import seeded
from unidense_pl.errors import UserError
from unidense_pl.files import write_bytes
from unidense_pl.labels.encodings import ClassEncoding
from unidense_pl.labels.support import Support
from unidense_pl.parallel import parallel_map
from unidense_pl.progress import progress
from unidense_pl.spreadsheets import csv_bytes
from unidense_pl.tasks.benchmark import Benchmark, BenchmarkTask

MAX_IMAGES = 200_000  # over all tasks; every two are compared, to find near-duplicates
VIEWS = "views.csv"


@dataclass
class Labels:
    """One source's labels, and their place in the shards."""

    listing: Listing
    support: Support
    facts: list[LabelFacts]
    file: str
    image_set: int
    first_bit: int

    @property
    def class_count(self) -> int:
        return len(self.support.encoding.codes) if isinstance(self.support.encoding, ClassEncoding) else 0


def prepare(path: Path, packing: Packing) -> str:
    """Returns what to tell the user."""
    tasks_file = read_tasks_file(path)
    check_out(packing.out)
    return _Preparation(tasks_file, packing).run()


class _Preparation:
    def __init__(self, tasks_file: TasksFile, packing: Packing) -> None:
        self.tasks_file = tasks_file
        self.packing = packing
        self.images: dict[Path, ImageFacts] = {}
        self.image_sets: dict[tuple[Path, ...], list[Labels]] = {}  # the labels that each set of images has
        self.labels: dict[LabelSource, Labels] = {}
        self.listed: dict[str, dict[str, int]] = {}  # each task's `classes`
        self.split_of: dict[Path, str] = {}
        self.notes: list[str] = []

    def run(self) -> str:
        entries = self.tasks_file.tasks
        listings = self._list_files()
        for entry in entries:
            with blaming(self.tasks_file.path, entry.name):
                if entry.source not in self.labels:
                    self.labels[entry.source] = self._read(entry.source, listings[entry.source])
                self.listed[entry.name] = listed_classes(entry, self.labels[entry.source].support)
        self._split()
        lines = []
        tasks = []
        for entry in entries:
            with blaming(self.tasks_file.path, entry.name):
                task, description = self._define(entry)
            tasks.append(task)
            lines.append(description)
        folds = tuple(map(tuple, self.tasks_file.folds))
        benchmark = Benchmark(self.tasks_file.name, tuple(tasks), folds, {task.file: "nearest" for task in tasks})
        supports = {entry.name: self.labels[entry.source].support for entry in entries}
        self.notes += shared_label_notes(benchmark, entries, supports)
        done = self._write(benchmark)
        return "\n".join([*lines, *self.notes, done])

    def _list_files(self) -> dict[LabelSource, Listing]:
        """Of all tasks first, so that a wrong path is reported before any long reading."""
        listings: dict[LabelSource, Listing] = {}
        for entry in self.tasks_file.tasks:
            with blaming(self.tasks_file.path, entry.name):
                if entry.source not in listings:
                    listings[entry.source] = list_pairs(entry.source)
                    self.notes += [f"{entry.name}: {as_settings(line)}" for line in listings[entry.source].remarks]
                for image, split in listings[entry.source].splits.items():
                    if self.split_of.setdefault(image, split) != split:
                        raise UserError(f"{image} is in {split} here, and in {self.split_of[image]} for another task.")
        count = len({image for listing in listings.values() for image in listing.images})
        if count > MAX_IMAGES:
            raise UserError(f"{self.tasks_file.path} has {count} images, and the limit is {MAX_IMAGES}.")
        return listings

    def _read(self, source: LabelSource, listing: Listing) -> Labels:
        workers = self.packing.workers
        unread = [image for image in listing.images if image not in self.images]
        read = progress(parallel_map(image_facts, unread, workers), "reading images", len(unread), unit="image")
        self.images.update(zip(unread, read, strict=True))

        support = understand_labels(source, listing, self.images, workers)
        singles = (support.take([row]) for row in range(len(support)))
        facts = parallel_map(partial(label_facts, self.packing.size), singles, workers)
        siblings = self.image_sets.setdefault(tuple(listing.images), [])
        labels = Labels(
            listing,
            support,
            list(progress(facts, "reading labels", len(support), unit="label")),
            file=f"labels{len(self.labels)}",
            image_set=siblings[0].image_set if siblings else len(self.image_sets) - 1,
            first_bit=sum(sibling.class_count for sibling in siblings),
        )
        siblings.append(labels)
        return labels

    def _split(self) -> None:
        paths = list(self.images)
        numbers = {path: number for number, path in enumerate(paths)}
        whole_tasks = []
        classes = []
        for entry in self.tasks_file.tasks:
            labels = self.labels[entry.source]
            if not labels.listing.splits:
                images = np.array([numbers[image] for image in labels.listing.images])
                whole_tasks.append(images)
                classes += [images[_showing(labels, number)] for number in self.listed[entry.name].values()]
        groups, refined = group_images(np.stack([facts.signature for facts in self.images.values()]), whole_tasks)
        given = {numbers[path]: split for path, split in self.split_of.items()}
        splits = assign_splits(groups, given, [*classes, *whole_tasks])
        self.split_of = dict(zip(paths, splits, strict=True))
        if refined:
            self.notes.append("Most images of a task look alike, so only the closest of them were kept in one split.")
        if leaked := leaked_images(groups, splits):
            self.notes.append(
                f"{len(leaked)} validation or test images, such as {paths[leaked[0]]}, are near-duplicates of "
                "training images. Your splits are kept, but their scores may flatter."
            )

    def _define(self, entry: TaskEntry) -> tuple[BenchmarkTask, str]:
        labels = self.labels[entry.source]
        splits = np.array([self.split_of[image] for image in labels.listing.images])
        counts = Counter(splits.tolist())
        if empty := [split for split in SPLITS if not counts[split]]:
            raise UserError(
                f"its {len(splits)} images leave none for the {empty[-1]} split, where near-duplicates count as one. "
                "Label more images, or split them yourself with {split} in its paths."
            )
        training = [facts for facts, split in zip(labels.facts, splits, strict=True) if split == "train"]
        encoding = fitted_encoding(labels.support.encoding, training)
        listed = self.listed[entry.name]
        place = {"file": labels.file, "image_set": labels.image_set, "first_bit": labels.first_bit}
        by_class = {title: Counter(splits[_showing(labels, number)].tolist()) for title, number in listed.items()}
        self.notes += scarcity_notes(entry.name, counts, by_class)
        first_to_use_them = next(other for other in self.tasks_file.tasks if other.source == entry.source) is entry
        remarks = as_settings(labels.support.remarks()) if first_to_use_them else ""
        description = task_line(entry.name, counts, by_class, encoding, remarks)
        return define_task(entry, encoding, listed, **place), description

    def _views(self, split: str) -> Iterator[OwnView]:
        for number, (paths, own) in enumerate(self.image_sets.items()):
            deep = any(self.images[path].deep for path in paths)
            # Shuffled, so that a shard read from front to back is already a fair sample.
            for row in seeded(0, "shards", number).permutation(len(paths)).tolist():
                path = paths[row]
                if self.split_of[path] == split:
                    files = [LabelFile(labels.file, labels.support.take([row]), labels.first_bit) for labels in own]
                    checksums = [self.images[path].checksum, *(labels.facts[row].checksum for labels in own)]
                    yield OwnView(view_key(number, row, path), number, path, deep, files, checksums)

    def _write(self, benchmark: Benchmark) -> str:
        out = self.packing.out
        record = benchmark.record()
        checksum = zlib.crc32(json.dumps(record).encode())
        class_bits = max(sum(labels.class_count for labels in own) for own in self.image_sets.values())
        packed = pack(self.packing, self._views, sum(map(len, self.image_sets)), class_bits, [checksum])

        rows = ([view.key, split, str(view.image)] for split in SPLITS for view in self._views(split))
        write_bytes(out / VIEWS, csv_bytes(["key", "split", "image"], rows))
        unpaired = list(dict.fromkeys(name for labels in self.labels.values() for name in labels.listing.unpaired))
        write_skipped(out, (f"{name}: it has no partner" for name in unpaired))
        write_manifest(
            self.packing,
            packed,
            benchmark=record,
            checksums=[*packed.checksums(), checksum],
            skipped=len(unpaired),
        )
        if unpaired:
            self.notes.append(f"Left out {len(unpaired)} files with no partner, such as {unpaired[0]}: {out / SKIPPED}")
        folds = f"{len(benchmark.folds)} folds" if len(benchmark.folds) != 1 else "1 fold"
        return f"Prepared {len(benchmark.tasks)} tasks and {folds} in {out}. Each image's split is in {out / VIEWS}"


def _showing(labels: Labels, number: int) -> list[bool]:
    return [facts.class_pixels is not None and bool(facts.class_pixels[number]) for facts in labels.facts]
