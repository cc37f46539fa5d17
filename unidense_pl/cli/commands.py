"""What each command does with its arguments. Heavy libraries are imported only by the one that needs them."""

import argparse
import atexit
import gc
import shlex
import sys
import zipfile
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from unidense_pl.errors import UserError

if TYPE_CHECKING:
    from unidense_pl.predictor.interface import DensePredictor, Zoom
    from unidense_pl.predictor.predictor import Predictor

CHECKPOINT_SUFFIX = ".ckpt"


def heavy(name: str) -> ModuleType:
    """Importing torch makes many objects that live to the end. The collector need not keep visiting them."""
    gc.disable()
    try:
        return import_module(f"unidense_pl.{name}")
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton would end every command with a page about leaked objects


def run_render(arguments: argparse.Namespace) -> None:
    from unidense_pl.data.rooms.render import render

    make = import_module("unidense_pl.language.rooms").render_named if arguments.named else render
    count = make(arguments.out, arguments.views, arguments.held_out, arguments.size, arguments.seed)
    print(f"Rendered {count} synthetic views into {arguments.out}")


def run_prepare(arguments: argparse.Namespace) -> None:
    from unidense_pl.data.packing import Packing
    from unidense_pl.locks import sole_writer

    packing = Packing(arguments.out, arguments.size, arguments.shard_views, arguments.workers)
    own = arguments.source.is_file() or arguments.source.suffix in (".yaml", ".yml")
    with sole_writer(arguments.out):
        print(heavy("data.own.prepare" if own else "data.taskonomy.prepare").prepare(arguments.source, packing))


def run_report(arguments: argparse.Namespace) -> None:
    from unidense_pl.cli.configs import ablation_names

    page = heavy("reporting.report").write_report(arguments.runs, arguments.out or arguments.runs, ablation_names())
    print(f"Wrote {page}, with its tables as CSV and LaTeX beside it.")


def run_suggest(arguments: argparse.Namespace) -> None:
    """Only the paths go to the standard output, so that a script can take them."""
    if arguments.checkpoint and not arguments.task:
        raise UserError("--checkpoint says where a task's weights are, so it needs --task.")
    suggest = heavy("predictor.suggestion").suggest
    task = _load(arguments) if arguments.task else None
    options = {"backbone": arguments.backbone, "device": arguments.device, "report": partial(print, file=sys.stderr)}
    print(*suggest(arguments.images, arguments.count, task=task, **options), sep="\n")


def run_adapt(arguments: argparse.Namespace) -> None:
    adapt = heavy("predictor.adapt").adapt
    from unidense_pl.predictor.taskfile import check_replaceable

    check_replaceable(arguments.out)
    about_labels = "images", "labels", "kind", "ignore", "empty"
    about_learning = "checkpoint", "backbone", "flip", "size", "tile", "fast", "effort", "validate", "seed", "device"
    labelling = {name: getattr(arguments, name) for name in about_labels}
    options = {name: getattr(arguments, name) for name in (*about_learning, "unlabelled")}
    options["report"] = partial(print, flush=True)
    if arguments.classes is not None:
        predictor = _adapt_to_names(arguments, options)
    elif arguments.encoders:
        raise UserError("--encoders says what reads the names, so it needs --classes.")
    else:
        predictor = adapt(arguments.support, **labelling, **options)
    predictor.save(arguments.out)
    print(f"Wrote {arguments.out}. Next: unidense-pl predict {shlex.quote(str(arguments.out))} IMAGES --out DIR")


def _adapt_to_names(arguments: argparse.Namespace, options: dict[str, object]) -> "Predictor":
    if arguments.kind not in (None, "classes") or arguments.ignore or arguments.empty:
        raise UserError("--classes makes masks of classes itself. Leave out --kind, --ignore and --empty.")
    if (arguments.support is None) == (arguments.images is None):
        raise UserError('give one folder of images, as in: unidense-pl adapt IMAGES --classes "road,car" --out TASK')
    return _segmenter(arguments, None).adapt(arguments.support or arguments.images, arguments.labels, **options)


def _load(arguments: argparse.Namespace) -> "Predictor":
    load = heavy("predictor.predictor").load
    return load(arguments.task, arguments.checkpoint, backbone=arguments.backbone, device=arguments.device)


