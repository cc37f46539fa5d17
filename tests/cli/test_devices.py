"""Choosing the hardware, and taking a task file to another machine."""

import shutil

import pytest
import torch
from helpers import cli, refusal, spawn
from lightning.pytorch import Callback
from scenes import write_set

from unidense_pl.hardware import best_device, chosen_device


class SayRanks(Callback):
    def on_train_start(self, trainer, _):
        print(f"ranks {trainer.world_size}, process group {torch.distributed.is_initialized()}")


@pytest.fixture
def gpus(monkeypatch):
    def pretend(*capabilities, built=("sm_75", "sm_80", "sm_90a", "sm_100", "compute_120")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))

    return pretend


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([(6, 1)], "cpu"),
        ([(7, 0)], "cpu"),
        ([(11, 0)], "cpu"),
        ([(8, 9)], "cuda:0"),
        ([(13, 0)], "cuda:0"),
        ([(6, 1), (9, 0)], "cuda:1"),
    ],
)
def test_a_gpu_without_kernels_is_passed_over(capabilities, expected, gpus):
    gpus(*capabilities)
    assert str(best_device()) == expected


def test_a_choice_is_kept_or_refused(gpus, tiny, classes_task, tmp_path):
    predict = "predict", classes_task, classes_task.parent / "images", "--out", tmp_path / "out"
    gpus((6, 1), (9, 0), (9, 0))
    assert [str(chosen_device(name)) for name in ("cuda", "cuda:2", "cpu")] == ["cuda:1", "cuda:2", "cpu"]
    assert "no kernels for it. Use cpu, cuda:1, cuda:2" in refusal(*predict, "--device", "cuda:0")
    assert "must be cpu, cuda" in refusal("fit", "--config", "pretrain.yaml", *tiny, "--device", "gpu0")
    cli(*predict, "--device", "cpu")  # on the pretended GPUs, it would fail


def test_one_device_starts_no_process_group(tiny, tmp_path, capsys):
    options = "--trainer.strategy=ddp", "--trainer.max_steps=1", f"--trainer.callbacks={__name__}.SayRanks"
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, *options)
    assert "ranks 1, process group False" in capsys.readouterr().out


@pytest.mark.slow
def test_a_slurm_job_of_one_task_starts_its_own_ranks(tiny, tmp_path, monkeypatch):
    job = {"JOB_NAME": "job", "JOB_ID": "7", "NODELIST": "localhost", "NTASKS": "1", "NNODES": "1"}
    for key, value in (job | dict.fromkeys(("PROCID", "LOCALID", "NODEID"), "0")).items():
        monkeypatch.setenv(f"SLURM_{key}", value)
    options = "--trainer.strategy=ddp", "--trainer.devices=2", "--data.batch_size=1"
    process = spawn("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path, *options)
    assert "2 ranks cannot share" in process.communicate(timeout=120)[0]


def test_a_task_finds_its_backbone_from_any_folder_and_after_a_move(tiny_vit, tmp_path, monkeypatch):
    folder = write_set(tmp_path / "set", range(2))
    shutil.copytree(tiny_vit.removeprefix("local-dir:"), tmp_path / "vit")
    monkeypatch.chdir(tmp_path)
    cli("adapt", folder, "--out", "task", "--backbone", "local-dir:vit", "--size", 64, "--device", "cpu")
    monkeypatch.chdir(folder)
    predict = "predict", tmp_path / "task", "images", "--out", "out"
    cli(*predict)
    before = {path: path.read_bytes() for path in (folder / "out").rglob("*.png")}

    (tmp_path / "vit").rename(tmp_path / "moved")
    assert "--backbone local-dir:FOLDER" in refusal(*predict)
    cli(*predict, "--backbone", "local-dir:../moved")
    assert len(before) == 4 and all(path.read_bytes() == content for path, content in before.items())


def test_a_download_that_breaks_off_and_a_hybrid_get_one_message(classes_task, tmp_path, monkeypatch):
    import timm

    class RemoteProtocolError(Exception):
        """As the hub's HTTP library raises it, which is no OSError."""

    def create(name, pretrained, real=timm.create_model, **options):
        if name == "dropped":
            raise RemoteProtocolError("peer closed connection")
        return real(name, **options)

    monkeypatch.setattr(timm, "create_model", create)
    adapt = "adapt", classes_task.parent, "--out", tmp_path / "task", "--backbone"
    assert "(peer closed connection). Check the name, or try again" in refusal(*adapt, "dropped")
    assert "not a plain ViT" in refusal(*adapt, "vit_tiny_r_s16_p8_224")
