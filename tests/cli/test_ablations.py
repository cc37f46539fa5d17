"""The ablations' overlays, the script that runs them, and the report."""

import contextlib
import csv
import io
import json
import runpy
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, changed, cli, refusal, relative_error, weights

from unidense_pl.checkpoints import Checkpoint
from unidense_pl.cli.configs import ABLATIONS
from unidense_pl.models.vit import ViTBackbone
from unidense_pl.moe.router import RouterSet
from unidense_pl.reporting.results import read_results

pytestmark = pytest.mark.xdist_group("ablations")  # so that their runs are made once


@pytest.fixture(scope="module")
def experiments(tiny, trained, tmp_path_factory):
    """Runs the script on a copy of the trained run, with its commands in this process."""
    runs = tmp_path_factory.mktemp("ablations")
    shutil.copytree(trained.parent, runs / "tiny")

    def here(command, stdout, text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                cli(*command[3:])
            except SystemExit as stop:
                if stop.code:
                    raise
        return subprocess.CompletedProcess(command, 0, printed.getvalue())

    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", list(map(str, ["", *tiny, "--runs", runs, "--folds", 1, *arguments])))
            script = runpy.run_path(str(ROOT / "scripts/experiments.py"))
            patch.setitem(script["main"].__globals__, "subprocess", SimpleNamespace(run=here, PIPE=None))
            script["main"]()
        return runs

    return run


@pytest.fixture(scope="module")
def runs(experiments):
    return experiments()


def record(runs, name, split="test"):
    return [json.loads(path.read_text()) for path in runs.glob(f"{name}/fold1/test/{split}-*/scores.json")]


def angle(run):
    return next(row["mean"] for row in run["summary"] if row["metric"] == "benchmark_merr")


def test_each_ablation_trains_only_the_stages_that_it_changes_and_scores_on_the_same_support(runs):
    own = {"no-embedding": {"meta"}, "no-moe": {"pretrain"}, "no-stage-1": {"pretrain"}}
    own |= dict.fromkeys(("load-balancing", "literal-experts"), frozenset(("pretrain", "meta")))
    tested = record(runs, "tiny")
    for variant in (path.stem for path in ABLATIONS.glob("*.yaml")):
        assert {path.name for path in (runs / f"tiny-{variant}/fold1").iterdir()} == {"test", *own.get(variant, ())}
        tested += record(runs, f"tiny-{variant}")
    assert len({angle(run) for run in tested}) == 10
    assert len({str([episode["support"] for episode in run["episodes"]]) for run in tested}) == 1
    assert not any("encoder" in name for name in weights(runs / "tiny-no-embedding/fold1/meta/final.ckpt"))


def test_without_moe_or_stage_1_the_backbone_is_the_pretrained_one(runs, tiny_vit):
    network = Checkpoint.open(runs / "tiny-no-stage-1/fold1/pretrain/final.ckpt", "pretrain").network()
    dense, images = ViTBackbone(tiny_vit), torch.rand(2, 3, 32, 32)
    ours, _ = network.backbone(dense.encode(images), RouterSet(network.backbone.gates)())
    assert relative_error(ours[0], dense(dense.encode(images), [])[0][0]) < 0.01

    still, trained = (weights(runs / f"tiny-{name}/fold1/pretrain/final.ckpt") for name in ("no-stage-1", "no-moe"))
    moved = {name.split(".")[0] for name in changed(still, trained)}
    assert "network" in moved and "routers" not in moved


def test_a_second_time_nothing_is_done_again(experiments, runs):
    before = {path: path.stat().st_mtime_ns for path in runs.rglob("*")}
    experiments("--methods", "unidense", "no-moe")
    assert before == {path: path.stat().st_mtime_ns for path in runs.rglob("*")}


def test_a_variant_never_borrows_a_stage_that_it_changes(tiny, trained):
    options = *tiny, "--config", "load-balancing", "--runs", trained.parents[1], "--parent", "tiny"
    assert "tiny-load-balancing/fold1/pretrain" in refusal("fit", "--config", "meta", *options)


def test_mistakes_are_refused_before_any_training(experiments, tiny, tmp_path):
    assert "one variant" in refusal("fit", "--config", "pretrain", *tiny, "--config", "no-moe", "--config", "lora")
    with pytest.raises(SystemExit, match="warmup"):
        experiments("--runs", tmp_path, "--model.warmup", 0.2)
    assert not any(tmp_path.iterdir())


def test_settings_that_earlier_runs_lack_count_as_their_defaults(runs, tiny):
    assert not {"model.routers", "model.recipe.rest"} & record(runs, "tiny")[0]["settings"].keys()
    options = "fit", "--config", "pretrain", *tiny, "--runs", runs
    assert "load_balancing was False, now True" in refusal(*options, "--model.load_balancing", "true")


def test_folds_share_a_row_only_if_nothing_but_their_rates_differs(runs, tmp_path):
    shutil.copytree(runs / "tiny/fold1/test", tmp_path / "tiny/fold1/test")
    (path,) = shutil.copytree(runs / "tiny/fold1/test", tmp_path / "tiny/fold2/test").rglob("scores.json")
    other = json.loads(path.read_text()) | {"fold": 2}
    for key, labels in (("router_lr", ["tiny"] * 2), ("steps", ["tiny, steps 2", "tiny, steps 0"])):
        other["settings"][f"model.recipe.{key}"] = 0
        path.write_text(json.dumps(other))
        (results,) = read_results(tmp_path).values()
        assert [result.label for result in results] == labels


def test_the_rate_that_is_best_on_validation_is_tested(experiments, trained, tmp_path):
    shutil.copytree(trained.parent, tmp_path / "tiny")
    experiments("--methods", "head-only", "--choose-rates", "--runs", tmp_path, "--data.classes", "[chair]")
    tried, (tested,) = (record(tmp_path, "tiny-head-only", split) for split in ("val", "test"))
    best = min(tried, key=lambda run: angle(run) * (1 - run["summary"][0]["mean"]))
    assert len(tried) >= 3 and tested["recipe"] == best["recipe"]


def test_the_report(runs, tiny, tmp_path):
    copy = shutil.copytree(runs, tmp_path / "moved")
    shutil.rmtree(copy / "tiny-no-moe/fold1/test")
    shutil.rmtree(copy / "tiny-lora")
    for name in ("biases", "no-embedding", "no-stage-1", "literal-experts", "load-balancing"):
        shutil.rmtree(copy / f"tiny-{name}")
    (copy / "tiny-head-only").rename(copy / "=<b>$\\x_%")
    cli("test", *tiny, "--runs", copy, "--data.shots", 2)
    cli("report", copy)

    page = (copy / "report.html").read_text()
    missing = "tiny-no-moe, biases, head-only, literal-experts, load-balancing, lora, no-embedding, no-stage-1."
    assert f"no test scores: {missing}" in page and "paper:" not in page
    assert "=&lt;b&gt;" in page and f"{angle(record(runs, 'tiny')[0]):.2f}" in page
    assert page.count('src="data:image/png') == page.count("src=") == 4 * 2 + 1
    assert r"=<b>\$\textbackslash{}x\_\% &" in (copy / "report.tex").read_text()
    with (copy / "report.csv").open() as stream:
        scores = {row["method"]: float(row["score"]) for row in csv.DictReader(stream) if row["task"] == "normal"}
    assert scores["'=<b>$\\x_%"] == angle(record(runs, "tiny-head-only")[0])


def test_the_papers_rows_stand_only_beside_its_own_protocol(runs, tmp_path):
    shutil.copytree(runs / "tiny", tmp_path / "tiny")
    (path,) = tmp_path.rglob("scores.json")
    papers = json.loads(path.read_text()) | {
        "data": "Taskonomy",
        "trained_on": "Taskonomy",
        "trained_on_rendered": False,
        "shots": 10,
        "size": 256,
    }
    papers["settings"]["data.classes"] = None
    for change in ({}, {"trained_on_rendered": True}, {"shots": 5}):
        path.write_text(json.dumps(papers | change))
        cli("report", tmp_path)
        assert ("paper: UniDense & 0.4310 & 9.13" in (tmp_path / "report.tex").read_text()) == (not change)


def test_the_report_replaces_no_other_file(runs, tmp_path):
    (tmp_path / "report.tex").write_text("mine")
    assert "report.tex exists" in refusal("report", runs, "--out", tmp_path)
    assert "holds no runs" in refusal("report", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_name_with_a_slash_is_reported(runs, tmp_path):
    shutil.copytree(runs / "tiny", tmp_path / "sweep/a")
    shutil.copytree(runs / "tiny", tmp_path / "sweep/b", ignore=shutil.ignore_patterns("test"))
    cli("report", tmp_path)
    (result,) = (
        result for protocol, own in read_results(tmp_path).items() for result in own if protocol.split == "test"
    )
    assert result.name == "sweep/a" and result.base_experts()
    assert "sweep/a" in (tmp_path / "report.csv").read_text() and "sweep/b" in (tmp_path / "report.html").read_text()
