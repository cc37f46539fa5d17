"""The three stages through the real commands: what they write, and how they refuse."""

import csv
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import changed, cli, finish, refusal, scores, spawn, weights
from PIL import Image

from unidense_pl.checkpoints import HEADER, read_checkpoint
from unidense_pl.data.shards import Shards, Split
from unidense_pl.tasks.task import Values


def test_fits_keep_checkpoints_logs_and_pictures(trained):
    for stage, steps in (("pretrain", 4), ("meta", 2)):
        folder = trained / stage
        last, best, final = (read_checkpoint(folder / f"{name}.ckpt") for name in ("last", "best", "final"))
        assert "optimizer_states" in last and final.keys() == best.keys() == {HEADER, "state_dict"}
        assert not changed(last["state_dict"], final["state_dict"])
        header = final[HEADER]
        assert (header["stage"], header["fold"], header["step"], header["rendered"]) == (stage, 1, steps, True)
        assert len(header["base_tasks"]) == 8 and "normal" not in header["base_tasks"]
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        assert [row["step"] for row in rows] == [*range(1, steps + 1), steps]
        assert rows[-1]["val/loss"] == best[HEADER]["validation_loss"]
        for name in ("experts", "predictions"):
            assert Image.open(folder / f"figures/step-{steps:07d}/{name}.png").width > 500


def test_scores_for_each_draw_with_their_support_and_a_constant_computed_here(trained, tiny, raw, tmp_path, capsys):
    cli("test", *tiny, "--checkpoint", trained / "meta/final.ckpt", "--runs", tmp_path, "--data.draws", 2)
    assert "rendered rooms, not Taskonomy" in capsys.readouterr().out
    run = scores(tmp_path)
    assert [(e["class"], e["draw"]) for e in run["episodes"]] == [
        (c, d) for d in (0, 1) for c in ("chair", "table", None)
    ]
    assert (run["seed"], run["buildings"], run["size"]) == (0, ["muleshoe"], 32)
    assert run["episodes"][2]["queries"] == 13 and run["episodes"][2]["support"] != run["episodes"][5]["support"]

    paths = list(raw.glob("segment_semantic/*/muleshoe/*"))
    shares = []
    for value in (3, 7):
        kept = [image for image in map(Image.open, paths) if (np.asarray(image) == value).any()]
        shares.append(
            np.mean([np.asarray(image.resize((32, 32), Image.Resampling.NEAREST)) == value for image in kept])
        )
    summary = {(row["metric"], row["method"]): row["mean"] for row in run["summary"]}
    assert summary["miou", "constant"] == pytest.approx(np.mean(shares))
    with next(tmp_path.rglob("scores.csv")).open() as stream:
        rows = [row for row in csv.DictReader(stream) if (row["metric"], row["method"]) == ("miou", "unidense")]
    assert np.mean([float(row["value"]) for row in rows]) == pytest.approx(summary["miou", "unidense"])
    assert rows[0]["support"].split() == run["episodes"][0]["support"]


@pytest.mark.parametrize("fold", [2, 3, 4, 5])
def test_every_fold_runs_and_can_be_scored_on_the_validation_buildings(fold, tiny, tmp_path):
    options = *tiny, "--runs", tmp_path, "--fold", fold
    cli("fit", "--config", "pretrain", *options, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0)
    cli("fit", "--config", "meta", *options, "--data.episodes", 8, "--trainer.limit_val_batches", 0)
    cli("test", *options, "--split", "val")
    run = scores(tmp_path)
    assert "muleshoe" not in run["buildings"] and len(run["summary"]) == 2 * 2 * 3
    assert all(0 < row["mean"] < 1 for row in run["summary"])


