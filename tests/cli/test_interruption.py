"""A run that is stopped and started again ends with the bytes of one that was left alone."""

import os
import random
import shutil
import signal
import time

import pytest
import torch
from helpers import changed, cli, finish, spawn

from unidense_pl.checkpoints import HEADER, read_checkpoint


def wait_for(process, condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def steps_logged(folder):
    path = folder / "metrics.jsonl"
    return path.read_text().count('"train/loss"') if path.exists() else 0


def fit_command(stage, tiny, trained, steps):
    command = [
        "fit",
        "--config",
        f"{stage}.yaml",
        *tiny,
        f"--trainer.max_steps={steps}",
        "--trainer.val_check_interval=7",
    ]
    return command + (["--checkpoint", trained / "pretrain/final.ckpt"] if stage == "meta" else [])


def assert_same_run(folder, reference):
    for name in ("final", "best", "last"):
        got, expected = (read_checkpoint(path / f"{name}.ckpt") for path in (folder, reference))
        assert not changed(expected["state_dict"], got["state_dict"]) and got[HEADER] == expected[HEADER]
    torch.testing.assert_close(*(c["optimizer_states"][0]["state"] for c in (got, expected)), rtol=0, atol=0)
    assert (folder / "metrics.jsonl").read_text() == (reference / "metrics.jsonl").read_text()
    assert not list(folder.rglob("*.partial"))


@pytest.mark.parametrize(
    ("stage", "ranks"), [("pretrain", 1), ("meta", 1), pytest.param("pretrain", 2, marks=pytest.mark.slow)]
)
def test_sigterm_to_every_process_saves_first_and_the_same_command_resumes(stage, ranks, tiny, trained, tmp_path):
    command = [*fit_command(stage, tiny, trained, 10), "--data.workers=1", "--runs", tmp_path]
    command += ["--trainer.strategy=ddp", "--trainer.devices=2"] if ranks == 2 else []
    run = cli if ranks == 1 else lambda *arguments: finish(spawn(*arguments))
    folder = tmp_path / "tiny/fold1" / stage
    process = spawn(*command, start_new_session=True)
    wait_for(process, lambda: steps_logged(folder) >= 2)
    os.killpg(process.pid, signal.SIGTERM)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 143 and "Traceback" not in output, output
    assert read_checkpoint(folder / "last.ckpt")["global_step"] == steps_logged(folder) < 10

    run(*command)
    run(*command, "--name=alone")
    assert_same_run(folder, tmp_path / "alone/fold1" / stage)


def kill_five_times(command, progress, total, pause, seed):
    """At a random point of the work and a random moment after it, which may be in the middle of a write."""
    rng = random.Random(seed)
    for point in sorted(rng.sample(range(1, total), 5)):
        process = spawn(*command)
        started = time.time()
        wait_for(process, lambda point=point, started=started: progress(started) >= point)
        time.sleep(rng.uniform(0, pause))
        process.kill()
        process.communicate(timeout=60)  # returns only when the workers, which share its output, have ended too
        assert process.returncode == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["pretrain", "meta"])
def test_fits_survive_five_kills(stage, tiny, trained, tmp_path):
    command = [*fit_command(stage, tiny, trained, 30), "--runs", tmp_path, "--save_minutes=0"]
    folder = tmp_path / "tiny/fold1" / stage

    def progress(since):
        path = folder / "metrics.jsonl"
        return steps_logged(folder) if path.exists() and path.stat().st_mtime > since else 0

    kill_five_times(command, progress, 24, 0.25, stage)
    cli(*command)
    cli(*command, "--name=alone")
    assert_same_run(folder, tmp_path / "alone/fold1" / stage)


@pytest.mark.slow
def test_prepare_survives_five_kills(raw, tmp_path):
    command = "prepare", raw, "--size", 512, "--shard-views", 2, "--out"

    def progress(since):
        records = list((tmp_path / "killed/records").glob("[tv]*.json"))
        return len(records) if any(path.stat().st_mtime > since for path in records) else 0

    kill_five_times([*command, tmp_path / "killed"], progress, 22, 0.1, 0)
    trees = []
    for out in (tmp_path / "killed", tmp_path / "alone"):
        cli(*command, out)
        trees.append({path.relative_to(out): path.read_bytes() for path in out.rglob("*") if path.is_file()})
    assert trees[0] == trees[1]


def test_a_kill_just_before_the_final_weights_loses_nothing(tiny, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "tiny/fold1") / "pretrain"
    (folder / "final.ckpt").unlink()
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path)
    assert_same_run(folder, trained / "pretrain")


def test_each_job_gets_the_whole_time_limit(tiny, trained, tmp_path):
    command = *fit_command("pretrain", tiny, trained, 10_000), "--runs", tmp_path, "--trainer.max_time=00:00:00:01"
    steps = []
    for _ in range(2):
        with pytest.raises(SystemExit, match="143"):
            cli(*command, "--trainer.limit_val_batches=0")
        steps.append(read_checkpoint(tmp_path / "tiny/fold1/pretrain/last.ckpt")["global_step"])
    assert 0 < steps[0] < steps[1]


@pytest.mark.slow
def test_a_terminated_test_does_not_pass_for_a_finished_one(tiny, trained, tmp_path):
    options = "--checkpoint", trained / "meta/final.ckpt", "--runs", tmp_path, "--data.draws=500"
    process = spawn("test", *tiny, *options)
    wait_for(process, lambda: any(tmp_path.rglob("config.yaml")))
    time.sleep(3)
    process.terminate()
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGTERM and not any(tmp_path.rglob("scores.*"))
