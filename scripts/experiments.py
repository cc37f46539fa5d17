"""All three stages for several folds and ablations. Run it again to resume: finished work is skipped.

Options that it does not know, such as `--config small.yaml`, go to every stage. Put those for one in an overlay.
"""

import argparse
import subprocess
import sys
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import yaml

from unidense_pl.cli.configs import ablation_names, read_config
from unidense_pl.data.shards import Shards
from unidense_pl.reporting.scores import UNIDENSE, read_scores
from unidense_pl.tasks.benchmark import Benchmark

FULL = "unidense"
HEAD_ONLY = "head-only"
METHODS = [FULL, *ablation_names()]
FACTOR = 3
MOST_MOVES = 4


def run(*arguments: object, capture: bool = False) -> str:
    command = [sys.executable, "-m", "unidense_pl", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE if capture else None, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def flags(rates: dict[str, float]) -> list[str]:
    return [f"--model.recipe.{name}={rate:.2e}" for name, rate in rates.items()]


@cache
def validate(*options: str) -> float:
    """The error on one support draw and the validation split."""
    printed = run("test", *options, "--split", "val", "--data.draws", 1, capture=True)
    record = read_scores(Path(printed.rstrip("\n").rpartition(" are in ")[2]))
    benchmark = Benchmark.from_record(record["benchmark"])
    errors = []
    for row in record["summary"]:
        task = benchmark.task(row["task"])
        if row["method"] == UNIDENSE and row["metric"] == task.metrics[0]:
            errors.append(task.error(row["mean"]))
    return geometric_mean(errors)


@cache
def config_of(*options: str) -> dict:
    return yaml.safe_load(run("test", *options, "--print_config", capture=True))


def all_folds(options: list[str]) -> list[str]:
    benchmark = Shards(config_of(*options)["data"]["shards"]).benchmark
    return [str(fold) for fold in sorted(set(benchmark.folds_of_tests().values()))]


def choose_rate(options: list[str], given: dict[str, float]) -> dict[str, float]:
    """Walk downhill from the config's rate for what the method tunes."""
    recipe = dict(config_of(*options)["model"]["init_args"]["recipe"])
    name = next(name for name in ("router_lr", "rest_scale", "readout_lr") if recipe[name])
    if given:  # the rest's own rate stays as it was
        recipe["rest_scale"] *= recipe["readout_lr"] / given["readout_lr"]
        given = given | {"rest_scale": recipe["rest_scale"]}

    def rates(power: int) -> dict[str, float]:
        return given | ({name: recipe[name] * FACTOR**power} if power else {})

    def error(power: int) -> float:
        return validate(*options, *flags(rates(power)))

    best = 0
    for move in (1, -1):
        while abs(best + move) <= MOST_MOVES and error(best + move) < error(best):
            best += move
    if abs(best) == MOST_MOVES:
        print(f"The best {name} is the last one tried. Start from another in the config.")
    return rates(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folds", nargs="+", help="by default, all of the benchmark's")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--choose-rates", action="store_true", help="on the validation split, for each fold")
    arguments, common = parser.parse_known_args()

    for stage in (("fit", "--config", "pretrain.yaml"), ("fit", "--config", "meta.yaml"), ("test",)):
        run(*stage, *common, "--print_config", capture=True)  # a wrong option fails now, and not after stage 1

    for fold in arguments.folds or all_folds(common):
        for method in arguments.methods:
            options = [*common, "--fold", fold, *([] if method == FULL else ["--config", method])]
            test = {} if method == FULL else read_config(method)["stages"].get("test", {})
            run("fit", "--config", "pretrain.yaml", *options)
            if "routers" not in test.get("model", {}).get("init_args", {}):
                run("fit", "--config", "meta.yaml", *options)
            rates = {}
            if arguments.choose_rates:  # every method gets the readout's rate that is best for the head alone
                rates = choose_rate([*common, "--fold", fold, "--config", HEAD_ONLY], {})
                rates = rates if method == HEAD_ONLY else choose_rate(options, rates)
            run("test", *options, *flags(rates))


if __name__ == "__main__":
    main()