@pytest.mark.parametrize("family", ["vit", pytest.param("unet", marks=pytest.mark.slow)])
def test_all_stages_run_in_bf16_and_agree_with_fp32(family, tiny, tiny_diffusion, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.cli.trainer.has_bf16", lambda _: True)
    smoke = "--config=smoke", "--config=24gb", "--data.shards", shards, "--trainer.accelerator=cpu"
    source = ["--model.backbone.source", tiny_diffusion, "--model.head.width=16"] if family == "unet" else []
    errors = []
    for precision in ("32-true", "bf16-mixed"):
        options = (
            *(tiny if family == "vit" else smoke),
            "--runs",
            tmp_path / precision,
            "--trainer.precision",
            precision,
        )
        cli("fit", "--config", "pretrain.yaml", *options, *source)
        cli("fit", "--config", "meta.yaml", *options)
        cli("test", *options)
        errors.append(scores(tmp_path / precision)["episodes"][-1]["scores"]["unidense"]["true_angle"])
    assert errors[1] != errors[0] and errors[1] == pytest.approx(errors[0], rel=0.1)


def test_a_rerun_never_overwrites_a_finished_run(trained, tiny, capsys):
    before = {path: path.stat().st_mtime_ns for path in trained.rglob("*")}
    command = "fit", "--config", "pretrain.yaml", *tiny, "--runs", trained.parent.parent
    cli(*command, "--data.micro_batch", 1, "--data.draws", 5, "--data.shots", 7)
    assert "Finished" in capsys.readouterr().out
    assert "model.lr was 0.002, now 0.5" in refusal(*command, "--model.lr", 0.5)
    assert "model.backbone.source was" in refusal(*command, "--model.backbone.source", "vit_base_patch14_dinov2")
    assert before == {path: path.stat().st_mtime_ns for path in trained.rglob("*")}


def test_a_parent_run_supplies_the_earlier_stage_with_no_download(trained, tiny, tiny_vit, tmp_path):
    shutil.copytree(trained, tmp_path / "tiny/fold1")
    source = Path(tiny_vit.removeprefix("local-dir:"))
    source.rename(tmp_path / "away")
    try:
        cli("fit", "--config", "meta.yaml", *tiny, "--runs", tmp_path, "--name", "child", "--parent", "tiny")
    finally:
        (tmp_path / "away").rename(source)
    assert not changed(weights(trained / "meta/final.ckpt"), weights(tmp_path / "child/fold1/meta/final.ckpt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit --config meta.yaml TINY", "Run `unidense-pl fit --config pretrain.yaml --config small.yaml"),
        ("test TINY --fold 3", "fit --config meta.yaml"),
        ("test TINY --checkpoint RUN/pretrain/final.ckpt", "is a stage 1 (pretrain) checkpoint"),
        ("test TINY --checkpoint RUN/meta/final.ckpt --fold 2", "trained on depth_euclidean and depth_zbuffer"),
        ("fit --config meta.yaml TINY --checkpoint RUN/pretrain/final.ckpt --fold 5", "belongs to fold 1"),
        ("test TINY --checkpoint RUN/meta/config.yaml", "not a checkpoint"),
        ("test TINY --checkpoint RUN/meta/final.ckpt --data.shots 41", "lower --data.shots"),
        ("fit --config pretrain.yaml TINY --model.learning_rate 1", "learning_rate"),
        ("fit --config pretrain.yaml TINY --data.batchsize 1", "batchsize"),
        ("fit --config pretrain.yaml TINY --data.batch_size 0", "data.batch_size is 0"),
        ("fit --config pretrain.yaml TINY --data.classes [sofa]", "couch"),
        ("fit --config pretrain.yaml TINY --data.shards nowhere", "unidense-pl prepare RAW --out nowhere"),
        ("fit --config pretrain.yaml TINY --model.backbone.source local-dir:nowhere", "hf download"),
        ("fit --config pretrain.yaml TINY --trainer.accumulate_grad_batches 2", "micro_batch"),
        ("fit --config pretrain.yaml TINY --trainer.fast_dev_run true", "smoke.yaml"),
        ("test TINY --trainer.limit_test_batches 2", "max_queries"),
        ("fit --config pretrain.yaml TINY --trainer.max_steps 0", "above 0"),
        ("fit --config pretrain.yaml TINY --trainer.val_check_interval 0.5", "whole number"),
        ("fit --config pretrain.yaml TINY --trainer.strategy dpp", "dpp"),
        ("fit --config pretrain.yaml TINY --trainer.precision 16-mixed", "bf16-mixed"),
        ("fit --config pretrain.yaml TINY --model.lr=-1", "model.lr is -1"),
        ("fit --config pretrain.yaml TINY --fold 0", "--fold"),
        ("fit --config pretrian.yaml", "pretrain.yaml"),
        ("fit --config test.yaml", "cannot run"),
        ("fit TINY", "must start with"),
    ],
)
def test_a_mistake_gets_one_message(arguments, message, tiny, trained, tmp_path):
    words = [w for word in arguments.split() for w in (tiny if word == "TINY" else [word.replace("RUN", str(trained))])]
    assert message in refusal(*words, "--runs", tmp_path)
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  shotz: 1", "shotz"),
        ("fodl: 1", "fodl"),
        ("stages:\n  pretrian: {}", "sections"),
        ("a:\n\tb", "YAML"),
        ("fold: 1\ndata:\n  shots:", "`shots` on line 3"),
        ("data: 3", "indented"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(text, message, tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in refusal("fit", "--config", "pretrain.yaml", *tiny, "--config", tmp_path / "mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_and_with_a_bare_exponent(encoding, trained, tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  init_args:\n    lr: 3e-4\n", encoding, newline="\r\n")
    options = "--config", tmp_path / "mine.yaml", "--runs", trained.parent.parent
    assert "now 0.0003" in refusal("fit", "--config", "pretrain.yaml", *tiny, *options)


def test_damage_found_by_a_worker_is_one_message(tiny, shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "shards")
    for path in copy.glob("train-*.tar"):
        path.write_bytes(bytes(path.stat().st_size))
    options = "--runs", tmp_path, "--data.shards", copy, "--data.workers", 1
    assert "is damaged at the view" in refusal("fit", "--config", "pretrain.yaml", *tiny, *options)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_in_a_checkpoint_is_never_run(tiny, tmp_path):
    last = tmp_path / "tiny/fold1/pretrain/last.ckpt"
    last.parent.mkdir(parents=True)
    torch.save({HEADER: Payload(tmp_path / "ran")}, last)
    assert "Nothing in it was run" in refusal("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path)
    assert "Nothing in it was run" in refusal("test", *tiny, "--checkpoint", last)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_a_shard_is_never_run(shards, tmp_path):
    val = Split(Shards(str(shutil.copytree(shards, tmp_path / "shards"))), "val")
    path, expected = tmp_path / "shards/val-00000.tar", val.read(0, ["rgb"], 64)["rgb"]
    payload, member = pickle.dumps(Payload(tmp_path / "ran")), tarfile.TarInfo(f"{val.key(0)}.pkl")
    member.size = len(payload)
    view = member.tobuf() + payload.ljust(512, b"\0") + path.read_bytes()[: val.index["length"][0]]
    path.write_bytes(view)
    val.index["length"][0], val.index["crc32"][0] = len(view), zlib.crc32(view)
    assert np.array_equal(val.read(0, ["rgb"], 64)["rgb"], expected) and not (tmp_path / "ran").exists()


def test_a_checkpoint_from_a_later_release_is_refused(trained, tiny, tmp_path):
    content = read_checkpoint(trained / "meta/final.ckpt")
    content[HEADER]["version"] += 1
    torch.save(content, tmp_path / "later.ckpt")
    assert "Upgrade" in refusal("test", *tiny, "--checkpoint", tmp_path / "later.ckpt")


def test_a_non_finite_loss_stops_the_run_and_spares_the_checkpoint(tiny, tmp_path, monkeypatch):
    calls, loss = iter(range(999)), Values.pixel_loss
    monkeypatch.setattr(Values, "pixel_loss", lambda *a: loss(*a) * (1 if next(calls) < 60 else torch.nan))
    assert "not finite at step 3" in refusal(
        "fit", "--config", "pretrain", *tiny, "--runs", tmp_path, "--save_minutes=0"
    )
    last = read_checkpoint(tmp_path / "tiny/fold1/pretrain/last.ckpt")
    assert last["global_step"] == 2 and all(tensor.isfinite().all() for tensor in last["state_dict"].values())


@pytest.mark.parametrize("command", ["prepare", "fit"])
def test_a_write_that_runs_out_of_room_is_one_message_and_leaves_no_half_file(command, raw, tiny, tmp_path):
    arguments = ["prepare", raw, "--out"] if command == "prepare" else ["fit", "--config", "pretrain", *tiny, "--runs"]
    process = spawn(*arguments, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000,) * 2))
    output, _ = process.communicate()
    assert process.returncode == 1 and "error: cannot write" in output and "Traceback" not in output
    assert output.splitlines()[-1].startswith("error: ")  # no library speaks after it
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".partial", ".ckpt", ".tar")]


