"""Two commands never write to one folder or file at once."""

import errno
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import cli, finish, refusal, spawn

from unidense_pl.files import atomic
from unidense_pl.locks import FOLDER_LOCK, sole_writer
from unidense_pl.predictor.ledger import NAME as LEDGER

HOLDER = """
import sys, time
from pathlib import Path
from unidense_pl.files import atomic
from unidense_pl.locks import sole_writer

with sole_writer(Path(sys.argv[1])), atomic(Path(sys.argv[1], "unfinished")):
    print(flush=True)
    time.sleep(100)
"""


@pytest.mark.parametrize("command", ["fit", "predict", "prepare"])
def test_a_folder_in_use_is_refused_until_its_writer_is_killed(command, tiny, raw, classes_task, tmp_path, monkeypatch):
    monkeypatch.setattr("unidense_pl.locks.PATIENCE", 0.1)
    folder = tmp_path / "tiny/fold1/pretrain"
    arguments = {
        "fit": ["--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--trainer.max_steps=1"],
        "predict": [classes_task, classes_task.parent / "images", "--out", folder],
        "prepare": [raw, "--out", folder, "--size", 16],
    }[command]
    holder = spawn(folder, command=[sys.executable, "-c", HOLDER])
    try:
        assert holder.stdout.readline() == "\n"
        assert f"another unidense-pl is writing to {folder}" in refusal(command, *arguments)
        assert not list(folder.glob("[!.]*"))
    finally:
        holder.kill()
        holder.wait()
    cli(command, *arguments)
    hidden = [path.name for path in folder.rglob(".*")]
    assert list(folder.glob("[!.]*")) and hidden == ([LEDGER] if command == "predict" else [])


def test_a_run_that_another_wrote_in_the_meantime_is_kept(tiny, tmp_path, monkeypatch):
    command = "fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--trainer.max_steps=1"

    def after_the_other(folder):
        monkeypatch.undo()
        cli(*command, "--model.lr=0.001")
        return sole_writer(folder)

    monkeypatch.setattr("unidense_pl.training.claim.sole_writer", after_the_other)
    assert "other settings" in refusal(*command)
    assert "lr: 0.001\n" in (tmp_path / "tiny/fold1/pretrain/config.yaml").read_text()


@pytest.mark.slow
def test_all_ranks_stop_at_a_folder_in_use(tiny, tmp_path):
    command = "fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, "--trainer.strategy=ddp"
    with sole_writer(tmp_path / "tiny/fold1/pretrain"):
        process = spawn(*command, "--trainer.devices=2")
        output, _ = process.communicate(timeout=120)
    assert process.returncode == 1 and "another unidense-pl" in output and "Traceback" not in output
    finish(spawn(*command, "--trainer.devices=2"))


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named_and_used(number, tmp_path, monkeypatch, capsys):
    def flock(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr("fcntl.flock", flock)
    (tmp_path / FOLDER_LOCK).write_text("left by a process on another node")
    with sole_writer(tmp_path), atomic(tmp_path / "file") as stream:
        stream.write(b"whole")
    assert "has no locks" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["file"]


def test_writers_of_one_file_each_leave_it_whole(tmp_path):
    def write(number):
        with atomic(tmp_path / "file") as stream:
            for _ in range(5):
                stream.write(bytes([number]))
                stream.flush()
                time.sleep(0.001)
        return (tmp_path / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(write, range(24)))
    assert all(content == content[:1] * 5 for content in contents)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
