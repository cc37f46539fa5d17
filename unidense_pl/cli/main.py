"""The command line: its commands and their arguments. It imports nothing heavy."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from unidense_pl.cli import commands, imports
from unidense_pl.errors import UserError

STAGE_COMMANDS = {
    "fit": "train stage 1 (--config pretrain.yaml), stage 2 (meta.yaml) or UniBoost (uniboost.yaml)",
    "test": "stage 3: adapt to a fold's unseen tasks and score them; or score UniBoost",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    use_huge_pages()
    try:
        if argv and argv[0] in STAGE_COMMANDS:
            commands.heavy("cli.dispatch").run_stage(argv[0], argv[1:])
        else:
            arguments = _parse(argv)
            imports.import_named(getattr(arguments, "modules", ()))
            arguments.run(arguments)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def use_huge_pages() -> None:
    """Before torch's first tensor. On a CPU, large maps otherwise spend a seventh of a step on page faults."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return int(text)

    return integer


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "unidense-pl", description="Learn any pixel-wise task from about ten labelled images."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    def own_code(add: Callable[..., object]) -> None:
        add("--import", action="append", default=[], dest="modules", metavar="MODULE", help=imports.HELP)

    def hardware(add: Callable[..., object]) -> None:
        add("--device", help="cpu, cuda, cuda:NUMBER or mps (default: a CUDA GPU if there is one)")

    def task_command(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> Callable[..., object]:
        add = command(name, run, summary)
        add("task", type=_path, help="a file written by adapt")
        add("--checkpoint", type=_path, help="where the task's checkpoint is, if it has moved")
        add("--backbone", help="the same for a task without a checkpoint, as local-dir:FOLDER or a timm name")
        own_code(add)
        hardware(add)
        return add

    def labelled(add: Callable[..., object], folder: str) -> None:
        add("--ignore", help="label values or colours that mean 'unlabelled', as 0,65535 or '#9B9B9B'")
        add("--images", type=_path, help=f"the folder of images or a pattern, if not {folder}/images")
        add("--labels", type=_path, help=f"the folder of labels, a pattern or a file, if not {folder}/labels")
        add("--empty", action="store_true", help="images without any annotation show only background")

    def extras(add: Callable[..., object]) -> None:
        add("--probabilities", action="store_true", help="also write each class's probability, as pages of a TIFF")
        add("--polygons", action="store_true", help="also write LabelMe files to correct, or GeoJSON for a map")
        add("--cutout", action="store_true", help="also write each image with its background made transparent")

    def encoders(add: Callable[..., object]) -> None:
        add(
            "--encoders", help="the SigLIP that reads the names: a Hugging Face name or folder (default: SigLIP 2 base)"
        )

    def scaled(add: Callable[..., object]) -> None:
        add(
            "--scale",
            metavar="FACTOR|fit",
            help="how many times larger things are than in the support images, or fit if an image shows as much as "
            "they do (default: from the pixel sizes, or else from how it looks)",
        )

    side = _between(16, 1024)
    seed = _between(0, 2**32 - 1)

    add = command("suggest", commands.run_suggest, "choose the images to label first, or next")
    add("images", type=_path, help="a folder of images")
    add("--count", type=_between(1, 1000), default=10, help="how many (default: %(default)s)")
    add("--task", type=_path, help="a file written by adapt, whose support images are labelled already")
    add("--checkpoint", type=_path, help="where the task's checkpoint is, if it has moved")
    add("--backbone", help="a ViT other than DINOv2-S, as for adapt; or where the task's is, if it has moved")
    own_code(add)
    hardware(add)

    add = command("adapt", commands.run_adapt, "learn a task from a folder of labelled images")
    add("support", type=_path, nargs="?", help="a folder that holds images/ and labels/")
    add("--out", type=_path, required=True, metavar="TASK", help="the task file to write")
    add(
        "--kind",
        choices=["classes", "objects", "values", "normals"],
        help="what the labels are (default: from their files)",
    )
    labelled(add, "SUPPORT")
    add("--classes", metavar="NAMES", help="SUPPORT is images alone: label them as segment does, but for any --labels")
    encoders(add)
    add("--fast", action="store_true", help="a predictor for many images: several times as fast, and less accurate")
    add(
        "--effort",
        choices=["normal", "high"],
        default="normal",
        help="high tries a larger ViT and longer training",
    )
    add("--unlabelled", type=_path, metavar="IMAGES", help="more images, which it labels itself and learns from")
    add("--validate", action="store_true", help="also estimate the score by holding out images; three times as slow")
    add("--no-flip", dest="flip", action="store_false", help="never mirror, as for left and right classes")
    add("--size", type=int, metavar="PIXELS", help="what the backbone sees; less is faster (default: from the data)")
    add("--tile", type=int, metavar="PIXELS", help="learn from tiles, or with 0 whole images (default: from the data)")
    add("--checkpoint", type=_path, help="a stage 2 checkpoint (default: none, and a pretrained ViT)")
    own_code(add)
    add("--backbone", help="that ViT, as a timm name or local-dir:FOLDER (default: DINOv2-S)")
    hardware(add)
    add("--seed", type=seed, default=0)

    add = task_command("predict", commands.run_predict, "apply a task file to images")
    add("images", type=_path, help="an image, or a folder of them")
    add("--out", type=_path, required=True, metavar="DIR", help="where the predictions go")
    add("--head", metavar="SET", help="with a UniBoost checkpoint as TASK: its set of values or restoration")
    extras(add)
    scaled(add)

    add = task_command("evaluate", commands.run_evaluate, "score a task file on labelled images")
    add("labelled", type=_path, nargs="?", help="a folder that holds images/ and labels/")
    add("--out", type=_path, metavar="PAGE", help="the HTML page to write (default: TASK.html)")
    labelled(add, "LABELLED")
    scaled(add)

    add = task_command("export", commands.run_export, "turn a task file into an ONNX model")
    add("--out", type=_path, required=True, metavar="MODEL.onnx")

    add = command("segment", commands.run_segment, "find classes in images by their names alone")
    add("checkpoint", type=_path, nargs="?", help="one from fit --config uniboost.yaml (default: pretrained models)")
    add("images", type=_path, help="an image, or a folder of them")
    add("--classes", required=True, metavar="NAMES", help='as "chair,floor,wall"; their ids count from 1')
    add("--out", type=_path, required=True, metavar="DIR", help="where the masks go")
    extras(add)
    encoders(add)
    add("--backbone", help="the ViT that groups pixels, as a timm name or local-dir:FOLDER (default: DINOv2-S)")
    hardware(add)

    add = command("detect", commands.run_detect, "find objects' boxes and masks with a UniBoost checkpoint")
    add("checkpoint", type=_path, help="one from fit --config uniboost.yaml, with a set of objects")
    add("images", type=_path, help="an image, or a folder of them")
    add("--classes", metavar="NAMES", help='as "red chair,bed" (default: those that it was trained to detect)')
    add("--out", type=_path, required=True, metavar="DIR", help="where COCO's JSON and the pictures go")
    hardware(add)

    add = command("describe", commands.run_describe, "caption images, answer a question about each, or name its class")
    add("checkpoint", type=_path, nargs="?", help="one from fit --config uniboost.yaml; --classes needs none")
    add("images", type=_path, help="an image, or a folder of them")
    add("--question", help='as "what colour is the chair?"')
    add("--classes", metavar="NAMES", help='to choose one from, as "chair,bed"')
    encoders(add)
    hardware(add)

    add = command("render", commands.run_render, "make synthetic rooms, in Taskonomy's own files and layout")
    add("--out", type=_path, required=True, metavar="RAW")
    add("--named", action="store_true", help="UniBoost's instead, with names, objects, captions and questions")
    add("--views", type=_between(1, 10**6), default=1000, help="training views (default: %(default)s)")
    add("--held-out", type=_between(1, 10**6), default=200, help="views each for validation and test (%(default)s)")
    add("--size", type=side, default=256, help="pixels on a side (default: %(default)s)")
    add("--seed", type=seed, default=0)

    add = command("prepare", commands.run_prepare, "turn your own tasks or a Taskonomy download into WebDataset shards")
    add("source", type=_path, metavar="tasks.yaml|RAW", help="a file of tasks, or the folder of a download or rooms")
    add("--out", type=_path, required=True, metavar="SHARDS")
    add("--size", type=side, default=256, help="pixels on a side (default: %(default)s)")
    add("--shard-views", type=_between(1, 10**4), help="views in a shard (default: 256, or fewer for a small set)")
    add("--workers", type=_between(1, 1024), help="processes (default: one for each core)")

    add = command("report", commands.run_report, "put the runs' scores and the paper's figures on one page")
    add("runs", type=_path, nargs="?", default=Path("runs"), help="the folder of all runs (default: %(default)s)")
    add("--out", type=_path, metavar="DIR", help="where the page and its tables go (default: RUNS)")

    for name, summary in STAGE_COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    if argv and argv[0] in subparsers.choices:  # only so may options follow an optional checkpoint
        return subparsers.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
