"""`adapt`: from a user's labelled images to a predictor."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

from unidense_pl.checkpoints import read_header
from unidense_pl.errors import UserError
from unidense_pl.hardware import Device, chosen_device
from unidense_pl.labels.encodings import KINDS, ClassEncoding, Kind, ObjectEncoding
from unidense_pl.labels.inference import Ignore, parse_ignore
from unidense_pl.labels.pairs import Pictures, gather_pairs
from unidense_pl.labels.support import Support
from unidense_pl.labels.survey import read_support
from unidense_pl.models.vit import DINOV2_BASE
from unidense_pl.predictor.base_weights import Base
from unidense_pl.predictor.choice import LEAST_GROUPS, can_choose
from unidense_pl.predictor.fitting import Fitter
from unidense_pl.predictor.learning import Learner
from unidense_pl.predictor.predictor import Predictor
from unidense_pl.predictor.scores import Scores
from unidense_pl.predictor.scoring import scorer
from unidense_pl.predictor.self_check import check
from unidense_pl.predictor.support_tiles import in_views, learned_scale
from unidense_pl.predictor.teaching import unlabelled_images

MAX_SHOTS = 1000
SIZES = range(64, 2049)
TILES = range(64, 8193)
TIES = {"normal": 1.02, "high": 1.0}  # by the effort
LENGTHS = {"normal": [1], "high": [1, 4]}  # likewise
VALIDATION_FOLDS = 3
MANY_SHOTS = 30  # from this many images on, one fold is enough to validate

Effort = Literal["normal", "high"]


def adapt(
    support: str | Path | None = None,
    *,
    images: Pictures = None,
    labels: Pictures = None,
    kind: Kind | None = None,
    ignore: Ignore | None = None,
    checkpoint: str | Path | None = None,
    backbone: str | None = None,
    flip: bool = True,
    size: int | None = None,
    tile: int | None = None,
    empty: bool = False,
    fast: bool = False,
    effort: Effort = "normal",
    unlabelled: Pictures = None,
    validate: bool = False,
    seed: int = 0,
    device: Device = None,
    report: Callable[[str], None] | None = print,
) -> Predictor:
    """Learn a task from labelled images.

    Args:
        support: A folder that holds `images/` and `labels/`.
        images: Another folder of images; or a list of paths, Pillow images or arrays.
        labels: The same for labels, or a COCO file. Lists pair by position, and folders by name.
        kind: What the labels are. By default this follows from them where that is clear.
        ignore: Values, or colours as `"#RRGGBB"`, that mean "unlabelled". NaN always does.
        checkpoint: A stage 2 checkpoint. Without one, the base is a pretrained ViT.
        backbone: That ViT, as a timm name or `local-dir:FOLDER`. By default DINOv2-S.
        flip: False if a mirror would change the labels, as for left and right hands.
        size: The backbone sees the area of this many pixels squared. Less is faster and coarser.
        tile: Learn from tiles with this side in pixels, or with 0 from whole images. By default it follows the labels.
        empty: True if images without any annotation show only background. Otherwise they are left out.
        fast: Make a predictor for many images, which is several times as fast and less accurate.
        effort: With `high` it also tries DINOv2-B and longer training, and takes the best however slow that is.
        unlabelled: More images, as a folder or a list. The task labels them itself, and then learns from them too.
        validate: Also estimate the score by holding out support images, as the predictor's `validation`.
        seed: The same input and seed give the same predictor.
        device: `cpu`, `cuda`, `cuda:1` or `mps`. By default the first CUDA GPU that torch supports, or else the CPU.
        report: Is told what was understood, before any training. None also hides progress.
    """
    say = report or (lambda _: None)
    check_options(kind, checkpoint, backbone, size, tile, fast, effort)
    target = chosen_device(device)
    pairs = gather_pairs(support, images, labels, empty, objects=kind == "objects")
    for line in pairs.report():
        say(line)
    least_shots = 2 if validate else 1
    if not least_shots <= len(pairs.images) <= MAX_SHOTS:
        raise UserError(f"got {len(pairs.images)} pairs; adapt takes 1 to {MAX_SHOTS}, and 2 or more to validate.")
    further = unlabelled_images(unlabelled, say)
    examples = read_support(pairs, kind, parse_ignore(ignore))
    say(examples.describe())
    if isinstance(examples.encoding, ClassEncoding) and len(examples.encoding.codes) < 2:
        raise UserError(
            f"the labels hold only the class {examples.encoding.titles[0]}, and a task needs 2 or more. "
            "Check the files and --ignore."
        )

    if isinstance(examples.encoding, ObjectEncoding) and examples.encoding.shares[0] == 1:
        raise UserError("the labels hold no object. Check the files and --ignore.")

    scale = learned_scale(examples, tile)
    if tile != 0:
        examples, remark = in_views(examples, scale)
        if remark:
            say(remark)

    base = Base.chosen(checkpoint, backbone).to(target)
    flip = flip and examples.encoding.flippable
    bases = [base]
    if effort == "high" and not can_choose(examples.groups):
        say(f"--effort high changes nothing: it takes {LEAST_GROUPS} different images to choose between plans.")
    elif effort == "high" and checkpoint is None and backbone is None:
        bases.append(Base.plain(DINOV2_BASE).to(target))
    fitter = Fitter(scale, flip, TIES[effort], LENGTHS[effort], seed, verbose=report is not None)
    learner = Learner(fitter, bases, size, fast, further)
    predictor, judged = learner.learn(examples, report)
    if len(bases) > 1:
        say(f"The better backbone on held-out images is {predictor.base['name']}.")
    if judged.length > 1:
        say("Training for longer did better on held-out images.")
    if judged.mirror_is_wrong:
        say("A mirror would change these values, as it does a direction, so none is used.")
    if further:
        say("The estimate below is of learning from the labelled images alone.")
    checked = check(judged.predictor.viewer, examples, judged.held_out)
    predictor.estimate = checked.estimate
    predictor.sharpness = checked.sharpness
    for line in checked.lines():
        say(line)
    if validate:
        predictor.validation = _validate(examples, lambda part: learner.learn(part).predictor)
        say(f"Estimated on support images that were held out in turn:\n{predictor.validation}")
    return predictor


def check_options(
    kind: Kind | None = None,
    checkpoint: str | Path | None = None,
    backbone: str | None = None,
    size: int | None = None,
    tile: int | None = None,
    fast: bool = False,
    effort: Effort = "normal",
    **_: object,
) -> None:
    """Those of `adapt`, before any image is read."""
    if kind not in (None, *KINDS):
        raise UserError(f"kind is {kind!r}, and must be one of {', '.join(KINDS)}.")
    if size is not None and size not in SIZES:
        raise UserError(f"size is {size!r}, and must be from {SIZES[0]} to {SIZES[-1]}.")
    if tile and tile not in TILES:
        raise UserError(f"tile is {tile!r}, and must be 0, or from {TILES[0]} to {TILES[-1]}.")
    if checkpoint is not None and backbone is not None:
        raise UserError("a checkpoint brings its own backbone. Give one of the two.")
    if effort not in get_args(Effort):
        raise UserError(f"effort is {effort!r}, and must be normal or high.")
    if fast and (size is not None or effort == "high"):
        raise UserError("--fast sets the size and the effort itself. Leave out --fast, or --size and --effort.")
    if checkpoint is not None:
        read_header(Path(checkpoint).expanduser(), "meta")


def _validate(support: Support, learn: Callable[[Support], Predictor]) -> Scores:
    """Learn all over again without each third of the images; with many images, without one third only.

    Near-duplicates are held out together.
    """
    tally = scorer(support.encoding, support)
    everything = range(len(support))
    groups = support.groups
    distinct = max(groups) + 1
    for fold in range(1 if distinct >= MANY_SHOTS else min(VALIDATION_FOLDS, distinct)):
        held = [index for index in everything if groups[index] % VALIDATION_FOLDS == fold]
        predictor = learn(support.take([index for index in everything if index not in held]))
        for index in held:
            scene = support.scene(index)
            prediction = predictor.in_views(scene, scene.view or scene.size)
            truth = support.truth(index)
            tally.add(prediction.decided((truth.shape[0], truth.shape[1])), truth, scene.holes())
    return tally.scores()