def test_an_offline_wandb_run_holds_the_numbers_and_the_expert_plots(trained, tiny, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    assert not list(trained.rglob("wandb"))  # off unless asked for
    finish(spawn("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--wandb", "offline"))
    (log,) = tmp_path.rglob("offline-run-*/*.wandb")
    history = {}
    for content in leveldb_records(log.read_bytes()):
        for item in Record.FromString(content).history.item:
            history["/".join(item.nested_key) or item.key] = json.loads(item.value_json)

    local = json.loads((tmp_path / "tiny/fold1/pretrain/metrics.jsonl").read_text().splitlines()[-2])
    for key in ("train/loss/reshading", "train/weight/reshading", "train/mutual_information"):
        assert history[key] == pytest.approx(local[key])
    for name in ("experts", "predictions"):
        (file,) = history[f"figures/{name}/filenames"]
        assert (log.parent / "files" / file).read_bytes() == next(tmp_path.rglob(f"step-*/{name}.png")).read_bytes()


def leveldb_records(log):
    """W&B's transaction log: a 7-byte header, then LevelDB's framing in blocks of 32 KiB."""
    at, record = 7, b""
    while at + 7 <= len(log):
        if (left := -at % 32768) and left < 7:
            at += left
        length, part = int.from_bytes(log[at + 4 : at + 6], "little"), log[at + 6]
        record += log[at + 7 : at + 7 + length]
        at += 7 + length
        if part in (1, 4):
            yield record
            record = b""


def test_help_loads_no_heavy_library():
    code = "import sys, atexit; atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules)))\n"
    output = subprocess.check_output(
        [sys.executable, "-c", code + "from unidense_pl.cli.main import main; main(['-h'])"]
    )
    assert b"adapt" in output and output.endswith(b"set()\n")


def test_the_light_overlay_puts_the_light_head_on_the_unet(tiny_diffusion, shards, tmp_path):
    options = "--config", "smoke.yaml", "--config", "light.yaml", "--data.shards", shards, "--runs", tmp_path
    cli("fit", "--config", "pretrain.yaml", *options, "--model.backbone.source", tiny_diffusion)
    architecture = read_checkpoint(tmp_path / "light/fold1/pretrain/final.ckpt")[HEADER]["architecture"]
    assert [part["class"] for part in architecture.values()] == ["MoEUNetBackbone", "LightHead"]


def test_experts_before_training_are_those_of_a_run_that_learns_nothing(trained, tiny, tmp_path):
    still = [f"--model.{rate}=0" for rate in ("lr", "backbone_lr", "router_lr")]
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, *still)
    figures = trained / "pretrain/figures"
    before = json.loads((figures / "experts-before.json").read_text())
    assert before == json.loads((tmp_path / "tiny/fold1/pretrain/figures/step-0000004/experts.json").read_text())
    assert before != json.loads((figures / "step-0000004/experts.json").read_text())
    later = Image.open(trained / "meta/figures/step-0000002/experts.png")
    assert Image.open(figures / "step-0000004/experts.png").width == 2 * later.width
