"""A run that is stopped and started again ends with the bytes of one that was left alone."""

import gc
import os
import random
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import changed, cli, finish, scores, spawn
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from unidense_pl.checkpoints import HEADER, read_checkpoint
from unidense_pl.stages import finetune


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
    assert not list(folder.rglob(".*"))


def signal_job(process, number):
    """As a scheduler does. W&B's own process is in another group."""
    for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def signal_group(process, number):
    signal_job(process, number)
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 128 + number and "Traceback" not in output, output
    assert f"Stopped by {number.name} and saved" in output


@pytest.mark.parametrize(("stage", "number"), [("pretrain", signal.SIGTERM), ("meta", signal.SIGINT)])
def test_a_signal_to_every_process_saves_first_and_the_same_command_resumes(stage, number, tiny, trained, tmp_path):
    command = [*fit_command(stage, tiny, trained, 10), "--data.workers=1", "--runs", tmp_path]
    folder = tmp_path / "tiny/fold1" / stage
    process = spawn(*command, "--wandb=offline", start_new_session=True)
    wait_for(process, lambda: steps_logged(folder) >= 2)
    signal_group(process, number)
    assert read_checkpoint(folder / "last.ckpt")["global_step"] == steps_logged(folder) < 10

    cli(*command)
    cli(*command, "--name=alone")
    assert_same_run(folder, tmp_path / "alone/fold1" / stage)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_five_signals_at_random_moments(number, ranks, tiny, trained, tmp_path):
    command = [*fit_command("pretrain", tiny, trained, 60), "--data.workers=1", "--runs", tmp_path, "--wandb=offline"]
    command += ["--trainer.strategy=ddp", f"--trainer.devices={ranks}"]
    folder = tmp_path / "tiny/fold1/pretrain"
    rng = random.Random(f"{number} {ranks}")
    for _ in range(5):
        point = steps_logged(folder) + rng.randint(1, 6)
        process = spawn(*command, start_new_session=True)
        wait_for(process, lambda point=point: steps_logged(folder) >= point)
        time.sleep(rng.uniform(0, 0.3))
        signal_group(process, number)
        assert read_checkpoint(folder / "last.ckpt")["global_step"] == steps_logged(folder)
    finish(spawn(*command))
    finish(spawn(*command, "--name=alone"))
    assert_same_run(folder, tmp_path / "alone/fold1/pretrain")
    assert len({path.name for path in folder.glob("wandb/offline-run-*/*.wandb")}) == 6  # each has its own id


@pytest.mark.slow
def test_a_reader_that_the_signal_ends_too_costs_nothing(tiny, trained, tmp_path):
    command = *fit_command("pretrain", tiny, trained, 50), "--trainer.val_check_interval=1", "--runs", tmp_path
    process = spawn(*command, "--wandb=offline", "--trainer.callbacks=DeviceStatsMonitor")
    folder = tmp_path / "tiny/fold1/pretrain"
    wait_for(process, lambda: steps_logged(folder) >= 2)
    process.stdout.close()  # as `| tee log` would
    signal_job(process, signal.SIGTERM)
    assert process.wait(120) == 143
    assert read_checkpoint(folder / "last.ckpt")["global_step"] == steps_logged(folder)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(tiny, trained, tmp_path):
    command = [*fit_command("meta", tiny, trained, 10), "--model.recipe.steps=100000", "--runs", tmp_path]
    process = spawn(*command, start_new_session=True)
    wait_for(process, (tmp_path / "tiny/fold1/meta/speed.jsonl").exists)
    time.sleep(1)
    os.killpg(process.pid, signal.SIGINT)
    next(line for line in process.stdout if "Ctrl-C again" in line)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(10) == -signal.SIGINT


class BrokenLogger(CSVLogger):
    def log_metrics(self, metrics, step):
        raise ConnectionResetError("its process has ended")


def test_a_failing_logger_costs_nothing(tiny, trained, tmp_path, capsys):
    logger = f"--trainer.logger={__name__}.BrokenLogger", f"--trainer.logger.save_dir={tmp_path}"
    logger += ("--trainer.callbacks=LearningRateMonitor",)  # which calls it too
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, *logger)
    assert capsys.readouterr().out.count("BrokenLogger failed (its process has ended)") == 1
    assert_same_run(tmp_path / "tiny/fold1/pretrain", trained / "pretrain")


class StopAndSayMaps(Callback):
    def on_train_batch_end(self, trainer, *_):
        gc.collect()
        print(f"mapped: {str(trainer.default_root_dir) in Path('/proc/self/maps').read_text()}")
        trainer.should_stop = True


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_resumed_run_lets_go_of_its_checkpoint(tiny, tmp_path, capsys):
    stop = f"--trainer.callbacks={__name__}.StopAndSayMaps"
    for _ in range(2):
        with pytest.raises(SystemExit, match="143"):
            cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, stop)
    output = capsys.readouterr().out
    assert "from step 1" in output and output.count("mapped: False") == 2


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


def test_a_stopped_test_keeps_its_episodes_and_other_versions_and_precisions_get_their_own(
    tiny, trained, tmp_path, monkeypatch, capsys
):
    command = "test", *tiny, "--checkpoint", trained / "meta/final.ckpt", "--model.compare_without_checkpoint=false"
    calls = []

    def learn_tasks(*arguments, real=finetune.learn_tasks, **options):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(finetune, "learn_tasks", learn_tasks)
    with pytest.raises(SystemExit, match="130"):
        cli(*command, "--runs", tmp_path / "stopped")
    cli(*command, "--runs", tmp_path / "stopped")
    assert len(calls) == 4  # two of the three episodes had ended
    cli(*command, "--runs", tmp_path / "alone")
    assert scores(tmp_path / "stopped") == scores(tmp_path / "alone")
    for name in ("predictions.png", "experts.json"):
        assert len({path.read_bytes() for path in tmp_path.rglob(name)}) == 1

    capsys.readouterr()
    cli(*command, "--runs", tmp_path / "alone")
    assert len(calls) == 7 and "has been run before" in capsys.readouterr().out
    monkeypatch.setattr("unidense_pl.cli.stages.__version__", "99")
    cli(*command, "--runs", tmp_path / "alone")
    monkeypatch.setattr("unidense_pl.cli.trainer.has_bf16", lambda _: True)
    cli(*command, "--runs", tmp_path / "alone", "--trainer.precision=bf16-mixed")
    assert len(calls) == 13 and len(list(tmp_path.glob("alone/**/scores.json"))) == 3