def run_predict(arguments: argparse.Namespace) -> None:
    if arguments.head is None and arguments.task.suffix == CHECKPOINT_SUFFIX and zipfile.is_zipfile(arguments.task):
        raise UserError(f"{arguments.task} is a checkpoint. Give a task file from adapt, or with UniBoost's a --head.")
    if arguments.head is None:
        predictor = _load(arguments)
    elif arguments.checkpoint or arguments.backbone or arguments.scale:
        raise UserError(
            "--head takes all from its UniBoost checkpoint. Leave out --checkpoint, --backbone and --scale."
        )
    else:
        predictor = heavy("language.regressor").Regressor(arguments.task, arguments.head, arguments.device)
    from unidense_pl.predictor.scale import parse_zoom

    _write_predictions(predictor, arguments, parse_zoom(arguments.scale))


def run_segment(arguments: argparse.Namespace) -> None:
    _check_images(arguments.images)
    _write_predictions(_segmenter(arguments, arguments.checkpoint), arguments)


def _check_images(images: Path) -> None:
    """A slip should not wait for a download."""
    if images.suffix == CHECKPOINT_SUFFIX:
        raise UserError(f"give an image or a folder of them after {images}.")
    heavy("labels.listing").list_images(images)


def _segmenter(arguments: argparse.Namespace, checkpoint: Path | None) -> Any:
    options = {name: getattr(arguments, name) for name in ("encoders", "backbone", "device")}
    segmenter = heavy("language.api").segmenter(arguments.classes, checkpoint, **options)
    print(f"Ids: {segmenter.legend()}", flush=True)
    return segmenter


def run_detect(arguments: argparse.Namespace) -> None:
    detection = heavy("language.detection")
    device = heavy("hardware").chosen_device(arguments.device)
    out = arguments.out
    count, remarks, failures = detection.detect(arguments.checkpoint, arguments.images, out, arguments.classes, device)
    for remark in remarks:
        print(remark)
    if count:
        print(f"Wrote the objects of {count} images to {out / detection.OBJECTS}, with pictures beside it.")
    _report_failures(failures)


def run_describe(arguments: argparse.Namespace) -> None:
    if arguments.question is not None and arguments.classes is not None:
        raise UserError("give --question or --classes, and not both.")
    if arguments.checkpoint and arguments.encoders:
        raise UserError("a checkpoint brings its own encoders. Leave out --encoders.")
    _check_images(arguments.images)
    from unidense_pl.progress import announce

    failures: list[str] = []
    describe = heavy("language.description").describe
    device = heavy("hardware").chosen_device(arguments.device)
    texts = arguments.question, arguments.classes
    for image, text in describe(arguments.checkpoint, arguments.images, *texts, arguments.encoders, failures, device):
        announce(f"{image}\t{text}")
    _report_failures(failures)


def _write_predictions(predictor: "DensePredictor", arguments: argparse.Namespace, scale: "Zoom" = None) -> None:
    from unidense_pl.predictor.folder_prediction import predict_folder
    from unidense_pl.predictor.output_folder import PREVIEWS, Extras
    from unidense_pl.predictor.tables import SUMMARY

    out = arguments.out
    extras = Extras(*(getattr(arguments, name) for name in Extras._fields))
    count, remarks, failures = predict_folder(predictor, arguments.images, out, extras, scale)
    for remark in remarks:
        print(remark)
    print(f"Wrote {count} predictions to {out}, with pictures in {out / PREVIEWS}")
    if count:
        print(f"{out / SUMMARY} measures them, and has the least trustworthy first.")
    _report_failures(failures)


def _report_failures(failures: list[str]) -> None:
    if failures:
        raise UserError("\n".join([f"{len(failures)} images have no prediction:", *failures]))


def run_evaluate(arguments: argparse.Namespace) -> None:
    page = arguments.out or Path(f"{arguments.task}.html")
    options = {name: getattr(arguments, name) for name in ("images", "labels", "ignore", "empty", "scale")}
    print(_load(arguments).evaluate(arguments.labelled, **options, page=page))
    print(f"The worst and best images are in {page}")


def run_export(arguments: argparse.Namespace) -> None:
    predictor = _load(arguments)
    predictor.export(arguments.out)
    from unidense_pl.predictor.export import describe_input

    print(f"Wrote {arguments.out}. {describe_input(predictor.bands, predictor.scale)}")
    if predictor.encoding.kind == "objects":
        print("Its labels are not ids: 0 is the background, then come each class's cores, and last their rims.")
